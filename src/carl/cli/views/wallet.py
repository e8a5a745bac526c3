"""`carl wallet`, and buying and selling a camp's credits."""

from typing import Any

from carl.cli.views.parts import Arguments, Parts, View, columns, field, line, text
from carl.cli.wording import moment

Result = dict[str, Any]
_CAPS = (
    "Nothing is paid until both caps are set: `carl config set x402_daily_cap_usd DOLLARS`, "
    "and x402_session_cap_usd."
)
_UNRESOLVED = "A payment that is `sent` may have been taken. Repeat its command to resend it."


def _made(made: Result, arguments: Arguments) -> Parts:
    yield field("Address", line(made["address"], "bold"))
    yield field("File", line(made["file"]))
    yield text("A lost passphrase can't be reset. `carl wallet export FILE` backs up the key.")
    yield text(_CAPS, "dim")


def _status(found: Result, arguments: Arguments) -> Parts:
    if not found["address"]:
        yield text("There is no wallet. Make one with `carl wallet create`.")
    else:
        yield field("Address", line(found["address"], "bold"))
        until = f", until {moment(found['unlocked_until'])}" if found["unlocked_until"] else ""
        opened = f"unlocked by the {found['unlocked_by']}{until}"
        yield field("Wallet", "locked" if found["locked"] else opened)
        for where in found["wrong_passphrase_in"]:
            name = "CARL_WALLET_PASSPHRASE" if where == "environment" else f"the {where}"
            yield field("", text(f"The passphrase in {name} is wrong.", "yellow"))
    for label, it in (("24 hours", found["daily"]), ("Session", found["session"])):
        yield field(label, f"${it['left_usd']} left of ${it['cap_usd']}")
    if "0.00" in (found["daily"]["cap_usd"], found["session"]["cap_usd"]):
        yield text(_CAPS, "dim")


def _unlocked(result: Result, arguments: Arguments) -> Parts:
    yield line(f"Unlocked until {moment(result['until'])}. `carl wallet lock` ends that.")


def _locked(result: Result, arguments: Arguments) -> Parts:
    yield line("The passphrase is forgotten." if result["forgotten"] else "No passphrase was kept.")


def _exported(result: Result, arguments: Arguments) -> Parts:
    yield line(f"The key of {result['address']} is in {result['file']}.")
    yield text("It isn't encrypted, and whoever reads it can spend with no cap.", "yellow")


def _history(found: list[Result], arguments: Arguments) -> Parts:
    if not found:
        yield text("No payments.")
        return
    rows = [
        (it["id"][:8], moment(it["time"]), f"${it['usd']}", it["status"], it["actor"], it["url"])
        for it in found
    ]
    yield from columns(("id", "when", "amount", "status", "by", "for"), rows)
    if any(it["status"] == "sent" for it in found):
        yield text(_UNRESOLVED, "yellow")


def _payment(result: Result) -> Parts:
    if not (it := result["payment"]):
        yield field("Paid", "nothing: no payment was asked for")
        return
    earlier = ", by an earlier try's authorisation" * result["repeated"]
    where = f"in {it['coin']} to {it['pay_to']} on {it['network']}{earlier}"
    yield field("Paid", line(f"${it['usd']} {where}"))
    if it["transaction"]:
        yield field("Receipt", line(it["transaction"]))


def _paid(result: Result, arguments: Arguments) -> Parts:
    yield from _payment(result)
    kept = f", in {result['file']}" if result["file"] else ""
    yield field("Answer", line(f"status {result['http_status']}, {result['bytes']} bytes{kept}"))
    if result["truncated"]:
        yield field("Warning", text("The answer was longer, and is cut at --max-bytes.", "yellow"))
    if result["body"]:
        yield text(f"\n{result['body']}")
    elif result["bytes"] and not result["file"]:
        yield text("It is long, or isn't text. Pass --output FILE.", "dim")


def _bought(result: Result, arguments: Arguments) -> Parts:
    yield from _payment(result)
    yield line(f"Bought {result['bought']} credits. {result['org']} has {result['credits']}.")


def _selling(found: Result, arguments: Arguments) -> Parts:
    if found["selling"]:
        yield field("Price", f"${found['price_usd']} a credit")
        yield field("Paid to", line(f"{found['pay_to']} on {found['network']}"))
        yield field("Through", line(found["facilitator"]))
    else:
        yield text("It sells nothing. Pass --price, --pay-to, --network and --facilitator.")
    rows = [
        (moment(it["time"]), it["org"], it["credits"], f"${it['usd']}", it["status"], it["payer"])
        for it in found["sales"]
    ]
    yield from (
        columns(("when", "org", "credits", "amount", "status", "payer"), rows) if rows else ()
    )
    if any(it["status"] == "doubtful" for it in found["sales"]):
        how = "Look its nonce up on the chain (--json has it), and add the credits if it was paid."
        yield text(f"A doubtful sale isn't credited. {how}", "yellow")


VIEWS: dict[str, View] = {
    "wallet.create": _made,
    "wallet.import": _made,
    "wallet.status": _status,
    "wallet.unlock": _unlocked,
    "wallet.lock": _locked,
    "wallet.export": _exported,
    "wallet.history": _history,
    "wallet.pay": _paid,
    "camp.buy": _bought,
    "camp.admin.sell": _selling,
}
