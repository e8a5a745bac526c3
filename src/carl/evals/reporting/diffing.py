"""Two runs side by side: what went in, what came out, and where they part."""

import math
import shlex
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from carl.evals import comparing, conditions, stored_scores
from carl.evals.reporting import measuring
from carl.evals.reporting.reading import Line, Stored, number
from carl.evals.reporting.recipe import Recipe, branches
from carl.runtime.operation import Context
from carl.runtime.runs import EVALUATION
from carl_core.errors import CarlError
from carl_core.redaction import mask_all

MEASURED = ("loss", "reward", "phi", "cloud", "entropy", "margin", "kl", "grad_norm")
"""What a step found. Its learning rate is a setting, and its seconds are never the same."""
NEAR_ZERO = 1e-9

Difference = tuple[str, Any, Any]


def diff(
    a: Stored, b: Stored, context: Context, *, tolerance: float, steps: bool
) -> dict[str, Any]:
    ours, theirs = Recipe(a), Recipe(b)
    configs = ours.config_beside(theirs), theirs.config_beside(ours)
    pairs = [*zip_longest(_given(a), _given(b))]
    result = {
        "a": _summary(a),
        "b": _summary(b),
        "config": _listed(_differences(*configs), ours, theirs),
        "inputs": _listed(_on_both_sides(ours.inputs, theirs.inputs), ours, theirs),
        "environment": _listed(_on_both_sides(ours.environment, theirs.environment), ours, theirs),
        **_comparison(a, b, context),
        "common_steps": min(len(a.history), len(b.history)),
        "first_divergence": _first_divergence(a, b, tolerance),
        "steps": [_step(*pair, tolerance) for pair in pairs] if steps else None,
    }
    return dict(mask_all(result))


def _summary(stored: Stored) -> dict[str, Any]:
    return {
        **{key: stored.record.get(key) for key in ("run_id", "name", "status", "method")},
        "backend": conditions.backend_of(stored.record),
        "steps": len(stored.history),
        "grpo_steps": sum(line.get("stage") == "grpo" for line in stored.history),
        "training": measuring.in_training(stored.history),
        "held_out": measuring.held_out(stored),
        "contraction": measuring.contraction(stored.history),
    }


def _differences(a: Any, b: Any, path: str = "") -> Iterator[Difference]:
    """A block that only one side has is one difference, and not one for each of its keys."""
    ours, theirs = branches(a), branches(b)
    if ours is None or theirs is None:
        if a != b:
            yield path[:-1], a, b
        return
    for key in ours | theirs:
        yield from _differences(ours.get(key), theirs.get(key), f"{path}{key}.")


def _on_both_sides(a: Any, b: Any) -> Iterator[Difference]:
    """What one run didn't record is not known to differ."""
    return (each for each in _differences(a, b) if None not in each)


def _listed(found: Iterator[Difference], ours: Recipe, theirs: Recipe) -> list[dict[str, Any]]:
    """Two paths are the same if their content is, or their place in the project."""
    return [
        {"key": key, "a": ours.shown(a, key), "b": theirs.shown(b, key)}
        for key, a, b in found
        if ours.content(a) != theirs.content(b) and ours.located(a) != theirs.located(b)
    ]


def _comparison(a: Stored, b: Stored, context: Context) -> dict[str, Any]:
    try:
        sides = stored_scores.read_sides(str(a.run.path), str(b.run.path), context)
        found = comparing.compare(
            *sides, context, min_gain=0, margin=None, lower_is_better=False, common=False
        )
    except CarlError as error:
        error.hint = error.hint and _as_it_can_be_run(error.hint, a, b)
        return {"comparison": None, "not_compared": error.to_dict()}
    return {"comparison": found, "not_compared": None}


def _as_it_can_be_run(hint: str, a: Stored, b: Stored) -> str:
    """A hint of `carl eval compare`, which takes every run to hold a model."""
    for each in (a, b):
        record, scoring = each.record, f"`carl eval run {each.run.id} "
        if scoring not in hint or record["adapter_dir"] or record["model_dir"]:
            continue
        if record["method"] != EVALUATION:
            return f"It has no model to score yet: see `carl run show {each.run.id}`."
        hint = hint.replace(scoring, f"`carl eval run {shlex.quote(record['model'])} ")
    return hint.replace("pass --common", f"use `carl eval compare {a.run.id} {b.run.id} --common`")


def _first_divergence(a: Stored, b: Stored, tolerance: float) -> dict[str, Any] | None:
    if EVALUATION in (a.record.get("method"), b.record.get("method")):
        return None
    for ours, theirs in zip_longest(_given(a), _given(b)):
        step = _step(ours, theirs, tolerance)
        if step["differs"]:
            return step | {"cause": "stage" if "stage" in step["differs"] else "metrics"}
        if ours is None or theirs is None:
            # One that is still running hasn't ended there.
            behind = a if ours is None else b
            return None if behind.record["status"] == "running" else step | {"cause": "length"}
    return None


def _given(stored: Stored) -> list[Line]:
    """In our own history a null is a NaN. Another trainer's has them for what it doesn't report."""
    if conditions.backend_of(stored.record) == conditions.NATIVE:
        return stored.history
    given = {key for line in stored.history for key, value in line.items() if value is not None}
    return [{key: line[key] for key in line if key in given} for line in stored.history]


def _step(a: Line | None, b: Line | None, tolerance: float) -> dict[str, Any]:
    ours, theirs = _measured(a), _measured(b)
    both = [key for key in ours if key in theirs] if ours and theirs else []
    return {
        "step": (a or b or {})["step"],
        "a": ours or None,
        "b": theirs or None,
        "differs": [key for key in both if not _same(ours[key], theirs[key], tolerance)],
    }


def _measured(line: Line | None) -> Line:
    if line is None:
        return {}
    return {"stage": line.get("stage")} | {k: number(line[k]) for k in MEASURED if k in line}


def _same(a: object, b: object, tolerance: float) -> bool:
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=tolerance, abs_tol=NEAR_ZERO if tolerance else 0)
    return a == b
