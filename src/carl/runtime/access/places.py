"""Where a path or a host is, as the policy sees it."""

import os
import re
import sys
from fnmatch import translate
from pathlib import Path
from typing import Literal

import carl_core
from carl.runtime.operation import UNCONFINED, Context, Use
from carl.runtime.project import find_project, user_state
from carl.runtime.runs import Run
from carl_core.paths import real

Place = Literal[
    "project",
    "rules",
    "protected",
    "sensitive",
    "state",
    "outside",
    "machine",
    "public",
    "private",
    "none",
]

# Whoever writes in these can forge a run, or have git run a command.
PROTECTED_FOLDERS = {".carl", ".git"}
# What these say is told to every later agent as the person's word.
RULE_FILES = ("CLAUDE.md", "AGENTS.md")
_SENSITIVE_FILES = (
    *(".env", ".env[._-]*", "*.env", ".envrc", ".netrc", ".pypirc", ".npmrc", ".git-credentials"),
    *("*.pem", "*.key", "id_rsa", "id_dsa", "id_ecdsa", "id_ed25519"),
)
SENSITIVE_FILE = re.compile("|".join(map(translate, _SENSITIVE_FILES)), re.IGNORECASE)
SENSITIVE_FOLDERS = {".ssh", ".aws", ".gnupg", ".kube", ".docker"}


def project_of(context: Context) -> Path:
    """An agent's is the folder that it is bound to. Outside any, the person's is where they are."""
    return context.principal.project or real(find_project(context.cwd) or context.cwd)


def is_unconfined(use: Use) -> bool:
    return (use.effect, use.path) == (UNCONFINED.effect, UNCONFINED.path)


class Places:
    """As seen from one project. It works on text, since it may be asked about every file there."""

    def __init__(self, project: Path) -> None:
        state, environment = real(user_state()), real(Path(sys.prefix))
        self._project, self._runs = _as_folder(project), _as_folder(state / "runs")
        # The state's runs are those of every folder that is not a project.
        self._of_runs: Place = "outside" if find_project(project) else "protected"
        own = [real(Path(__file__)).parents[2], real(Path(carl_core.__file__)).parent]
        own += [environment] * (project in environment.parents)
        # Some file systems ignore case, so another spelling must not be a way in.
        self._rules = {_as_folder(real(project / name)).casefold() for name in RULE_FILES}
        self._state = _as_folder(state).casefold()
        self._own = tuple(_as_folder(folder).casefold() for folder in own)

    def of(self, path: Path) -> Place:
        return self._of(_as_folder(os.path.realpath(path)))

    def _of(self, path: str) -> Place:
        if path.startswith(self._runs):
            run = Run(Path(self._runs, path.removeprefix(self._runs).partition("/")[0]))
            own = self._of_runs == "outside" and run.began_in(Path(self._project))
            return "protected" if own else self._of_runs
        if path.casefold().startswith(self._state):
            return "state"
        if path.casefold().startswith(self._own):
            return "protected"
        if not path.startswith(self._project):
            return "outside"
        parts = path.removeprefix(self._project).casefold().rstrip("/").split("/")
        if SENSITIVE_FILE.fullmatch(parts[-1]) or SENSITIVE_FOLDERS.intersection(parts):
            return "sensitive"
        if PROTECTED_FOLDERS.intersection(parts):
            return "protected"
        return "rules" if path.casefold() in self._rules else "project"

    def target(self, use: Use) -> dict[str, str]:
        """The attributes of the policy's resource."""
        place: Place = "private" if use.private else "public" if use.host else "none"
        path = relative = ""
        if use.path:
            path = os.path.realpath(use.path)
            folder = _as_folder(path)
            place = "machine" if is_unconfined(use) else self._of(folder)
            if folder.startswith(self._project):
                relative = folder.removeprefix(self._project).rstrip("/") or "."
        host = (use.host or "").lower().rstrip(".")
        return {"place": place, "path": _text(path), "relative": _text(relative), "host": host}


def _as_folder(path: Path | str) -> str:
    return f"{str(path).rstrip('/')}/"


def _text(path: str) -> str:
    return path.encode(errors="backslashreplace").decode()
