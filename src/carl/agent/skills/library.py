"""The skills that there are: CARL's own, the user's and the project's."""

import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from carl.agent.catalogue import SKILL_TOOLS
from carl.agent.skills import document
from carl.agent.skills.document import Skill as Skill
from carl.agent.skills.document import Warn
from carl.runtime.project import user_state
from carl_core.errors import CarlError, InputError, as_carl_error
from carl_core.paths import real

BUILT_IN = Path(__file__).with_name("builtin")
IN_A_PROJECT = Path(".carl", "skills")
ROOM = 8000
"""In characters, for the listing, which is sent with every call to a model."""
_HOW = """\
Skills are the person's instructions for kinds of task. When a task fits one, call skill_load with \
its name before you begin, and follow it. A skill gives you no further rights."""


def available(project: Path | None, warn: Warn) -> dict[str, Skill]:
    """With no project, only CARL's and the user's. Of two with one name, the nearer one counts."""
    places = {"built-in": BUILT_IN, "user": user_state() / "skills"}
    places |= {"project": real(project) / IN_A_PROJECT} if project else {}
    found: dict[str, Skill] = {}
    for scope, place in places.items():
        for skill in _skills_in(place, scope, warn):
            if (other := found.get(skill.name)) and other.scope == scope:
                message = f"{skill.folder} and {other.folder} are both '{skill.name}'."
                warn(InputError("carl.skill.invalid", message, "Rename one. The second is used."))
            else:
                found[skill.name] = skill
    return dict(sorted(found.items()))


def listing(skills: Mapping[str, Skill], offered: Collection[str] | None = None) -> str:
    """For a system text: the same bytes for the same skills, and nothing of their bodies.

    Given the agent's operations, it leaves out a skill whose tools the agent lacks.
    """
    if offered is not None:
        lacking = {name for name, tools in SKILL_TOOLS.items() if {*tools}.isdisjoint(offered)}
        skills = {name: skill for name, skill in skills.items() if name not in lacking}
    lines, room = [], ROOM
    for name, skill in skills.items():
        if len(line := f"- {name}: {skill.description}") <= room:
            lines.append(line)
            room -= len(line)
    more = len(skills) - len(lines)
    lines += [f"skill_list shows {more} more."] * bool(more)
    return "\n".join([_HOW, *lines]) if skills else ""


def _skills_in(place: Path, scope: str, warn: Warn) -> Iterator[Skill]:
    try:
        entries = sorted(_followed(place, scope).iterdir()) if os.path.lexists(place) else []
    except (CarlError, OSError) as error:
        warn(_left_out("Skills were", error))
        return
    for entry in (each for each in entries if not each.name.startswith(".")):
        try:
            if entry.name.casefold() == document.FILE.casefold():
                hint = f"Move it to {place / 'NAME' / document.FILE}."
                raise InputError("carl.skill.invalid", f"{entry} has no folder of its own.", hint)
            if not entry.is_file():
                yield document.read(_followed(entry, scope), entry.name, scope, warn)
        except (CarlError, OSError) as error:
            warn(_left_out("A skill was", error))


def _followed(folder: Path, scope: str) -> Path:
    """The user's may be links. One in a project could lead to where an agent can write."""
    if scope == "project" and real(folder) != folder:
        message = f"{folder} is reached through a link, and in a project none is followed."
        raise InputError("carl.skill.outside", message, "Put the folder itself there.")
    return real(folder)


def _left_out(what: str, cause: Exception) -> CarlError:
    error = as_carl_error(cause)
    return CarlError(error.code, f"{what} left out: {error.message}", error.hint)
