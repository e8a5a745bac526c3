"""What a session holds, and how each entry of its log is written and replayed."""

import os
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from carl.llm import costs
from carl.llm.types import Charge, Message
from carl.runtime.project import user_state
from carl_core.files import to_json, write_json
from carl_core.redaction import mask_all

FORMAT = 1
RECORD, LOG = "session.json", "log.jsonl"


@dataclass
class Record:
    id: str
    project: str
    intent: str
    title: str
    created: float
    updated: float
    cwd: str
    """Where its latest turn was taken."""
    turns: int = 0
    provider: str | None = None
    model: str | None = None
    host: str = ""
    trusted: bool = False
    """Whether its folder was, at its latest turn."""
    cap: str | None = None
    """What a flag set."""
    chosen: dict[str, str | None] = field(default_factory=dict)
    """The provider and model that flags asked for. Later turns keep to them."""
    cost_usd: str | None = "0"
    """A copy for listings. The log has the charges."""

    def __post_init__(self) -> None:
        texts = (self.id, self.project, self.intent, self.title, self.cwd, self.cap or "")
        if not all(isinstance(each, str) for each in texts):
            raise TypeError("a field is not text")
        self.created, self.updated = float(self.created), float(self.updated)
        self.turns = int(self.turns)
        self.chosen = {
            key: (it := self.chosen.get(key)) and str(it) for key in ("provider", "model")
        }


@dataclass
class Session:
    record: Record
    messages: list[Message] = field(default_factory=list)
    """What the model is sent. Compaction replaces it."""
    transcript: list[Message] = field(default_factory=list)
    """All that was said."""
    charges: list[dict[str, Any]] = field(default_factory=list)
    reserved: dict[str, Any] | None = None
    """For a call that is under way, or whose process died."""
    measured: tuple[int, int] | None = None
    """The provider's count of tokens, up to how many of `messages`."""
    compactions: dict[int, list[Message]] = field(default_factory=dict)
    """By the transcript's length at the time: what `messages` was replaced with."""
    outcomes: dict[int, dict[str, Any]] = field(default_factory=dict)
    """How each call came out, by where its result is in the transcript."""

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def spent(self) -> Decimal:
        return sum((Decimal(each["dollars"] or 0) for each in self.charges), Decimal(0))

    @property
    def owed(self) -> list[dict[str, Any]]:
        return [*self.charges, *filter(None, [self.reserved])]

    def sent_before(self, at: int) -> list[Message]:
        """What `messages` was just before the transcript's message `at` was added."""
        cut = max((each for each in self.compactions if each <= at), default=0)
        return [*self.compactions.get(cut, ()), *self.transcript[cut:at]]

    def add(
        self, message: Message, tokens: int | None = None, outcome: dict[str, Any] | None = None
    ) -> None:
        # Signed thinking must go back as it came.
        native = {"native": message.native} if message.native else {}
        entry = {"message": _stored(message) | native, "tokens": tokens} | _images([message])
        self._append(entry | ({"outcome": outcome} if outcome else {}))

    def replace_messages(self, messages: Sequence[Message], tokens: int) -> None:
        self._append({"compacted": [*map(_stored, messages)], "tokens": tokens} | _images(messages))

    def reserve(self, charge: Charge) -> None:
        """What a call is to be charged, should this process die before it ends."""
        self._append({"reserved": costs.stored(charge)})

    def charge(self, charge: Charge) -> None:
        self._append({"charge": costs.stored(charge)})

    def settle(self) -> None:
        if self.reserved:
            self._append({"charge": self.reserved})

    def save(self) -> None:
        self.record.updated = time.time()
        self.record.cost_usd = costs.total(self.owed)["cost_usd"]
        write_json(folder_of(self.id) / RECORD, {"format": FORMAT, **asdict(self.record)})

    def _append(self, entry: dict[str, Any]) -> None:
        with (folder_of(self.id) / LOG).open("a", encoding="utf-8") as log:
            log.write(to_json(entry) + "\n")
            log.flush()
            os.fsync(log.fileno())
        self.replay(entry)
        self.save()

    def replay(self, entry: dict[str, Any]) -> None:
        if "charge" in entry or "reserved" in entry:
            self.reserved = entry.get("reserved")
            # Adding it up shows that it is whole.
            costs.summary([self.reserved or entry["charge"]])
            self.charges += [] if self.reserved else [entry["charge"]]
        elif "compacted" in entry:
            self.messages = _read(entry["compacted"], entry)
            self.compactions[len(self.transcript)] = [*self.messages]
        else:
            (message,) = _read([entry["message"]], entry)
            if "outcome" in entry:
                self.outcomes[len(self.transcript)] = dict(entry["outcome"])
            self.messages.append(message)
            self.transcript.append(message)
        if entry.get("tokens"):
            self.measured = (int(entry["tokens"]), len(self.messages))


def _stored(message: Message) -> dict[str, Any]:
    stored: dict[str, Any] = mask_all(replace(message, images=()).to_dict())
    return stored


def _images(messages: Sequence[Message]) -> dict[str, Any]:
    """Beside the messages, by index, where a version that knows no images passes over them."""
    found = {str(at): it.to_dict()["images"] for at, it in enumerate(messages) if it.images}
    return {"images": found} if found else {}


def _read(stored: Sequence[dict[str, Any]], entry: dict[str, Any]) -> list[Message]:
    images = entry.get("images", {})
    return [
        Message.from_dict(each | {"images": images.get(str(at), ())})
        for at, each in enumerate(stored)
    ]


def root() -> Path:
    return user_state() / "sessions"


def folder_of(id: str) -> Path:
    return root() / id
