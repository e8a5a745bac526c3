"""Signing in: with a member's token, or in a browser as in RFC 8252, with PKCE."""

import hmac
from html import escape
from typing import Annotated, Any
from urllib.parse import parse_qs, urlencode

from fastapi import APIRouter, Body, Depends, Query, Request
from fastapi.responses import HTMLResponse, RedirectResponse, Response

from carl.bridges.camp import store, tokens
from carl.bridges.camp.answers import UNAUTHENTICATED
from carl.bridges.camp.guard import AUTHORIZE, LOGOUT, TOKEN, Bearer, Caller, ThisCamp
from carl.camp.browser import CALLBACK, PAGE_HEADERS, challenge_of, page
from carl_core.errors import Refused
from carl_core.steps import new_id

router = APIRouter()
Random = Annotated[str, Query(pattern=r"^[A-Za-z0-9_-]{22,128}$")]
# Only a port is taken, so a code can't be sent anywhere but to the browser's own machine.
Port = Annotated[int, Query(ge=1024, le=65535)]


@router.get(AUTHORIZE)
def ask(camp: ThisCamp, caller: Caller, port: Port, state: Random, challenge: Random) -> Response:
    with camp.transaction() as db:
        form = tokens.issue(db, "form", caller.id, new_id(), f"{port} {state} {challenge}")
    body = f"""<p>Sign in the terminal on this computer as <b>{escape(caller.name)}</b>
        of <b>{escape(caller.org)}</b>?</p>
        <p>Go on only if you have just run <code>carl camp login</code>.</p>
        <form method="post"><input type="hidden" name="form" value="{form}">
        <button>Sign in</button></form>"""
    return HTMLResponse(page("Sign in to the camp", body), headers=PAGE_HEADERS)


async def _form(request: Request) -> str:
    fields = parse_qs((await request.body()).decode(errors="replace"))
    return fields.get("form", [""])[0]


@router.post(AUTHORIZE)
def confirm(camp: ThisCamp, caller: Caller, form: Annotated[str, Depends(_form)]) -> Response:
    with camp.transaction() as db:
        asked = tokens.holder(db, form, "form")
        if not (asked and asked.bound_to and asked.member.id == caller.id):
            message = "That page has expired, or wasn't the camp's own."
            raise Refused("carl.camp.stale_form", message, "Run `carl camp login` again.")
        port, state, challenge = asked.bound_to.split()
        tokens.end_session(db, asked.session)
        code = tokens.issue(db, "code", caller.id, new_id(), challenge)
    back = f"http://127.0.0.1:{port}{CALLBACK}?{urlencode({'code': code, 'state': state})}"
    return RedirectResponse(back, 303, PAGE_HEADERS)


@router.post(TOKEN)
def exchange(
    camp: ThisCamp, bearer: Bearer, verifier: Annotated[str, Body(embed=True, max_length=128)] = ""
) -> dict[str, Any]:
    member, session, more = bearer.member, bearer.session, {}
    if bearer.kind == "code":
        _redeem(camp, bearer, verifier)
    with camp.transaction() as db:
        if bearer.kind == "refresh":
            tokens.prolong(db, session)
        else:
            more["refresh_token"] = tokens.issue(db, "refresh", member.id, session := new_id())
        access = tokens.issue(db, "access", member.id, session)
        return more | {"access_token": access, "issuer": store.issuer(db), "member": vars(member)}


def _redeem(camp: store.Camp, code: tokens.Holder, verifier: str) -> None:
    """It is used up even by a wrong try."""
    with camp.transaction() as db:
        was_unused = tokens.end_session(db, code.session)
    if not (was_unused and hmac.compare_digest(challenge_of(verifier), code.bound_to or "")):
        message = "That code is for another login."
        raise Refused(UNAUTHENTICATED, message, "Run `carl camp login` again.")


@router.post(LOGOUT)
def logout(camp: ThisCamp, bearer: Bearer) -> dict[str, Any]:
    with camp.transaction() as db:
        return {"ended": tokens.end_session(db, bearer.session)}
