"""One side of a comparison: the scores of a run, of a file, or given as JSON."""

import json
import math
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from carl.data.readers import Record, read_records
from carl.data.values import name_key, unpacked
from carl.evals import conditions
from carl.evals.judging import backing
from carl.evals.scorers import LOWER_IS_BETTER
from carl.runtime import registry
from carl.runtime.operation import Context
from carl.runtime.runs import BASELINE, CANDIDATE, RECORD, Run
from carl_core.errors import InputError
from carl_core.files import read_lines
from carl_core.paths import real
from carl_core.redaction import excerpt


@dataclass(frozen=True)
class Side:
    name: str
    scores: dict[str, float | None]
    scorer: str | None = None
    """Known only for a run."""
    max_new_tokens: int | None = None
    tokens: dict[str, int] = field(default_factory=dict)
    """For a loss: how many tokens each row's is the mean of."""
    labels: frozenset[str] = frozenset()
    """For a log loss: those among which the model had to choose."""
    higher_is_better: bool = True
    judged: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The details of each row that judges scored."""
    is_loss: bool | None = None
    """None for a file that no run wrote."""
    made_with: conditions.Conditions = field(default_factory=dict)


def read_sides(baseline: str, candidate: str | None, context: Context) -> tuple[Side, Side]:
    if candidate is not None and any(map(is_inline, (baseline, candidate))):
        sides = {"the baseline": baseline, "the candidate": candidate}
        before, after = (
            _inline(name, it) if is_inline(it) else _read(*_owned(find(it, context)))
            for name, it in sides.items()
        )
    else:
        before, after = (_read(*each) for each in locate_sides(baseline, candidate, context))
    return before, after


def is_inline(reference: str) -> bool:
    """The scores themselves, as JSON: a list in row order, or an object by row id."""
    return reference[:1] + reference[-1:] in ("[]", "{}") and not os.path.lexists(reference)


def _inline(name: str, text: str) -> Side:
    try:
        given = json.loads(text, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise _unreadable(f"The scores of {name} aren't JSON: {error}.") from error
    scores: dict[str, float | None] = {}
    for id, score in enumerate(given) if isinstance(given, list) else given:
        if str(id) in scores:
            raise _unreadable(f"In {name}, the id '{id}' is there twice.")
        scores[str(id)] = _number(score, f"Row {id} of {name}")
    if not scores:
        raise _unreadable(f"There are no scores in {name}.")
    return Side(name, scores)


def locate_sides(
    baseline: str, candidate: str | None, context: Context
) -> list[tuple[Run | Path, str]]:
    """Each with the file that holds its scores, if it is a run."""
    if is_inline(baseline) or is_inline(candidate or ""):
        message = "Bare scores have no run behind them, and no answers."
        raise InputError("carl.usage.invalid", message, "Give both sides, and no judge.")
    first = find(baseline, context)
    if candidate is not None:
        return [_owned(first), _owned(find(candidate, context))]
    if not isinstance(first, Run) or not (first.path / BASELINE).exists():
        raise InputError(
            "carl.usage.invalid",
            f"There is nothing to compare {baseline} with.",
            "Give two runs or files, or one training run that was evaluated.",
        )
    return [(first, BASELINE), (first, CANDIDATE)]


def find(reference: str, context: Context) -> Run | Path:
    path = real(context.cwd / Path(reference).expanduser())
    if (path / RECORD).is_file():
        return Run(path)
    if path.is_file() or not re.fullmatch("last|[0-9a-f]*", reference):
        return path
    return registry.find(context.cwd, reference, context.warn_of)


def _owned(found: Run | Path) -> tuple[Run | Path, str]:
    """A file of scores says nothing of their direction, but the run that holds it does."""
    is_a_runs = isinstance(found, Path) and found.name in (BASELINE, CANDIDATE)
    if isinstance(found, Path) and is_a_runs and (found.parent / RECORD).is_file():
        return Run(found.parent), found.name
    return found, CANDIDATE


def _read(found: Run | Path, file: str) -> Side:
    return of_run(found, file) if isinstance(found, Run) else _of_file(found)


def of_run(run: Run, file: str) -> Side:
    record = run.read()
    if not (result := record["gate"] or record.get("evaluation")):
        raise InputError(
            "carl.eval.no_scores",
            f"Run {run.id} has no held-out scores. Its status is {record['status']}.",
            f"Score it with `carl eval run {run.id} --data FILE`, and compare that run.",
        )
    name = f"{run.id} (before training)" if file == BASELINE else run.id
    settings, scorer = run.config()["eval"], result["scorer"]
    if scorer == "regex" and settings["pattern"]:
        scorer += f" '{settings['pattern']}'"
    lines = read_lines(run.path / file)[0]
    tokens = {line["id"]: line["tokens"] for line in lines if line.get("tokens")}
    labels = frozenset(label for line in lines for label in line.get("probabilities") or ())
    limit, higher = settings["max_new_tokens"], result.get("higher_is_better", True)
    own = replace(_of_file(run.path / file), name=name, scorer=scorer, max_new_tokens=limit)
    own, is_loss = replace(own, made_with=conditions.of_run(run)), scorer in LOWER_IS_BETTER
    return replace(own, tokens=tokens, labels=labels, higher_is_better=higher, is_loss=is_loss)


def _of_file(path: Path) -> Side:
    scores: dict[str, float | None] = {}
    judged, losses = {}, list[bool]()
    for record in read_records(str(path)):
        where = f"{path}, line {record.line}"
        if not isinstance(record, Record):
            raise _unreadable(f"{where}: {record.reason}.")
        values = {name_key(key): value for key, value in record.value.items()}
        if values.get("id") in (None, "") or "score" not in values:
            raise _unreadable(f"{where} has no `id`, or no `score`.")
        # pandas writes 1 as 1.0 in a column that has a gap.
        if (name := re.sub(r"\A(\d+)\.0\Z", r"\1", str(values["id"]))) in scores:
            raise _unreadable(f"{where}: the id '{name}' is there twice.")
        scores[name] = _number(values["score"], where)
        if backing.is_judged(details := unpacked(values.get("details"))):
            judged[name] = details
        # A copy of a run's own file shows whether a rise is a regression.
        if values.keys() >= {"phi", "status", "tokens"}:
            losses.append(any(map(values.get, ("tokens", "characters", "probabilities"))))
    if not scores:
        raise _unreadable(f"{path} has no rows.")
    is_loss = any(losses) if losses else None
    return Side(path.name, scores, higher_is_better=not is_loss, judged=judged, is_loss=is_loss)


def _number(value: Any, where: str) -> float | None:
    if value is None or value == "":
        return None
    try:
        number = float({"true": 1, "false": 0}.get(str(value).lower(), value))
    except (TypeError, ValueError, OverflowError) as error:
        given = excerpt(str(value), 40)
        raise _unreadable(f"{where}: the score {given!r} is not a number.") from error
    if not math.isfinite(number):
        raise InputError(
            "carl.eval.not_finite", f"{where}: the score is {value}.", "Give it a finite score."
        )
    return number


def _unreadable(message: str) -> InputError:
    hint = 'Give one line for each row, like {"id": "q17", "score": 1}.'
    return InputError("carl.data.unreadable", message, hint)
