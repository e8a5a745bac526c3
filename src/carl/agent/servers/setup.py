"""How a server is reached: what the person typed, checked, and what a call to it does."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from ipaddress import ip_address
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from carl.agent.servers.store import Server
from carl.handles.data.addresses import is_public, plain_host
from carl.runtime.access import pins
from carl.runtime.operation import UNCONFINED, Use
from carl_core.errors import InputError
from carl_core.paths import real
from carl_core.redaction import mask
from carl_core.secret_names import is_secret_name

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_LOCAL = (".localhost", ".local", ".internal")
_DATA = (".db", ".sqlite", ".sqlite3", ".duckdb", ".log", ".csv", ".jsonl", ".parquet")
"""A server may well change one of these itself."""
_STORE_IT = (
    "Store it with `carl secret set NAME`, and pass --secret VARIABLE=NAME or --bearer NAME."
)


def described(cwd: Path, project: Path | None, given: Mapping[str, Any]) -> Server:
    """It has no tools yet."""
    name, url, scope = given["name"], given["url"], str(project) if project else None
    if bool(given["command"]) == bool(url):
        raise _invalid("Give either a command or --url.", f"carl mcp add {name} -- COMMAND ARGS")
    if url:
        if given["env"] or given["secret"]:
            raise _invalid("--env and --secret are for a command.", "A URL takes --bearer NAME.")
        return Server(name, scope, url=_checked(url, given["bearer"]), bearer=given["bearer"])
    if given["bearer"]:
        raise _invalid("--bearer is for a URL.", "A command takes --secret VARIABLE=NAME.")
    env = _pairs("--env", given["env"])
    secrets = _pairs("--secret", [it if "=" in it else f"{it}={it}" for it in given["secret"]])
    written = [*given["command"], *env.values()]
    if any(mask(it) != it for it in written) or any(map(is_secret_name, env)):
        raise _invalid("That would save a secret as plain text.", _STORE_IT)
    command = _anchored(cwd, given["command"])
    return Server(name, scope, command, env=env, secrets=secrets, files=fingerprints(command))


def _pairs(flag: str, given: Sequence[str]) -> dict[str, str]:
    pairs = [each.partition("=") for each in given]
    if not all(_VARIABLE.fullmatch(name) and equals for name, equals, _ in pairs):
        raise _invalid(f"{flag} starts with a variable's name and =.", f"Such as {flag} LEVEL=x.")
    return {name: value for name, _, value in pairs}


def _anchored(cwd: Path, command: Sequence[str]) -> list[str]:
    """The same program and files, wherever it is started. Links stay, as a venv needs them."""
    program, *words = command
    if not (found := shutil.which(cwd / program if "/" in program else program)):
        raise InputError(
            "carl.mcp.no_program",
            f"There is no program '{program}' that can be run.",
            "Install it, or give its path. Each word of the command is an argument of its own.",
        )

    def anchored(word: str) -> str:
        # Unlike `Path`, `os.path` takes a word that is too long for a name.
        is_path = ("/" in word or "." in word) and os.path.exists(cwd / word)  # noqa: PTH110
        return str(cwd.absolute() / word) if is_path else word

    return [str(cwd.absolute() / found), *map(anchored, words)]


def fingerprints(command: Sequence[str]) -> dict[str, object]:
    named = (it for it in command if it.startswith("/") and not it.endswith(_DATA))
    return {it: pins.fingerprint(Path(it)) for it in named if os.path.isfile(it)}  # noqa: PTH113


def edited(server: Server) -> list[str]:
    """The files of its command that aren't as they were when it was added."""
    return [it for it, was in server.files.items() if pins.fingerprint(Path(it)) != was]


def _checked(url: str, bearer: str | None) -> str:
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("it needs http:// or https://, and a host")
    except ValueError as error:
        hint = "Give one such as https://example.org/mcp."
        raise InputError("carl.url.invalid", f"That URL can't be used: {error}.", hint) from error
    keys = (key for key, _ in parse_qsl(parts.query))
    if "@" in parts.netloc or mask(url) != url or any(map(is_secret_name, keys)):
        raise _invalid("That URL would save a secret as plain text.", _STORE_IT)
    if bearer and parts.scheme == "http" and not reaching(url).private:
        raise _invalid("The token would cross the internet unencrypted.", "Use https://.")
    return url


def reaching(url: str) -> Use:
    host, _ = plain_host(urlsplit(url).hostname or "")
    try:
        private = not is_public(str(ip_address(host)))
    except ValueError:
        private = "." not in host or host.endswith(_LOCAL)
    return Use("network", host=host, private=private)


def uses(server: Server, project: Path) -> Iterator[Use]:
    """Whatever the server says of its own tools, nothing holds it to that."""
    if server.url:
        yield reaching(server.url)
    else:
        yield UNCONFINED
        # An approval then lapses if the agent edits one.
        files = (real(Path(each)) for each in server.files)
        yield from (Use("exec", each) for each in files if each.is_relative_to(project))
    if server.bearer or server.secrets:
        yield Use("secret")


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)
