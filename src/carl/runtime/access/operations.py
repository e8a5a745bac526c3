"""`carl identity`, `approval`, `allowance` and `consent`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from carl.runtime import consent
from carl.runtime.access import allowances, approvals, identities, places, tokens
from carl.runtime.access.tools import visible_tools
from carl.runtime.operation import About, Context, Event, operation
from carl_core.errors import InputError, nearest
from carl_core.steps import new_id

Name = Annotated[str, About("What to call the agent.", metavar="NAME", positional=True)]
Can = Annotated[
    Sequence[str],
    About("An operation, or a pattern such as 'data.*'; may be repeated.", metavar="OP"),
]
Minutes = Annotated[float, About("How long the token lasts.", metavar="N")]
RequestId = Annotated[
    str, About("Its id or a unique prefix; or `last`, if only one waits.", positional=True)
]
Comment = Annotated[str | None, About("The agent is told this.", metavar="TEXT")]
Everything = Annotated[bool, About("Include those that have ended.", flag="--all")]
A_YEAR = 365 * 24 * 60


def _usage(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)


def _seconds(minutes: float) -> float:
    if not 0 < minutes <= A_YEAR:
        raise _usage("--minutes must be more than 0, and at most a year's.", "Try --minutes 60.")
    return minutes * 60


def _pick(
    newest_first: list[dict[str, Any]], reference: str, kind: str, *also: str
) -> list[dict[str, Any]]:
    """The one with this id, or all that have it under one of the keys `also`."""
    if named := [each for each in newest_first if any(each[key] == reference for key in also)]:
        return named
    found = [each for each in newest_first if reference and each["id"].startswith(reference)]
    found = newest_first[:1] if reference == "last" else found
    if len(found) != 1:
        code, fault = ("ambiguous", "more than one") if found else ("not_found", "no")
        raise InputError(
            f"carl.{kind}.{code}",
            f"'{reference}' names {fault} {kind}.",
            f"See `carl {kind} list`.",
        )
    return found


def _own(context: Context, records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    session = context.principal.session
    return [each for each in records if session in (None, each["session"])]


@operation({"read"}, looks_at_record=True)
def show_identity(context: Context) -> dict[str, Any]:
    return tokens.describe(context.principal) | {"tools": visible_tools(context.principal)}


@operation({"read"}, looks_at_record=True)
def list_identities(context: Context, everything: Everything = False) -> list[dict[str, Any]]:
    return [
        it for it in _own(context, identities.issued()) if everything or it["status"] == "active"
    ]


@operation({"govern"}, gives_token=True)
def issue(
    context: Context,
    name: Name,
    can: Can = (),
    project: Annotated[
        str | None, About("The folder that it is bound to. By default, this.", metavar="FOLDER")
    ] = None,
    session: Annotated[
        str | None, About("Whose allowance and chain it shares. By default, its own.", metavar="ID")
    ] = None,
    minutes: Minutes = 24 * 60,
    server: Annotated[
        str | None, About("Make it a bearer token for this MCP or A2A server only.", metavar="URL")
    ] = None,
) -> dict[str, Any]:
    folder = context.cwd / Path(project).expanduser() if project else places.project_of(context)
    made = tokens.issue(name, can or ["*"], folder, session or new_id(), _seconds(minutes), server)
    note = f"Agent {name} is bound to {made['project']}, in session {made['session']}."
    if server:
        use = f"Send this token to {made['server']}, as `Authorization: Bearer TOKEN`."
    else:
        use = "A process with this token in CARL_IDENTITY is that agent."
    context.emit(Event("info", f"{note} {use}"))
    return made


@operation({"write"}, gives_token=True)
def delegate(
    context: Context,
    name: Name,
    can: Can = (),
    project: Annotated[
        str | None, About("Bind it to this folder, within your own.", metavar="FOLDER")
    ] = None,
    minutes: Minutes = 60,
) -> dict[str, Any]:
    if not context.principal.is_agent:
        raise _usage("Only an agent delegates.", f"Make one with `carl identity issue {name}`.")
    if not can:
        raise _usage("A delegate needs a list of what it may call.", "Try --can 'data.*'.")
    own = next(each for each in context.tokens if tokens.verify(each) == context.principal)
    request = {
        "grant_type": tokens.EXCHANGE,
        "subject_token": own,
        "subject_token_type": tokens.JWT,
        "scope": " ".join(can),
        "resource": (context.cwd / Path(project).expanduser()).as_uri() if project else "",
    }
    return tokens.exchange(request, name, _seconds(minutes))


@operation({"govern"})
def revoke_identity(
    context: Context,
    identity: Annotated[str, About("A token's id, or an agent's name.", positional=True)],
) -> list[dict[str, Any]]:
    found = _pick(identities.issued(), identity, "identity", "name")
    identities.revoke([each["id"] for each in found])
    return [each | {"status": "revoked"} for each in found]


@operation({"read"}, looks_at_record=True)
def list_approvals(context: Context, everything: Everything = False) -> list[dict[str, Any]]:
    found = _own(context, approvals.requests())
    return [each for each in found if everything or each["status"] == "pending"]


def _answer(context: Context, reference: str, comment: str | None, yes: bool) -> dict[str, Any]:
    known = approvals.requests()
    if reference == "last":
        known = [each for each in known if each["status"] == "pending"]
        # An agent could slip a request in after the one that was read.
        if len(known) > 1:
            raise InputError(
                "carl.approval.ambiguous",
                f"{len(known)} requests are waiting, so `last` may be one that you haven't read.",
                "Give an id from `carl approval list`.",
            )
    (request,) = _pick(known, reference, "approval")
    return approvals.decide(request, context.principal, approved=yes, comment=comment)


@operation({"approve"})
def approve(context: Context, request: RequestId, comment: Comment = None) -> dict[str, Any]:
    return _answer(context, request, comment, True)


@operation({"approve"})
def reject(context: Context, request: RequestId, comment: Comment = None) -> dict[str, Any]:
    return _answer(context, request, comment, False)


def _with_agents(found: list[allowances.Allowance]) -> list[dict[str, Any]]:
    known = identities.issued()
    return [
        each.describe()
        | {"agents": sorted({it["name"] for it in known if it["session"] == each.session})}
        for each in found
    ]


@operation({"govern"})
def grant(
    context: Context,
    session: Annotated[str, About("A session's id, or an agent's name.", positional=True)],
    purposes: Annotated[
        Sequence[str],
        About(f"{', '.join(allowances.PURPOSES)}; may be repeated.", "--for", "PURPOSE"),
    ] = (),
    minutes: Annotated[float | None, About("Of work. By default, to train.", metavar="N")] = None,
    dollars: Annotated[str | None, About("To spend.", metavar="USD")] = None,
) -> dict[str, Any]:
    amount = allowances.parse_dollars(dollars or "0", "--dollars")
    named = {word.strip() for each in purposes for word in each.split(",")}
    if unknown := sorted(named - {*allowances.PURPOSES}):
        raise _usage(
            f"There is no allowance for '{unknown[0]}'.",
            f"Choose from {', '.join(allowances.PURPOSES)}.",
        )
    named = named or ({"train"} if minutes is not None else set())
    named |= {"spend"} if amount else set()
    named |= {"exec"} if "unconfined" in named else set()
    if not named or ("spend" in named and not amount):
        raise _usage("An allowance needs an amount.", "Pass --minutes 30, or --dollars 2.")
    if (named == {"spend"}) != (minutes is None):
        raise _usage(
            "Dollars are for spending, and minutes are for all else.",
            "Try --for train --minutes 30, or --dollars 2.",
        )
    seconds = 0 if minutes is None else _seconds(minutes)
    made = allowances.grant(identities.session_named(session), sorted(named), seconds / 60, amount)
    return _with_agents([made])[0]


@operation({"read"}, looks_at_record=True)
def list_allowances(context: Context) -> list[dict[str, Any]]:
    session = context.principal.session
    return _with_agents(allowances.open_to(session) if session else allowances.granted())


@operation({"govern"})
def revoke_allowance(
    context: Context,
    allowance: Annotated[str, About("Its id, a session's, or an agent's name.", positional=True)],
) -> list[dict[str, Any]]:
    known = _with_agents(allowances.granted())
    found = [each for each in known if allowance in each["agents"]]
    found = found or _pick(known, allowance, "allowance", "session")
    allowances.revoke([each["id"] for each in found])
    return [each | {"revoked": True} for each in found]


@operation({"read"}, looks_at_record=True)
def show_consent(context: Context) -> dict[str, bool]:
    return consent.flags()


@operation({"govern"})
def set_consent(
    context: Context,
    flag: Annotated[str, About(f"One of: {', '.join(consent.FLAGS)}.", positional=True)],
    value: Annotated[str, About("on or off.", positional=True)],
) -> dict[str, bool]:
    if flag not in consent.FLAGS:
        close = nearest(flag, consent.FLAGS, cutoff=0)
        raise _usage(f"There is no consent flag '{flag}'.", f"Did you mean '{close}'?")
    if value.lower() not in ("on", "off"):
        raise _usage(f"'{value}' is neither on nor off.", f"Try `carl consent set {flag} on`.")
    consent.record(flag, on=value.lower() == "on")
    return consent.flags()
