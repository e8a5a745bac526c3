"""`carl data curate`."""

import shlex
from typing import Any

from rich.table import Table

from carl.cli.views.parts import Arguments, Parts, View, field, text, warnings


def _curated(result: dict[str, Any], arguments: Arguments) -> Parts:
    if result["status"] == "created":
        yield text(f"Wrote {result['recipe']}. Look over its steps, then run it:")
        yield text(f"  carl data curate {shlex.quote(result['recipe'])}")
        return
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("step", no_wrap=True)
    for heading in ("in", "removed", "out"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("")
    for step in result["steps"]:
        counts = (f"{step[key]:,}" for key in ("rows_in", "removed", "rows_out"))
        table.add_row(text(f"{step['number']} {step['step']}"), *counts, text(_details(step)))
    yield from (table, text(""))
    yield field("Kept", f"{result['kept']:,} of {result['rows']:,} rows")
    for label in ("Data", "Card", "Lineage"):
        yield field(label, result[label.lower()])
    yield from (field("Note", note) for note in result["notes"])
    yield from warnings(result)
    yield field("Next", f"carl train --model MODEL --data {shlex.quote(result['data'])}")


def _details(step: dict[str, Any]) -> str:
    lines = [f"{reason}: {count:,}" for reason, count in step["reasons"].items()]
    if "redactions" in step:
        found = [f"{kind} {count:,}" for kind, count in step["redactions"].items() if count]
        lines.append(f"redacted: {', '.join(found) or 'nothing'}")
    return "\n".join(lines + [f"note, {note}: {count:,}" for note, count in step["notes"].items()])


VIEWS: dict[str, View] = {"data.curate": _curated}
