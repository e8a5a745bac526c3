"""Trajectories, put together from their steps and their sessions, or read from a file."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from carl.agent import sessions
from carl.agent.sessions import OnDamage, Session
from carl.agent.trajectories import closings, shown, unclosed
from carl.agent.trajectories.closings import Closing
from carl.agent.trajectories.trajectory import Decision, Trajectory
from carl.llm.types import Message, ToolCall
from carl_core.errors import CarlError


def recorded(
    project: Path | None, on_damage: OnDamage, since: float | None = None
) -> Iterator[Trajectory]:
    """A project's, or with None all, session by session. A deleted session has none."""
    by_session: dict[str, list[Closing]] = {}
    for closing in closings.kept(project):
        by_session.setdefault(closing.session, []).append(closing)
    chats = {
        record.id: record.updated
        for record in reversed(sessions.listed(None, on_damage))
        if project is None or Path(record.project) == project.resolve()
    }
    for id in [*(id for id in chats if id not in by_session), *by_session]:
        own = by_session.get(id, [])
        if since and max([chats.get(id, 0), *(each.ended for each in own)]) < since:
            continue
        for closing, session in _with_session(id, own, id in chats, on_damage):
            if closing.ended >= (since or 0):
                yield _of_turn(closing, session, on_damage) if session else _of_calls(closing)


def from_file(path: Path) -> list[Trajectory]:
    """What `carl trace export` wrote, in any format, or any data that `carl data check` reads."""
    from carl.agent.trajectories.importing import read

    return read(path)


def _with_session(
    id: str, own: list[Closing], is_chat: bool, on_damage: OnDamage
) -> Iterator[tuple[Closing, Session | None]]:
    yield from ((each, None) for each in own if not each.messages)
    turns = [each for each in own if each.messages]
    if not (turns or is_chat):
        return
    try:
        session = sessions.load(id)
    except CarlError as error:
        if error.code != "carl.session.not_found":
            on_damage(error)
        return
    turns += unclosed.turns_of(session, turns) if is_chat else []
    for each in sorted(turns, key=lambda it: it.messages or ()):
        if each.messages and each.messages[1] <= len(session.transcript):
            yield each, session


def _outline(closing: Closing) -> Trajectory:
    return Trajectory(
        closing.id,
        closing.source,
        str(closing.folder),
        closing.session,
        closing.actor,
        closing.began,
        closing.model,
        succeeded=closing.succeeded,
        failures=tuple(dict.fromkeys(kind for kind, _ in closing.failures)),
    )


def _of_calls(closing: Closing) -> Trajectory:
    steps = closings.steps_named([str(each.step) for each in closing.calls])
    decisions = []
    for made in closing.calls:
        if step := steps.get(str(made.step)):
            call = ToolCall(step.id, step.action, json.dumps(step.input or {}, ensure_ascii=False))
            decisions.append(Decision(None, call, step.action, step.id, step.outcome, made.code))
    return replace(_outline(closing), decisions=tuple(decisions))


def _of_turn(closing: Closing, session: Session, on_damage: OnDamage) -> Trajectory:
    assert closing.messages
    start, end = closing.messages
    messages, history = _plain(session.transcript[start:end]), _plain(session.sent_before(start))
    within = {at - start: _plain(it) for at, it in session.compactions.items() if start < at < end}
    if opening := within.get(1):
        # The window is made to fit after the request is added, and before the first reply.
        history = within.pop(1)[:-1] if opening[-1] == messages[0] else ()
    system, tools = shown.read(session.id, closing.shown, on_damage)
    return replace(
        _outline(closing),
        system=system,
        tools=tools,
        history=history,
        messages=messages,
        decisions=tuple(_decisions(closing, messages, start)),
        compactions=within,
    )


def _decisions(closing: Closing, messages: Sequence[Message], start: int) -> Iterator[Decision]:
    made = {each.at: each for each in closing.calls}
    for at, message in enumerate(messages):
        for answered, call in enumerate(message.calls, start + at + 1):
            if it := made.get(answered):
                yield Decision(at, call, it.operation, it.step, cast("Any", it.outcome), it.code)
            else:
                yield Decision(at, call, None, None, "not_run")


def _plain(messages: Sequence[Message]) -> tuple[Message, ...]:
    """Signed thinking is the provider's, and isn't masked."""
    return tuple(replace(each, native=None) if each.native else each for each in messages)
