"""`carl train`, `carl demo` and `carl run`."""

import shlex
from typing import Any

from rich.table import Table
from rich.text import Text

from carl.cli import wording
from carl.cli.views import judging, proposals
from carl.cli.views.parts import Arguments, Parts, View, field, paragraph, text, warnings, word

MEANS_OFF = ("lora", "max_grad_norm", "trap_patience")
"""Config keys whose null is not the same as leaving them out."""
LIKELIHOODS = ("loss", "preference", "log_loss", "bits_per_character")
_AS_WRITTEN: dict[str, Any] = {"sort_keys": False, "allow_unicode": True, "width": 1000}
OF_LABELS = (
    ("Likeliest label is right", "label_accuracy", ".1%"),
    ("Brier score", "brier", ".3f"),
    ("ROC AUC", "roc_auc", ".3f"),
)


def trained(result: dict[str, Any], arguments: Arguments) -> Parts:
    if result["status"] == "copied":
        yield text(f"Copied {', '.join(result['files'])}. To train on them:")
        yield text(f"  cd {shlex.quote(result['folder'])} && carl train")
    elif result["status"] == "dry_run":
        yield from _dry_run(result)
    else:
        yield text("")
        yield from show_run(result, arguments)


def _demo(result: dict[str, Any], arguments: Arguments) -> Parts:
    yield from trained(result, arguments)
    if result["status"] == "completed":
        yield field("Next", 'Ask it something: carl infer last "I was charged twice"')
        yield field("", "Make the task yours: carl demo --copy-to my-task")


def _dry_run(result: dict[str, Any]) -> Parts:
    import yaml

    config = _without_nulls(result["config"])
    yield text(
        yaml.safe_dump(config, sort_keys=False, allow_unicode=True, default_flow_style=None), "dim"
    )
    if result.get("translated") is not None:
        yield text(f"What {result['backend']} is given:", "bold")
        yield text(yaml.dump(result["translated"], Dumper=_dumper(), **_AS_WRITTEN))
    if (job := result.get("compute")) and job["request"] is not None:
        yield text(f"What {job['address']} is asked for:", "bold")
        yield text(yaml.dump(job["request"], Dumper=_dumper(), **_AS_WRITTEN))
    if job:
        yield text(f"Its Python needs: {' '.join(job['requirements'])}", "dim")
    if result.get("from_proposal"):
        yield from proposals.taken(result["from_proposal"])
    yield from map(text, result["summary"])
    if judge := result["config"]["eval"].get("judge"):
        names = ", ".join(f"{each['provider']}:{each['model']}" for each in judge["models"])
        yield text(f"Judges: {names}. A dry run asks none, and leaves their time out.")
    if estimate := result["estimate"]:
        steps = ", ".join(
            f"{stage['step_seconds']:.2g} s a step of {stage['method'].upper()}"
            for stage in estimate["stages"]
        )
        yield text(f"Time: about {wording.duration(estimate['train_seconds'])} to train ({steps})")
        if estimate["eval_seconds"]:
            yield text(f"      and up to {wording.duration(estimate['eval_seconds'])} to evaluate")
        device, held = estimate["engine"]["device"], estimate["peak_device_bytes"]
        memory = f"Memory: {estimate['peak_memory_bytes'] / 1e9:.1f} GB on the longest rows"
        yield text(memory + (f", and {held / 1e9:.1f} GB on {device}" if held else f" ({device})"))
    yield from warnings(result)
    yield text("This was a dry run: nothing was saved.")


def _dumper() -> Any:
    """A script is shown line by line."""
    import yaml

    def as_block(dumper: Any, value: str) -> Any:
        return dumper.represent_scalar(
            "tag:yaml.org,2002:str", value, "|" * ("\n" in value) or None
        )

    dumper: Any = type("Dumper", (yaml.SafeDumper,), {})
    dumper.add_representer(str, as_block)
    return dumper


def _without_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    if not isinstance(value, dict):
        return value
    return {
        key: item if key.endswith("columns") else _without_nulls(item)
        for key, item in value.items()
        if item is not None or key in MEANS_OFF
    }


def show_run(run: dict[str, Any], arguments: Arguments) -> Parts:
    """`run.show` and its like have a `run` argument, and may be looking at an old record."""
    progress = f" at step {run['step']} of {run['total_steps']}" * bool(run["total_steps"])
    finished = run["status"] in ("completed", "gate_failed")
    took = f" in {run['seconds']:.0f} s" if finished and "seconds" in run else progress
    yield field("Run", f"{run['run_id']} ({run['name']}), ", word(run["status"]), took)
    yield field("Model", f"{run['model']}, {run['method']}")
    if run.get("backend", "native") != "native":
        yield field("Backend", run["backend"])
    if job := run.get("compute"):
        yield field("Compute", job["address"], f", job {job['job']}" if job.get("job") else "")
    if (cost := run.get("cost") or {}).get("bills"):
        spent = cost["estimated_usd"]
        so_far = "not yet known" if spent is None else f"about ${spent}"
        yield field("Cost", f"{so_far}, of at most ${cost['max_usd']}")
    if run.get("camp"):
        yield field("Camp", f"Trained at {run['camp']}, for {run['price']} credits")
    taken = run.get("from_proposal") or {}
    if run["gate"]:
        yield from _gate(run["gate"], tells_of_reuse=not taken.get("comparison"))
    if taken:
        yield from proposals.taken(taken)
    if run.get("evaluation"):
        yield from _evaluation(run["evaluation"])
    if run.get("judge_cost"):
        yield judging.cost(run["judge_cost"])
    for label, key in (("Adapter", "adapter_dir"), ("Weights", "model_dir"), ("Folder", "run_dir")):
        if run[key]:
            yield field(label, wording.path(run[key]))
            break
    yield from warnings(run)
    if run.get("proposal"):
        yield from proposals.left(run["proposal"], run["run_id"], fresh="run" not in arguments)
    yield from _next_step(run)


def _status(run: dict[str, Any], arguments: Arguments) -> Parts:
    progress = f" at step {run['step']} of {run['total_steps']}" * bool(run["total_steps"])
    yield field("Run", f"{run['run_id']} ({run['name']}), ", word(run["status"]), progress)
    if (job := run["compute"]) and job["job"]:
        phase = {None: "can't be asked", "unknown": "is not known there", "ended": "has ended"}
        said = phase.get(job["phase"], f"is {job['phase']}") + f": {job['detail']}" * bool(
            job["detail"]
        )
        yield field("Job", f"{job['job']} at {job['address']} {said}")
    if run["doing"]:
        yield field("Now", run["doing"])
    if run["verdict"]:
        yield field("Verdict", word(run["verdict"]))
    yield from _next_step(run)


def _next_step(run: dict[str, Any]) -> Parts:
    if run["status"] == "untended":
        if run["failure"]:
            yield field("Cause", run["failure"]["message"])
        yield field("Next", f"Nothing here follows its job. `carl train --resume {run['run_id']}`")
        yield field(
            "", f"takes it up and fetches its results; `carl run stop {run['run_id']}` ends it."
        )
    elif run["failure"]:
        yield field("Cause", run["failure"]["message"])
        yield field("Next", run["failure"]["hint"] or "")
    elif run["status"] == "killed" and run["total_steps"]:
        yield field("Next", f"Continue it with `carl train --resume {run['run_id']}`.")
    elif run["status"] == "running":
        yield field("Next", f"Watch it with `carl run wait {run['run_id']}`.")


def _evaluation(found: dict[str, Any]) -> Parts:
    mean, low, high = (wording.score(found, key) for key in ("mean", "low", "high"))
    rows = f"by {found['scorer']}, over {found['n'] - found['errors']} rows"
    yield field("Score", text(mean, "bold"), f" (95% interval {low} to {high}) {rows}")
    for label, key, form in OF_LABELS:
        if found.get(key) is not None:
            yield field("", f"{label}: {found[key]:{form}}")
    counts = {"with no answer found": found["unparsed"], "with no score": found["errors"]}
    faults = "".join(f", {count} {what}" for what, count in counts.items() if count)
    yield field(
        "Replies", f"{found['stop_rate']:.0%} end {_in_time(found)}, phi {found['phi']:.2f}{faults}"
    )
    if found.get("judging"):
        yield from judging.judged(found["judging"])


def _in_time(found: dict[str, Any]) -> str:
    # These need no replies, so only a few short ones are drawn.
    return "in a short trial" if found["scorer"] in LIKELIHOODS else "in time"


def _gate(gate: dict[str, Any], *, tells_of_reuse: bool) -> Parts:
    table = Table("", "before", "after", box=None, padding=(0, 2, 0, 0), header_style="dim")
    for column in table.columns[1:]:
        column.justify = "right"
    retain = gate.get("retain")
    for label, found in (("Held-out", gate), ("Retained", retain)):
        if found and found["n"]:
            measure = f"accuracy ({found['scorer']})" if found["pass_fail"] else found["scorer"]
            measure += " (log-odds of chosen)" * (measure == "preference")
            scores = (wording.score(found, key) for key in ("baseline", "candidate"))
            table.add_row(text(f"{label} {measure}, {found['n']} rows"), *scores, style="bold")
    for label, key, form in (
        *OF_LABELS,
        ("Loss on the chosen replies", "chosen_loss", ".3f"),
        (f"Replies that end {_in_time(gate)}", "stop_rate", ".0%"),
        ("Coherence (phi)", "phi", ".2f"),
        ("Discontinuity", "discontinuity", ".2f"),
        ("No answer found", "unparsed", "d"),
        ("Scorer errors", "errors", "d"),
    ):
        values = [gate[when].get(key) for when in ("before", "after")]
        if None not in values and (form != "d" or any(values)):
            table.add_row(label, *(format(value, form) for value in values))
    yield from (text(""), table, text(""))
    yield field("Gain", wording.gain(gate))
    yield from judging.sentinel_word(gate)
    if gate["scorer"] == "preference":
        yield field("", f"{gate['improved']} of {gate['n']} pairs moved toward the chosen reply.")
    if retain:
        kept = "no worse" if retain["no_worse"] else "not shown to be no worse"
        yield field("Retained", f"{wording.gain(retain)}: {kept}")
    outcome = "passed" if gate["passed"] else "failed" if gate["fails_run"] else "was not passed"
    yield field("Verdict", word(gate["verdict"]), f"; the gate {outcome}")
    for reason in gate["reasons"]:
        yield paragraph("", text(reason))
    if gate["pass_fail"] and (share := gate["commonest_answer_share"] or 0) >= 0.1:
        yield field("Note", f"Always giving the commonest answer would score {share:.1%}.")
    if gate["test_set_uses"] > 1 and tells_of_reuse:
        uses = f"These test rows have judged {gate['test_set_uses']} runs."
        yield field("Note", f"{uses} The best of many overstates its gain.")
    if judged := gate.get("judging"):
        yield from (text(""), text("The judges, on the trained model's answers:"))
        yield from judging.judged(judged["after"] | {"review": judged["review"]})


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
        elif found := run.get("evaluation"):
            outcome = text(f"{wording.score(found, 'mean')} for {run['model']}")
        table.add_row(
            text(run["run_id"]),
            text(run["name"]),
            word(run["status"]),
            wording.local_time(run["created_at"]),
            f"{run['step']}/{run['total_steps']}" if run["total_steps"] else text(run["method"]),
            outcome,
        )
    yield table


def _log(events: list[dict[str, Any]], arguments: Arguments) -> Parts:
    # A followed log has already been printed, line by line.
    if events and not arguments.get("follow"):
        yield text("\n".join(map(wording.log_line, events)))


VIEWS: dict[str, View] = {
    "demo": _demo,
    "run.list": _runs,
    "run.show": show_run,
    "run.logs": _log,
    "run.status": _status,
    "run.stop": show_run,
    "run.wait": show_run,
}
