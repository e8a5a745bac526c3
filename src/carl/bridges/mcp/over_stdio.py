"""One connection, on the process's own stdin and stdout."""

import os
import threading
from concurrent.futures import Future, wait
from typing import Any

import anyio
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from carl.bridges.mcp import tools, traces
from carl.bridges.mcp.connection import Connection, Terms
from carl.bridges.mcp.server import Methods
from carl.runtime import gate, trust
from carl.runtime.access.operations import A_YEAR
from carl.runtime.operation import Context, Event


def serve(context: Context, terms: Terms, name: str) -> dict[str, Any]:
    traces.finish_abandoned(context)
    wanted = {"name": name, "can": tools.wanted(terms.can), "minutes": A_YEAR}
    wanted["project"] = str(trust.folder_of(terms.folder))
    made = gate.run("identity.issue", wanted, Context(terms.folder, tokens=()))
    connection = Connection(context, made["access_token"], terms.folder)
    try:
        if terms.allow_minutes:
            terms.allow(made["session"])
        said = f"Serving MCP on stdio, as agent {name} in session {made['session']}."
        context.emit(Event("info", said))
        ended: Future[None] = Future()
        sdk = Methods(context, terms, lambda request: connection).sdk
        # Nothing interrupts a read of stdin, so a signal mustn't have to wait for that thread.
        threading.Thread(target=_speak, args=(sdk, context.wire, ended), daemon=True).start()
        while not context.stop_requested:
            if wait([ended], 0.1).done:
                ended.result()
                break
    finally:
        connection.close()
    return {"url": None, "connections": 1, "calls": connection.calls}


def _speak(sdk: Server[Any], wire: int, ended: Future[None]) -> None:
    async def run() -> None:
        out = anyio.wrap_file(os.fdopen(wire, "w", encoding="utf-8", newline="\n", closefd=False))
        async with stdio_server(stdout=out) as (reading, writing):
            await sdk.run(reading, writing, sdk.create_initialization_options())

    try:
        anyio.run(run)
    except Exception as error:  # noqa: BLE001 - it is raised again in the main thread
        _, fault = ExceptionGroup("", [error]).split((BrokenPipeError, anyio.BrokenResourceError))
        # A host that has stopped reading has hung up, which is no fault.
        if fault:
            ended.set_exception(error)
            return
    ended.set_result(None)
