"""What a server was asked and what it answered, kept only with consent."""

import json
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from carl.genome import outcomes
from carl.runtime import consent, deployments
from carl.runtime.database import transaction
from carl.runtime.operation import Context
from carl_core.errors import InputError, Refused
from carl_core.redaction import MASK, excerpt, mask, mask_all

FLAG = "traffic"
GOOD = 0.75
"""The lowest score of an answer that is trained on."""
LONGEST = 256 << 10
"""Bytes. A longer exchange is kept without its text, so that it can still be rated."""
MOST_EXCHANGES, MOST_BYTES = 10_000, 64 << 20
"""For the rated and the unrated each, so that a busy day doesn't push out a month's feedback."""


@dataclass(frozen=True)
class Exchange:
    id: str
    base: str
    artifact: str | None
    """The adapter's whole id. None if the base answered."""
    messages: Sequence[Mapping[str, Any]]
    completion: str | Mapping[str, Any]
    """The reply's text; or the whole message, if it calls tools."""
    finish_reason: str | None
    recall: str | None = None
    tools: Any = None


def is_kept() -> bool:
    return consent.given(FLAG)


@contextmanager
def erasing() -> Iterator[sqlite3.Connection]:
    """Or text that is deleted would stay in the file's free pages."""
    with transaction() as db:
        db.execute("PRAGMA secure_delete = ON")
        yield db


def keep(context: Context, exchange: Exchange) -> bool:
    if not is_kept():
        return False
    reply = exchange.completion
    reply = {"content": reply} if isinstance(reply, str) else dict(reply)
    parts = {"messages": exchange.messages, "reply": reply, "tools": exchange.tools}
    said = json.dumps(mask_all(parts), ensure_ascii=False).encode(errors="replace")
    said = said if len(said) <= LONGEST else b""
    row = (exchange.id, time.time(), exchange.base, exchange.artifact, exchange.recall)
    with erasing() as db:
        db.execute(
            "INSERT OR IGNORE INTO traffic (id, time, base, artifact, recall, finish_reason,"
            " bytes, said) VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (*row, exchange.finish_reason, len(said), said.decode() or None),
        )
        _trim(db, unrated=True, spare=exchange.id)
    return True


def _trim(db: sqlite3.Connection, *, unrated: bool, spare: str) -> None:
    which = f"FROM traffic WHERE (rated IS NULL) = {int(unrated)}"
    count, size = db.execute(f"SELECT count(*), total(bytes) {which}").fetchone()
    while count > MOST_EXCHANGES or size > MOST_BYTES:
        oldest = f"SELECT number {which} AND id != ? ORDER BY number LIMIT 1"
        query = f"DELETE FROM traffic WHERE number = ({oldest}) RETURNING bytes"
        if not (gone := db.execute(query, (spare,)).fetchall()):
            return
        count, size = count - 1, size - gone[0][0]


def give_feedback(
    context: Context, id: str, score: float, correction: str | None = None
) -> dict[str, Any]:
    """It replaces earlier feedback. `id` is whole, so that a client can't hit another's answer."""
    if not is_kept():
        raise Refused(
            "carl.consent.required",
            "Feedback needs consent to traffic, which is off.",
            "The person can give it: `carl consent set traffic on`.",
        )
    outcomes.check_score(score)
    better = None if correction is None else mask(correction.strip()).encode(errors="replace")
    if better is not None and not 0 < len(better) <= LONGEST:
        message = f"A correction is the right answer, of up to {LONGEST >> 10} KiB."
        raise InputError("carl.usage.invalid", message, "Give the whole answer, or none.")
    id, correction = id.encode(errors="replace").decode(), better.decode() if better else None
    with erasing() as db:
        query = "SELECT artifact, recall, finish_reason, said FROM traffic WHERE id = ?"
        if not (found := db.execute(query, (id,)).fetchone()):
            raise not_found(id)
        artifact, recall, finish_reason, said = found
        why_not = _why_not_good(artifact, finish_reason, said, score, correction)
        size = len((said or "").encode()) + len(better or b"")
        db.execute(
            "UPDATE traffic SET score = ?, correction = ?, is_good = ?, bytes = ?, rated = CASE"
            " WHEN score = ? AND correction IS ? THEN rated ELSE ? END WHERE id = ?",
            (score, correction, not why_not, size, score, correction, time.time(), id),
        )
        _trim(db, unrated=False, spare=id)
    if artifact:
        actor = context.principal.label
        outcomes.record(artifact, score, key=f"answer:{id}", actor=actor, recall=recall)
    deployments.observe(context, None, id, score)
    told = {"id": id, "artifact": artifact, "score": score, "corrected": bool(correction)}
    return told | {"trains": not why_not, "why_not": why_not}


def _why_not_good(
    artifact: str | None, ending: str | None, said: str | None, score: float, correction: str | None
) -> str | None:
    if not artifact:
        return "the base model answered, and no adapter"
    if not said:
        return "it was too long to keep"
    if not json.loads(said)["messages"]:
        return "it continued raw text, and was no chat"
    if not correction and score < GOOD:
        return f"its score is under {GOOD:g}, and it has no correction"
    if not correction and ending == "length":
        return "the answer was cut off"
    reply = {"content": correction} if correction else json.loads(said)["reply"]
    if not ((reply.get("content") or "").strip() or reply.get("tool_calls")):
        return "the answer is empty"
    return "the answer held a secret" if MASK in json.dumps(reply) else None


def not_found(id: str) -> InputError:
    return InputError(
        "carl.genome.not_found",
        f"No answer with the id '{excerpt(id, 80)}' is kept.",
        "Give the `id` of a response that was served with consent. `carl genome traffic` has them.",
    )
