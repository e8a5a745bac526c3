"""Who says yes to a price."""

from collections.abc import Callable
from typing import Any

from carl.runtime.operation import Context
from carl_core.errors import InputError, Refused

Callback = Callable[[dict[str, Any]], bool]

_registered: Callback | None = None


def confirm_payments(callback: Callback | None) -> Callback | None:
    """Put every new payment of this process to `callback`, and return the one that it replaces.

    It gets `url`, `usd` (exact, as text), `coin`, `network`, `pay_to` and `actor`.
    Only `True` pays. The caps hold whatever it says.
    """
    global _registered
    before, _registered = _registered, callback
    return before


def confirm(context: Context, payment: dict[str, Any], *, within_max_usd: bool) -> None:
    if within_max_usd and not _registered:
        return
    if not (ask := _registered or context.confirm):
        raise InputError(
            "carl.wallet.confirmation_required",
            f"It costs ${payment['usd']}, and there is no terminal to confirm that at.",
            f"Pass --max-usd {payment['usd']}.",
        )
    if ask(payment) is not True:
        raise Refused("carl.wallet.declined", "The payment was declined.", "Nothing was signed.")
