"""`carl queue`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from sqlite3 import Connection
from typing import Annotated, Any

from carl.autonomy import caps, desk, ending, leases, notes, showing
from carl.autonomy.notes import STATES, Note
from carl.autonomy.showing import Shown
from carl.autonomy.waiting import PROPOSAL, for_leave
from carl.runtime import gate
from carl.runtime.access import approvals
from carl.runtime.access.places import project_of
from carl.runtime.database import transaction
from carl.runtime.operation import About, Context, operation
from carl_core.errors import InputError, Refused
from carl_core.redaction import mask, mask_all
from carl_core.steps import new_id

LONGEST = 64 * 1024
LOG_LINES = 200

Reference = Annotated[str, About("A note's id, a unique prefix, or `last`.", positional=True)]
Budget = Annotated[str | None, About("The most that it may cost.", metavar="DOLLARS")]
Minutes = Annotated[float | None, About("The longest that it is worked on.", metavar="N")]
Comment = Annotated[str | None, About("Whoever asked is told this.", metavar="TEXT")]


@operation({"write"})
def add(
    context: Context,
    text: Annotated[
        str, About("Prose, or /commands. `-` reads stdin.", positional=True, piped=True)
    ],
    priority: Annotated[int, About("The highest comes first.", metavar="N")] = 0,
    max_budget_usd: Budget = None,
    max_minutes: Minutes = None,
    ask_first: Annotated[bool, About("For prose: ask before training or running code.")] = False,
) -> Shown:
    _check_text(text, "note", "Say what is to be done.")
    if abs(priority) > 10**9:
        raise _invalid("--priority is at most a billion, either way.", "Try 1.")
    note = _new(context, text)
    note.priority, note.ask_first = priority, ask_first
    caps.apply(context, note, max_budget_usd, max_minutes)
    if context.call_id:
        note.id = notes.id_for(note.identity, context.call_id, text)
    with transaction() as db:
        if not (earlier := notes.select(db, "id = ?", note.id)):
            notes.insert(db, note)
    return showing.queued(context, earlier[0] if earlier else note)


@operation({"write"})
def hold(
    context: Context,
    text: Annotated[str, About("Prose, or /commands.", positional=True)],
    why: Annotated[str, About("For whoever is to approve it.", metavar="TEXT")],
    evidence: Annotated[Any, About("What it rests on, as an object.", metavar="JSON")] = None,
    since: Annotated[float, About("The Unix time of the oldest evidence.", metavar="TIME")] = 0,
) -> Shown | None:
    """None if a note with that text is open, or was dealt with after `since`."""
    _check_text(text, "note", "Say what is to be done.")
    note = _new(context, text)
    note.proposal = {"why": mask(why), "evidence": mask_all(evidence)}
    leases.wait(note, for_leave(mask(why)).described)
    alike = """project = ? AND json_extract(record, '$.content') = ?
        AND (status IN ('queued', 'processing', 'waiting') OR updated > ?) LIMIT 1"""
    with transaction() as db:
        if notes.select(db, alike, note.project, note.content, since):
            return None
        notes.insert(db, note)
    return showing.shown(context, note)


def _new(context: Context, text: str) -> Note:
    who, key = context.principal, _key(context)
    note = Note(new_id(), key, mask(text), time.time(), who.label, who.id, str(context.cwd))
    note.max_budget_usd, note.max_minutes = caps.by_default(context)
    return note


@operation({"read"}, looks_at_record=True)
def list_notes(
    context: Context,
    everything: Annotated[bool, About("Include archived notes.", flag="--all")] = False,
    status: Annotated[
        str | None, About(f"Only one of: {', '.join(STATES)}.", metavar="STATE")
    ] = None,
    since: Annotated[
        float | None, About("Only those changed after this Unix time.", metavar="TIME")
    ] = None,
    limit: Annotated[int | None, About("At most this many.", metavar="N")] = None,
) -> list[Shown]:
    if status not in (None, *STATES):
        raise _invalid(f"There is no state '{status}'.", f"Choose from {', '.join(STATES)}.")
    if limit is not None and not 0 < limit < 2**31:
        raise _invalid("--limit must be at least 1.", "Try --limit 20.")
    tests = {"project = ?": _key(context), "status = ?": status, "updated > ?": since}
    tests["status != ?"] = None if everything or status else "archived"
    given = {test: value for test, value in tests.items() if value is not None}
    order = "status != 'queued', " * (not status) + "priority DESC, number"
    with transaction() as db:
        where = f"{' AND '.join(given)} ORDER BY {order} LIMIT ?"
        found = notes.select(db, where, *given.values(), limit or -1)
    return [showing.shown(context, each) for each in found]


@operation({"read"}, looks_at_record=True)
def show(
    context: Context,
    note: Reference = "last",
    log: Annotated[bool, About(f"Also the last {LOG_LINES} things that it did.")] = False,
) -> Shown:
    with transaction() as db:
        found = notes.find(db, _key(context), note)
    if not showing.may_read(context, found):
        return showing.shown(context, found) | {"work": None, "log": []}
    work = desk.work_of(found)
    said = [each for each in desk.events(found)[0] if each.message]
    return showing.shown(context, found) | {
        "cost_usd": work.get("cost_usd", found.cost_usd),
        "work": work.get("shown"),
        "log": [*map(asdict, said[-(LOG_LINES if log else 1) :])],
    }


@operation({"read"}, looks_at_record=True)
def status(context: Context) -> dict[str, int]:
    with transaction() as db:
        return notes.counts(db, _key(context))


@operation({"write"})
def cancel(context: Context, note: Reference) -> Shown:
    with _changing(context, note, "cancels") as found:
        waited, was = found.waiting, found.status
        found.move_to("archived")
        found.result = None if waited else found.result
    if waited and waited["on"] == "request":
        # Left open, it could be approved later, when nobody expects it to run.
        approvals.withdraw(waited["id"])
    if was in ("processing", "waiting"):
        ending.close(found)
    return showing.shown(context, found)


@operation({"write"})
def retry(
    context: Context, note: Reference, max_budget_usd: Budget = None, max_minutes: Minutes = None
) -> Shown:
    """It goes on from where it stopped, with its caps anew."""
    usual = caps.by_default(context)
    with _changing(context, note, "retries") as found:
        stalled = found.wakes_on in ("outage", "setup")
        if found.status not in ("failed", "archived") and not stalled:
            raise _wrong_state(found, "retried", "Only one that failed or was cancelled can be.")
        if (found.result or {}).get("complete"):
            raise _wrong_state(found, "retried", "Its work is done. Add a new note to do it again.")
        caps.apply(context, found, max_budget_usd, max_minutes, usual)
        found.move_to("queued")
        found.result, found.failures, found.seconds, found.tries = None, 0, 0, found.tries + 1
    for id, reply in () if context.principal.is_agent else found.replies.items():
        if not reply["approved"]:
            # So that it asks again.
            approvals.withdraw(id)
    return showing.queued(context, found)


@operation({"write"})
def clear(
    context: Context,
    everything: Annotated[
        bool, About("Also cancel those that haven't ended.", flag="--all")
    ] = False,
) -> dict[str, int]:
    key = _key(context)
    with transaction() as db:
        begun = notes.select(db, "project = ? AND status IN ('processing', 'waiting')", key)
        query = """UPDATE notes SET status = 'archived', updated = ?
            WHERE project = ? AND (status IN ('done', 'failed') OR ? AND status = 'queued')"""
        count = db.execute(query, (time.time(), key, everything)).rowcount
    cancelled = [cancel.function(context, each.id) for each in begun if everything]
    return {"archived": count + len(cancelled)}


@operation({"approve"})
def approve(context: Context, note: Reference, comment: Comment = None) -> Shown:
    return _reply(context, note, "approval", {"approved": True, "text": comment})


@operation({"approve"})
def reject(context: Context, note: Reference, comment: Comment = None) -> Shown:
    return _reply(context, note, "approval", {"approved": False, "text": comment})


@operation({"approve"})
def answer(
    context: Context,
    note: Reference,
    text: Annotated[str, About("Your answer. `-` reads stdin.", positional=True, piped=True)],
) -> Shown:
    _check_text(text, "answer", "Say what you want; or `carl queue cancel` drops the note.")
    return _reply(context, note, "answer", {"approved": True, "text": text})


@operation({"write"})
def reply(
    context: Context, note: Reference, text: Annotated[str, About("The answer.", positional=True)]
) -> Shown:
    """A task's question is for whoever sent it. An answer is only text, and grants nothing."""
    _check_text(text, "answer", "Say what you want, or cancel the task.")
    with transaction() as db:
        is_task = notes.is_task(db, asking := notes.find(db, _key(context), note))
    with _changing(context, asking.id, "answers") as found:
        if not is_task and context.principal.is_agent:
            message = "That note didn't come over A2A, so its questions are for the person."
            raise Refused("carl.queue.not_yours", message, "They can use `carl queue answer`.")
        if not (found.waiting and found.wakes_on == "answer"):
            raise _wrong_state(found, "answered", "It asks no question. Only the person approves.")
        said = {"approved": True, "text": mask(text), "tries": found.tries}
        found.replies[found.waiting["id"]] = said
        found.move_to("queued")
        found.result = None
    return showing.queued(context, found)


def _reply(context: Context, reference: str, kind: str, reply: dict[str, Any]) -> Shown:
    with transaction() as db:
        note = _asking(db, _key(context), reference)
    if not (waited := note.waiting) or waited["for"] != kind:
        wanted = f"given an {kind}" if reply["approved"] else "rejected"
        raise _wrong_state(note, wanted, ending.what_to_do(note) or "See `carl queue list`.")
    person = Context(context.cwd, context.emit, tokens=context.tokens)
    if waited["on"] == "request":
        approvals.renew(waited["id"])
        name = "approval.approve" if reply["approved"] else "approval.reject"
        gate.run(name, {"request": waited["id"], "comment": reply["text"]}, person)
    elif waited["on"] == "trust" and reply["approved"]:
        gate.run("trust.acknowledge", {}, person)
    elif waited["id"] == PROPOSAL and not reply["approved"]:
        return dict(cancel.function(context, note.id))
    with _changing(context, note.id, "answers") as note:
        # A heartbeat may have seen the answer already.
        if note.waiting == waited:
            text = reply["text"] and mask(reply["text"])
            note.replies[waited["id"]] = reply | {"text": text, "tries": note.tries}
            note.move_to("queued")
            note.result = None
    return showing.queued(context, note)


def _asking(db: Connection, key: str, reference: str) -> Note:
    """Here `last` is the one that asks, since another may have been left after it."""
    where = "project = ? AND wakes_on IN ('request', 'trust', 'confirmation', 'answer')"
    asking = notes.select(db, where, key) if reference == "last" else []
    asking = [each for each in asking if not each.proposal] or asking
    if len(asking) > 1:
        message = "Several notes are waiting, so `last` may be one that you haven't read."
        raise InputError("carl.queue.ambiguous", message, "Give an id from `carl queue list`.")
    return asking[0] if asking else notes.find(db, key, reference)


@contextmanager
def _changing(context: Context, reference: str, verb: str) -> Iterator[Note]:
    key = _key(context)
    with transaction() as db:
        note = notes.find(db, key, reference)
        if context.principal.is_agent and note.identity != context.principal.id:
            message = f"An agent {verb} only its own notes."
            raise Refused("carl.queue.not_yours", message, "Ask the person.")
        yield note
        notes.save(db, note)


def _check_text(text: str, what: str, hint: str) -> None:
    if not text.strip():
        raise _invalid(f"The {what} is empty.", hint)
    if len(text.encode()) > LONGEST:
        raise _invalid(f"One {what} is at most 64 KiB.", "Name a file in it instead.")


def _wrong_state(note: Note, wanted: str, hint: str) -> InputError:
    state = f"waiting for its {note.waiting['for']}" if note.waiting else note.status
    message = f"Note {note.id[:8]} is {state}, so it can't be {wanted}."
    return InputError("carl.queue.wrong_state", message, hint)


def _key(context: Context) -> str:
    return project_of(context).as_uri()


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)
