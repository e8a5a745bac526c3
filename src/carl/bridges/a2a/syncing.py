"""Cards at a camp. `publish` is the one way there, and passes the coherence gate."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from carl.bridges.a2a import cards, keeping
from carl.bridges.a2a.cards import Card
from carl.camp import session as sessions
from carl.camp.session import Session
from carl.runtime.operation import Context, Use
from carl.runtime.watching.presence import recent
from carl_core import presence
from carl_core.errors import CarlError, InputError, Interrupted, Refused
from carl_core.hashing import hash_value
from carl_core.redaction import excerpt
from carl_core.steps import Step

Result = dict[str, Any]
MINIMUM = 0.5
_LISTED = ("hash", "name", "url", "version", "description", "member")


def signed_in(org: str | None, *, needed: bool = False) -> Session | None:
    session = sessions.require() if org is not None or needed else sessions.current()
    if session and org not in (None, session.org):
        message = f"You are signed in to {session.org}, not to {excerpt(str(org), 80)}."
        hint = "Sign in with that org's token: `carl camp login URL`."
        raise InputError("carl.camp.wrong_org", message, hint)
    return session


def publishing(session: Session) -> Iterator[Use]:
    yield from (session.use(), Use("publish", host=sessions.host_of(session.url)))


def check_minimum(context: Context, minimum: float) -> None:
    if not 0 <= minimum <= 1:
        raise InputError("carl.usage.invalid", "--min-coherence is from 0 to 1.", "Try 0.5.")
    if context.principal.is_agent and minimum < MINIMUM:
        message = f"An agent can't set --min-coherence under {MINIMUM}."
        raise Refused("carl.gate.capability", message, "Ask the person to publish it.")


def coherence(context: Context, minimum: float) -> Result:
    steps = recent(context.principal.session)
    found = presence.read(steps, probe=_successes)
    source = "success_rate" if found.source == "probe" else found.source
    reading = {"kuramoto_r": found.r, "source": source, "samples": found.samples}
    reading |= {"has_data": found.r is not None, "constant": found.constant, "minimum": minimum}
    try:
        presence.CoherenceGate[None](lambda _: steps, minimum, probe=_successes)(None)
    except Refused as refusal:
        refusal.context = {"coherence": reading}
        refusal.message = f"Nothing was published, and the card is kept here. {refusal.message}"
        refusal.hint = f"{refusal.hint} The person can pass a lower --min-coherence."
        raise
    if found.r is None:
        message = "There are no steps to measure coherence on, so the gate shows nothing."
        context.warn_of(CarlError(presence.NO_DATA, message))
    elif found.constant:
        message = f"R was {found.r:.2f} at each of {found.samples} steps, so it shows little."
        context.warn_of(CarlError(presence.CONSTANT, message))
    return reading


def _successes(steps: Sequence[Step]) -> list[float]:
    """Asking for leave to publish is no failure, or it would undo the leave."""
    asked = "carl.approval.required"
    return presence.successes([it for it in steps if (it.error or {}).get("code") != asked])


def publish(context: Context, session: Session, chosen: Sequence[Card], minimum: float) -> Result:
    """What the camp didn't get stays due, for this account alone."""
    from carl.camp.client import Client

    # A value may have become a stored secret since the card was registered.
    due = [cards.checked(each.document) for each in chosen]
    reading, sent, problem = coherence(context, minimum), [], None
    for card in due:
        keeping.note_due(session.account, card.hash)
    with Client(session, poll=context.poll) as camp:
        for card in due:
            try:
                answer = _answer(camp, "PUT", f"/{card.hash}", json=card.document)
                if answer.get("hash") != card.hash:
                    raise camp.not_a_camp("no receipt for the card")
            except Interrupted:
                raise
            except CarlError as error:
                problem = _explained(context, session, card, error)
                break
            keeping.note_sent(session.account, card.hash)
            sent.append(card.summary() | {"new": answer.get("new") is True})
    pending = [hash for hash, at in keeping.syncs(session.account).items() if not at]
    told = {"published": sent, "pending": pending, "problem": problem, "coherence": reading}
    return {"camp": session.url, "org": session.org, **told}


def _explained(context: Context, session: Session, card: Card, error: CarlError) -> Result:
    then = "The card is kept here, and `carl agent publish` sends it later."
    if error.code.startswith("carl.a2a."):
        # The camp's no to this very card, which would hold up those after it for ever.
        keeping.note_refused(session.account, card.hash)
        then = "The card is kept here."
    context.warn_of(CarlError(error.code, error.message, f"{error.hint or ''} {then}".strip()))
    return error.to_dict()


def listed(context: Context, session: Session) -> list[Result]:
    from carl.camp.client import Client

    with Client(session, poll=context.poll) as camp:
        found = _answer(camp, "GET", "").get("cards")
        if not (isinstance(found, list) and all(isinstance(each, dict) for each in found)):
            raise camp.not_a_camp("no list of cards")
    return [{key: excerpt(str(it.get(key, "")), 500) for key in _LISTED} for it in found]


def fetch(context: Context, session: Session, prefix: str) -> Result:
    from carl.camp.client import Client

    hash = _whole_hash(context, session, prefix)
    with Client(session, poll=context.poll) as camp:
        document = _answer(camp, "GET", f"/{hash}")
    if hash_value(document) != hash:
        message = f"What the camp gave as {hash[:12]} doesn't have that hash."
        raise Refused("carl.a2a.damaged", message, "Tell the camp's admin.")
    return document


def withdraw(context: Context, session: Session, prefix: str) -> str:
    from carl.camp.client import Client

    hash = _whole_hash(context, session, prefix)
    with Client(session, poll=context.poll) as camp:
        if _answer(camp, "DELETE", f"/{hash}").get("hash") != hash:
            raise camp.not_a_camp("no receipt for the card")
    keeping.note_withdrawn(session.account, hash)
    return hash


def _whole_hash(context: Context, session: Session, prefix: str) -> str:
    if len(prefix) < keeping.SHORTEST_PREFIX:
        message = f"Give at least {keeping.SHORTEST_PREFIX} characters of the hash, after `camp:`."
        raise InputError("carl.usage.invalid", message, "See `carl agent list`.")
    if re.fullmatch(cards.HASH, prefix):
        # It may be older than any that is listed.
        return prefix
    hashes = [it["hash"] for it in listed(context, session) if it["hash"].startswith(prefix)]
    if len(hashes) != 1 or not re.fullmatch(cards.HASH, hashes[0]):
        code, fault = ("ambiguous", "more than one") if hashes else ("not_found", "no")
        message = f"{session.org} has {fault} card whose hash begins '{excerpt(prefix, 64)}'."
        raise InputError(f"carl.a2a.{code}", message, "See `carl agent list`.")
    return str(hashes[0])


def _answer(camp: Any, method: str, path: str, **how: Any) -> Result:
    try:
        answer = camp.answer_of(camp.send(method, cards.ROUTE + path, **how))
    except InputError as error:
        if error.code != "carl.camp.not_found":
            raise
        message = f"The camp at {camp.url} is too old to keep cards."
        hint = "Its admin can upgrade CARL there, and start it again."
        raise CarlError("carl.camp.too_old", message, hint) from error
    if not isinstance(answer, dict):
        raise camp.not_a_camp("something else than an object")
    return answer
