"""`carl camp admin sell`."""

from dataclasses import asdict
from typing import Annotated, Any

from carl.bridges.camp.selling import sales, terms
from carl.bridges.camp.selling.terms import Terms
from carl.bridges.camp.store import Camp, Folder
from carl.runtime.access.allowances import in_micro, parse_dollars
from carl.runtime.extras import require_extra
from carl.runtime.operation import About, Context, operation
from carl.wallet.caps import dollars
from carl.wallet.store import ADDRESS
from carl_core.errors import InputError
from carl_core.redaction import excerpt

_FLAGS = {
    "microdollars": "--price",
    "pay_to": "--pay-to",
    "network": "--network",
    "facilitator": "--facilitator",
}


@operation({"govern"})
def sell(
    context: Context,
    price: Annotated[str | None, About("Of one credit.", metavar="DOLLARS")] = None,
    pay_to: Annotated[str | None, About("Where the money goes.", metavar="ADDRESS")] = None,
    network: Annotated[str | None, About("Such as eip155:8453, Base.", metavar="ID")] = None,
    facilitator: Annotated[
        str | None, About("Who verifies and settles. There is no default.", metavar="URL")
    ] = None,
    stop: Annotated[bool, About("Stop selling.")] = False,
    folder: Folder = None,
) -> dict[str, Any]:
    """With no flag, it shows the terms and the latest sales."""
    camp, given = Camp.of(context, folder), _checked(price, pay_to, network, facilitator)
    if stop and given:
        raise _invalid("--stop goes with no other terms.", "Pass it alone.")
    with camp.transaction() as db:
        selling = None if stop else terms.current(db)
        if given:
            whole = (asdict(selling) if selling else {}) | given
            if missing := [flag for name, flag in _FLAGS.items() if name not in whole]:
                raise _invalid(f"Selling needs {', '.join(missing)}.", "None has a default.")
            selling = Terms(**whole)
        terms.keep(db, selling)
        latest = sales.latest(db)
    return {
        "selling": bool(selling),
        "price_usd": selling and dollars(selling.microdollars),
        **{name: getattr(selling, name, None) for name in ("pay_to", "network", "facilitator")},
        "sales": latest,
    }


def _checked(
    price: str | None, pay_to: str | None, network: str | None, facilitator: str | None
) -> dict[str, Any]:
    given: dict[str, Any] = {}
    if price is not None:
        given["microdollars"] = in_micro(parse_dollars(price, "--price"))
        if not given["microdollars"]:
            raise _invalid("--price must be above 0.", "`carl camp admin credits` gives some away.")
    for name, value, check in (
        ("pay_to", pay_to, _address),
        ("network", network, _network),
        ("facilitator", facilitator, _facilitator),
    ):
        if value is not None:
            require_extra("wallet")
            given[name] = check(value.strip())
    return given


def _address(given: str) -> str:
    from eth_utils.address import to_checksum_address

    if not (ADDRESS.fullmatch(given) and int(given, 16)):
        raise _invalid("--pay-to isn't an address.", "It is 0x and 40 hex digits.")
    spelt = str(to_checksum_address(given))
    if given[2:] not in (spelt[2:], spelt[2:].lower(), spelt[2:].upper()):
        raise _invalid("--pay-to has a slip in it: its checksum fails.", "Copy it again.")
    return spelt


def _network(given: str) -> str:
    from x402.mechanisms.evm.default_assets import DEFAULT_ASSETS

    from carl.wallet.protocol import coins

    if not coins(given):
        known = ", ".join(filter(coins, DEFAULT_ASSETS))
        message = f"No dollar stablecoin is known on '{excerpt(given, 40)}'."
        raise _invalid(message, f"Choose from {known}.")
    return given


def _facilitator(given: str) -> str:
    from carl.wallet.transport import checked_url

    if (url := checked_url(given)).query or url.fragment:
        raise _invalid("--facilitator takes no query.", "Give the address that /settle is under.")
    return str(url).rstrip("/")


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)
