"""Operations for another program to call. A guest is always an agent, and never the person."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from carl.agent.catalogue import READ_ONLY, Catalogue, as_tool
from carl.agent.clipping import LONGEST_OUTPUT, clip, size
from carl.agent.hooks import Hooks
from carl.agent.toolbox import Action, Result, Toolbox, read_only
from carl.runtime import gate, index, trust
from carl.runtime.access import tokens
from carl.runtime.access.tools import visible_tools
from carl.runtime.operation import Context
from carl.runtime.settings import setting
from carl_core.errors import CarlError, Refused, as_carl_error
from carl_core.files import to_json
from carl_core.steps import new_id, outcome_of

NOT_FOR_GUESTS = ("identity.delegate", "approval.approve", "approval.reject", "host.call")
"""A token or a yes would outlast the connection, and `host.call` is an adapter's own."""


@dataclass(frozen=True)
class Offer:
    operation: str
    name: str
    """As a tool: letters, digits, `_` and `-`."""
    description: str
    schema: dict[str, Any]


@dataclass(frozen=True)
class Reply:
    value: Any
    """As `--json` prints it, an error too. If that is too long: `clipped`, `handle` and `text`."""
    error: CarlError | None = None
    notes: tuple[str, ...] = ()
    """What the project's hooks, or a limit, have to add."""
    images: tuple[bytes, ...] = ()
    """A screenshot, or those of another server's tool."""

    @property
    def text(self) -> str:
        return "\n\n".join([_json(self.value), *self.notes])


def operations(token: str, patterns: Sequence[str] = ("*",)) -> list[str]:
    """Those that this identity may call. In a folder that isn't trusted, only some that read."""
    principal = tokens.verify(token)
    trusted = principal.project is not None and trust.is_trusted(principal.project)
    return [
        name
        for name in visible_tools(principal)
        if name not in NOT_FOR_GUESTS
        and (trusted or name in (*READ_ONLY, "presence"))
        and any(fnmatchcase(name, pattern) for pattern in patterns)
    ]


def offer(operation: str) -> Offer:
    tool = as_tool(operation)
    return Offer(operation, tool.name, tool.description, tool.schema)


def offered(token: str, patterns: Sequence[str] = ("*",)) -> list[Offer]:
    return [*map(offer, operations(token, patterns))]


def call(
    operation: str,
    arguments: Mapping[str, Any],
    context: Context,
    checks: Sequence[gate.Check] = (),
) -> Reply:
    """As the agent in `context.tokens`, and as the chat would: with hooks, trust and a time limit.

    Whatever goes wrong is a reply. `context.stop_requested` stops the call, from any thread.
    A run has a process of its own, so of `train` it stops only the watching.
    """
    if not context.tokens:
        raise Refused(
            "carl.identity.missing",
            "A guest needs an identity, or it would act as the person.",
            "Make one with `carl identity issue NAME`.",
        )
    try:
        index.require_known(operation)
        toolbox = _toolbox(context, checks)
        result = toolbox.perform(Action(new_id(), operation, dict(arguments)))
    except Exception as cause:  # noqa: BLE001 - the guest is told
        result = Result(outcome_of(cause), error=as_carl_error(cause))
    value = result.value
    if error := result.error:
        value = {"error": error.to_dict(), **error.context}
    notes = (clip("\n\n".join(result.notes), 4096),) if result.notes else ()
    room = LONGEST_OUTPUT - sum(size(each) + 2 for each in notes)
    return Reply(_bounded(value, context, room, error), error, notes, (*result.images,))


def _toolbox(context: Context, checks: Sequence[gate.Check]) -> Toolbox:
    folder = trust.folder_of(context.cwd)
    trusted = trust.is_trusted(folder)
    return Toolbox(
        Catalogue([], "free"),
        replace(context),
        context,
        Hooks(folder, trusted=trusted),
        float(setting("tool_timeout", context.cwd)),
        LONGEST_OUTPUT,
        [_is_for_guests, *checks, *([] if trusted else [gate.Ceiling(read_only)])],
    )


def _is_for_guests(request: gate.Request) -> None:
    if request.name in NOT_FOR_GUESTS:
        message = f"{request.name} is not offered to other programs."
        raise Refused("carl.gate.capability", message, "Use the command line.")


def _bounded(value: Any, context: Context, room: int, error: CarlError | None) -> Any:
    plain = json.loads(to_json(value))
    if size(whole := _json(plain)) <= room:
        return json.loads(whole)
    cut: dict[str, Any] = {"clipped": True, "handle": None}
    if error:
        cut["error"] = {key: it and clip(it, 1024) for key, it in error.to_dict().items()}
    try:
        keeper = Context(context.cwd, tokens=context.tokens)
        cut["handle"] = gate.run("handle.open", {"text": whole}, keeper)["handle"]
        where = f"; handle_read gives any range of {cut['handle']}"
    except CarlError as fault:
        where = f"; the rest could not be kept ({fault.code})"
    # As a JSON string, each quote and backslash takes two bytes.
    return cut | {"text": clip(whole, (room - size(_json(cut)) - 32) // 2, where)}


def _json(value: Any) -> str:
    """A file's name may hold a lone surrogate, which no transport takes."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="replace").decode()
