"""The agent's texts that can be evolved in a project, and where each stands in a conversation."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from carl.agent import prompt
from carl.agent.skills import operations as skills
from carl.agent.skills.document import FILE
from carl.agent.wording import PROMPTS, SKILL, Wording
from carl.autonomy.workers import roles
from carl.evolution.targets.agent.moments import HOLE
from carl.llm.types import Message
from carl.runtime.access.places import project_of
from carl.runtime.operation import Context, Use
from carl_core.errors import CarlError, InputError, nearest
from carl_core.redaction import excerpt

WRITTEN = prompt.WRITTEN | roles.WRITTEN
_FIXED = ("honesty", "worker.honesty", "read_only", "no_tools")


@dataclass(frozen=True)
class Text:
    key: str
    about: str
    written: str
    """In CARL's source, or in the skill's file."""
    current: str
    use: Use = Use("read")  # noqa: RUF009 - it is frozen

    @property
    def skill(self) -> str | None:
        return self.key.removeprefix(SKILL) if self.key.startswith(SKILL) else None

    def out_of_system(self, system: str, versions: Sequence[str]) -> str:
        """Whichever version of it was there gives way to the hole."""
        if self.skill:
            before = f"# Skill: {self.skill}\n\n"
        elif role := roles.WORKERS.get(self.key.removeprefix("worker.")):
            before = f"You are the {role.name} worker. "
        else:
            before = ""
        # Longest first, since a later version may begin with an earlier one.
        for text in sorted({self.written, self.current, *versions}, key=len, reverse=True):
            pattern = rf"(?:\A|(?<=\n\n)){re.escape(before)}({re.escape(text)})(?=\n\n|\Z)"
            if found := re.search(pattern, system):
                return system[: found.start(1)] + HOLE + system[found.end(1) :]
        return system

    def out_of(self, message: Message) -> Message:
        """The same, if this is skill_load's result for it."""
        opening = json.dumps({"name": self.skill}, ensure_ascii=False, separators=(",", ":"))[:-1]
        if not (self.skill and message.role == "tool" and message.text.startswith(opening)):
            return message
        try:
            loaded, end = json.JSONDecoder().raw_decode(message.text)
        except ValueError:
            # It was clipped, so the model never had the whole of it.
            return message
        if not {"text", "files", "tools"} <= loaded.keys():
            return message
        body = json.dumps(loaded | {"text": HOLE}, ensure_ascii=False, separators=(",", ":"))
        return replace(message, text=body + message.text[end:])


def every(context: Context, warn: Callable[[CarlError], None]) -> dict[str, Text]:
    """With no unit, so that no canary's text is taken for the current one."""
    wording = Wording(project_of(context))
    found = [
        Text(key, about, WRITTEN[key], wording.text(key, WRITTEN[key]))
        for key, about in PROMPTS.items()
    ]
    for name, skill in skills.available(context, warn).items():
        use = skills.use_of(skill, skill.folder / FILE)
        if not (context.excludes and context.excludes(use)):
            current = wording.of_skill(skill, warn)
            found.append(Text(SKILL + name, skill.description, skill.body, current, use))
    return {each.key: each for each in found}


def named(context: Context, key: str) -> Text:
    faults: list[CarlError] = []
    if key in (known := every(context, faults.append)):
        return known[key]
    if key in _FIXED:
        raise InputError(
            "carl.evolve.not_a_target",
            f"'{key}' can't be evolved. The honesty rules and the notices of what the agent may "
            "not do are fixed, so that no score can buy them off.",
            "`carl evolve targets` shows what can.",
        )
    # One of these may be why.
    for fault in faults if key.startswith(SKILL) else ():
        context.warn_of(fault)
    close = SKILL + key if SKILL + key in known else nearest(key, known)
    raise InputError(
        "carl.evolve.unknown_target",
        f"The agent has no prompt or skill '{excerpt(key, 80)}'.",
        f"Did you mean {close}? " * bool(close) + "`carl evolve targets` shows them.",
    )
