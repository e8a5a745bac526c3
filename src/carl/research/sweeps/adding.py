"""A new row, from a delta of the catalogue or from overrides alone."""

import json
import re
from collections.abc import Sequence
from typing import Any

from carl.research import commented
from carl.research.sweeps import checking, isolation, locks
from carl.research.sweeps.schema import NAME, Delta, Policy, Row, Step
from carl.research.sweeps.store import QUEUE
from carl.research.sweeps.sweep import Sweep
from carl.train.config import parse_set
from carl_core.errors import CarlError, InputError, nearest

OTHER_RATES: list[Step] = [{"training.learning_rate": "x0.3"}, {"training.learning_rate": "x3"}]
OTHER_LENGTHS: list[Step] = [{"training.steps": "x0.5"}, {"training.steps": "x2"}]
_LATER = {"failure", "proposed", "overrule"}
_ASSIGNS = re.compile(r"[\w.]+=")
_BRINGS_A_BLOCK = ("data.mix", "training.coherence")


def assignments(settings: Sequence[str]) -> dict[str, Any]:
    pairs = [parse_set(each)[:2] for each in settings]
    if len(found := dict(pairs)) < len(pairs):
        twice = next(key for key in found if [each for each, _ in pairs].count(key) > 1)
        raise InputError("carl.usage.invalid", f"{twice} is set twice.", "Make a row for each.")
    # A block comes before its own keys, which it would otherwise replace.
    return dict(sorted(found.items(), key=lambda pair: pair[0] not in _BRINGS_A_BLOCK))


def delta_and_overrides(
    sweep: Sweep, name: str, settings: Sequence[str]
) -> tuple[str, Delta | None, dict[str, Any]]:
    deltas = sweep.store.catalogue().deltas
    name = (
        name if name in deltas or name.replace("-", "_") not in deltas else name.replace("-", "_")
    )
    if not re.fullmatch(NAME, name):
        hint = "Use up to 64 letters, digits, dots, - and _."
        raise InputError("carl.usage.invalid", f"'{name}' can't be a delta's name.", hint)
    delta = deltas.get(name)
    if settings:
        return name, delta, sweep.anchor.spelt_out(assignments(settings), sweep.store.context.cwd)
    if not delta:
        close = nearest(name, deltas)
        hint = f"Did you mean {close}?" if close else f"There are: {', '.join(deltas)}."
        message = f"There is no delta '{name}' in {sweep.store.catalogue_file}."
        raise InputError("carl.sweep.no_delta", message, f"{hint} With --set, a new one is made.")
    if not delta.overrides:
        hint = f"Pass --set {delta.example or 'KEY=VALUE'}."
        raise InputError("carl.usage.invalid", f"The delta {name} has no value of its own.", hint)
    return name, delta, sweep.anchor.spelt_out(delta.overrides, origin=f"The delta {name}")


def add(
    sweep: Sweep,
    name: str,
    settings: Sequence[str],
    policy: Policy,
    plan: Sequence[str],
    texts: dict[str, str | None],
) -> int:
    """Call it within `Store.changing`. Returns the row's order."""
    sweep.refuse_if_finished()
    locks.require_intact(sweep)
    name, delta, overrides = delta_and_overrides(sweep, name, settings)
    # A deleted row's number is not given again: its cards may still be there.
    orders = [role.order or 0 for role in map(sweep.role, sweep.facts.values()) if role]
    order = 1 + max([0, *orders, *(row.order for row in sweep.rows)])
    row = Row(order=order, delta_ref=name, overrides=overrides, execution_policy=policy)
    row.parameter_adequacy_plan = [assignments([it]) if _ASSIGNS.match(it) else it for it in plan]
    found = checking.changes_of(sweep, row, "This row")
    checking.check_data(sweep, row, found, "This row")
    (family,) = isolation.by_family(found)
    if delta and delta.family != family:
        message = f"The delta {name} is of the {delta.family} family, but this row is of {family}."
        sweep.store.context.warn_of(CarlError("carl.sweep.family", message, "The row's counts."))
    fitting = delta if delta and delta.family == family else None
    usual = _usual_plan(sweep, row, fitting, [each["key"] for each in found])
    values = row.model_dump(mode="json", exclude=_LATER) | {
        "family": family,
        "description": texts["description"] or (fitting.description if fitting else ""),
        "rationale": texts["rationale"] or (fitting.rationale if fitting else ""),
        "hypothesis": texts["hypothesis"] or "",
        "parameter_adequacy_plan": row.parameter_adequacy_plan or usual,
    }
    if not delta:
        _catalogue(sweep, name, values)

    def append(queue: Any) -> None:
        commented.update(queue, {"rows": [*(queue.get("rows") or []), values]})

    sweep.store.rewrite(sweep.folder / QUEUE, append)
    return order


def _usual_plan(sweep: Sweep, row: Row, delta: Delta | None, keys: list[str]) -> list[Step]:
    moves_the_rate = any(key.endswith(".learning_rate") for key in keys)
    fallback = OTHER_LENGTHS if moves_the_rate else OTHER_RATES
    steps: list[Step] = []
    for step in delta.parameter_adequacy_plan if delta else fallback:
        try:
            if isinstance(step, dict):
                checking.check_variant(sweep, row, step, f"The plan of {row.delta_ref}")
                step = {key: _typed(value) for key, value in step.items()}
            steps.append(step)
        except InputError as error:
            left_out = CarlError(error.code, error.message, "That step is left out.")
            sweep.store.context.warn_of(left_out)
    return steps


def _typed(value: Any) -> Any:
    """So that a number is written without quotes."""
    is_number = isinstance(value, str) and re.fullmatch(r"(0|[1-9]\d*)(\.\d+)?", value)
    return json.loads(value) if is_number else value


def _catalogue(sweep: Sweep, name: str, row: dict[str, Any]) -> None:
    store = sweep.store
    delta = {key: row[key] for key in Delta.model_fields if row.get(key)}

    def enter(catalogue: Any) -> None:
        if not catalogue.get("deltas"):
            catalogue["deltas"] = {}
        catalogue["deltas"][name] = delta

    store.start_catalogue()
    store.rewrite(store.catalogue_file, enter)
