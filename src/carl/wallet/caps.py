"""The two caps. Money is counted in whole millionths of a dollar, so nothing is ever rounded."""

from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from carl.runtime import settings
from carl.runtime.access.allowances import MICRO, in_micro
from carl.runtime.principal import inherited_tokens
from carl_core.errors import Refused


class Amounts(NamedTuple):
    daily: int
    session: int


def dollars(micro: int) -> str:
    whole, part = divmod(micro, MICRO)
    return f"{whole}.{f'{part:06}'.rstrip('0'):0<2}"


def in_force(cwd: Path) -> Amounts:
    return Amounts(*(_cap(_setting(kind), cwd) for kind in Amounts._fields))


def require_room(amount: int, used: Amounts, caps: Amounts) -> None:
    for kind, spent, cap in zip(Amounts._fields, used, caps, strict=True):
        if spent + amount <= cap:
            continue
        name = _setting(kind)
        how = f"`carl config set {name} DOLLARS`"
        raise Refused(
            f"carl.budget.{kind}_cap_exceeded",
            f"Paying ${dollars(amount)} would pass the {kind} cap of ${dollars(cap)}"
            + (f", of which ${dollars(spent)} is used." if spent else "."),
            f"The person can raise it: {how}. With an agent's identity, a variable only lowers it."
            if inherited_tokens()
            else f"Raise it with {how}, or with CARL_{name.upper()}.",
        )


def _setting(kind: str) -> str:
    return f"x402_{kind}_cap_usd"


def _cap(name: str, cwd: Path) -> int:
    values = [settings.setting(name, cwd)]
    if inherited_tokens():
        # This process's environment is the agent's to write.
        values += [settings.stored(name, cwd)[0], *_of_ancestors(name)]
    return min(in_micro(Decimal(each.removeprefix("$"))) for each in values)


def _of_ancestors(name: str) -> Iterator[str]:
    """So that an agent can't undo a lower cap that the person gave to this one command."""
    import psutil

    variable = f"CARL_{name.upper()}"
    for process in psutil.Process().parents():
        try:
            value = process.environ().get(variable)
        except (psutil.Error, OSError):
            # Another user's process, or one that has just ended.
            continue
        if value:
            yield settings.checked(name, value, variable)
