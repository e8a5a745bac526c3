"""`carl camp login`, `logout`, `account` and `credits`."""

import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from carl.camp import session as sessions
from carl.camp.client import TOKEN, UNAUTHENTICATED, Client, Connection
from carl.camp.session import Session
from carl.runtime.operation import About, Context, Event, Use, operation
from carl_core import redaction
from carl_core.errors import CarlError, InputError, as_carl_error
from carl_core.files import locked
from carl_core.retry import Transient

Result = dict[str, Any]
TOKEN_VARIABLE = "CARL_CAMP_TOKEN"


def at_the_camp(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    yield sessions.require().use()


def _login_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    redaction.remember(arguments["token"] or "")
    yield from (Use("govern"), Use("network", host=sessions.host_of(_address(arguments["url"]))))


@operation(_login_effects, stops_safely=True)
def login(
    context: Context,
    url: Annotated[str | None, About("The camp's address.", positional=True)] = None,
    token: Annotated[
        str | None,
        About(f"In place of the browser. `-` reads stdin; or set {TOKEN_VARIABLE}.", piped=True),
    ] = None,
    ca: Annotated[str | None, About("A certificate to trust for it.", metavar="FILE")] = None,
    no_browser: Annotated[bool, About("Print the page's address, and don't open it.")] = False,
) -> Result:
    from carl.camp import browser
    from carl.camp.entitlements import cache
    from carl.camp.forwarding import outbox

    url, before = _address(url), _earlier(context)
    trusted = _read_certificate(context.cwd / Path(ca).expanduser()) if ca else None
    trusted = trusted or (before.ca if before and before.url == url else None)
    token, verifier = os.environ.get(TOKEN_VARIABLE) or None if token is None else token, ""
    with Connection(url, trusted) as camp:
        if (first := camp.exchange("GET", "/api/health")).status_code == 401:
            hint = "Give only its scheme, host and port."
            raise InputError("carl.usage.invalid", f"{url} isn't a camp's own address.", hint)
        health = camp.answer_of(first)
        if not (isinstance(health, dict) and health.get("service") == "carl-camp"):
            raise camp.not_a_camp("another service's health")
        if token is None:
            token, verifier = browser.obtain_code(context, url, open_it=not no_browser)
        given = camp.answer_of(
            camp.exchange("POST", TOKEN, _token(token), json={"verifier": verifier})
        )
    who = given["member"]
    names = (given["issuer"], who["org_id"], who["org"], who["id"], who["name"])
    made = Session(url, *names, time.time(), given["access_token"], given["refresh_token"], trusted)
    sessions.file().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with locked(sessions.file().parent):
        cache.drop()
        made.save()
    outbox.note_fault(made.account, None)
    _fetch_entitlements(context, made)
    if before:
        _end(context, before)
    return {"url": url, **who}


@operation({"govern"})
def logout(context: Context) -> Result:
    from carl.camp.entitlements import cache

    found = _earlier(context)
    if sessions.file().parent.exists():
        with locked(sessions.file().parent):
            cache.drop()
            sessions.file().unlink(missing_ok=True)
    return {"url": found and found.url, "ended": bool(found and _end(context, found))}


@operation(at_the_camp)
def account(context: Context) -> Result:
    with Client(poll=context.poll) as camp:
        return {"url": camp.url, **camp.get("/api/account")}


@operation(at_the_camp)
def show_credits(
    context: Context, limit: Annotated[int, About("How many changes.", metavar="N")] = 20
) -> Result:
    if not 1 <= limit <= 1000:
        raise InputError("carl.usage.invalid", "--limit is from 1 to 1000.", "Try 20.")
    with Client(poll=context.poll) as camp:
        return {**camp.get("/api/credits", limit=limit)}


def _fetch_entitlements(context: Context, session: Session) -> None:
    """The login stands without them: `carl camp repin` needs it."""
    from carl.camp.entitlements import pins, refreshing

    try:
        is_first = not pins.pinned(session.url)
        key = refreshing.refresh(session).key
    except (CarlError, OSError) as error:
        context.warn_of(as_carl_error(error))
    else:
        if is_first:
            context.emit(Event("info", f"Pinned the camp's key, {key.id}."))


def _address(url: str | None) -> str:
    if url is not None:
        return sessions.checked_url(url)
    if earlier := sessions.current():
        return earlier.url
    hint = "Run `carl camp login https://HOST:PORT`. Your team's admin knows it."
    raise InputError("carl.usage.invalid", "There is no default camp.", hint)


def _earlier(context: Context) -> Session | None:
    try:
        return sessions.current()
    except CarlError as error:
        if error.code == "carl.format.too_new":
            raise
        context.warn_of(CarlError(error.code, error.message, "It is dropped."))
        return None


def _token(given: str) -> str:
    if not re.fullmatch(r"carl_camp_[A-Za-z0-9_-]{43}", token := given.strip()):
        hint = "It starts with carl_camp_, and comes from `carl camp admin member`."
        raise InputError("carl.usage.invalid", "That isn't a camp's token.", hint)
    return token


def _read_certificate(file: Path) -> str:
    """Only its certificates are kept: such a file may hold the private key too."""
    if not file.is_file():
        raise InputError("carl.usage.invalid", f"There is no file {file}.", "Check --ca.")
    with file.open("rb") as opened:
        text = opened.read(1 << 20).decode("ascii", errors="ignore")
    if found := re.findall(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----", text):
        return "\n".join(found)
    raise InputError("carl.usage.invalid", f"{file} holds no certificate.", "Give it in PEM.")


def _end(context: Context, session: Session) -> bool:
    try:
        with Connection(session.url, session.ca, timeout=5) as camp:
            camp.answer_of(camp.exchange("POST", "/api/auth/logout", session.refresh_token))
    except CarlError as error:
        if isinstance(error, Transient) or error.code != UNAUTHENTICATED:
            hint = "Its tokens are gone from this machine, and lapse there within 30 days."
            context.warn_of(CarlError(error.code, error.message, hint))
            return False
    return True
