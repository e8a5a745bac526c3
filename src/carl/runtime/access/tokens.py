"""An agent's identity is a signed token, bound to one folder. It can be exchanged for less."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from fnmatch import filter as matching
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlparse
from urllib.request import url2pathname

import jwt

from carl.runtime.access.audiences import canonical
from carl.runtime.database import transaction
from carl.runtime.index import OPERATIONS
from carl.runtime.keys import key_file, signing_key
from carl.runtime.principal import IDENTITY_VARIABLE, Principal
from carl_core.errors import InputError, Refused, nearest
from carl_core.paths import real
from carl_core.redaction import excerpt
from carl_core.steps import new_id

ISSUER = "carl"
EXCHANGE = "urn:ietf:params:oauth:grant-type:token-exchange"
JWT = "urn:ietf:params:oauth:token-type:jwt"
DELEGATE = "identity.delegate"
IN_THE_VARIABLE = f"The identity in {IDENTITY_VARIABLE}"
SESSION_SECONDS = 30 * 86400
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


def issue(
    name: str,
    capabilities: Sequence[str],
    project: Path,
    session: str,
    seconds: float,
    server: str | None = None,
) -> dict[str, Any]:
    """With `server`, the token is good only at that URL, which trades it through `behind`."""
    expand(capabilities)
    audience = None if server is None else canonical(server)
    project = real(project)
    if not can_bind(project):
        fault = "would give an agent your whole home" if project.is_dir() else "is not a folder"
        raise InputError(
            "carl.identity.invalid_target",
            f"{project} {fault}.",
            "Run this in a project, or name one with --project.",
        )
    claims = {"sub": checked(name), "sid": checked(session), "scope": " ".join(capabilities)}
    made = _sign(claims | {"aud": project.as_uri()}, time.time() + seconds)
    if audience is None:
        return made
    bound = {"iss": ISSUER, "sub": name, "jti": made["id"], "exp": made["expires"], "aud": audience}
    token = jwt.encode(bound, signing_key("identity"), "EdDSA")
    return made | {"access_token": token, "token_type": "Bearer", "server": audience}


def behind(token: str, server: str) -> str:
    """The identity that a server's token stands for. It is never sent to the client."""
    claims = _claims(token)
    if claims["aud"] != canonical(server):
        raise _invalid("is not bound to this server", "invalid_target")
    return again(claims["jti"])


def branch(parent: Principal, capabilities: Sequence[str], session: str) -> str:
    """For a server's connection: a delegate with a session of its own.

    It keeps its parent's name, so that a rule which forbids that agent something holds for it too.
    """
    assert parent.project and parent.expires and not parent.parent
    scope = " ".join(name for name in capabilities if parent.can(name) and name != DELEGATE)
    claims = {"sub": parent.name, "sid": checked(session), "scope": scope, "parent": parent.id}
    return str(_sign(claims | {"aud": parent.project.as_uri()}, parent.expires)["access_token"])


def can_bind(folder: Path) -> bool:
    return folder.is_dir() and not real(Path.home()).is_relative_to(real(folder))


def for_session(name: str, capabilities: Sequence[str], project: Path, session: str) -> str:
    """The same identity at each turn, so that its handles and approvals last. None is stored."""
    wanted = {"sub": name, "scope": " ".join(capabilities), "aud": real(project).as_uri()}
    query = """SELECT claims FROM identities WHERE NOT revoked
        AND json_extract(claims, '$.sid') = ? ORDER BY rowid DESC"""
    with transaction() as db:
        known = [json.loads(claims) for (claims,) in db.execute(query, (session,))]
    for claims in known:
        # A run ends with the identity that began it, so one is replaced well before it expires.
        lasts = claims["exp"] - time.time() > SESSION_SECONDS / 2
        if lasts and "parent" not in claims and wanted.items() <= claims.items():
            return jwt.encode(claims, signing_key("identity"), "EdDSA")
    return str(issue(name, capabilities, project, session, SESSION_SECONDS)["access_token"])


def again(id: str) -> str:
    """The token that was issued with this id, for work that its agent left behind."""
    with transaction() as db:
        row = db.execute("SELECT claims FROM identities WHERE id = ?", (id,)).fetchone()
    if not row:
        raise _invalid("has been revoked", "revoked")
    return jwt.encode(json.loads(row[0]), signing_key("identity"), "EdDSA")


def exchange(request: Mapping[str, str], actor: str, seconds: float) -> dict[str, Any]:
    """RFC 8693, with the `resource` of RFC 8707. `actor` names the agent that gets the token."""
    if (request.get("grant_type"), request.get("subject_token_type")) != (EXCHANGE, JWT):
        raise InputError(
            "carl.identity.invalid_request", "That is not the exchange of a JWT.", "See RFC 8693."
        )
    parent = verify(request["subject_token"])
    assert parent.project and parent.expires
    if parent.parent:
        raise Refused(
            "carl.identity.invalid_request",
            f"{parent.name} is itself a delegate, and a delegate can't delegate.",
            "Ask the agent that made it.",
        )
    scope = expand(request["scope"].split())
    # A child never has DELEGATE and its parent does, so what passes here is strictly narrower.
    if beyond := [name for name in scope if name == DELEGATE or not parent.can(name)]:
        raise Refused(
            "carl.identity.invalid_scope",
            f"{parent.name} can't hand on {', '.join(beyond[:5])}.",
            f"Ask for some of its own operations, and not for {DELEGATE}.",
        )
    folder = real(_folder(request.get("resource") or parent.project.as_uri()))
    if not (folder.is_relative_to(parent.project) and folder.is_dir()):
        raise Refused(
            "carl.identity.invalid_target",
            f"{folder} is not a folder within {parent.project}.",
            "A delegate is bound to its parent's folder, or to one inside it.",
        )
    claims = {
        "sub": parent.name,
        "act": {"sub": checked(actor)},
        "sid": parent.session,
        "scope": " ".join(scope),
        "aud": folder.as_uri(),
        "parent": parent.id,
    }
    return _sign(claims, min(time.time() + seconds, parent.expires))


def expand(patterns: Sequence[str]) -> list[str]:
    """The operations that these name."""
    for pattern in patterns or [""]:
        if not matching(OPERATIONS, pattern):
            close = nearest(pattern.replace(" ", "."), OPERATIONS, cutoff=0)
            raise InputError(
                "carl.identity.invalid_scope",
                f"'{pattern}' names no operation.",
                f"Give a name such as {close}, or a pattern such as 'data.*'.",
            )
    return sorted({name for pattern in patterns for name in matching(OPERATIONS, pattern)})


def checked(name: str) -> str:
    if not NAME.fullmatch(name):
        raise InputError(
            "carl.usage.invalid",
            f"'{excerpt(name, 80)}' can't be the name of an agent or a session.",
            "Use up to 64 letters, digits, dots, dashes and underscores.",
        )
    return name


def _sign(claims: dict[str, Any], expires: float) -> dict[str, Any]:
    now = int(time.time())
    claims = {"iss": ISSUER, "jti": new_id(), "iat": now, "exp": round(expires), **claims}
    token = jwt.encode(claims, signing_key("identity"), "EdDSA")
    with transaction() as db:
        db.execute("INSERT INTO identities VALUES (?, ?, 0)", (claims["jti"], json.dumps(claims)))
    return {
        "access_token": token,
        "issued_token_type": JWT,
        "token_type": "N_A",
        "expires_in": claims["exp"] - now,
        "scope": claims["scope"],
        **describe(principal_of(claims)),
    }


def verify(token: str) -> Principal:
    """Whose it is. The gate checks its audience, against the folder in which it is used."""
    claims = _claims(token)
    if claims["aud"].startswith("http"):
        raise _invalid(f"is good only at {claims['aud']}", "invalid_target")
    principal = principal_of(claims)
    if ended(principal) == "revoked":
        raise _invalid("has been revoked", "revoked")
    return principal


def _claims(token: str) -> dict[str, Any]:
    if not key_file("identity").exists():
        raise _invalid("was not issued here")
    try:
        return jwt.decode(
            token,
            signing_key("identity").public_key(),
            ["EdDSA"],
            {"verify_aud": False, "require": ["exp", "jti", "sub", "aud"]},
            issuer=ISSUER,
        )
    except jwt.ExpiredSignatureError as error:
        raise _invalid("has expired", "expired") from error
    except (jwt.InvalidTokenError, UnicodeError) as error:
        raise _invalid(
            "was not issued here, or has been changed" if token else "is empty"
        ) from error


def narrowest(tokens: Sequence[str]) -> Principal:
    """A process may carry an agent's token and its delegate's. Then it is the delegate."""
    *others, last = sorted(map(verify, set(tokens)), key=lambda each: each.parent is not None)
    if any(other.id != last.parent for other in others):
        raise _invalid("is not that of the agent that started this process")
    return last


def ended(principal: Principal) -> Literal["expired", "revoked"] | None:
    """A token that the database doesn't know is revoked, so that losing it revives none."""
    line = {principal.id, principal.parent} - {None}
    with transaction() as db:
        query = "SELECT count(*) FROM identities WHERE id IN (?, ?) AND NOT revoked"
        if db.execute(query, (principal.id, principal.parent)).fetchone()[0] < len(line):
            return "revoked"
    return "expired" if time.time() >= (principal.expires or 0) else None


def describe(principal: Principal) -> dict[str, Any]:
    return {
        "id": principal.id,
        "kind": principal.kind,
        "name": principal.name,
        "capabilities": list(principal.capabilities),
        "project": principal.project and str(principal.project),
        "session": principal.session,
        "parent": principal.parent,
        "expires": principal.expires,
    }


def principal_of(claims: Mapping[str, Any]) -> Principal:
    # A delegate's name begins with its parent's, so it can't pose as another agent in a policy.
    name = claims["sub"] + (f"/{claims['act']['sub']}" if "act" in claims else "")
    return Principal(
        "agent",
        name,
        tuple(claims["scope"].split()),
        _folder(claims["aud"]),
        claims["sid"],
        claims["jti"],
        claims.get("parent"),
        claims["exp"],
    )


def _folder(resource: str) -> Path:
    parts = urlparse(resource)
    if parts.scheme != "file" or parts.netloc or parts.query or parts.fragment:
        raise Refused(
            "carl.identity.invalid_target", f"{resource} is not a folder.", "Give a file: URI."
        )
    return Path(url2pathname(parts.path))


def _invalid(fault: str, code: str = "invalid") -> Refused:
    return Refused(
        f"carl.identity.{code}",
        f"{IN_THE_VARIABLE} {fault}.",
        "The person can make a new one with `carl identity issue NAME`, in a shell that has none.",
    )
