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

Place = Literal[
    "project", "protected", "sensitive", "state", "outside", "machine", "public", "private", "none"
]

# Whoever writes in these can forge a run, or have git run a command.
PROTECTED_FOLDERS = {".carl", ".git"}
_SENSITIVE_FILES = (
    *(".env", ".env[._-]*", "*.env", ".envrc", ".netrc", ".pypirc", ".npmrc", ".git-credentials"),
    *("*.pem", "*.key", "id_rsa", "id_dsa", "id_ecdsa", "id_ed25519"),
)
SENSITIVE_FILE = re.compile("|".join(map(translate, _SENSITIVE_FILES)), re.IGNORECASE)
SENSITIVE_FOLDERS = {".ssh", ".aws", ".gnupg", ".kube", ".docker"}


def project_of(context: Context) -> Path:
    """An agent's is the folder that it is bound to. Outside any, the person's is where they are."""
    return context.principal.project or real(find_project(context.cwd) or context.cwd)


def target_of(use: Use, project: Path | None) -> dict[str, str]:
    """The attributes of the policy's resource."""
    path = real(use.path) if use.path else None
    place: Place = "private" if use.private else "public" if use.host else "none"
    if path:
        place = "machine" if is_unconfined(use) else place_of(path, project)
    inside = path and project and path.is_relative_to(project)
    return {
        "place": place,
        "path": _text(path),
        "relative": _text(path.relative_to(project)) if path and project and inside else "",
        "host": (use.host or "").lower().rstrip("."),
    }


def is_unconfined(use: Use) -> bool:
    return (use.effect, use.path) == (UNCONFINED.effect, UNCONFINED.path)


def real(path: Path) -> Path:
    """Links followed. Unlike `Path.resolve`, a loop of them is no error."""
    return Path(os.path.realpath(path))


def place_of(path: Path, project: Path | None) -> Place:
    state = real(user_state())
    if path.is_relative_to(state / "runs"):
        # The runs of every folder that is not a project.
        return "protected" if project and not find_project(project) else "outside"
    if _is_within(path, state):
        return "state"
    if any(_is_within(path, folder) for folder in _program()):
        return "protected"
    if project is None or not path.is_relative_to(project):
        return "outside"
    relative = Path(str(path.relative_to(project)).casefold())
    if SENSITIVE_FILE.fullmatch(relative.name) or SENSITIVE_FOLDERS & {*relative.parts}:
        return "sensitive"
    environment = real(Path(sys.prefix))
    installed = project in environment.parents and _is_within(path, environment)
    return "protected" if installed or PROTECTED_FOLDERS & {*relative.parts} else "project"


def _program() -> list[Path]:
    return [real(Path(__file__)).parents[2], real(Path(carl_core.__file__)).parent]


def _is_within(path: Path, folder: Path) -> bool:
    # Some file systems ignore case, so another spelling must not be a way in.
    return Path(str(path).casefold()).is_relative_to(str(folder).casefold())


def _text(path: Path | None) -> str:
    return str(path or "").encode(errors="backslashreplace").decode()
