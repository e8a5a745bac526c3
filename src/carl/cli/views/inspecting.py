"""`carl eval inspect`."""

import shlex
from typing import Any

from carl.cli.views.parts import Arguments, Parts, View, field, line
from carl.cli.views.runs import show_run


def _inspected(run: dict[str, Any], arguments: Arguments) -> Parts:
    yield from show_run(run, arguments)
    found = run["inspect"]
    others = [(name, means) for name, means in found["means"].items() if name != found["scorer"]]
    for at, (name, means) in enumerate(others):
        shown = " -> ".join(f"{mean:.3f}" for mean in means.values() if mean is not None)
        yield field("" if at else "Also", line(name), f": {shown}")
    if others:
        yield field("", "These means have no verdict. To get one, pass --scorer NAME.")
    folder = shlex.quote(f"{run['run_dir']}/inspect")
    yield field("Logs", f"inspect view --log-dir {folder}")


VIEWS: dict[str, View] = {"eval.inspect": _inspected}
