"""A card as plain data, named by its hash. A camp checks one too, so this needs no SDK."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from carl.handles.secrets import origins
from carl_core.errors import InputError, Refused
from carl_core.hashing import hash_value
from carl_core.redaction import SHORTEST, excerpt, mask
from carl_core.secret_names import is_secret_name

ROUTE = "/api/cards"
HASH = "[0-9a-f]{64}"
LARGEST, DEEPEST, LONGEST_NAME, LONGEST_URL = 256 * 1024, 24, 200, 500
MOST_LISTED = 2000
BINDINGS = ("JSONRPC", "HTTP+JSON")
"""Those that `send` speaks."""


@dataclass(frozen=True)
class Card:
    document: dict[str, Any]

    @property
    def hash(self) -> str:
        return hash_value(self.document)

    @property
    def name(self) -> str:
        return str(self.document["name"])

    @property
    def interface(self) -> dict[str, str]:
        """The one that a task is sent to: the agent's first choice of those that we speak."""
        offered: list[dict[str, str]] = self.document["supportedInterfaces"]
        return next((it for it in offered if it.get("protocolBinding") in BINDINGS), offered[0])

    @property
    def url(self) -> str:
        return self.interface["url"]

    def summary(self) -> dict[str, Any]:
        told = {"version": 100, "description": 300}
        short = {key: excerpt(str(self.document.get(key, "")), most) for key, most in told.items()}
        return {"hash": self.hash, "name": self.name, "url": self.url, **short}


def decoded(raw: bytes) -> dict[str, Any]:
    if len(raw) > LARGEST:
        raise InputError("carl.a2a.too_large", "A card is at most 256 KiB.", "Shorten it.")
    try:
        document = json.loads(raw)
        # Neither NaN nor half of a surrogate pair could be sent on.
        json.dumps(document, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError) as error:
        raise invalid(f"It isn't JSON in Unicode: {excerpt(str(error), 200)}.") from error
    if not isinstance(document, dict):
        raise invalid("It isn't a JSON object.")
    if any(len(place) > DEEPEST for place, _ in _leaves(document)):
        raise invalid(f"It has more than {DEEPEST} levels.")
    return document


def checked(document: dict[str, Any]) -> Card:
    """Fit to be kept and handed on."""
    for place, value in _leaves(document):
        # Only an extension's parameters have names of the author's choosing.
        is_text = "params" in place and isinstance(value, str) and len(value) >= SHORTEST
        by_name = is_text and is_secret_name(place[-1])
        if by_name or any(mask(text) != text for text in map(str, (*place, value))):
            message = f"The card holds a secret, in {excerpt('.'.join(place), 200)}."
            raise Refused("carl.a2a.secret", message, "Take it out: anyone may read a card.")
    return usable(document)


def usable(document: dict[str, Any]) -> Card:
    name, offered = document.get("name"), document.get("supportedInterfaces")
    if not (isinstance(name, str) and name.strip() and len(name) <= LONGEST_NAME):
        raise invalid(f"It needs a name, of at most {LONGEST_NAME} characters.")
    if not (isinstance(offered, list) and offered and all(map(_has_a_url, offered))):
        raise invalid(f"It needs supportedInterfaces, each with a url of at most {LONGEST_URL}.")
    return Card(document)


def origin_of(url: str) -> str:
    """What isn't a web address is its own origin."""
    return origins.origin_of(url) or url


def invalid(fault: str) -> InputError:
    hint = "Give an A2A agent card, as served at /.well-known/agent-card.json."
    return InputError("carl.a2a.invalid_card", f"That is no agent's card. {fault}", hint)


def _has_a_url(interface: object) -> bool:
    url = interface.get("url") if isinstance(interface, dict) else None
    return isinstance(url, str) and 0 < len(url) <= LONGEST_URL


def _leaves(value: Any, place: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if not (isinstance(value, dict | list) and value) or len(place) > DEEPEST:
        yield place, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves(item, (*place, str(key)))
