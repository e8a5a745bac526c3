"""`carl camp serve` and `carl camp admin`. An admin works on the camp's folder, not over HTTP."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

from carl.bridges.camp import accounts, credits, tokens
from carl.bridges.camp.store import Camp, Folder
from carl.runtime import locking
from carl.runtime.extras import require_extra
from carl.runtime.operation import About, Context, Event, operation
from carl_core.errors import CarlError, InputError
from carl_core.steps import new_id
from carl_core.tiers import ENTITLEMENTS, TIERS

Result = dict[str, Any]
Org = Annotated[str, About("The org's name.", positional=True)]
OnlyFor = Annotated[str | None, About("Only for this member.", metavar="NAME")]


@operation({"govern"}, stops_safely=True)
def serve(
    context: Context,
    host: Annotated[str, About("The address to listen on.", metavar="HOST")] = "127.0.0.1",
    port: Annotated[int, About("0 takes any free one.", metavar="PORT")] = 8770,
    tls_cert: Annotated[str | None, About("A PEM certificate.", metavar="FILE")] = None,
    tls_key: Annotated[str | None, About("Its private key.", metavar="FILE")] = None,
    rate_limit: Annotated[int, About("Requests a minute, for each member.", metavar="N")] = 1200,
    folder: Folder = None,
) -> Result:
    if not 0 <= port <= 65535:
        raise _invalid("--port must be from 0 to 65535.", "Try 8770.")
    if rate_limit < 1:
        raise _invalid("--rate-limit must be at least 1.", "Try 1200.")
    if bool(tls_cert) != bool(tls_key):
        raise _invalid("--tls-cert and --tls-key go together.", "Pass both.")
    require_extra("camp")
    from carl.bridges.camp import serving

    camp, tls = Camp.of(context, folder, create=True), None
    if tls_cert and tls_key:
        tls = (context.cwd / Path(tls_cert).expanduser(), context.cwd / Path(tls_key).expanduser())
    with camp.transaction() as db:
        if not db.execute("SELECT 1 FROM members").fetchone():
            how = "`carl camp admin org ORG`, then `carl camp admin member ORG NAME`."
            context.emit(Event("info", f"It has no members yet. Run {how}"))
    message, hint = f"{camp.folder} is being served already.", "Stop that server first."
    with locking.alone(camp.folder, CarlError("carl.camp.busy", message, hint)):
        url = serving.serve(context, camp, (host, port), tls, rate_limit)
    return {"url": url, "folder": str(camp.folder)}


@operation({"govern"})
def org(
    context: Context,
    name: Org,
    tier: Annotated[str, About(f"{' or '.join(TIERS)}.", metavar="TIER")] = "FREE",
    folder: Folder = None,
) -> Result:
    tier = _one_of(tier.upper(), TIERS, "tier")
    with Camp.of(context, folder, create=True).transaction() as db:
        return accounts.described(db, accounts.add_org(db, name, tier))


@operation({"govern"})
def member(
    context: Context,
    org: Org,
    name: Annotated[str, About("The member's name.", positional=True)],
    role: Annotated[
        str | None, About("member, or admin to see and stop the org's work.", metavar="ROLE")
    ] = None,
    new_token: Annotated[bool, About("Make a new token, and end all their sessions.")] = False,
    remove: Annotated[bool, About("End their sessions, and their membership.")] = False,
    folder: Folder = None,
) -> Result:
    """A new member's token is shown once."""
    role, token = None if role is None else _one_of(role, accounts.ROLES, "role"), None
    if remove and (role or new_token):
        raise _invalid("--remove goes with neither --role nor --new-token.", "Pass it alone.")
    with Camp.of(context, folder).transaction() as db:
        org = accounts.org_named(db, org)
        is_new = name.lower() not in map(str.lower, accounts.members_of(db, org))
        if is_new and not (remove or new_token):
            id = accounts.add_member(db, org, name, role or "member")
        elif (id := accounts.member_named(db, org, name)) and not (role or new_token or remove):
            hint = "Pass --new-token, --role or --remove."
            raise InputError("carl.camp.exists", f"{name} is a member already.", hint)
        db.execute("UPDATE members SET role = coalesce(?, role) WHERE id = ?", (role, id))
        if is_new or new_token:
            db.execute("DELETE FROM tokens WHERE member = ?", (id,))
            token = tokens.issue(db, "login", id, new_id())
        found = vars(accounts.member(db, id))
        if remove:
            accounts.remove_member(db, id)
    return found | {"token": token, "removed": remove}


@operation({"govern"})
def tier(
    context: Context,
    org: Org,
    tier: Annotated[str, About("FREE or PAID; for a member, also `org`.", positional=True)],
    member: OnlyFor = None,
    folder: Folder = None,
) -> Result:
    given = None if member is not None and tier == "org" else _one_of(tier.upper(), TIERS, "tier")
    with Camp.of(context, folder).transaction() as db:
        org = accounts.org_named(db, org)
        if member is not None:
            id = accounts.member_named(db, org, member)
            db.execute("UPDATE members SET tier = ? WHERE id = ?", (given, id))
        else:
            db.execute("UPDATE orgs SET tier = ? WHERE id = ?", (given, org))
        return accounts.described(db, org)


@operation({"govern"})
def grant(
    context: Context,
    org: Org,
    entitlement: Annotated[str, About(f"{' or '.join(ENTITLEMENTS)}.", positional=True)],
    member: OnlyFor = None,
    revoke: Annotated[bool, About("Take it back.")] = False,
    folder: Folder = None,
) -> Result:
    _one_of(entitlement, ENTITLEMENTS, "entitlement")
    with Camp.of(context, folder).transaction() as db:
        org = accounts.org_named(db, org)
        row = (org, "" if member is None else accounts.member_named(db, org, member), entitlement)
        query = "DELETE FROM grants WHERE org = ? AND member = ? AND entitlement = ?"
        if not revoke:
            db.execute("INSERT OR IGNORE INTO grants VALUES (?, ?, ?)", row)
        elif not db.execute(query, row).rowcount:
            hint = "It may come from the tier, or from a grant to the org or to one member."
            raise InputError("carl.camp.not_found", "There is no such grant.", hint)
        return accounts.described(db, org)


@operation({"govern"})
def change_credits(
    context: Context,
    org: Org,
    amount: Annotated[int, About("How many.", positional=True)],
    take: Annotated[bool, About("Take them away.")] = False,
    reason: Annotated[str, About("Members see it.", metavar="TEXT")] = "By the admin",
    folder: Folder = None,
) -> Result:
    if not 0 < amount <= credits.MOST:
        raise _invalid(f"The amount is from 1 to {credits.MOST:,}.", "--take takes some away.")
    with Camp.of(context, folder).transaction() as db:
        org = accounts.org_named(db, org)
        if take and amount > (held := credits.balance(db, org)):
            raise _invalid(f"The org has only {held} credits.", "Take no more than that.")
        credits.change(db, org, -amount if take else amount, reason[:200], f"admin:{new_id()}")
        return accounts.described(db, org)


@operation({"govern"})
def list_orgs(context: Context, folder: Folder = None) -> list[Result]:
    with Camp.of(context, folder).transaction() as db:
        ids = db.execute("SELECT id FROM orgs ORDER BY name").fetchall()
        return [accounts.described(db, id) for (id,) in ids]


def _one_of(given: str, known: Collection[str], kind: str) -> str:
    if given not in known:
        raise _invalid(f"There is no {kind} '{given}'.", f"Choose from {', '.join(known)}.")
    return given


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)
