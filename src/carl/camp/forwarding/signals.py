"""A step as the camp is told of it. Whatever `summary` doesn't name is content."""

from collections.abc import Mapping
from dataclasses import asdict
from hashlib import sha256
from typing import Any, Literal

from carl_core.steps import Step

FORMAT = 1
SignalType = Literal[
    "skill.training_started",
    "skill.crystallized",
    "interaction.created",
    "action.dispatched",
    "coherence.update",
]
LONGEST_NAME = 200
_FACTS = ("effects", "exit_code", "provider", "model", "usage", "dollars")


def key_of(step_id: str, signal_type: str) -> str:
    return sha256(f"{step_id}:{signal_type}".encode()).hexdigest()


def signals(step: Step, *, with_content: bool) -> list[dict[str, Any]]:
    told = {"step": summary(step), "content": content(step) if with_content else None}
    return [{"key": key_of(step.id, type), "signal_type": type, **told} for type in types_of(step)]


def types_of(step: Step) -> list[SignalType]:
    is_talk = step.action == "ask" or "provider" in step.details
    asked, result = _mapping(step.input), _mapping(step.output)
    trains = (
        ("train" in step.details.get("effects", ()) or asked.get("managed") is True)
        # An error names its run or job if it got as far as making one.
        and (step.outcome == "ok" or bool({"run_id", "job_id"} & result.keys()))
        and not asked.get("dry_run")
        # It needs the allowance of a training, but changes no weights.
        and step.action != "evolve.run"
    )
    applies: dict[SignalType, bool] = {
        "interaction.created": is_talk,
        "action.dispatched": not is_talk,
        # A detached run goes on as a resume, and must not start twice.
        "skill.training_started": trains and not asked.get("resume"),
        "skill.crystallized": trains and _mapping(result.get("gate")).get("passed") is True,
        "coherence.update": step.coherence is not None,
    }
    return [type for type in applies if applies[type]]


def summary(step: Step) -> dict[str, Any]:
    """Who did what, when, and how it ended: what `telemetry` alone allows."""
    facts = {name: step.details.get(name) for name in _FACTS}
    facts["error_code"] = (step.error or {}).get("code")
    facts |= {name: name_of(value) for name, value in facts.items() if isinstance(value, str)}
    if step.coherence:
        # Without its digests, from which a short prompt could be guessed.
        measured = asdict(step.coherence)
        facts["coherence"] = {name: measured[name] for name in ("phi", "kuramoto_r", "channel")}
    return {
        "id": step.id,
        "chain": name_of(step.chain),
        "parent": step.parent and name_of(step.parent),
        "actor": name_of(step.actor),
        "action": name_of(step.action),
        "time": step.time,
        "duration": step.duration,
        "outcome": step.outcome,
        "facts": {name: value for name, value in facts.items() if value is not None},
    }


def is_of_every_org(step: Step) -> bool:
    """Whoever runs the camp may be a member of one org, which mustn't learn of the others."""
    return step.action.startswith("camp.admin.")


def content(step: Step) -> dict[str, Any]:
    return {name: getattr(step, name) for name in ("input", "output", "error", "details")}


def name_of(text: str) -> str:
    """A model may ask for a tool by any name, and the camp must be able to store it."""
    return text.encode(errors="backslashreplace").decode()[:LONGEST_NAME]


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}
