"""What a call of another host's tool would do, from the tool's name and its arguments."""

import json
import os
import re
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from carl.bridges.hosts.identity import invalid
from carl.handles.data.addresses import is_public, plain_host
from carl.runtime.operation import UNCONFINED, Effect, Use
from carl.runtime.project import user_state
from carl.runtime.uses import reading
from carl_core.paths import real
from carl_core.redaction import excerpt
from carl_core.steps import SchemaError

Arguments = Mapping[str, Any]
Rule = Callable[[Arguments, Path], Iterable[Use]]
"""Is given the folder from which the tool's relative paths start."""
Declarations = Mapping[str, Mapping[str, str]]
"""For each tool: each of its effects, and the argument that names the target."""

TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
_NOT_THE_USERS = ("site-packages", "node_modules")
"""Nearly every environment has a cacert.pem, which is nobody's key."""
_EXAMPLE = 'Write tools={"cat": {"read": "path"}, "get": {"network": "url"}, "plan": {}}.'


def bad_call(fault: str) -> SchemaError:
    return SchemaError("carl.usage.invalid", fault, "Correct the call, and make it again.")


def uses_of(rules: Mapping[str, Rule], tool: str, given: object, cwd: Path) -> Iterator[Use]:
    if not (isinstance(tool, str) and TOOL_NAME.fullmatch(tool)):
        raise bad_call(f"'{excerpt(str(tool), 80)}' can't be the name of a tool.")
    if not isinstance(given, dict):
        raise bad_call(f"The arguments of {tool} are {type(given).__name__}, not an object.")
    try:
        json.dumps(given, sort_keys=True)
    except (TypeError, ValueError, RecursionError) as error:
        raise bad_call(f"The arguments of {tool} are not JSON: {error}.") from error
    yield from rules[tool](given, cwd) if tool in rules else [UNCONFINED]


def text_of(given: Arguments, key: str, default: str | None = None) -> str:
    value = default if given.get(key) in (None, "") else given[key]
    if not isinstance(value, str) or re.search("[\0\ud800-\udfff]", value):
        raise bad_call(f"The argument '{key}' must be given, as valid text.")
    return value


def paths(written: str, cwd: Path) -> list[Path]:
    """All that a host may take this for. Some trim it, expand `~`, or fold `..` before links."""
    at_home = os.path.expanduser(written.strip())  # noqa: PTH111 - Path's raises for ~nobody
    spellings = (cwd / it for it in (written, written.strip(), at_home))
    return [*dict.fromkeys(it for path in spellings for it in (path, Path(os.path.normpath(path))))]


def kept_in(folder: Path) -> Iterator[Path]:
    """Keys and the state, which CARL's own readers leave out of a folder and another's may not."""
    from carl.agent.files.walking import is_sensitive

    if (state := real(user_state())).is_relative_to(real(folder)):
        yield state
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if name not in _NOT_THE_USERS)
        parts = Path(parent).relative_to(folder).parts
        yield from (Path(parent, it) for it in sorted(files) if is_sensitive([*parts, it]))


def reaching(address: str) -> Iterator[Use]:
    from carl.handles.data.fetching import parsed

    # Parsers disagree on which host such an address names.
    if re.search(r"[\\\s]", address) or (url := parsed(address)).userinfo:
        raise bad_call("A URL may hold no backslash, white space or user's name.")
    host, _ = plain_host(url.raw_host.decode())
    # The policy hears of the name before any name server does.
    yield Use("network", host=host)
    if not _is_public(host):
        yield Use("network", host=host, private=True)


def _is_public(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        # The tool may have a proxy that knows the name, so it counts as private.
        return False
    return all(is_public(str(each[4][0])) for each in found)


def declared(tools: object) -> dict[str, Rule]:
    if not isinstance(tools, Mapping):
        raise invalid(f"`tools` is {type(tools).__name__}, not a mapping.", _EXAMPLE)
    for tool, targets in tools.items():
        if not (isinstance(tool, str) and TOOL_NAME.fullmatch(tool)):
            raise invalid(f"{tool!r} can't be the name of a tool.", _EXAMPLE)
        if not isinstance(targets, Mapping) or not all(
            effect in ("read", "write", "network") and isinstance(key, str) and key
            for effect, key in targets.items()
        ):
            fault = f"{tool} must map some of read, write and network to an argument's name."
            raise invalid(fault, f"{_EXAMPLE} Leave out a tool that does anything else.")
    return {tool: _rule({**targets}) for tool, targets in tools.items()}


def _rule(targets: Mapping[Effect, str]) -> Rule:
    def uses(given: Arguments, cwd: Path) -> Iterator[Use]:
        for effect, key in targets.items():
            if effect == "network":
                yield from reaching(key if "://" in key else text_of(given, key))
                continue
            for path in paths(text_of(given, key), cwd):
                yield from reading(path) if effect == "read" else [Use(effect, path)]
                yield from (Use(effect, each) for each in kept_in(path))

    return uses
