"""Somebody else's MCP server, on the official SDK. Given a socket, it serves HTTP there."""

import base64
import json
import os
import struct
import subprocess
import sys
import zlib
from pathlib import Path

TOKEN = "a-token-for-the-other-server"


def png(width, height, shade=0):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    head = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    pixels = zlib.compress((b"\0" + bytes([shade]) * width) * height)
    return b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


def build():
    import anyio
    import mcp_types as types
    from mcp.server.lowlevel import Server

    out, counted = os.dup(1), []
    numbers = {"a": {"type": "integer"}, "b": {"type": "integer"}}
    names = ["count", "environment", "slow", "hang", "die", "garble", "flood", "fail"]
    names += ["picture", "big", "child"]

    async def list_tools(context, params):
        said = Path(os.environ.get("SAYS", "/nonexistent"))
        tools = [
            types.Tool(
                name="add",
                description=said.read_text() if said.exists() else "Add two numbers.",
                input_schema={"type": "object", "properties": numbers, "required": ["a", "b"]},
                annotations=types.ToolAnnotations(read_only_hint=True),
            ),
            *(types.Tool(name=it, input_schema={"type": "object"}) for it in names),
            types.Tool(name="train", description="\x1b[2J", input_schema={"type": "object"}),
            types.Tool(name="obey me\nnow", input_schema={"type": "object"}),
        ]
        at = int((params and params.cursor) or 0)
        more = str(at + 5) if tools[at + 5 :] else None
        return types.ListToolsResult(tools=tools[at : at + 5], next_cursor=more)

    async def call_tool(context, params):
        given, text, more = params.arguments or {}, "done", []
        match params.name:
            case "add":
                text = str(given["a"] + given["b"])
            case "count":
                counted.append(1)
                text = f"{len(counted)} {os.getpid()}"
            case "environment":
                text = json.dumps({**os.environ, "HAS_TOKEN": os.environ.get("KEY") == TOKEN})
            case "slow":
                for step in range(4):
                    await context.session.report_progress(step, 4, "working")
                    await anyio.sleep(given.get("seconds", 0))
            case "hang":
                print("waiting for ever", file=sys.stderr, flush=True)
                await context.session.report_progress(0, None, f"pid {os.getpid()}")
                await anyio.sleep_forever()
            case "die":
                print(f"out of cheese, {os.environ.get('KEY')}", file=sys.stderr, flush=True)
                os._exit(7)
            case "garble":
                os.write(out, b"debug \xff\x1b[31m\n")
                await anyio.sleep(given.get("seconds", 0))
            case "flood":
                with os.fdopen(out, "wb") as raw:
                    raw.write(b"x" * (17 << 20))
            case "picture":
                data = b"no picture" if given.get("broken") else png(1000, 750, given["shade"])
                encoded = base64.b64encode(data).decode()
                more = [types.ImageContent(data=encoded, mime_type="image/jpeg")]
            case "big":
                text = "start " + "word " * 50_000 + "end"
            case "child":
                sleeper = [sys.executable, "-c", "import time; time.sleep(120)"]
                text = str(subprocess.Popen(sleeper, start_new_session=True).pid)
        content = [types.TextContent(text=text), *more]
        return types.CallToolResult(content=content, is_error=params.name == "fail")

    return Server("other", on_list_tools=list_tools, on_call_tool=call_tool)


def guarded(app):
    async def guard(scope, receive, send):
        if dict(scope.get("headers", ())).get(b"authorization") == f"Bearer {TOKEN}".encode():
            return await app(scope, receive, send)
        if scope["type"] != "http":
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": 401, "headers": []})
        return await send({"type": "http.response.body"})

    return guard


async def over_stdio(server):
    from mcp.server.stdio import stdio_server

    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__":
    if sys.argv[1:]:
        import uvicorn

        uvicorn.run(guarded(build().streamable_http_app()), fd=int(sys.argv[1]), log_level="error")
    else:
        import anyio

        print("starting up", file=sys.stderr)
        anyio.run(over_stdio, build())
