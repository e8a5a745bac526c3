"""Where a card comes from: a file, a URL, or this CARL. The SDK's types say what is valid."""

from collections.abc import Collection
from copy import deepcopy
from pathlib import Path
from typing import Any

from a2a.client.card_resolver import parse_agent_card
from a2a.types import AgentCard
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH, PROTOCOL_VERSION_CURRENT
from a2a.utils.errors import InvalidParamsError
from a2a.utils.proto_utils import validate_proto_required_fields
from google.protobuf.json_format import MessageToDict, ParseError  # type: ignore[import-untyped]

from carl.bridges.a2a import cards
from carl.handles.data import fetching
from carl.handles.data.safe_files import open_regular
from carl.runtime.operation import Context
from carl_core import __version__
from carl_core.redaction import excerpt

Document = dict[str, Any]
FETCH_SECONDS = 30
_SKILLS = [
    {
        "id": "commands",
        "name": "Run CARL's commands",
        "description": "Slash commands, run in order with the caller's rights: check data, "
        "train, evaluate, compare runs. Training waits for the owner's approval or allowance.",
        "tags": ["fine-tuning", "evaluation", "datasets"],
        "examples": ["/data check train.jsonl", "/train --set training.steps=200"],
    },
    {
        "id": "prose",
        "name": "Plan and carry out post-training work",
        "description": "A goal in prose, which is planned, worked and checked against the record. "
        "It needs the owner's chat provider, and their leave to spend on it.",
        "tags": ["fine-tuning", "planning"],
        "examples": ["Find the best LoRA rank for this project."],
    },
]


def own(name: str, url: str) -> Document:
    interface = {"protocolBinding": "JSONRPC", "protocolVersion": PROTOCOL_VERSION_CURRENT}
    scheme = {"scheme": "Bearer", "description": "Issued by this agent's owner, for this server."}
    return canonical(
        {
            "name": name,
            "description": "Post-trains language models, and measures whether they got better.",
            "version": __version__,
            "supportedInterfaces": [{"url": url, **interface}],
            "capabilities": {"streaming": True, "pushNotifications": False},
            "securitySchemes": {"bearer": {"httpAuthSecurityScheme": scheme}},
            "securityRequirements": [{"schemes": {"bearer": {}}}],
            "defaultInputModes": ["text/plain"],
            "defaultOutputModes": ["text/plain", "application/json"],
            "skills": _SKILLS,
        }
    )


def in_file(path: Path) -> Document:
    with open_regular(path) as file:
        return canonical(cards.decoded(file.read(cards.LARGEST + 1)))


def at(context: Context, address: str, allowed: Collection[str], *, whole: bool) -> Document:
    """An address that doesn't name a .json file is the agent's. No token goes with this."""
    url = fetching.parsed(address)
    if not url.path.endswith(".json"):
        url = url.copy_with(path=url.path.rstrip("/") + AGENT_CARD_WELL_KNOWN_PATH)
    raw = bytearray()
    for piece in fetching.download(context, str(url), allowed, 1 << 62, FETCH_SECONDS):
        if len(raw := raw + piece) > cards.LARGEST:
            break
    return canonical(cards.decoded(bytes(raw)), whole=whole)


def canonical(document: Document, *, whole: bool = True) -> Document:
    """As the SDK writes it. An agent whose card isn't `whole` can still be given a task."""
    try:
        card = as_message(document)
        if whole:
            validate_proto_required_fields(card)
        return dict(MessageToDict(card))
    except InvalidParamsError as error:
        lacking = ", ".join(each["field"] for each in (error.data or {})["errors"][:8])
        raise cards.invalid(f"It lacks {lacking}.") from error
    except (ParseError, TypeError, ValueError) as error:
        raise cards.invalid(excerpt(str(error), 300)) from error


def as_message(document: Document) -> AgentCard:
    # The SDK rewrites what it is given.
    return parse_agent_card(deepcopy(document))
