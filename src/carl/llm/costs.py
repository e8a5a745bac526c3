"""Charges, added up."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, fields
from decimal import Decimal
from typing import Any

from carl.llm.types import Charge, Usage


def stored(charge: Charge) -> dict[str, Any]:
    return asdict(charge) | {"dollars": None if charge.dollars is None else f"{charge.dollars:f}"}


def total(charges: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """`cost_usd` is null if any call's price isn't known."""
    dollars = [each["dollars"] for each in charges]
    return {
        "calls": len(charges),
        "cost_usd": None if None in dollars else f"{sum(map(Decimal, dollars), Decimal(0)):f}",
        "estimated": any(each["estimated"] for each in charges),
        **{it.name: sum(each["usage"][it.name] for each in charges) for it in fields(Usage)},
    }


def summary(charges: Sequence[dict[str, Any]]) -> dict[str, Any]:
    kinds = defaultdict(list)
    for each in charges:
        kinds[each["kind"]].append(each)
    return total(charges) | {"by_kind": {kind: total(own) for kind, own in kinds.items()}}
