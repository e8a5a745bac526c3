"""The servers that the person has added. They are in the user's state, which no agent can write."""

import json
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from carl.runtime.project import user_state
from carl_core.errors import CarlError, InputError, nearest, too_new
from carl_core.files import to_json, write_private
from carl_core.hashing import hash_value

FORMAT = 1
NAME = re.compile(r"[a-z0-9][a-z0-9-]{0,31}")
"""With no underscore, so that a tool's long name can be read in only one way."""
PREFIX = "mcp__"


@dataclass(frozen=True)
class Pinned:
    """A tool as it was when its server was added."""

    name: str
    description: str
    schema: dict[str, Any]
    digest: str
    ask: bool = True


@dataclass(frozen=True)
class Server:
    name: str
    project: str | None
    """None for one that is the user's, in every project."""
    command: list[str] = field(default_factory=list)
    url: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict)
    """By variable: the name of a stored secret."""
    bearer: str | None = None
    files: dict[str, object] = field(default_factory=dict)
    """Those that the command names, each with its fingerprint."""
    tools: list[Pinned] = field(default_factory=list)

    def long_name(self, tool: Pinned) -> str:
        return f"{PREFIX}{self.name}__{tool.name}"

    def tool(self, name: str) -> Pinned:
        known = {each.name: each for each in self.tools}
        if name not in known:
            guess = f"Did you mean {close}? " if (close := nearest(name, known)) else ""
            raise InputError(
                "carl.mcp.unknown_tool",
                f"{self.name} had no tool '{name}' when it was added.",
                f"{guess}`carl mcp add {self.name}` takes in new ones.",
            )
        return known[name]


def file_of(name: str, project: Path | None) -> Path:
    if not NAME.fullmatch(name):
        raise InputError(
            "carl.usage.invalid",
            f"'{name}' can't be a server's name.",
            "Use up to 32 small letters, digits and hyphens, such as my-notes.",
        )
    return _folder(project) / f"{name}.json"


def _folder(project: Path | None) -> Path:
    return user_state() / "mcp" / (hash_value(project.as_uri())[:32] if project else "user")


def save(server: Server) -> None:
    file = file_of(server.name, Path(server.project) if server.project else None)
    write_private(file, to_json({"format": FORMAT, **asdict(server)}))


def available(project: Path, on_damage: Callable[[CarlError], None]) -> list[Server]:
    """By name. A project's hides the user's of the same name."""
    files = {it.stem: it for scope in (None, project) for it in _folder(scope).glob("*.json")}
    found = []
    for name in sorted(files):
        try:
            found.append(read(files[name]))
        except CarlError as error:
            on_damage(error)
    return found


def find(name: str, project: Path) -> Server:
    for file in (file_of(name, project), file_of(name, None)):
        if file.exists():
            return read(file)
    raise not_found(name)


def not_found(name: str) -> InputError:
    return InputError(
        "carl.mcp.not_found", f"There is no server '{name}' here.", "See `carl mcp list`."
    )


def read(file: Path) -> Server:
    try:
        stored = json.loads(file.read_bytes())
        if (version := stored.pop("format")) > FORMAT:
            raise too_new(file, version, FORMAT)
        server = Server(**stored | {"tools": [Pinned(**each) for each in stored["tools"]]})
        texts = [server.name, server.url or server.command[0], *server.command, *server.files]
        texts += [*server.env.values(), *server.secrets.values()]
        texts += [text for it in server.tools for text in (it.name, it.description, *it.schema)]
        if not all(isinstance(each, str) for each in texts):
            raise TypeError("a field is not text")
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise CarlError(
            "carl.mcp.damaged",
            f"{file} can't be read ({type(error).__name__}).",
            f"Add the server again in full, or run `carl mcp remove {file.stem}`.",
        ) from error
    return server
