"""Anthropic's Messages protocol, through its SDK."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from typing import Any

import anthropic

from carl.llm import faults, wire
from carl.llm.backend import Adapted, Call, Facts
from carl.llm.link import TIMEOUT, Link
from carl.llm.types import COMPUTER, MEMBER, Image, Message, Reply, Request, Tool, ToolCall, Usage
from carl_core.errors import CarlError

Block = dict[str, Any]
MARK = {"cache_control": {"type": "ephemeral"}}
TOOLSET = "computer_toolset_20260801"
THINKING = ("thinking", "redacted_thinking")
STOPS: dict[str, Any] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
    "pause_turn": "pause",
}


class Anthropic:
    def __init__(self, link: Link, facts: Facts) -> None:
        self.facts, self.hang_up, self._link = facts, link.hang_up, link
        self._replays_thinking = True
        # Another maker's server may speak the protocol, but can't know what a toolset holds.
        self._has_toolset = link.choice.is_hosted or "claude" in facts.model.lower()
        # With no key at all, the SDK would look for other credentials.
        self._client = anthropic.Anthropic(
            api_key=link.key or "none",
            base_url=link.choice.base_url,
            http_client=link.http,
            timeout=TIMEOUT,
            max_retries=0,
        )

    def answer(self, request: Request, call: Call) -> Reply:
        toolset = self._has_toolset and any(each.name == COMPUTER for each in request.tools)
        body = _body(request, thinking=self._replays_thinking, toolset=toolset)
        try:
            with (
                self._link.calling(call, anthropic.APIError),
                self._client.messages.create(model=self.facts.model, stream=True, **body) as stream,
            ):
                blocks, stop = _read(wire.events(self._link.choice, stream.response, _events), call)
                reply = _reply(blocks, stop) if stop else None
        except CarlError as error:
            if toolset and error.code == faults.REJECTED and "toolset" in error.message:
                # An older model gets the same actions as an ordinary tool.
                self._has_toolset = False
                raise Adapted(error.code, error.message) from error
            stale = error.code == faults.REJECTED and "signature" in error.message
            if not (stale and self._replays_thinking):
                raise
            self._replays_thinking = False
            raise Adapted(error.code, error.message) from error
        if reply is None:
            raise faults.broken(self._link.choice, "the stream ended early")
        return reply


def _body(request: Request, *, thinking: bool, toolset: bool) -> dict[str, Any]:
    turns: list[Block] = []
    for message in request.messages:
        role = "assistant" if message.role == "assistant" else "user"
        if not turns or turns[-1]["role"] != role:
            turns.append({"role": role, "content": []})
        turns[-1]["content"] += _blocks(message, thinking)
    if toolset:
        _mark_members(block for turn in turns for block in turn["content"])
    if turns[-1]["role"] == "assistant" and (last := turns[-1]["content"][-1]).get("text"):
        # A paused reply is sent back to be continued, and may not end in white space.
        last["text"] = last["text"].rstrip()
    system: list[Block] = [{"type": "text", "text": request.system}] * bool(request.system.strip())
    tools = [_declared(each, toolset) for each in request.tools]
    # Writing to the cache costs more, and nothing will read a lone question back.
    if tools or len(turns) > 1:
        # The turn before is marked too, as a mark looks back only 20 blocks for a hit.
        asked = [each["content"] for each in turns if each["role"] == "user"][-2:]
        marked: list[list[Block]] = [tools, system, *asked]
        for blocks in filter(None, marked):
            blocks[-1] |= MARK
    body = {"max_tokens": request.max_tokens, "system": system, "tools": tools, "messages": turns}
    return {key: value for key, value in body.items() if value}


def _declared(tool: Tool, toolset: bool) -> Block:
    if toolset and tool.name == COMPUTER:
        return {"type": TOOLSET}
    return {"name": tool.name, "description": tool.description, "input_schema": tool.schema}


def _mark_members(blocks: Iterable[Block]) -> None:
    """A call of the toolset has its action's bare name, and it and its result name the family."""
    members = set[str]()
    for block in blocks:
        if block["type"] == "tool_use" and block["name"].startswith(MEMBER):
            members.add(block["id"])
            block |= {"name": block["name"].removeprefix(MEMBER), "toolset_name": COMPUTER}
        elif block.get("tool_use_id") in members:
            block["toolset_name"] = COMPUTER


def _image(image: Image) -> Block:
    source = {"type": "base64", "media_type": image.media_type, "data": image.base64}
    return {"type": "image", "source": source}


def _blocks(message: Message, thinking: bool) -> Iterator[Block]:
    if message.role == "tool":
        parts = [{"type": "text", "text": message.text}, *map(_image, message.images)]
        result: Block = {"type": "tool_result", "tool_use_id": message.call_id}
        result["content"] = parts if message.images else message.text
        yield result | ({"is_error": True} if message.is_error else {})
        return
    plain = [{"type": "text", "text": message.text}, *({"type": "tool_use"} for _ in message.calls)]
    calls = iter(message.calls)
    for block in (thinking and (message.native or {}).get("blocks")) or plain:
        if block["type"] == "tool_use":
            call = next(calls)
            yield block | {"id": call.id, "name": call.name, "input": json.loads(call.arguments)}
        elif block["type"] != "text" or block["text"].strip():
            yield dict(block)


def _events(whole: Block) -> Iterator[Block]:
    for index, block in enumerate(whole["content"]):
        yield {"type": "content_block_start", "index": index, "content_block": block}
    yield {"type": "message_delta", "delta": whole, "usage": whole.get("usage")}


def _read(events: Iterable[Any], call: Call) -> tuple[list[Block], str | None]:
    """The SDK's own reader would parse arguments, and mend ones that were cut off."""
    blocks: dict[int, Block] = {}
    stop = None
    for event in events:
        call.poll()
        if event["type"] == "message_start":
            _count(call, event["message"].get("usage"))
        elif event["type"] == "content_block_start":
            block = blocks[event["index"]] = event["content_block"]
            call.wrote((block.get("thinking") or "") + _arguments(block))
            call.say(call.wrote(block.get("text") or ""))
        elif event["type"] == "content_block_delta":
            block, delta = blocks[event["index"]], event["delta"]
            for key in delta.keys() & {"text", "thinking", "partial_json", "signature"}:
                piece = delta[key] if key == "signature" else call.wrote(delta[key])
                block[key] = (block.get(key) or "") + piece
            call.say(delta.get("text") or "")
        elif event["type"] == "message_delta":
            stop = event["delta"].get("stop_reason") or "end_turn"
            _count(call, event.get("usage"))
            call.usage_is_final = bool(event.get("usage"))
        elif event["type"] == "message_stop":
            stop = stop or "end_turn"
    return list(blocks.values()), stop


def _count(call: Call, reported: Block | None) -> None:
    """Each report is a running total."""
    told = reported if isinstance(reported, dict) else {}
    if counts := {it.name: n for it in fields(Usage) if (n := wire.count(told.get(it.name)))}:
        call.usage = replace(call.usage or Usage(), **counts)


def _reply(blocks: list[Block], stop: str) -> Reply:
    text = "".join(each.get("text", "") for each in blocks if each["type"] == "text")
    calls = tuple(
        ToolCall(each.get("id") or "", _name(each), _arguments(each))
        for each in blocks
        if each["type"] == "tool_use"
    )
    # Thinking goes back in its place among the rest. Unsigned, it was cut off, and can't.
    kept = [
        {"type": "tool_use"} if each["type"] == "tool_use" else each
        for each in blocks
        if each["type"] in ("text", "tool_use", "redacted_thinking") or each.get("signature")
    ]
    thought = (text.strip() or calls) and any(each["type"] in THINKING for each in kept)
    message = Message("assistant", text, calls, native={"blocks": kept} if thought else None)
    return Reply(message, STOPS.get(stop, "tools" if calls else "end"), Usage())


def _name(block: Block) -> str:
    return MEMBER * (block.get("toolset_name") == COMPUTER) + str(block["name"])


def _arguments(block: Block) -> str:
    return block.get("partial_json") or (json.dumps(block["input"]) if block.get("input") else "")
