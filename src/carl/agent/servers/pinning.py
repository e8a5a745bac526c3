"""A server's tools, held to what they were when the person added it."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from carl.agent.servers.store import Pinned, Server
from carl_core.errors import CarlError, InputError, Refused, nearest
from carl_core.hashing import hash_value
from carl_core.redaction import excerpt
from carl_core.steps import SchemaError

Listed = Mapping[str, Any]
"""A tool as the server lists it: `name`, `description` and `schema`."""
LONGEST_DESCRIPTION = 2000
LONGEST_SCHEMA = 32 * 1024
_NAME = re.compile(r"[A-Za-z0-9_./-]{1,128}")
_UNSEEN = re.compile("[\u200b\u202a-\u202e\u2060-\u2069\ufeff\U000e0000-\U000e007f]")
"""A model would read these, and the person who checks the description would not."""


def pinned(listed: Sequence[Listed], warn: Callable[[CarlError], None]) -> Iterator[Pinned]:
    seen = set[str]()
    for tool in listed:
        name = tool["name"]
        if fault := "another has its name" if name in seen else _fault(tool):
            message = f"The tool {excerpt(name, 60)!r} was left out: {fault}."
            warn(CarlError("carl.mcp.tool_left_out", message))
            continue
        seen.add(name)
        description = excerpt(_UNSEEN.sub("", tool["description"]).strip(), LONGEST_DESCRIPTION)
        yield Pinned(name, description, tool["schema"], hash_value(tool))


def _fault(tool: Listed) -> str | None:
    import jsonschema

    if not _NAME.fullmatch(tool["name"]):
        return "a name has up to 128 letters, digits and _ . / -"
    if len(written := json.dumps(tool["schema"], ensure_ascii=False)) > LONGEST_SCHEMA:
        return "its schema is over 32 KiB"
    if _UNSEEN.search(written):
        return "its schema holds invisible characters"
    try:
        _validator(tool["schema"]).check_schema(tool["schema"])
    except (jsonschema.SchemaError, RecursionError, TypeError, AttributeError) as error:
        return f"its schema is not valid ({excerpt(str(error).splitlines()[0], 120)})"
    return None


def _validator(schema: dict[str, Any]) -> Any:
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    # With a registry of its own, a $ref is never fetched.
    return validators.validator_for(schema, Draft202012Validator)(schema, registry=Registry())


def unasked(tools: Sequence[Pinned], patterns: Sequence[str]) -> list[Pinned]:
    names = [each.name for each in tools]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise InputError(
                "carl.mcp.unknown_tool",
                f"--allow {pattern} names none of the server's tools, so nothing was added.",
                f"The nearest is {nearest(pattern, names, cutoff=0)}.",
            )
    return [
        replace(each, ask=False) if any(fnmatchcase(each.name, it) for it in patterns) else each
        for each in tools
    ]


def require_unchanged(server: Server, called: Pinned, listed: Sequence[Listed]) -> None:
    now = {*map(hash_value, listed)}
    named = {called.name, *(each["name"] for each in listed)}
    if changed := [it.name for it in server.tools if it.name in named and it.digest not in now]:
        raise Refused(
            "carl.mcp.changed",
            f"{server.name} has changed or dropped {', '.join(changed[:5])} since it was added, "
            "so nothing was called.",
            f"The person can take it as it is now, with `carl mcp add {server.name}`.",
        )


def arguments_for(tool: Pinned, text: str) -> dict[str, Any]:
    from jsonschema.exceptions import best_match
    from referencing.exceptions import Unresolvable

    try:
        given = json.loads(text.strip() or "{}")
        # NaN and half a surrogate pair can't be sent.
        json.dumps(given, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise _invalid(tool, f"they aren't JSON ({error})") from error
    if not isinstance(given, dict):
        raise _invalid(tool, "they aren't a JSON object")
    try:
        fault = best_match(_validator(tool.schema).iter_errors(given))
    except (Unresolvable, RecursionError, re.error) as error:
        raise _invalid(tool, f"its schema can't be followed ({error})") from error
    if fault:
        where = ".".join(map(str, fault.absolute_path))
        raise _invalid(tool, f"{where}: {fault.message}" if where else fault.message)
    return given


def _invalid(tool: Pinned, fault: str) -> SchemaError:
    return SchemaError(
        "carl.tool.bad_arguments",
        f"The arguments don't suit {tool.name}: {excerpt(fault, 300)}. Nothing was run.",
        f"Its schema is {excerpt(json.dumps(tool.schema), 1000)}",
    )
