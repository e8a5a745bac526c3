"""`carl skill`: list, load."""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from carl.agent.catalogue import SKILL_TOOLS, tool_name
from carl.agent.files import reading
from carl.agent.files.confinement import rooted
from carl.agent.files.walking import PASSED_OVER, is_sensitive
from carl.agent.skills import document, library
from carl.agent.skills.document import Skill, Warn
from carl.agent.wording import Wording
from carl.handles.processes.walking import entries
from carl.runtime import trust
from carl.runtime.access.places import project_of
from carl.runtime.operation import About, Context, Use, operation
from carl_core.errors import CarlError, InputError, nearest
from carl_core.paths import real

MOST_FILES = 100
MOST_LINES = 2000


def available(context: Context, warn: Warn) -> dict[str, Skill]:
    project = project_of(context)
    trusted = trust.is_trusted(project)
    if not trusted and (project / library.IN_A_PROJECT).exists():
        message = f"{project} isn't trusted, so its own skills aren't loaded."
        warn(CarlError("carl.trust.read_only", message, "`carl trust acknowledge` changes that."))
    return library.available(project if trusted else None, warn)


def use_of(skill: Skill, path: Path) -> Use:
    """CARL's skills and the user's are meant for every agent, as the user's house rules are."""
    return Use("read", path if skill.scope == "project" else None)


def _is_withheld(context: Context, skill: Skill, path: Path) -> bool:
    return bool(context.excludes and context.excludes(use_of(skill, path)))


def _on_skills(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    yield Use("read")
    if (folder := project_of(context) / library.IN_A_PROJECT) == real(folder) and folder.exists():
        yield Use("read", folder, screened=True)


@operation(_on_skills)
def list_skills(context: Context) -> list[dict[str, Any]]:
    return [
        {"name": name, "description": it.description, "scope": it.scope, "folder": str(it.folder)}
        for name, it in available(context, context.warn_of).items()
        if not _is_withheld(context, it, it.folder / document.FILE)
    ]


@operation(_on_skills)
def load(
    context: Context,
    name: Annotated[str, About("The skill's name.", positional=True)],
    file: Annotated[
        str | None, About("One of its files, in place of its instructions.", metavar="PATH")
    ] = None,
    start: Annotated[int, About("The first line of that file.", metavar="N")] = 1,
) -> dict[str, Any]:
    """Load a skill before a task that it fits, and its files only when it sends you to them."""
    skill = _named(context, name)
    path = document.file_in(skill.folder, file or document.FILE)
    context.require(use_of(skill, path))
    files = [*islice(_files(context, skill), MOST_FILES)]
    if not file:
        tools = [tool_name(it) for it in SKILL_TOOLS.get(name, ()) if context.principal.can(it)]
        wording = Wording(project_of(context), context.principal.session)
        told = {"text": wording.of_skill(skill, context.warn_of), "files": files, "tools": tools}
        return {"name": name, "scope": skill.scope, **told}
    if not path.is_file():
        close = nearest(file, files, cutoff=0)
        hint = f"Did you mean {close}?" if close else "It has only its instructions."
        raise InputError("carl.skill.no_file", f"The skill '{name}' has no file {file}.", hint)
    lines = reading.some_lines(rooted(context, skill.folder), path, max(start, 1), MOST_LINES)
    return {"name": name, "scope": skill.scope, **lines}


def _named(context: Context, name: str) -> Skill:
    faults: list[CarlError] = []
    if name in (skills := available(context, faults.append)):
        return skills[name]
    # One of these may be why.
    for fault in faults:
        context.warn_of(fault)
    close = nearest(name, skills)
    hint = f"Did you mean '{close}'?" if close else "`carl skill list` shows what there is."
    raise InputError("carl.skill.not_found", f"There is no skill '{name}'.", hint)


def _files(context: Context, skill: Skill) -> Iterator[str]:
    for entry in entries(skill.folder, lambda folder: folder.name not in PASSED_OVER):
        name, path = Path(entry.path).relative_to(skill.folder), real(Path(entry.path))
        own = path.is_relative_to(skill.folder) and path.is_file()
        hidden = is_sensitive(name.parts) or _is_withheld(context, skill, path)
        if own and not hidden and str(name).casefold() != document.FILE.casefold():
            yield str(name)
