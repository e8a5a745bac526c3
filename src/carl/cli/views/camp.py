"""`carl camp`: accounts and their admin."""

from typing import Any

from carl.cli.views.parts import Arguments, Parts, View, columns, field, line, text
from carl.cli.wording import moment

Result = dict[str, Any]


def _account(found: Result, arguments: Arguments) -> Parts:
    yield field("Camp", line(found["url"]))
    yield field(
        "You are", line(found["name"], "bold"), line(f", {found['role']} of {found['org']}")
    )
    yield field("Tier", line(f"{found['tier']}, with {_listed(found['entitlements'])}"))
    if "credits" in found:
        yield field("Credits", line(found["credits"]))


def _listed(entitlements: list[str]) -> str:
    return ", ".join(entitlements) or "no entitlements"


def _left(result: Result, arguments: Arguments) -> Parts:
    yield line(f"Signed out of {result['url']}." if result["url"] else "You weren't signed in.")


def _credits(found: Result, arguments: Arguments) -> Parts:
    yield line(f"{found['org']} has {found['credits']} credits.")
    rows = [
        (moment(it["time"]), f"{it['amount']:+}", it["member"] or "", it["reason"])
        for it in found["changes"]
    ]
    yield from columns(("when", "credits", "member", "why"), rows) if rows else ()


def _orgs(found: Any, arguments: Arguments) -> Parts:
    for org in found if isinstance(found, list) else [found]:
        grants = f", granted {_listed(org['grants'])}" * bool(org["grants"])
        yield field(
            "Org", line(org["org"], "bold"), f"  {org['tier']}, {org['credits']} credits{grants}"
        )
        for it in org["members"]:
            yield field(
                "", line(f"{it['name']}  {it['role']}, {it['tier']}, {_listed(it['entitlements'])}")
            )
    if not found:
        yield text("No orgs. Make one with `carl camp admin org NAME`.")


def _member(found: Result, arguments: Arguments) -> Parts:
    state = "removed from" if found["removed"] else f"{found['role']} of"
    yield field("Member", line(found["name"], "bold"), line(f", {state} {found['org']}"))
    if found["token"]:
        yield field("Token", found["token"])
        yield text("It is shown only now. They sign in with it: `carl camp login URL`.", "dim")


def _served(result: Result, arguments: Arguments) -> Parts:
    yield line(f"Stopped serving {result['url']}.")


VIEWS: dict[str, View] = {
    "camp.serve": _served,
    "camp.login": _account,
    "camp.account": _account,
    "camp.logout": _left,
    "camp.credits": _credits,
    "camp.admin.member": _member,
    **{f"camp.admin.{each}": _orgs for each in ("org", "tier", "grant", "credits", "list")},
}
