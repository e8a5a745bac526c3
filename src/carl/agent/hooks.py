"""The user's own commands, before and after a tool."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from carl.agent.catalogue import tool_name
from carl.agent.servers import store
from carl.agent.servers.offering import CALL
from carl.agent.watchdog import watched
from carl.runtime import gate, index
from carl.runtime.operation import Context
from carl.runtime.project import user_state
from carl_core.errors import CarlError, InputError, Interrupted, Refused, nearest
from carl_core.files import to_json
from carl_core.paths import real

FILE_NAME = "hooks.toml"
MOMENTS = ("before", "after")
_LIKE_A_SCRIPT = re.compile(r"[\w./-]*(/[\w.-]+|\.(py|sh|js|rb|pl))")
EXAMPLE = 'Write: [[before]], then tool = "train", then command = ["python", ".carl/check.py"].'


@dataclass(frozen=True)
class Hook:
    moment: str
    folder: Path
    """Where it starts: for the user's own, never in a project, whose files could take it over."""
    command: Sequence[str]
    tool: str = "*"
    timeout: float = 30

    def matches(self, name: str) -> bool:
        return fnmatchcase(name, self.tool) or fnmatchcase(tool_name(name), self.tool)

    def scripts(self) -> Iterator[Path]:
        """The files that its command names, even within a shell's line or before they exist."""
        pieces = (piece for word in self.command for piece in re.split(r"[\s;&|()<>='\"]+", word))
        for word in dict.fromkeys([*self.command, *pieces]):
            path = real(self.folder / word)
            # Unlike `Path`, `os.path` takes a word that is too long for a name.
            if os.path.isfile(path) or (_LIKE_A_SCRIPT.fullmatch(word) and not os.path.isdir(path)):  # noqa: PTH112, PTH113
                yield path


class Hooks:
    def __init__(self, project: Path, *, trusted: bool) -> None:
        self._project = project
        self._hooks = _read(user_state() / FILE_NAME, user_state(), project)
        self._hooks += _read(project / ".carl" / FILE_NAME, project, project) if trusted else []

    def before(self, turn: Context, call: Mapping[str, Any]) -> None:
        """Raises unless each one passes: a guard that is broken lets nothing through."""
        for passed, said in self._run(turn, "before", call):
            if not passed:
                raise Refused(
                    "carl.hook.blocked", f"A hook of the person's blocked this: {said}", None
                )

    def after(self, turn: Context, call: Mapping[str, Any]) -> list[str]:
        """What they have to tell the model."""
        notes = []
        for passed, said in self._run(turn, "after", call):
            if not passed:
                turn.warn_of(CarlError("carl.hook.failed", f"A hook failed: {said}"))
            notes += [f"A hook {'says' if passed else 'failed'}: {said}"] if said else []
        return notes

    def protect(self, request: gate.Request) -> None:
        """A hook runs as the person, so an agent that could edit its script would be the person."""
        scripts = [script for hook in self._hooks for script in hook.scripts()]
        # The policy and the sandbox keep that folder already.
        scripts = [each for each in scripts if not each.is_relative_to(self._project / ".carl")]
        for written in (use.path for use in request.uses if use.path and use.effect == "write"):
            if any(script.is_relative_to(written) for script in scripts):
                raise Refused(
                    "carl.hook.protected",
                    f"A hook runs {written}, or a file in it, so the agent can't change that.",
                    "The person can edit it, or move it into .carl/. Or write a narrower path.",
                )

    def _run(
        self, turn: Context, moment: str, call: Mapping[str, Any]
    ) -> Iterator[tuple[bool, str]]:
        told = {"hook": moment, "project": str(self._project), **call}
        names, given = [call["tool"]], call["arguments"]
        if call["tool"] == CALL:
            names.append(f"{store.PREFIX}{given.get('server')}__{given.get('tool')}")
        for hook in self._hooks:
            if hook.moment == moment and any(map(hook.matches, names)):
                yield self._outcome(turn, hook, to_json(told))

    def _outcome(self, turn: Context, hook: Hook, given: str) -> tuple[bool, str]:
        job = {"argv": hook.command, "stdin": given, "timeout": hook.timeout, "sandbox": False}
        # Or a json.py that the agent wrote beside a script would be imported in place of Python's.
        job["env"] = ["PYTHONSAFEPATH=1"]
        person = Context(hook.folder, tokens=())
        try:
            done = watched(partial(gate.run, "process.run", job), person, turn, stops_safely=True)
        except Interrupted:
            raise
        except CarlError as error:
            return False, error.message
        turn.poll()
        out, err = (done[name]["preview"].strip() for name in ("stdout", "stderr"))
        if (done["status"], done["exit_code"]) == ("exited", 0):
            return True, out
        ending = f"status {done['exit_code']}" if done["status"] == "exited" else done["status"]
        return False, f"{hook.command[0]} ({ending}). {err or out}".strip()


def _read(file: Path, folder: Path, project: Path) -> list[Hook]:
    if not file.is_file():
        return []
    try:
        tables = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise _invalid(file, str(error)) from error
    for moment, entries in tables.items():
        if moment not in MOMENTS or not isinstance(entries, list):
            raise _invalid(file, f"'{moment}' is neither [[before]] nor [[after]]")
    hooks = [_hook(file, folder, when, it) for when, entries in tables.items() for it in entries]
    for hook in hooks:
        _check_name(file, hook, project)
    return hooks


def _hook(file: Path, folder: Path, moment: str, entry: Any) -> Hook:
    keys = {"command", "tool", "timeout"}
    if not isinstance(entry, dict) or "command" not in entry or entry.keys() - keys:
        raise _invalid(file, "a hook has a command, and may have a tool and a timeout")
    hook = Hook(moment, folder, **entry)
    words = hook.command if isinstance(hook.command, list) else []
    if not words or not all(isinstance(each, str) and "\0" not in each for each in words):
        raise _invalid(file, "a command is a list of words, which no shell reads")
    if not isinstance(hook.timeout, int | float) or not hook.timeout > 0:
        raise _invalid(file, "a timeout is a number of seconds above 0")
    return hook


def _check_name(file: Path, hook: Hook, project: Path) -> None:
    """A guard with a slip in its name would never run, and nobody would know."""
    known = [*index.OPERATIONS]
    if isinstance(hook.tool, str) and hook.tool.startswith(store.PREFIX):
        server = hook.tool.removeprefix(store.PREFIX).partition("__")[0]
        # A damaged one can't be called, and the chat tells of it.
        added = [it for it in store.available(project, lambda damage: None) if it.name == server]
        if not added:
            # It may be a pattern, or another project's.
            return
        known = [it.long_name(tool) for it in added for tool in it.tools]
    if not isinstance(hook.tool, str) or not any(map(hook.matches, known)):
        close = nearest(str(hook.tool), known, cutoff=0)
        raise _invalid(file, f"'{hook.tool}' names no tool; the nearest is {close}")


def _invalid(file: Path, fault: str) -> InputError:
    return InputError("carl.hook.invalid", f"{file}: {fault}.", EXAMPLE)
