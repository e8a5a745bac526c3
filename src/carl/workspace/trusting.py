"""`carl trust`: what trusting a folder would load, and the user's say on it."""

import shlex
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from carl.runtime import trust
from carl.runtime.operation import About, Context, Use, operation
from carl_core.errors import CarlError, InputError
from carl_core.redaction import mask

SETTINGS, HOOKS = trust.PINNED
RULES = ("CLAUDE.md", "AGENTS.md")
MOST_BYTES = 1 << 20
Result = dict[str, Any]


def _reading(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    folder = trust.folder_of(context.cwd)
    yield from (Use("read", folder / name) for name in trust.PINNED)


@operation(_reading)
def trust_status(context: Context) -> Result:
    folder, problems = trust.folder_of(context.cwd), list[str]()
    standing = trust.standing(folder)
    values, hooks = (_table(folder / name, problems) for name in (SETTINGS, HOOKS))
    return {
        "folder": str(folder),
        "standing": standing,
        "trusted": standing in ("trusted", "unchecked"),
        "settings": {name: mask(str(value)) for name, value in values.items()},
        "hooks": [*_hooks(hooks)],
        "rules": [name for name in RULES if (folder / name).is_file()],
        "changed": trust.changed_files(folder) if standing == "changed" else [],
        "problems": problems,
    }


def _table(file: Path, problems: list[str]) -> dict[str, Any]:
    if not file.is_file():
        return {}
    try:
        if file.stat().st_size > MOST_BYTES:
            raise ValueError("it is over 1 MiB")
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        problems.append(mask(f"{file} can't be shown: {error}"))
        return {}


def _hooks(tables: dict[str, Any]) -> Iterator[dict[str, str]]:
    """Whatever is there, valid or not, so that nothing that might run goes unshown."""
    for moment, entries in tables.items():
        for entry in entries if isinstance(entries, list) else [entries]:
            hook = entry if isinstance(entry, dict) else {"command": entry}
            words = hook.get("command", "")
            command = shlex.join(map(str, words)) if isinstance(words, list) else str(words)
            yield {"moment": moment, "tool": str(hook.get("tool", "*")), "command": mask(command)}


@operation({"govern"})
def acknowledge(context: Context) -> Result:
    from carl.runtime.access.tokens import can_bind

    if not can_bind(folder := trust.folder_of(context.cwd)):
        raise InputError(
            "carl.trust.home",
            f"{folder} holds your whole home, so the agent never works in it.",
            "Go to a project's folder, or make one with `carl project init FOLDER`.",
        )
    try:
        # As a project, its subfolders share its trust, its sessions and its runs.
        (folder / ".carl").mkdir(exist_ok=True)
    except OSError as error:
        fault = f"{folder} can't be made a project ({error.strerror}), so only it is trusted."
        context.warn_of(CarlError("carl.trust.not_a_project", fault))
    trust.acknowledge(folder)
    return _status(context)


@operation({"govern"})
def enable_trust(context: Context) -> Result:
    trust.check_folders(on=True)
    return _status(context)


@operation({"govern"})
def disable_trust(context: Context) -> Result:
    trust.check_folders(on=False)
    return _status(context)


@operation({"govern"})
def reset_trust(
    context: Context,
    everywhere: Annotated[
        bool, About("Forget every folder, and turn the check back on.", flag="--all")
    ] = False,
) -> Result:
    trust.forget(None if everywhere else trust.folder_of(context.cwd))
    return _status(context)


def _status(context: Context) -> Result:
    status: Result = trust_status.function(context)
    return status
