"""`carl train`, `carl demo` and `carl run`."""

import shlex
from typing import Any

from rich.table import Table
from rich.text import Text

from carl.cli import wording
from carl.cli.views.parts import Arguments, Parts, View, field, text, warnings, word


def _trained(result: dict[str, Any], arguments: Arguments) -> Parts:
    if result["status"] == "copied":
        yield text(f"Copied {', '.join(result['files'])}. To train on them:")
        yield text(f"  cd {shlex.quote(result['folder'])} && carl train")
    elif result["status"] == "dry_run":
        yield from map(text, result["summary"])
        yield from warnings(result)
        yield text("Nothing was trained. With --json, this includes the whole resolved config.")
    else:
        yield text("")
        yield from _run(result, arguments)


def _run(run: dict[str, Any], arguments: Arguments) -> Parts:
    progress = f" at step {run['step']} of {run['total_steps']}"
    finished = run["status"] in ("completed", "gate_failed")
    took = f" in {run['seconds']:.0f} s" if finished and "seconds" in run else progress
    yield field("Run", f"{run['run_id']} ({run['name']}), ", word(run["status"]), took)
    yield field("Model", f"{run['model']}, {run['method']}")
    if run["gate"]:
        yield from _gate(run["gate"])
    for label, key in (("Adapter", "adapter_dir"), ("Weights", "model_dir"), ("Folder", "run_dir")):
        if run[key]:
            yield field(label, run[key])
            break
    yield from warnings(run)
    if run["failure"]:
        yield field("Cause", run["failure"]["message"])
        yield field("Next", run["failure"]["hint"] or "")
    elif run["status"] == "killed":
        yield field("Next", f"Continue it with `carl train --resume {run['run_id']}`.")
    elif run["status"] == "running":
        yield field("Next", f"Watch it with `carl run logs {run['run_id']} --follow`.")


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
    yield field("Gain", wording.gain(gate))
    outcome = "passed" if gate["passed"] else "failed" if gate["fails_run"] else "was not passed"
    yield field("Verdict", word(gate["verdict"]), f"; the gate {outcome}")
    for reason in gate["reasons"]:
        yield field("", reason)
    if gate["pass_fail"] and (share := gate["commonest_answer_share"] or 0) >= 0.1:
        yield field("Note", f"Always giving the commonest answer would score {share:.1%}.")
    if gate["test_set_uses"] > 1:
        uses = f"These test rows have judged {gate['test_set_uses']} runs."
        yield field("Note", f"{uses} The best of many overstates its gain.")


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
            outcome = text(scores) + word(gate["verdict"])
        table.add_row(
            text(run["run_id"]),
            text(run["name"]),
            word(run["status"]),
            wording.local_time(run["created_at"]),
            f"{run['step']}/{run['total_steps']}",
            outcome,
        )
    yield table


def _log(events: list[dict[str, Any]], arguments: Arguments) -> Parts:
    # A followed log has already been printed, line by line.
    if events and not arguments.get("follow"):
        yield text("\n".join(map(wording.log_line, events)))


VIEWS: dict[str, View] = {
    "demo": _trained,
    "train": _trained,
    "run.list": _runs,
    "run.show": _run,
    "run.logs": _log,
    "run.stop": _run,
}
