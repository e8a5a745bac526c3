"""Whether a row may run. Rows that were written by hand get the checks that `add` makes."""

from collections.abc import Sequence
from typing import Any

from carl.research.sweeps import drift, isolation
from carl.research.sweeps.isolation import Change
from carl.research.sweeps.schema import Row
from carl.research.sweeps.sweep import Sweep
from carl.train.keys import changes
from carl_core.errors import InputError

_SOURCES = ("data.train", "data.dev")
_OF_ROWS = (*_SOURCES, "data.train_fraction", "data.dev_fraction", "preprocessing.dedup")


def changes_of(sweep: Sweep, row: Row, who: str) -> list[Change]:
    """Raises if the row is refused. It needs neither the data nor the runs."""
    config = sweep.anchor.config(row.overrides, origin=who)
    found = isolation.isolated(sweep.anchor, config, row.overrides, who)
    effect = sweep.effect(config)
    for at, other in enumerate(sweep.rows):
        if other is row:
            break
        if other.order == row.order:
            message = f"{who} has the same order as row {other.label}."
            raise InputError("carl.sweep.duplicate", message, "Give each row a number of its own.")
        if other.is_screen == row.is_screen and sweep.effects.get(at) == effect:
            message = f"{who} makes the same change as row {other.label}."
            rerun = sweep.command("execute", "--row", other.order, "--rerun")
            raise InputError("carl.sweep.duplicate", message, f"To run that again: `{rerun}`.")
    for variant in row.variants:
        check_variant(sweep, row, variant, f"{who}, parameter_adequacy_plan")
    return found


def check_variant(sweep: Sweep, row: Row, variant: dict[str, Any], who: str) -> None:
    anchor = sweep.anchor
    config = anchor.config(row.overrides, variant, origin=who)
    isolation.keep_the_exam(anchor, config, variant, who)
    if not changes(anchor.keys(anchor.config(row.overrides)), anchor.keys(config)):
        message = f"{who} has a step that changes nothing: {', '.join(variant) or '{}'}."
        raise InputError("carl.sweep.no_change", message, "Give it another value, or remove it.")


def only_picks_rows(found: Sequence[Change]) -> bool:
    return all(each["key"] in _OF_ROWS for each in found)


def check_data(sweep: Sweep, row: Row, found: Sequence[Change], who: str) -> None:
    """Reads the row's data, and raises if that can't be done or is the anchor's by another name."""
    if not any(each["key"].startswith(("data.", "preprocessing.dedup")) for each in found):
        return
    now = drift.read_now(sweep, sweep.anchor.config(row.overrides, origin=who))
    if only_picks_rows(found) and drift.same_rows(drift.read_now(sweep, sweep.config(None)), now):
        keys = [each["key"] for each in found]
        error = InputError(
            "carl.sweep.no_change",
            f"{who} changes nothing: with {', '.join(keys)}, the rows are the anchor's own.",
            "It can only measure the noise.",
        )
        if {*keys} <= {*_SOURCES}:
            raise error
        sweep.store.context.warn_of(error)
