"""Closing a trajectory, and what follows from one. No fault in this costs the work itself."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from carl.agent.loop import Agent
from carl.agent.sessions import Session
from carl.agent.trajectories import blame, closings, recurring, shown
from carl.agent.trajectories.closings import Closing, Made
from carl.agent.trajectories.trajectory import Source
from carl.runtime import deployments
from carl.runtime.operation import Context
from carl_core.errors import CarlError, as_carl_error
from carl_core.steps import Chain, Step


@dataclass
class Ending:
    stop: str | None = None
    """It stays None if the work is cut off."""
    unchecked: bool = False
    """It ended with a report, whose verdict is left to `judge`."""


@contextmanager
def turn(agent: Agent, note: str | None = None) -> Iterator[Ending]:
    """A chat's next turn; or a note's task, which is the whole of its session."""
    session, ending = agent.session, Ending()
    start, began = (0, session.record.created) if note else (len(session.transcript), time.time())
    try:
        yield ending
    finally:
        with _warning(agent.context):
            _close_turn(agent, start, began, ending, note)


def judge(context: Context, note: str, session: str, succeeded: bool | None, kind: str) -> None:
    """Gives a task's report its verdict, once. `kind` is the failure that it is, if it is one."""
    with _warning(context):
        closing = closings.find(closings.id_of(session, 0))
        if not (closing and closing.unchecked):
            return
        if kind == blame.NO_PROGRESS and succeeded is False and blame.was_hindered(closing.calls):
            succeeded = None
        ending = kind if succeeded is False else None
        judged = replace(closing, succeeded=succeeded, ending=ending, unchecked=False)
        _keep(context, judged, note)


def close_calls(
    context: Context,
    chain: Chain,
    *,
    source: Source,
    project: Path,
    began: float,
    stop: str | None,
    session: str | None = None,
    belongs: Callable[[Step], bool] = lambda step: True,
) -> None:
    """A trajectory of the chain's calls since `began`, which no model of ours chose.

    `stop` is "done", "error", or None if cut off. Closed again from `began`, it is the same one.
    """
    with _warning(context):
        steps = [*filter(belongs, closings.stretch(chain.id, began))]
        if not steps:
            return
        calls, session = [*map(Made.of, steps)], session or chain.id
        succeeded, ending = blame.verdict(stop, calls)
        id, uri = closings.id_of(session, began), project.resolve().as_uri()
        times = steps[0].time, time.time()
        closings.keep(
            Closing(
                id, chain.id, chain.actor, source, uri, session, *times, calls, succeeded, ending
            )
        )


def _close_turn(agent: Agent, start: int, began: float, end: Ending, note: str | None) -> None:
    session, chain = agent.session, agent.toolbox.agent.chain
    # A chat's turn opens by answering the calls that the one before left open.
    asked = (at for at, it in enumerate(session.transcript[start:], start) if it.role == "user")
    if (first := next(asked, None)) is None:
        return
    id, span = closings.id_of(session.id, first), (first, len(session.transcript))
    before = closings.find(id) if note else None
    if before and before.messages == span and (before.unchecked or before.succeeded is not None):
        return
    own = [each for each in closings.stretch(chain.id, began) if each.actor == chain.actor]
    calls = [*_calls(session, first, own, began)]
    succeeded, ending = (None, None) if end.unchecked else blame.verdict(end.stop, calls)
    closing = Closing(
        id,
        chain.id,
        chain.actor,
        "note" if note else "chat",
        Path(session.record.project).as_uri(),
        session.id,
        began,
        time.time(),
        calls,
        succeeded,
        ending,
        span,
        agent.model.name,
        shown.keep(session.id, agent.system, agent.toolbox.catalogue.tools),
        end.unchecked,
    )
    # A canary counts a note's first outcome, and a form that nobody checks shows nothing.
    _keep(agent.context, closing, None if note and succeeded else note or session.id)


def _calls(session: Session, start: int, steps: Sequence[Step], after: float) -> Iterator[Made]:
    """Each call's step is one that was taken between the call before and its own result."""
    for asked, message in enumerate(session.transcript[start:], start):
        for at, call in enumerate(message.calls, asked + 1):
            if not (it := session.outcomes.get(at)):
                continue
            name, until = it["operation"] or call.name, it["time"]
            own = (s.id for s in reversed(steps) if s.action == name and after <= s.time <= until)
            yield Made(at, it["operation"], next(own, None), it["outcome"], it["code"], until)
            after = until


def _keep(context: Context, closing: Closing, unit: str | None) -> None:
    closings.keep(closing)
    if unit and closing.succeeded is not None:
        with _warning(context, "Its outcome was not counted for a canary"):
            deployments.observe(context, closing.folder, unit, float(closing.succeeded))
    if closing.failures:
        with _warning(context, "No evolution could be proposed"):
            recurring.propose_if_due(context, closing)


@contextmanager
def _warning(context: Context, fault: str = "This was not kept as a trajectory") -> Iterator[None]:
    try:
        yield
    except Exception as cause:  # noqa: BLE001 - the person is told, and keeps the answer
        error = as_carl_error(cause)
        context.warn_of(CarlError("carl.trajectory.lost", f"{fault}: {error.message}", error.hint))
