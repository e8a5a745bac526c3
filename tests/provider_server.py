"""A loopback server that speaks Anthropic's protocol and OpenAI's, and enforces their rules.

A token is four bytes of JSON, or 750 pixels of a PNG. A request that breaks a rule gets the
protocol's 400 and is listed in `violations`. One that is too long for the window gets the
protocol's error, and is not.
"""

import base64
import hashlib
import itertools
import json
import re
import struct
import threading
from collections import deque
from dataclasses import dataclass, field
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

KEY = "sk-test-0f1e2d3c4b5a69788796a5b4c3d2e1f0"
MODEL = "test-model"
INPUT_PRICE, OUTPUT_PRICE = "3", "15"
WINDOW = 200_000
KEY_NAMES = {
    "anthropic": "ANTHROPIC_API_KEY",
    "openai": "OPENAI_API_KEY",
    "openrouter": "OPENROUTER_API_KEY",
    "ollama": "OLLAMA_API_KEY",
    "llamacpp": "LLAMA_API_KEY",
    "vllm": "VLLM_API_KEY",
}
NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")

TOOLSET = "computer_toolset_20260801"
MAGIC = {"image/png": b"\x89PNG", "image/jpeg": b"\xff\xd8", "image/gif": b"GIF8"}
MAGIC |= {"image/webp": b"RIFF"}
_PNG = re.compile(r"iVBORw0KGgo[A-Za-z0-9+/=]{21,}")


@dataclass
class Reply:
    text: str = ""
    calls: tuple = ()
    stop: str | None = None
    """In Anthropic's words: max_tokens, refusal or pause_turn."""
    thinking: str = ""
    delay: float = 0
    """Seconds between pieces."""
    then: str | None = None
    """After the content: `hang`, `break` (the connection), `end` (cleanly, too soon) or `error`."""
    ids: bool = True
    usage: bool = True
    counts: dict | None = None
    """Reported in place of the true usage, under Anthropic's names."""
    whole: bool = False
    """As plain JSON, from a server that ignores `stream`."""
    raw: bytes | None = None
    """The whole body, labelled as JSON whatever it is."""
    finish: bool = True
    """Without it, the stream has its last event but no reason for stopping."""
    cost: float | None = None
    status: int = 200
    headers: dict = field(default_factory=dict)
    code: str | None = None
    silent: bool = False


def say(text, **how):
    return Reply(text, **how)


def call(name, arguments=None, text="", **how):
    return calls((name, {} if arguments is None else arguments), text=text, **how)


def calls(*wanted, text="", **how):
    """Arguments are a dict, or the raw text that the model is to write.

    `computer.ACTION` names a member of Anthropic's toolset.
    """
    raw = tuple((name, it if isinstance(it, str) else json.dumps(it)) for name, it in wanted)
    return Reply(text, raw, **how)


def fail(status, message="Scripted failure", *, retry_after=0, code=None):
    """By default it asks for no wait, so that tests of retries are quick."""
    headers = {} if retry_after is None else {"retry-after": str(retry_after)}
    return Reply(message, status=status, headers=headers, code=code)


def hang(text=""):
    """Says `text`, or not even its headers, and then nothing until the server is closed."""
    return Reply(text, then="hang", silent=not text)


def tokens(value):
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    sizes = [struct.unpack(">II", base64.b64decode(it[:32])[16:]) for it in _PNG.findall(text)]
    written = len(_PNG.sub("", text).encode(errors="replace"))
    return -(-written // 4) + sum(width * height // 750 for width, height in sizes)


def images(body):
    """The bytes of each image in a request of either protocol."""
    found = []
    for message in body["messages"]:
        for block in _parts(message):
            for part in [block, *_parts(block)]:
                if part["type"] == "image":
                    found.append(_decoded(part["source"]["media_type"], part["source"]["data"]))
                elif part["type"] == "image_url":
                    url = re.fullmatch(r"data:(.+?);base64,(.*)", part["image_url"]["url"])
                    need(url and message["role"] == "user", "a user's data URL is needed")
                    found.append(_decoded(*url.groups()))
    return found


def _parts(holder):
    return holder["content"] if isinstance(holder.get("content"), list) else []


def _decoded(media_type, text):
    data = base64.b64decode(text, validate=True)
    need(len(text) <= 5 * 2**20, "an image has at most 5 MB")
    need(data.startswith(MAGIC[media_type]), "an image must be of its media type")
    return data


@cache
def _adapter(kind):
    from pydantic import ConfigDict, TypeAdapter

    # A list, since a TypedDict itself takes no config.
    return TypeAdapter(list[kind], config=ConfigDict(arbitrary_types_allowed=True))


def _conforms(kind, value):
    """To a type of the SDK's, with no key that it lacks."""
    _adapter(kind).validate_python([value], extra="forbid")


def _use(name):
    family, dot, member = name.partition(".")
    is_member = dot and family == "computer"
    return {"name": member, "toolset_name": family} if is_member else {"name": name}


class Broken(Exception):
    pass


def need(condition, rule):
    if not condition:
        raise Broken(rule)


class ProviderServer:
    def __init__(self):
        self.requests, self.violations, self.headers, self.usages = [], [], [], []
        self.otherwise = None
        self.window = WINDOW
        self.drops_tools = False
        """As a server does whose template has no place for them. Only in OpenAI's protocol."""
        self.blind = None
        """The failure with which a request that holds an image is answered."""
        self.pages = {}
        """JSON by path, for what a server tells of itself. It may replace /v1/models.

        A GET may also have `(status, raw bytes)`, or None to be hung up on.
        """
        self.needs_key = True
        self.hanging = threading.Event()
        self._script, self._closed = deque(), threading.Event()
        self._cache, self._signed, self._numbers = set(), {}, itertools.count(1)
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, kind, *rest):
        self._closed.set()
        self._http.shutdown()
        self._http.server_close()
        assert kind or not self.violations, self.violations

    def script(self, *replies):
        self._script.extend(replies)

    def environment(self, provider="anthropic", window=None):
        self.window = window or WINDOW
        return {
            "CARL_PROVIDER": provider,
            "CARL_BASE_URL": self.url + ("" if provider == "anthropic" else "/v1"),
            "CARL_CHAT_MODEL": MODEL,
            "CARL_CONTEXT_WINDOW": str(self.window),
            "CARL_INPUT_PRICE": INPUT_PRICE,
            "CARL_OUTPUT_PRICE": OUTPUT_PRICE,
            KEY_NAMES[provider]: KEY,
        }

    def _next(self, body):
        reply = self._script.popleft() if self._script else self.otherwise
        need(reply is not None, "the script has no reply left")
        return reply(body) if callable(reply) else reply


@pytest.fixture
def provider(monkeypatch):
    """A started server that CARL is pointed at. `provider.use("openai", window=8192)` switches."""
    with ProviderServer() as server:

        def use(name="anthropic", window=None):
            for variable in KEY_NAMES.values():
                monkeypatch.delenv(variable, raising=False)
            for variable, value in server.environment(name, window).items():
                monkeypatch.setenv(variable, value)

        server.use = use
        use()
        yield server


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        try:
            super().handle()
        except ConnectionError:
            # The client was interrupted.
            self.close_connection = True

    def do_GET(self):
        server, path = self.server.owner, self.path.partition("?")[0]
        server.headers.append(dict(self.headers))
        pages = {"/v1/models": {"object": "list", "data": [{"id": MODEL}]}} | server.pages
        page = pages.get(path, (404, {"error": "Not found"}))
        if page is None:
            self.close_connection = True
        else:
            self._json(*page if isinstance(page, tuple) else (200, page))

    def do_POST(self):
        server, path = self.server.owner, self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        server.headers.append(dict(self.headers))
        kind = {"/v1/messages": _Anthropic, "/v1/chat/completions": _OpenAI}.get(path)
        if not kind:
            found = path in server.pages
            return self._json(200 if found else 404, server.pages.get(path, {"error": "Not found"}))
        protocol = kind(server, body)
        server.requests.append(body)
        try:
            reply = self._reply(protocol)
        except (Broken, AssertionError, LookupError, TypeError, ValueError) as error:
            server.violations.append(f"{type(error).__name__}: {error}")
            reply = fail(400, str(error))
        if reply.status != 200:
            return self._json(reply.status, protocol.error(reply), reply.headers)
        if reply.whole or reply.raw:
            return self._json(200, reply.raw or protocol.whole(reply))
        return self._hang() if reply.silent else self._stream(protocol, reply)

    def _reply(self, protocol):
        if protocol.server.needs_key and not protocol.is_authorised(self.headers):
            return fail(401, "invalid x-api-key", code="invalid_api_key")
        body = protocol.body
        need(body["model"] and body["messages"], "model and messages are required")
        need(body.get("stream") is True, "this server only streams")
        need(type(protocol.most) is int and protocol.most >= 1, "max_tokens must be at least 1")
        json.dumps(body, ensure_ascii=False, allow_nan=False).encode()
        protocol.check()
        if images(body) and protocol.server.blind:
            return protocol.server.blind
        return protocol.overflow() or _within(protocol.most, protocol.server._next(body))

    def _stream(self, protocol, reply):
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for event in protocol.content(reply):
            self._chunk(event)
            if reply.delay and protocol.server._closed.wait(reply.delay):
                break
        if reply.then == "hang":
            self._hang()
        elif reply.then == "break":
            self.close_connection = True
        else:
            last = {"error": [protocol.failure()], "end": []}.get(reply.then)
            for event in [*(protocol.ending(reply) if last is None else last), ""]:
                self._chunk(event)

    def _hang(self):
        self.server.owner.hanging.set()
        self.server.owner._closed.wait()
        self.close_connection = True

    def _chunk(self, text):
        data = text.encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def _json(self, status, value, headers=None):
        data = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        own = {"content-type": "application/json", "content-length": str(len(data))}
        for name, text in (own | (headers or {})).items():
            self.send_header(name, text)
        self.end_headers()
        self.wfile.write(data)


def _written(reply):
    return tokens(reply.thinking + reply.text + "".join(raw for _, raw in reply.calls))


def _reported(reply, true):
    return {} if not reply.usage else true if reply.counts is None else reply.counts


def _within(most, reply):
    """A reply is cut off at max_tokens, wherever that falls."""
    if reply.status != 200 or _written(reply) <= most:
        return reply
    left, kept = most * 4, []
    for whole in (reply.thinking, reply.text, *(raw for _, raw in reply.calls)):
        kept.append(whole.encode()[: max(left, 0)].decode(errors="ignore"))
        left -= len(whole.encode())
    cut = tuple((name, raw) for (name, _), raw in zip(reply.calls, kept[2:], strict=True) if raw)
    changed = {"thinking": kept[0], "text": kept[1], "calls": cut, "stop": "max_tokens"}
    return Reply(**vars(reply) | changed)


def _pieces(text):
    size = max(5, len(text) // 40)
    return [text[at : at + size] for at in range(0, len(text), size)]


def _check_tools(tools, schema_key):
    names = [tool["name"] for tool in tools]
    need(len(set(names)) == len(names), "tool names must be unique")
    for tool in tools:
        need(NAME.fullmatch(tool["name"]), f"tool name {tool['name']!r} must match {NAME.pattern}")
        schema = tool[schema_key]
        need(schema.get("type") == "object", f"{tool['name']}: its schema must be of an object")
        need(not {"oneOf", "anyOf", "allOf"} & schema.keys(), "no oneOf at a schema's top level")


class _Anthropic:
    def __init__(self, server, body):
        self.server, self.body, self.most = server, body, body.get("max_tokens")

    def is_authorised(self, headers):
        need(headers["anthropic-version"], "anthropic-version is required")
        return headers["x-api-key"] == KEY or headers["authorization"] == f"Bearer {KEY}"

    @staticmethod
    def _blocks(content):
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def _prompt(self):
        """Every block with its role, in the order that they are cached in."""
        body = self.body
        return [
            *(("tool", each) for each in body.get("tools", ())),
            *(("system", each) for each in self._blocks(body.get("system") or [])),
            *((it["role"], b) for it in body["messages"] for b in self._blocks(it["content"])),
        ]

    def check(self):
        messages, seen, waiting = self.body["messages"], set(), []
        need(not {"temperature", "top_p", "top_k"} & self.body.keys(), "no sampling parameters")
        _check_tools([it for it in self.body.get("tools", ()) if "type" not in it], "input_schema")
        self._check_by_the_sdk()
        marks = sum("cache_control" in block for _, block in self._prompt())
        need(marks + ("cache_control" in self.body) <= 4, "at most 4 blocks with cache_control")
        need(messages[0]["role"] == "user", "the first message must be the user's")
        last = messages[-1]["role"]
        need(last == "user" or self.server._signed.get("paused"), "no assistant prefill")
        for role, block in self._prompt():
            self._check_block(role, block)
        for message in messages:
            blocks = self._blocks(message["content"])
            need(message["role"] in ("user", "assistant"), "a role is user or assistant")
            need(blocks, "messages must have non-empty content")
            results = [it["tool_use_id"] for it in blocks if it["type"] == "tool_result"]
            need(sorted(results) == sorted(waiting), f"tool_use {waiting}, tool_result {results}")
            first = blocks[: len(results)]
            need(all(it["type"] == "tool_result" for it in first), "tool_result blocks come first")
            waiting = [it["id"] for it in blocks if it["type"] == "tool_use"]
            for id in waiting:
                need(re.fullmatch(r"[a-zA-Z0-9_-]+", id), f"tool_use id {id!r} is malformed")
                need(id not in seen, "tool_use ids must be unique")
                seen.add(id)
        need(not waiting, "a tool_use has no tool_result")

    def _check_by_the_sdk(self):
        from anthropic import types
        from anthropic.types.computer_member_name import COMPUTER_MEMBER_NAME_VALUES as MEMBERS

        tools, families = self.body.get("tools", ()), {}
        declared = [each for each in tools if "type" in each]
        for each in declared:
            _conforms(types.ComputerToolset20260801Param, each)
        names = [it.get("name", "computer") for it in tools]
        need(names.count("computer") <= 1, "the toolset's name must be unique")
        for _, block in self._prompt():
            family = block.get("toolset_name")
            if block.get("type") == "tool_use":
                families[block["id"]] = family
                if family:
                    _conforms(types.ToolUseBlockParam, block)
                    need(declared and family == "computer", "its toolset isn't declared")
                    need(block["name"] in MEMBERS, f"the toolset has no {block['name']}")
            elif block.get("type") == "tool_result":
                paired = families.get(block["tool_use_id"])
                need(family == paired, "a result has the toolset_name of its tool_use")
                if family or _parts(block):
                    _conforms(types.ToolResultBlockParam, block | {"content": ""})
                for part in _parts(block):
                    is_text = part["type"] == "text"
                    need(is_text or not block.get("is_error"), "an error holds only text")
                    _conforms(types.TextBlockParam if is_text else types.ImageBlockParam, part)

    def _check_block(self, role, block):
        kind = block.get("type")
        if kind == "text":
            need(block["text"].strip(), "text content blocks must contain non-whitespace text")
        elif kind == "tool_use":
            need(role == "assistant", "tool_use is the assistant's")
            need(isinstance(block["input"], dict), "tool_use.input must be an object")
            need(0 < len(block["name"]) <= 200, "tool_use.name must have 1 to 200 characters")
        elif kind == "tool_result":
            need(role == "user", "tool_result is the user's")
            need(block.get("content") or not block.get("is_error"), "an error needs content")
        elif kind == "thinking":
            need("cache_control" not in block, "thinking can't be marked for caching")
            signed = self.server._signed.get(block["signature"])
            need(signed == (self.body["model"], block["thinking"]), "invalid thinking signature")
        else:
            need(role == "tool", f"unknown block type {kind}")

    def _prefixes(self):
        """A digest and a count of tokens at the end of each block, and whether it is marked."""
        digest, count = hashlib.sha256(self.body["model"].encode()), 0
        for role, block in self._prompt():
            bare = {key: value for key, value in block.items() if key != "cache_control"}
            digest.update(json.dumps([role, bare]).encode())
            count += tokens(bare)
            yield digest.digest(), count, "cache_control" in block

    def overflow(self):
        size, window = list(self._prefixes())[-1][1], self.server.window
        if size > window:
            return fail(400, f"prompt is too long: {size} tokens > {window} maximum")
        return None

    def _input(self):
        prefixes, cache = list(self._prefixes()), self.server._cache
        marked = [at for at, each in enumerate(prefixes) if each[2]]
        marked += [len(prefixes) - 1] * ("cache_control" in self.body)
        # A mark finds what was written up to 20 blocks before it.
        near = [each for at in marked for each in prefixes[max(0, at - 20) : at + 1]]
        read = max((count for digest, count, _ in near if digest in cache), default=0)
        cached = prefixes[marked[-1]][1] if marked else 0
        cache.update(prefixes[at][0] for at in marked)
        return {
            "input_tokens": prefixes[-1][1] - cached,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": cached - read,
        }

    def error(self, reply):
        kinds = {400: "invalid_request", 401: "authentication", 403: "permission"}
        kinds |= {404: "not_found", 429: "rate_limit", 529: "overloaded"}
        kind = f"{kinds.get(reply.status, 'api')}_error"
        return {"type": "error", "error": {"type": kind, "message": reply.text}}

    def failure(self):
        return self._event("error", error={"type": "overloaded_error", "message": "Overloaded"})

    @staticmethod
    def _event(kind, **fields):
        return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"

    def _begin(self, reply):
        usage, number = (
            self._input() | {"output_tokens": _written(reply)},
            next(self.server._numbers),
        )
        self.server.usages.append(usage)
        self.usage = _reported(reply, usage)
        self.server._signed["paused"] = reply.stop == "pause_turn"
        message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "content": []}
        return number, message | {"model": self.body["model"]}

    def whole(self, reply):
        number, message = self._begin(reply)
        content = [{"type": "text", "text": reply.text}] * bool(reply.text)
        for at, (name, raw) in enumerate(reply.calls):
            use = {"type": "tool_use", "id": f"toolu_{number}_{at}", **_use(name)}
            content.append(use | {"input": json.loads(raw)})
        return message | {"content": content, "stop_reason": self._stop(reply), "usage": self.usage}

    @staticmethod
    def _stop(reply):
        return reply.stop or ("tool_use" if reply.calls else "end_turn")

    def content(self, reply):
        number, message = self._begin(reply)
        message |= {"usage": self.usage | {"output_tokens": 1}} if self.usage else {}
        yield self._event("message_start", message=message)
        yield self._event("ping")
        for index, (start, deltas) in enumerate(self._parts(reply, number)):
            yield self._event("content_block_start", index=index, content_block=start)
            for delta in deltas:
                yield self._event("content_block_delta", index=index, delta=delta)
            yield self._event("content_block_stop", index=index)

    def _parts(self, reply, number):
        def deltas(kind, key, text):
            return [{"type": f"{kind}_delta", key: piece} for piece in _pieces(text)]

        if reply.thinking:
            signature = f"signed-{number}"
            self.server._signed[signature] = (self.body["model"], reply.thinking)
            signing = {"type": "signature_delta", "signature": signature}
            start = {"type": "thinking", "thinking": "", "signature": ""}
            yield start, [*deltas("thinking", "thinking", reply.thinking), signing]
        if reply.text:
            yield {"type": "text", "text": ""}, deltas("text", "text", reply.text)
        for at, (name, raw) in enumerate(reply.calls):
            start = {"type": "tool_use", "id": f"toolu_{number}_{at}", **_use(name), "input": {}}
            yield start, deltas("input_json", "partial_json", raw)

    def ending(self, reply):
        usage = {key: count for key, count in self.usage.items() if key == "output_tokens"}
        if reply.finish:
            yield self._event(
                "message_delta", delta={"stop_reason": self._stop(reply)}, usage=usage
            )
        yield self._event("message_stop")


class _OpenAI:
    def __init__(self, server, body):
        self.server, self.body = server, body
        self.most = body.get("max_completion_tokens", body.get("max_tokens"))

    def is_authorised(self, headers):
        return headers["authorization"] == f"Bearer {KEY}"

    def check(self):
        need(self.body.get("tools") != [], "tools must not be an empty array")
        need(len(self.body.get("tools", ())) <= 128, "at most 128 tools")
        _check_tools([tool["function"] for tool in self.body.get("tools", ())], "parameters")
        waiting, seen, before = [], set(), None
        for message in self.body["messages"]:
            role, made = message["role"], message.get("tool_calls")
            need(role in ("system", "user", "assistant", "tool"), f"unknown role {role}")
            need(role != "system" or before is None, "the system message comes first")
            # Many open models' templates raise otherwise.
            need(role == "tool" or role != before, "roles must alternate")
            need(isinstance(message.get("content"), str | list) or made, "content is required")
            need(made != [], "tool_calls must not be an empty array")
            before = role
            for part in _parts(message):
                if part["type"] != "text":
                    from openai.types.chat import ChatCompletionContentPartImageParam as ImagePart

                    # OpenRouter takes that mark.
                    _conforms(ImagePart, {k: v for k, v in part.items() if k != "cache_control"})
            if role == "tool":
                need(message["tool_call_id"] in waiting, "a tool message must answer a tool call")
                waiting.remove(message["tool_call_id"])
                continue
            need(not waiting, f"tool calls {waiting} have no tool message")
            for each in made or ():
                need(0 < len(each["id"]) <= 40, "a call's id has 1 to 40 characters")
                need(each["id"] not in seen, "a call's id must be unique")
                need(NAME.fullmatch(each["function"]["name"]), "a call's name is malformed")
                # vLLM, llama.cpp and Ollama parse them for the template.
                arguments = json.loads(each["function"]["arguments"])
                need(isinstance(arguments, dict), "a call's arguments must be a JSON object")
                seen.add(each["id"])
                waiting.append(each["id"])
        need(not waiting, f"tool calls {waiting} have no tool message")

    def _prefixes(self):
        digest, count = hashlib.sha256(self.body["model"].encode()), 0
        tools = () if self.server.drops_tools else self.body.get("tools", ())
        for part in [*tools, *self.body["messages"]]:
            digest.update(json.dumps(part).encode())
            count += tokens(part)
            yield digest.digest(), count

    def overflow(self):
        size, window = list(self._prefixes())[-1][1] + self.most, self.server.window
        if size <= window:
            return None
        message = f"This model's maximum context length is {window} tokens. "
        return fail(400, f"{message}However, you requested {size}.", code="context_length_exceeded")

    def error(self, reply):
        kind = "invalid_request_error" if reply.status < 429 else "server_error"
        return {"error": {"message": reply.text, "type": kind, "param": None, "code": reply.code}}

    def failure(self):
        return f"data: {json.dumps(self.error(fail(500, 'Overloaded')))}\n\n"

    def _chunk(self, delta, finish=None, **fields):
        choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
        chunk = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1}
        chunk |= {"model": self.body["model"], "choices": choices, **fields}
        return f"data: {json.dumps(chunk)}\n\n"

    def _count(self, reply):
        prefixes, cache = dict(self._prefixes()), self.server._cache
        read = max((count for digest, count in prefixes.items() if digest in cache), default=0)
        cache.update(prefixes)
        true = {"input_tokens": max(prefixes.values()) - read, "output_tokens": _written(reply)}
        true |= {"cache_read_input_tokens": read, "cache_creation_input_tokens": 0}
        self.server.usages.append(true)
        told = dict.fromkeys(true, 0) | _reported(reply, true)
        total, output = sum(told.values()), told["output_tokens"]
        self.usage = {"prompt_tokens": total - output, "completion_tokens": output}
        cached = {"cached_tokens": told["cache_read_input_tokens"]}
        self.usage |= {"total_tokens": total, "prompt_tokens_details": cached}
        self.usage |= {} if reply.cost is None else {"cost": reply.cost}

    def whole(self, reply):
        self._count(reply)
        message = {"role": "assistant", "content": reply.text or None}
        for name, raw in reply.calls:
            made = {"id": f"call_{next(self.server._numbers)}", "type": "function"}
            made |= {"function": {"name": name, "arguments": raw}}
            message.setdefault("tool_calls", []).append(made)
        choice = {"index": 0, "message": message, "finish_reason": self._finish(reply)}
        return {"object": "chat.completion", "choices": [choice], "usage": self.usage}

    @staticmethod
    def _finish(reply):
        stops = {"max_tokens": "length", "refusal": "content_filter"}
        return stops.get(reply.stop, "tool_calls" if reply.calls else "stop")

    def content(self, reply):
        self._count(reply)
        number = self.server._numbers
        yield self._chunk({"role": "assistant", "content": ""})
        yield from (self._chunk({"reasoning_content": it}) for it in _pieces(reply.thinking))
        yield from (self._chunk({"content": it}) for it in _pieces(reply.text))
        for at, (name, raw) in enumerate(reply.calls):
            start = {"index": at, "type": "function", "function": {"name": name, "arguments": ""}}
            start |= {"id": f"call_{next(number)}"} if reply.ids else {}
            yield self._chunk({"tool_calls": [start]})
            for piece in _pieces(raw):
                yield self._chunk({"tool_calls": [{"index": at, "function": {"arguments": piece}}]})

    def ending(self, reply):
        if reply.finish:
            yield self._chunk({}, self._finish(reply))
        if reply.usage and self.body.get("stream_options", {}).get("include_usage"):
            yield self._chunk(None, usage=self.usage)
        yield "data: [DONE]\n\n"
