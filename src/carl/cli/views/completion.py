"""`carl completion`."""

import shlex
from typing import Any

from carl.cli.views.parts import Arguments, Parts, View, line, text


def _completion(result: dict[str, Any], _: Arguments) -> Parts:
    if not result["file"]:
        yield text(result["script"].rstrip())
        return
    yield line(f"Wrote {result['file']}")
    if result["loaded_by"]:
        yield line(f"A line in {result['loaded_by']} loads it.")
    yield text("New shells have it. For this one:")
    yield line(f"  source {shlex.quote(result['file'])}", "bold")


VIEWS: dict[str, View] = {"completion": _completion}
