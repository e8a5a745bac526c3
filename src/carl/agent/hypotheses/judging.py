"""Whether a run's prediction held. The whole interval must be on one side of it."""

from pathlib import Path
from typing import Any

from carl.runtime import registry
from carl.runtime.operation import Context, Use
from carl.runtime.runs import CANDIDATE, Run
from carl.train.config import config_of
from carl.train.keys import is_without, keys_of
from carl.train.proposals.earlier import edited_files, gain
from carl.train.schema import Config, Hypothesis
from carl_core.comparison import MIN_ROWS, estimate_mean
from carl_core.errors import CarlError
from carl_core.files import read_lines


def judge(run: Run, context: Context) -> dict[str, Any] | None:
    """None if the run tests no hypothesis."""
    config, record = config_of(run), run.read()
    if not (claim := config.hypothesis):
        return None
    gate = record["gate"]
    found = {"run_id": run.id, "hypothesis": claim.model_dump(), "scorer": config.eval.scorer}
    found |= {"outcome": "undecided", "measured": None, "against": None}
    if not (gate and gate["n"]):
        return found | {"why": f"The run has no held-out scores. Its status is {record['status']}."}
    measured = _score(run) if claim.metric == "score" else gate
    if claim.metric == "gain":
        if not (control := _control(run, config, claim, context)):
            return found | {"why": _how_to_get_a_control(run, claim)}
        found["against"], measured = control.id, gain(control, run, context)
    sign = -1 if claim.metric == "score" and not gate["higher_is_better"] else 1
    shown = {"value": measured["gain"], **{key: measured[key] for key in ("low", "high", "n")}}
    outcome, why = _outcome(shown, claim.predicted, sign)
    return found | {"outcome": outcome, "measured": shown, "why": why}


def _outcome(measured: dict[str, Any], predicted: float, sign: int) -> tuple[str, str]:
    if measured["n"] < MIN_ROWS:
        return "undecided", f"{measured['n']} test rows are too few to tell."
    worst, best = sorted(sign * (measured[end] - predicted) for end in ("low", "high"))
    if worst > 0:
        return "held", "The whole interval is as good as predicted, or better."
    if best < 0:
        return "refuted", "The whole interval falls short of the prediction."
    return "undecided", "The prediction is inside the interval. More test rows would narrow it."


def _score(run: Run) -> dict[str, Any]:
    rows = read_lines(run.path / CANDIDATE)[0]
    if not (scores := [row["score"] for row in rows if row["score"] is not None]):
        message = f"{run.path / CANDIDATE} is missing, or holds no scores."
        raise CarlError("carl.run.unreadable", message, "Restore the file from a backup.")
    return dict(zip(("gain", "low", "high"), estimate_mean(scores), strict=True), n=len(scores))


def _peers(run: Run, context: Context) -> list[Run]:
    """The runs beside it that were judged by the same exam, newest first."""

    def exam(record: dict[str, Any]) -> object:
        return record["gate"] and (record["gate"]["test_set"], record["gate"]["scorer"])

    wanted = exam(run.read())
    known = [it for it in registry.known_runs(context.cwd, everywhere=True) if it != run]
    beside = [each for each in known if each.path.parent == run.path.parent]
    records = registry.newest_first(beside, context.warn_of)
    found = [Run(Path(each["run_dir"])) for each in records if wanted and exam(each) == wanted]
    for each in found:
        context.require(Use("read", each.path))
    return found


def _control(run: Run, config: Config, claim: Hypothesis, context: Context) -> Run | None:
    tested = keys_of(config)
    if not claim.was:
        return None
    for other in _peers(run, context):
        fits = is_without(keys_of(config_of(other)), tested, claim.was)
        if fits and not edited_files(other.surface(), run.surface()):
            return other
    return None


def _how_to_get_a_control(run: Run, claim: Hypothesis) -> str:
    was = ", ".join(f"{key}={value or 'null'}" for key, value in [*claim.was.items()][:4])
    was += ", …" * (len(claim.was) > 4)
    return (
        f"A gain needs a run that differs only in having {was or 'what `was` lists'}, on the same "
        f"rows. Train the config that this one started from, then check {run.id} again."
    )
