"""A step is one typed, redacted record of an action. Steps of one session form a chain."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from carl_core.errors import InputError, Refused, as_carl_error
from carl_core.redaction import redact

FORMAT = 1

Outcome = Literal["ok", "denied", "schema_error", "error"]


class SchemaError(InputError):
    """The arguments don't fit the action, so nothing was tried."""


@dataclass(frozen=True)
class Channel:
    """Coherence of a whole channel, such as one tool or one model."""

    phi: float
    cloud: float
    success_rate: float
    latency: float


@dataclass(frozen=True)
class Coherence:
    phi: float | None = None
    kuramoto_r: float | None = None
    channel: Channel | None = None
    probe: str | None = None
    """What measured it. The digests are of what that was given, and of what it gave."""
    input_digest: str | None = None
    output_digest: str | None = None


def new_id() -> str:
    return os.urandom(8).hex()


@dataclass(frozen=True)
class Step:
    id: str
    chain: str
    actor: str
    """`person:NAME` or `agent:NAME`."""
    action: str
    time: float
    """When it began, in seconds since 1970."""
    duration: float
    outcome: Outcome
    input: Any = None
    output: Any = None
    error: dict[str, Any] | None = None
    parent: str | None = None
    """The step during which this one was taken."""
    coherence: Coherence | None = None
    details: dict[str, Any] = field(default_factory=dict)
    """What whoever took the step adds: the gate gives its effects, paths and authority."""

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Step":
        fields = {key: value for key, value in stored.items() if key != "format"}
        if found := fields.get("coherence"):
            channel = Channel(**found["channel"]) if found["channel"] else None
            fields["coherence"] = Coherence(**{**found, "channel": channel})
        return cls(**fields)


@dataclass
class Draft:
    """A step that is being taken. Nothing in it is redacted yet."""

    action: str
    input: Any = None
    output: Any = None
    coherence: Coherence | None = None
    details: dict[str, Any] = field(default_factory=dict)
    id: str = field(default_factory=new_id)
    time: float = field(default_factory=time.time)


Forwarder = Callable[[Step], None]
_forwarder: Forwarder | None = None


def forward_to(forwarder: Forwarder | None) -> Forwarder | None:
    """The one hook through which steps are exported. Returns the one that it replaces."""
    global _forwarder
    before, _forwarder = _forwarder, forwarder
    return before


def outcome_of(fault: BaseException | None) -> Outcome:
    if fault is None:
        return "ok"
    if isinstance(fault, SchemaError):
        return "schema_error"
    return "denied" if isinstance(fault, Refused) else "error"


@dataclass(frozen=True)
class Chain:
    id: str = field(default_factory=new_id)
    actor: str = "person:unknown"
    keep: Callable[[Step], None] = lambda step: None
    """Stores a step. Unlike the forwarder's, its failure is the caller's to handle."""
    parent: str | None = None

    @contextmanager
    def step(self, action: str, input: object = None) -> Iterator[Draft]:
        """Whatever happens inside is recorded. Set the draft's `output` before leaving."""
        draft, began, fault = Draft(action, input), time.monotonic(), None
        try:
            yield draft
        except BaseException as error:
            fault = error
            raise
        finally:
            self.add(self.finish(draft, time.monotonic() - began, fault))

    def finish(self, draft: Draft, duration: float, fault: BaseException | None = None) -> Step:
        return Step(
            draft.id,
            self.id,
            self.actor,
            redact(draft.action),
            draft.time,
            round(duration, 6),
            outcome_of(fault),
            redact(draft.input),
            redact(draft.output),
            redact(as_carl_error(fault).to_dict()) if fault else None,
            self.parent,
            draft.coherence,
            {key: redact(value) for key, value in draft.details.items()},
        )

    def add(self, step: Step) -> None:
        self.keep(step)
        if _forwarder is None:
            return
        try:
            _forwarder(step)
        except Exception as error:  # noqa: BLE001 - watching must never break the work
            reason = redact(f"{type(error).__name__}: {error}")
            logging.getLogger("carl").warning("Step %s was not forwarded: %r", step.id, reason)

    def within(self, step: str) -> "Chain":
        return replace(self, parent=step)
