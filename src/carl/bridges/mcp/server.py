"""The protocol's methods, whatever the transport."""

import asyncio
import base64
import json
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mcp_types as types
from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.shared.exceptions import MCPError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from carl.bridges import guests
from carl.bridges.mcp import eliciting, tools
from carl.bridges.mcp.connection import Connection, Terms
from carl.bridges.mcp.progress import Progress
from carl.llm.images import measured
from carl.runtime import bodies
from carl.runtime.operation import Context, Event
from carl_core import __version__
from carl_core.errors import CarlError, InputError, as_carl_error

Request = ServerRequestContext[Any, Any]
MOST_UNANSWERED = 256
INSTRUCTIONS = """CARL post-trains language models, and says whether one really got better.
Check data with data_check, then train. For a long run, pass detach, then call run_wait with a \
timeout until it has ended: cancelling train stops its run.
On carl.approval.required, show the person the command in the hint, and never run it yourself. \
Once they have run it, repeat the very same call."""


class Methods:
    def __init__(self, server: Context, terms: Terms, of: Callable[[Request], Connection]) -> None:
        """`of` gives a request's connection. It may block."""
        self._server, self._terms, self._of = server, terms, of
        self.sdk: Server[Any] = Server(
            "carl",
            version=__version__,
            instructions=INSTRUCTIONS,
            # No argument is mirrored in a header, so the SDK needn't list the tools at each call.
            get_tool_input_schema=lambda name: None,
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
        )
        self.sdk.middleware[:] = [self._noticing_cancellations]

    async def _list_tools(self, request: Request, params: object) -> types.ListToolsResult:
        try:
            return types.ListToolsResult(tools=await asyncio.to_thread(self._tools, request))
        except CarlError as error:
            said = f"{error.message} {error.hint or ''}"
            raise MCPError(types.INTERNAL_ERROR, said, error.to_dict()) from error

    def _tools(self, request: Request) -> list[types.Tool]:
        connection = self._of(request)
        names = connection.operations()
        dotted = [tools.own_presence()] if self._terms.dots and "presence" in names else []
        return [*(tools.described(name, connection.at_most(name)) for name in names), *dotted]

    async def _call_tool(
        self, request: Request, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        try:
            return await self._answer(request, params)
        except (CarlError, OSError) as cause:
            error = as_carl_error(cause)
            return _result(guests.Reply({"error": error.to_dict()}, error))

    async def _answer(
        self, request: Request, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        given = params.arguments or {}
        if len(json.dumps(given, ensure_ascii=False).encode(errors="replace")) > bodies.LARGEST:
            hint = "Put the text in a file, and name the file."
            raise InputError("carl.mcp.too_large", "A request may have 4 MiB.", hint)
        connection = await asyncio.to_thread(self._of, request)
        operation = await asyncio.to_thread(connection.operation_named, params.name, given)
        for id, answer in (params.input_responses or {}).items():
            await asyncio.to_thread(eliciting.take, connection, id, answer)
        progress = Progress()
        reply = await _follow(request, connection, operation, given, progress)
        if (asked := _awaited(reply)) and self._may_ask(request) and not params.input_responses:
            connection.asked.add(asked["id"])
            form = eliciting.question(asked)
            if request.protocol_version in MODERN_PROTOCOL_VERSIONS:
                return types.InputRequiredResult(
                    input_requests={asked["id"]: types.ElicitRequest(params=form)}
                )
            if await self._says_yes(request, connection, asked["id"], form):
                reply = await _follow(request, connection, operation, given, progress)
        if asked := _awaited(reply):
            said = f"{asked['actor']} waits: `carl approval list` shows request {asked['id']}."
            self._server.emit(Event("info", said))
        return _result(replace(reply, notes=(*reply.notes, *progress.warnings)))

    def _may_ask(self, request: Request) -> bool:
        able = request.session.client_capabilities
        return self._terms.elicit and able is not None and able.elicitation is not None

    async def _says_yes(
        self, request: Request, connection: Connection, id: str, form: types.ElicitRequestFormParams
    ) -> bool:
        try:
            answer = await request.session.elicit_form(
                form.message, form.requested_schema, request.request_id
            )
        except MCPError as error:
            self._server.warn_of(CarlError("carl.mcp.not_asked", f"The host didn't ask: {error}"))
            return False
        return await asyncio.to_thread(eliciting.take, connection, id, answer)

    async def _noticing_cancellations(self, ctx: Request, call_next: CallNext) -> HandlerResult:
        """The SDK cancels a handler in the same way when its client merely goes away."""
        id = (ctx.params or {}).get("requestId")
        if ctx.method == "notifications/cancelled" and isinstance(id, str | int):
            connection = await asyncio.to_thread(self._of, ctx)
            if (call := connection.by_request.pop(str(id), None)) and call.operation == "train":
                threading.Thread(target=connection.stop_its_run, args=(call,), daemon=True).start()
        return await call_next(ctx)


async def _follow(
    request: Request,
    connection: Connection,
    operation: str,
    arguments: dict[str, Any],
    progress: Progress,
) -> guests.Reply:
    unanswered, id = connection.by_request, str(request.request_id)
    if len(unanswered) >= MOST_UNANSWERED:
        unanswered.pop(next(iter(unanswered)))
    call = unanswered[id] = connection.start(operation, arguments, progress.hear)
    call.reply.add_done_callback(progress.stir)
    try:
        while progress.waiting or not call.reply.done():
            await progress.stirred.wait()
            progress.stirred.clear()
            while progress.waiting:
                await request.session.report_progress(*progress.waiting.popleft())
    except BaseException:
        call.context.stop_requested = True
        raise
    unanswered.pop(id, None)
    return call.reply.result()


def _awaited(reply: guests.Reply) -> dict[str, Any] | None:
    waits = reply.error and reply.error.code == "carl.approval.required"
    return reply.value.get("approval") if waits else None


def _image(data: bytes) -> types.ImageContent:
    return types.ImageContent(mime_type=measured(data)[0], data=base64.b64encode(data).decode())


def _result(reply: guests.Reply) -> types.CallToolResult:
    value = reply.value
    return types.CallToolResult(
        content=[
            types.TextContent(text=reply.text),
            *map(_image, reply.images),
        ],
        structured_content=value if isinstance(value, dict) else {"result": value},
        is_error=reply.error is not None,
    )
