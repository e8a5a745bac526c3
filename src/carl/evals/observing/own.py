"""One of our runs, whose folder also says what the best reward is and how the run ended."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from carl.data.readers.streams import open_bytes, open_text
from carl.evals.observing import logs
from carl.evals.observing.history import Curve, History, Stage
from carl.evals.observing.table import Table
from carl.evals.reporting.reading import Stored
from carl.evals.scorers import LOWER_IS_BETTER, PASS_FAIL
from carl.runtime.runs import CONFIG, EVALUATION, HISTORY, RECORD, SURFACE, VALIDATIONS, Run
from carl_core.errors import InputError
from carl_core.trap import TRAP

KIND = "run"
FILES = (RECORD, CONFIG, SURFACE, HISTORY, VALIDATIONS)


def read(run: Run, poll: logs.Poll) -> History:
    record = run.read()
    if record["method"] == EVALUATION:
        raise InputError(
            "carl.observe.no_metrics",
            f"Run {run.id} is an evaluation, which has no training steps.",
            f"`carl run show {run.id}` has its score.",
        )
    history = History(KIND, record["name"], [], record["status"], record["total_steps"], run.id)
    table, config = Table(HISTORY), Stored(run).config
    for line in _lines(run.path / HISTORY, history, poll):
        table.add(line)
    stages = logs.finished(history, table).stages
    training = config.get("training") or {}
    settings = training.get("stages") or [training]
    for stage, given in zip(stages, settings, strict=False):
        stage.best_reward = _best_reward(given)
    for stage, ending in zip(stages, record.get("stages") or [], strict=False):
        stage.kept_step = ending.get("kept_step")
        stage.trapped = ending.get("stopped_by") == "coherence_trap"
    _add_dev_scores(run, (config.get("eval") or {}).get("scorer"), history, poll)
    if (failure := record["failure"] or {}).get("code") == "carl.train.diverged":
        history.diverged = failure["message"]
    elif failure.get("code") != TRAP:
        history.cut_short = {"failed": "failed", "killed": "was killed"}.get(record["status"])
    if (gate := record["gate"]) and gate["n"]:
        collapsed = gate.get("after", {}).get("collapsed")
        history.held_out = {"verdict": gate["verdict"], "collapsed": collapsed}
    return history


def _lines(path: Path, history: History, poll: logs.Poll) -> Iterator[dict[str, Any]]:
    if path.exists():
        with open_bytes(path, str(path)) as raw:
            yield from logs.objects(open_text(raw, str(path)), str(path), history.notes, poll)


def _best_reward(settings: dict[str, Any]) -> float | None:
    """A reward of the user's own is not loaded here, so its best is known only if it was given."""
    if (given := settings.get("best_reward")) is not None:
        return float(given)
    rewards = settings.get("rewards") or []
    if not rewards or any(name not in PASS_FAIL for name in rewards):
        return None
    return float(sum(max(0, each) for each in settings.get("reward_weights") or [1] * len(rewards)))


def _add_dev_scores(run: Run, scorer: str | None, history: History, poll: logs.Poll) -> None:
    metric = "eval_loss" if scorer in LOWER_IS_BETTER else "eval_score"
    stages, last = iter(history.stages), None
    stage: Stage | None = next(stages, None)
    for line in _lines(run.path / VALIDATIONS, history, poll):
        # A stage is also scored before its first step, so the step between two is there twice.
        step, again = line["step"], line["step"] == last
        while stage and (again or step > stage.last_step or line["stage"] != stage.name):
            stage, again = next(stages, None), False
        if stage and line["score"] is not None:
            curve = stage.curves.setdefault(metric, Curve())
            curve.steps.append(step)
            curve.values.append(line["score"])
        last = step
    if last is not None and scorer in PASS_FAIL:
        rows = run.surface()["data"].get("dev", {}).get("rows")
        for each in history.stages:
            each.dev_rows = rows
