"""A streamed chat completion, put together. Compatible servers differ in every detail of it."""

import json
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from carl.llm import wire
from carl.llm.backend import Call
from carl.llm.types import Message, Reply, ToolCall, Usage

Json = dict[str, Any]
STOPS: dict[str, Any] = {"length": "length", "content_filter": "refusal"}


@dataclass
class Reading:
    call: Call
    text: str = ""
    finish: str | None = None
    refused: bool = False
    calls: list[Json] = field(default_factory=list)
    reasoning: Json = field(default_factory=dict)
    """Under the names that the server used, which are the ones that it takes back."""

    def take(self, chunk: Json) -> None:
        if chunk is wire.DONE:
            self.finish = self.finish or "stop"
        if isinstance(usage := chunk.get("usage"), dict):
            self._count(usage)
        for choice in (chunk.get("choices") or [])[:1]:
            delta, self.finish = (
                choice.get("delta") or {},
                choice.get("finish_reason") or self.finish,
            )
            self.refused |= bool(delta.get("refusal"))
            piece = self.call.wrote(_text(delta.get("content") or delta.get("refusal")))
            self.text += piece
            self.call.say(piece)
            self._take_reasoning(delta)
            for part in delta.get("tool_calls") or ():
                self._take_call(part)

    def _take_reasoning(self, delta: Json) -> None:
        for key in ("reasoning_content", "reasoning"):
            if isinstance(piece := delta.get(key), str) and piece:
                self.reasoning[key] = self.reasoning.get(key, "") + self.call.wrote(piece)
        for part in delta.get("reasoning_details") or ():
            details = self.reasoning.setdefault("reasoning_details", [])
            last = details[-1] if details else {}
            if "data" in part or any(last.get(key) != part.get(key) for key in ("type", "index")):
                details.append(dict(part))
                continue
            for key, value in part.items():
                if value:
                    last[key] = (
                        (last.get(key) or "") + value if key in ("text", "summary") else value
                    )

    def _take_call(self, part: Json) -> None:
        function, id, index = part.get("function") or {}, part.get("id"), part.get("index")
        found = next((it for it in reversed(self.calls) if index in (None, it["index"])), None)
        # Some servers give every call one index, or none.
        if found is None or (function.get("name") and found["name"] and not _goes_on(found, part)):
            self.calls.append(found := {"index": index, "id": "", "name": "", "arguments": ""})
        found["id"], found["name"] = found["id"] or id or "", found["name"] or function.get("name")
        piece = function.get("arguments") or ""
        found["arguments"] += self.call.wrote(
            piece if isinstance(piece, str) else json.dumps(piece)
        )

    def _count(self, usage: Json) -> None:
        details, call = usage.get("prompt_tokens_details") or {}, self.call
        input, output = (wire.count(usage.get(f"{it}_tokens")) for it in ("prompt", "completion"))
        read, written = (
            wire.count(details.get(f"{it}_tokens")) for it in ("cached", "cache_write")
        )
        if input or output:
            call.usage = Usage(max(input - read - written, 0), output, read, written)
            call.usage_is_final = True
        if isinstance(cost := usage.get("cost"), int | float) and 0 <= cost < float("inf"):
            # With the user's own key at OpenRouter, `cost` is only its fee.
            upstream = (usage.get("cost_details") or {}).get("upstream_inference_cost")
            call.dollars = Decimal(str(cost)) + Decimal(
                str((usage.get("is_byok") and upstream) or 0)
            )

    def reply(self) -> Reply:
        calls = tuple(ToolCall(it["id"], it["name"] or "", it["arguments"]) for it in self.calls)
        native = {"reasoning": self.reasoning} if self.reasoning else None
        stop = STOPS.get(str(self.finish), "tools" if calls else "end")
        message = Message("assistant", self.text, calls, native=native)
        return Reply(message, "refusal" if self.refused else stop, Usage())


def as_chunks(whole: Json) -> list[Json]:
    choice = whole["choices"][0]
    message = choice["message"]
    calls = [each | {"index": at} for at, each in enumerate(message.get("tool_calls") or ())]
    return [whole | {"choices": [choice | {"delta": message | {"tool_calls": calls}}]}]


def _goes_on(found: Json, part: Json) -> bool:
    """Whether a piece that names a tool belongs to the call before it."""
    if part.get("id"):
        return bool(part["id"] == found["id"])
    return part["function"]["name"] == found["name"] and not found["arguments"].endswith("}")


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(each["text"] for each in content if each.get("type") == "text")
    return content or ""
