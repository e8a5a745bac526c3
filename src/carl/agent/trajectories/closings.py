"""The step that closes a trajectory. It names what belongs to it, and holds no message's text."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

from carl.agent.trajectories.blame import fault_of
from carl.agent.trajectories.trajectory import FORMAT, Source
from carl.runtime import trace
from carl.runtime.database import transaction
from carl.runtime.tables.trajectories import ACTION, CLOSES, ENDED, PROJECT
from carl_core.errors import too_new
from carl_core.hashing import hash_value
from carl_core.steps import Step


class Made(NamedTuple):
    """A call."""

    at: int | None
    """Where its result is in the session's transcript."""
    operation: str | None
    step: str | None
    outcome: str
    code: str | None
    time: float

    @classmethod
    def of(cls, step: Step) -> "Made":
        code = (step.error or {}).get("code")
        return cls(None, step.action, step.id, step.outcome, code, step.time + step.duration)


@dataclass(frozen=True)
class Closing:
    id: str
    chain: str
    actor: str
    source: Source
    project: str
    """As a URI, since a folder's name need not be UTF-8."""
    session: str
    began: float
    ended: float
    calls: list[Made] = field(default_factory=list)
    succeeded: bool | None = None
    ending: str | None = None
    """The kind of failure that its ending is."""
    messages: tuple[int, int] | None = None
    """Its range in the session's transcript. None if it is only calls."""
    model: str | None = None
    shown: str | None = None
    """Names the system text and tools in the session's folder."""
    unchecked: bool = False
    """A worker's report, which the supervisor has yet to judge."""

    @property
    def folder(self) -> Path:
        return Path(os.fsdecode(unquote_to_bytes(self.project.removeprefix("file://"))))

    @property
    def failures(self) -> list[tuple[str, float]]:
        """Each one's kind and time."""
        own = [(kind, each.time) for each in self.calls if (kind := fault_of(each))]
        return own + ([(self.ending, self.ended)] if self.ending else [])


def id_of(session: str, start: object) -> str:
    """Work that is taken up again is the same trajectory."""
    return hash_value([ACTION, session, start])[:16]


def keep(closing: Closing) -> None:
    """It is no action, so it isn't forwarded as one."""
    facts = {"format": FORMAT, **asdict(closing)}
    id, chain, actor, began = (facts.pop(key) for key in ("id", "chain", "actor", "began"))
    duration = round(closing.ended - began, 6)
    trace.keep(Step(id, chain, actor, ACTION, began, duration, "ok", details={ACTION: facts}))


def find(id: str) -> Closing | None:
    with transaction() as db:
        row = db.execute(f"SELECT step FROM steps WHERE id = ? AND {CLOSES}", (id,)).fetchone()
    return _parsed(row[0]) if row else None


def kept(project: Path | None, since: float | None = None) -> list[Closing]:
    """Those that ended from `since` on, oldest first."""
    given = {f"{PROJECT} = ?": project and project.resolve().as_uri(), f"{ENDED} >= ?": since}
    tests = {test: value for test, value in given.items() if value is not None}
    query = f"SELECT step FROM steps WHERE {' AND '.join([CLOSES, *tests])} ORDER BY {ENDED}"
    with transaction() as db:
        rows = db.execute(query, (*tests.values(),)).fetchall()
    return [_parsed(text) for (text,) in rows]


def stretch(chain: str, since: float) -> list[Step]:
    """The chain's own calls that ended from then on. Earlier ones cost nothing."""
    query = f"""SELECT step FROM steps WHERE chain = ? AND action != 'chat' AND NOT ({CLOSES})
        AND +parent IS NULL ORDER BY number DESC"""
    found = []
    with transaction() as db:
        for (text,) in db.execute(query, (chain,)):
            step = trace.parse(text)
            if step.time + step.duration < since:
                break
            found.append(step)
    return found[::-1]


def steps_named(ids: Sequence[str]) -> dict[str, Step]:
    with transaction() as db:
        rows = [db.execute("SELECT step FROM steps WHERE id = ?", (id,)).fetchone() for id in ids]
    return {step.id: step for row in rows if row for step in [trace.parse(row[0])]}


def _parsed(text: str) -> Closing:
    step = trace.parse(text)
    facts: dict[str, Any] = dict(step.details[ACTION])
    if (version := facts.pop("format")) > FORMAT:
        raise too_new("A trajectory", version, FORMAT)
    facts["calls"] = [Made(*each) for each in facts["calls"]]
    facts["messages"] = facts["messages"] and tuple(facts["messages"])
    return Closing(step.id, step.chain, step.actor, began=step.time, **facts)
