"""What is to be bought, and what an operation that buys declares to the gate."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated

from carl.runtime.access.allowances import parse_dollars
from carl.runtime.operation import About, Context, Use
from carl.wallet import store
from carl_core.errors import InputError

if TYPE_CHECKING:
    from carl.wallet.transport import Reply

MaxUsd = Annotated[
    str | None, About("Pay up to this much unasked, and refuse more.", metavar="DOLLARS")
]
Key = Annotated[
    str | None, About("The same request with the same key is paid for once.", metavar="TEXT")
]
New = Annotated[bool, About("Pay anew, though an earlier try is unresolved.")]


@dataclass(frozen=True)
class Order:
    url: str
    host: str
    request: object
    """Orders that agree in this are for the same thing."""
    send: Callable[[Mapping[str, str]], "Reply"]
    """Once, with these headers."""
    max_usd: str | None
    key: str | None
    new: bool
    network: str | None = None


def limit(max_usd: str | None) -> Decimal | None:
    return None if max_usd is None else parse_dollars(max_usd, "--max-usd")


def spending(context: Context, host: str, max_usd: str | None) -> Use:
    """The gate decides before the server is asked its price, so it is given the most."""
    most = limit(max_usd)
    if context.principal.is_agent and not most:
        message = "An agent says beforehand the most that it will pay."
        raise InputError("carl.wallet.confirmation_required", message, "Pass --max-usd DOLLARS.")
    # Before anyone is asked to approve what can't be done.
    store.read()
    return Use("spend", host=host, dollars=most or Decimal(0))
