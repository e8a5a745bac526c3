"""What a server's tool returned, as plain data. An image's bytes go behind a handle."""

import json
from base64 import b64decode
from typing import TYPE_CHECKING, Any

from carl.agent.clipping import LONGEST_OUTPUT, clip
from carl.handles.browser.images import SOURCE, TTL
from carl.handles.data import opening
from carl.llm import images
from carl.runtime.operation import Context
from carl_core.errors import CarlError
from carl_core.redaction import mask

if TYPE_CHECKING:
    from mcp_types import CallToolResult


def plain(context: Context, server: str, tool: str, result: "CallToolResult") -> dict[str, Any]:
    texts, kept = [], list[dict[str, Any]]()
    for part in result.content:
        if part.type != "image":
            texts.append(_in_words(part))
        elif result.is_error or len(kept) == images.FEWEST_SENT:
            texts.append("[An image was left out.]")
        else:
            try:
                kept.append(_behind_a_handle(context, b64decode(part.data), f"{server} {tool}"))
            except ValueError as error:
                texts.append(f"[An image was left out: {error}.]")
    text = "\n".join(texts)
    if result.is_error:
        said = clip(mask(text), LONGEST_OUTPUT // 16) or "it gave no reason."
        raise CarlError("carl.mcp.tool_failed", f"{tool} of {server} failed: {said}")
    found: dict[str, Any] = {"server": server, "tool": tool, "text": text}
    if result.structured_content is not None and not _repeats(result.structured_content, texts):
        found["structured"] = result.structured_content
    return (
        found
        | ({"image": kept[0]} if kept else {})
        | ({"more_images": kept[1:]} if kept[1:] else {})
    )


def _in_words(part: Any) -> str:
    if part.type == "text":
        return str(part.text)
    if part.type == "resource_link":
        return f"[A link to {part.name}: {part.uri}]"
    if part.type == "resource":
        text = getattr(part.resource, "text", "It is not text, and was left out.")
        return f"[{part.resource.uri}]\n{text}"
    return f"[Its {part.type} was left out.]"


def _behind_a_handle(context: Context, data: bytes, label: str) -> dict[str, Any]:
    media_type, width, height = images.measured(data)
    # As a screenshot is kept, so that each front door shows it in the same way.
    record = {"source": SOURCE, "media_type": media_type}
    handle = opening.store(context, [data], record, label, TTL)
    return {"handle": handle, "media_type": media_type, "width": width, "height": height}


def _repeats(structured: Any, texts: list[str]) -> bool:
    """Most servers send one value in both forms, and the model would pay for it twice."""

    def read(text: str) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            return text

    values = [*map(read, texts)]
    forms = [values, texts, *values, *texts] if len(texts) == 1 else [values, texts]
    return any(structured in (each, {"result": each}) for each in forms)
