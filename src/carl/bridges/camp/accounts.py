"""Orgs and their members."""

import re
import time
from dataclasses import dataclass
from sqlite3 import Connection
from typing import Any

from carl_core.errors import InputError, Refused, nearest
from carl_core.redaction import excerpt
from carl_core.steps import new_id
from carl_core.tiers import entitlements_of

ROLES = ("member", "admin")
_NAME = re.compile(r"[^\W_][\w.@+-]{0,63}")


@dataclass(frozen=True)
class Member:
    """As the database has them now, whatever a token that they hold may say."""

    id: str
    name: str
    role: str
    org_id: str
    org: str
    tier: str
    entitlements: list[str]

    @property
    def is_admin(self) -> bool:
        """Of their org: they see and stop what any member of it does."""
        return self.role == "admin"

    def require(self, entitlement: str) -> None:
        if entitlement not in self.entitlements:
            error = Refused(
                "carl.gate.tier_required",
                f"{self.name} of {self.org} is on the {self.tier} tier, and lacks {entitlement}.",
                f"The camp's admin can run `carl camp admin grant {self.org} {entitlement}`.",
            )
            error.context = {"entitlement": entitlement}
            raise error


def member(db: Connection, id: str) -> Member | None:
    query = """SELECT members.id, members.name, role, org, orgs.name,
        coalesce(members.tier, orgs.tier) FROM members JOIN orgs ON orgs.id = org
        WHERE members.id = ? AND removed IS NULL"""
    if not (row := db.execute(query, (id,)).fetchone()):
        return None
    query = "SELECT entitlement FROM grants WHERE org = ? AND member IN ('', ?)"
    grants = [name for (name,) in db.execute(query, (row[3], id))]
    return Member(id, row[1], row[2], row[3], row[4], row[5], entitlements_of(row[5], grants))


def add_org(db: Connection, name: str, tier: str) -> str:
    if db.execute("SELECT 1 FROM orgs WHERE name = ?", (_checked(name),)).fetchone():
        hint = "`carl camp admin list` shows it, and `carl camp admin tier` changes its tier."
        raise InputError("carl.camp.exists", f"There is an org {name} already.", hint)
    db.execute("INSERT INTO orgs (id, name, tier) VALUES (?, ?, ?)", (id := new_id(), name, tier))
    return id


def add_member(db: Connection, org: str, name: str, role: str) -> str:
    row = (id := new_id(), org, _checked(name), role)
    db.execute("INSERT INTO members (id, org, name, role) VALUES (?, ?, ?, ?)", row)
    return id


def remove_member(db: Connection, id: str) -> None:
    """What they did stays theirs. Someone who is added under the name later is another."""
    db.execute("UPDATE members SET removed = ? WHERE id = ?", (time.time(), id))
    db.execute("DELETE FROM tokens WHERE member = ?", (id,))
    db.execute("DELETE FROM grants WHERE member = ?", (id,))


def org_named(db: Connection, name: str) -> str:
    return _named(dict(db.execute("SELECT name, id FROM orgs")), name, "org")


def members_of(db: Connection, org: str) -> dict[str, str]:
    query = "SELECT name, id FROM members WHERE org = ? AND removed IS NULL ORDER BY name"
    return dict(db.execute(query, (org,)))


def member_named(db: Connection, org: str, name: str) -> str:
    return _named(members_of(db, org), name, "member")


def described(db: Connection, org: str) -> dict[str, Any]:
    query = "SELECT name, tier, credits FROM orgs WHERE id = ?"
    name, tier, credits = db.execute(query, (org,)).fetchone()
    query = "SELECT entitlement FROM grants WHERE org = ? AND member = '' ORDER BY 1"
    found = (member(db, id) for id in members_of(db, org).values())
    return {
        "org_id": org,
        "org": name,
        "tier": tier,
        "credits": credits,
        "grants": [each for (each,) in db.execute(query, (org,))],
        "members": [vars(each) for each in found if each],
    }


def _named(known: dict[str, str], name: str, kind: str) -> str:
    if found := [id for each, id in known.items() if each.lower() == name.lower()]:
        return found[0]
    close = nearest(name, known)
    raise InputError(
        "carl.camp.not_found",
        f"There is no {kind} '{excerpt(name, 80)}'.",
        f"Did you mean {close}?" if close else "`carl camp admin list` shows them.",
    )


def _checked(name: str) -> str:
    if not (_NAME.fullmatch(name) and name.isascii()):
        raise InputError(
            "carl.usage.invalid",
            f"'{excerpt(name, 80)}' can't be a name.",
            "Use up to 64 ASCII letters, digits and . _ - + @, starting with a letter or a digit.",
        )
    return name
