"""What a run shows, as numbers and codes. No row, answer or reply is among them."""

from itertools import groupby
from typing import Any

from carl.runtime.runs import HISTORY, VALIDATIONS, Run
from carl_core.curves import span_means
from carl_core.errors import InputError
from carl_core.files import read_lines

POINTS = 6
LEARNED_FROM = ("carl.train.diverged", "carl.train.coherence_trap")
"""Failures that a change to the config can mend."""
_COMPARISON = ("scorer", "n", "baseline", "candidate", "gain", "low", "high", "verdict", "margin")
_EVALUATION = ("scorer", "mean", "low", "high", "higher_is_better", "collapsed")


def has_result(record: dict[str, Any]) -> bool:
    failure = (record["failure"] or {}).get("code")
    return record["status"] in ("completed", "gate_failed") or failure in LEARNED_FROM


def require_result(run: Run, kind: str) -> None:
    if not has_result(record := run.read()):
        raise InputError(
            f"carl.{kind}.unfinished_run",
            f"Run {run.id} has no result to learn from: its status is {record['status']}.",
            f"`carl run show {run.id}` says how to go on.",
        )


def facts_of(run: Run) -> dict[str, Any]:
    require_result(run, "hypothesis")
    return so_far(run)


def so_far(run: Run) -> dict[str, Any]:
    record = run.read()
    gate, failure = record["gate"], (record["failure"] or {}).get("code")
    history = read_lines(run.path / HISTORY)[0]
    stages = groupby(history, lambda line: (line.get("stage_index"), line["stage"]))
    dev = read_lines(run.path / VALIDATIONS)[0]
    return {
        "run_id": run.id,
        "status": record["status"],
        # A warning's message may quote a row, so only its code is given.
        "warnings": [*filter(None, [failure]), *(each["code"] for each in record["warnings"])],
        "curves": [_curve(method, [*lines]) for (_, method), lines in stages],
        "dev_scores": [{"step": each["step"], "score": each["score"]} for each in dev[-20:]],
        "held_out": _held_out(gate) if gate and gate["n"] else None,
    }


def of_evaluation(evaluation: Run, run: Run) -> dict[str, Any] | None:
    """None if it only repeats the run's own exam."""
    record, found = run.read(), evaluation.read().get("evaluation")
    model = evaluation.config()["model"] if found else {}
    trained = record["adapter_dir"] or record["model_dir"]
    if not found or trained != (model["adapter"] or model["base"]):
        raise InputError(
            "carl.usage.invalid",
            f"Run {evaluation.id} is not a finished evaluation of run {run.id}.",
            f"Make one with `carl eval run {run.id} --data FILE`.",
        )
    if all((record["gate"] or {}).get(key) == found[key] for key in ("test_set", "scorer")):
        return None
    return {"run_id": evaluation.id} | {key: found[key] for key in _EVALUATION}


def _held_out(gate: dict[str, Any]) -> dict[str, Any]:
    after = {key: gate["after"][key] for key in ("stop_rate", "collapsed", "phi")}
    return {key: gate[key] for key in _COMPARISON} | after


def _curve(method: str, lines: list[dict[str, Any]]) -> dict[str, Any]:
    """GRPO's loss says nothing."""
    measure = "reward" if method == "grpo" else "loss"
    values = [line[measure] for line in lines if line.get(measure) is not None]
    means = [round(mean, 4) for mean in span_means(values, POINTS)]
    return {"method": method, "steps": len(lines), "measure": measure, "means": means}
