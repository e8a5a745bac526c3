"""Results for people. Everything is a `Text`, so nothing in it is ever read as markup."""

import shlex
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TextIO

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from carl.cli import wording
from carl.cli.terminal import safe

Parts = Iterator[RenderableType]
Arguments = Mapping[str, Any]

COLOURS = {
    "better": "green",
    "completed": "green",
    "running": "cyan",
    "worse": "red",
    "failed": "red",
    "gate_failed": "red",
}


def render(name: str, result: Any, arguments: Arguments, stream: TextIO) -> str:
    # In a pipe, a table is never squeezed: an id that is cut short is of no use.
    console = Console(file=stream, width=None if stream.isatty() else 1000, highlight=False)
    with console.capture() as captured:
        for part in VIEWS[name](result, arguments):
            console.print(part, soft_wrap=isinstance(part, Text))
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def text(value: object, style: str = "") -> Text:
    return Text(safe(str(value)), style)


def _word(word: str) -> Text:
    return text(word, f"bold {COLOURS.get(word, 'yellow')}")


def _field(label: str, *values: Text | str) -> Text:
    parts = [text(value) if isinstance(value, str) else value for value in values]
    return Text.assemble((f"{label:<10}", "dim"), *parts)


def _trained(result: dict[str, Any], arguments: Arguments) -> Parts:
    if result["status"] == "copied":
        yield text(f"Copied {', '.join(result['files'])}. To train on them:")
        yield text(f"  cd {shlex.quote(result['folder'])} && carl train")
    elif result["status"] == "dry_run":
        yield from map(text, result["summary"])
        yield from _warnings(result)
        yield text("Nothing was trained. With --json, this includes the whole resolved config.")
    else:
        yield text("")
        yield from _run(result, arguments)


def _run(run: dict[str, Any], arguments: Arguments) -> Parts:
    progress = f" at step {run['step']} of {run['total_steps']}"
    finished = run["status"] in ("completed", "gate_failed")
    took = f" in {run['seconds']:.0f} s" if finished and "seconds" in run else progress
    yield _field("Run", f"{run['run_id']} ({run['name']}), ", _word(run["status"]), took)
    yield _field("Model", f"{run['model']}, {run['method']}")
    if run["gate"]:
        yield from _gate(run["gate"])
    for label, key in (("Adapter", "adapter_dir"), ("Weights", "model_dir"), ("Folder", "run_dir")):
        if run[key]:
            yield _field(label, run[key])
            break
    yield from _warnings(run)
    if run["failure"]:
        yield _field("Cause", run["failure"]["message"])
        yield _field("Next", run["failure"]["hint"] or "")
    elif run["status"] == "killed":
        yield _field("Next", f"Continue it with `carl train --resume {run['run_id']}`.")
    elif run["status"] == "running":
        yield _field("Next", f"Watch it with `carl run logs {run['run_id']} --follow`.")


def _warnings(result: dict[str, Any]) -> Parts:
    for warning in result["warnings"]:
        yield _field("Warning", text(warning["message"], "yellow"))


def _gate(gate: dict[str, Any]) -> Parts:
    table = Table("", "before", "after", box=None, padding=(0, 2, 0, 0), header_style="dim")
    for column in table.columns[1:]:
        column.justify = "right"
    if gate["n"]:
        measure = f"accuracy ({gate['scorer']})" if gate["pass_fail"] else gate["scorer"]
        scores = (wording.score(gate, key) for key in ("baseline", "candidate"))
        table.add_row(text(f"Held-out {measure}, {gate['n']} rows"), *scores, style="bold")
    for label, key, form in (
        ("Replies that end in time", "stop_rate", ".0%"),
        ("Coherence (phi)", "phi", ".2f"),
        ("Discontinuity", "discontinuity", ".2f"),
        ("No answer found", "unparsed", "d"),
        ("Scorer errors", "errors", "d"),
    ):
        if form != "d" or gate["before"][key] or gate["after"][key]:
            table.add_row(label, *(format(gate[when][key], form) for when in ("before", "after")))
    yield from (text(""), table, text(""))
    yield _field("Gain", wording.gain(gate))
    outcome = "passed" if gate["passed"] else "failed" if gate["fails_run"] else "was not passed"
    yield _field("Verdict", _word(gate["verdict"]), f"; the gate {outcome}")
    for reason in gate["reasons"]:
        yield _field("", reason)
    if gate["pass_fail"] and (share := gate["commonest_answer_share"] or 0) >= 0.1:
        yield _field("Note", f"Always giving the commonest answer would score {share:.1%}.")
    if gate["test_set_uses"] > 1:
        uses = f"These test rows have judged {gate['test_set_uses']} runs."
        yield _field("Note", f"{uses} The best of many overstates its gain.")


def _runs(runs: list[dict[str, Any]], arguments: Arguments) -> Parts:
    if not runs:
        yield text("No runs here yet. Start one with `carl train`, or try `carl demo`.")
        return
    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading in ("run", "name", "status", "started", "steps", "held-out"):
        table.add_column(heading, no_wrap=heading in ("run", "status"))
    for run in runs:
        gate, outcome = run["gate"], Text()
        if gate and gate["n"]:
            scores = f"{wording.score(gate, 'baseline')} -> {wording.score(gate, 'candidate')} "
            outcome = text(scores) + _word(gate["verdict"])
        table.add_row(
            text(run["run_id"]),
            text(run["name"]),
            _word(run["status"]),
            wording.local_time(run["created_at"]),
            f"{run['step']}/{run['total_steps']}",
            outcome,
        )
    yield table


def _log(events: list[dict[str, Any]], arguments: Arguments) -> Parts:
    # A followed log has already been printed, line by line.
    if events and not arguments.get("follow"):
        yield text("\n".join(map(wording.log_line, events)))


VIEWS: dict[str, Callable[[Any, Arguments], Parts]] = {
    "demo": _trained,
    "train": _trained,
    "run.list": _runs,
    "run.show": _run,
    "run.logs": _log,
    "run.stop": _run,
}
