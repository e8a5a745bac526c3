"""One memory: who wrote it, who may see it, and how far it may rise."""

import json
import math
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from carl.runtime.principal import person
from carl_core.errors import CarlError, too_new
from carl_core.files import to_json
from carl_core.hashing import hash_value
from carl_core.memory import LAYERS, PERMANENT, Trace
from carl_core.redaction import mask

FORMAT = 1
SCOPES = ("session", "agent", "user", "org")
SHARED = ("user", "org")
CHAT_AGENT = "carl"


def now() -> float:
    return time.time()


def owner_of(project: Path, name: str = "") -> str:
    """Of a session's or an agent's memories. A URI holds no space, so this can be split again."""
    return f"{project.as_uri()} {name}"


def origin_of(project: Path) -> str:
    return _storable(f"{person().name} in {project.name}")


def _storable(text: str) -> str:
    return mask(text).encode(errors="replace").decode()


@dataclass(frozen=True)
class Memory:
    id: str
    scope: str
    owner: str
    text: str
    author: str
    origin: str
    created: float
    trace: Trace

    @classmethod
    def new(
        cls, text: str, layer: int, scope: str, owner: str, author: str, project: Path
    ) -> "Memory":
        text, at = _storable(text).strip(), now()
        # The same words make the same id, so saying a thing again is a use and not a copy.
        id = hash_value([scope, owner, text.casefold().rstrip(".").split()])[:16]
        return cls(id, scope, owner, text, author, origin_of(project), at, Trace(layer, at, at))

    @property
    def by_agent(self) -> bool:
        return not self.author.startswith("person:")

    @property
    def on_trial(self) -> bool:
        """An agent may have been misled, so what it shares fades on time however it is used."""
        return self.by_agent and self.scope in SHARED

    @property
    def ceiling(self) -> int:
        return PERMANENT - self.by_agent - self.on_trial

    def used(self, at: float) -> "Memory":
        if self.on_trial:
            return self
        return replace(self, trace=self.trace.reinforced(at, self.ceiling))

    def repeated(self, again: "Memory") -> "Memory":
        """The person takes over what they repeat. An agent can't raise what is the person's."""
        if self.by_agent and not again.by_agent:
            return again
        used = self.used(again.created)
        may_raise = self.by_agent == again.by_agent and not self.on_trial
        higher = again.trace.layer > used.trace.layer
        return replace(used, trace=again.trace) if may_raise and higher else used

    def stored(self) -> str:
        # `fades` lets the database delete without reading. It is null for never.
        return to_json({"format": FORMAT, **asdict(self), "fades": self.trace.fades})

    def shown(self, at: float) -> dict[str, Any]:
        return {
            "id": self.id,
            "text": self.text,
            "scope": self.scope,
            "layer": LAYERS[self.trace.layer],
            "strength": round(self.trace.strength(at), 3),
            "age_s": max(0, round(at - self.created)),
            "author": self.author,
            "origin": self.origin,
        }


def parse(stored: str | bytes, where: str) -> Memory:
    try:
        record = json.loads(stored)
        if record["format"] > FORMAT:
            raise too_new(where, record["format"], FORMAT)
        trace = record["trace"]
        created, used, counted = map(float, (record["created"], trace["used"], trace["counted"]))
        if not (math.isfinite(created + used + counted) and trace["layer"] in range(len(LAYERS))):
            raise ValueError("out of range")
        id, scope, owner, text, author, origin = (
            str(record[key]) for key in ("id", "scope", "owner", "text", "author", "origin")
        )
        kept = Trace(int(trace["layer"]), used, counted, int(trace["uses"]))
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise CarlError(
            "carl.memory.damaged",
            f"{where} is damaged ({type(error).__name__}), and was left out.",
            "Delete it.",
        ) from error
    return Memory(id, scope, owner, text, author, origin, created, kept)
