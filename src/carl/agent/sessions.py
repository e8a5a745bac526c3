"""A session is a folder: a small record, and a log that each message is appended to."""

import fcntl
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from carl.llm import costs
from carl.llm.types import Charge, Message
from carl.runtime.project import find_project, user_state
from carl_core.errors import CarlError, InputError, too_new
from carl_core.files import read_lines, to_json, write_json
from carl_core.redaction import mask_all
from carl_core.steps import new_id

FORMAT = 1
RECORD, LOG = "session.json", "log.jsonl"
OF_A_NOTE = "note"
"""The intent of a worker's session. It is found by its id, and isn't among the person's chats."""
DAMAGED = "carl.session.damaged"
OnDamage = Callable[[CarlError], None]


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


def _root() -> Path:
    return user_state() / "sessions"


def folder_of(id: str) -> Path:
    return _root() / id


def create(project: Path, cwd: Path, intent: str, title: str, id: str | None = None) -> Record:
    now = time.time()
    record = Record(id or new_id(), str(project), intent, title, now, now, str(cwd))
    _root().mkdir(mode=0o700, parents=True, exist_ok=True)
    # Made under another name, so that nobody takes a half-made one for a damaged one.
    scratch = _root() / f".{new_id()}"
    scratch.mkdir(mode=0o700)
    (scratch / LOG).touch(mode=0o600)
    write_json(scratch / RECORD, {"format": FORMAT, **asdict(record)})
    scratch.rename(folder_of(record.id))
    return record


def load(id: str) -> Session:
    """A damaged one is set aside, and that is the error."""
    return _load(id)[0]


def _load(id: str) -> tuple[Session, int]:
    session = Session(record_of(id))
    with _setting_aside(id, LOG):
        (folder_of(id) / LOG).stat()
        entries, end = read_lines(folder_of(id) / LOG)
        for entry in entries:
            session.replay(entry)
    return session, end


@contextmanager
def held(id: str) -> Iterator[Session]:
    """For a writer. Two terminals may share a session, but not a turn."""
    with _locked(id):
        session, end = _load(id)
        # A kill may have left half a line.
        os.truncate(folder_of(id) / LOG, end)
        session.settle()
        yield session


@contextmanager
def _locked(id: str) -> Iterator[None]:
    descriptor = os.open(folder_of(id), os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise CarlError(
                "carl.session.busy",
                f"Session {id[:8]} is in the middle of a turn in another process.",
                "Wait for that turn to end, or start a new session.",
            ) from error
        yield
    finally:
        os.close(descriptor)


def delete(id: str) -> None:
    with _locked(id):
        gone = _root() / f".{id}"
        folder_of(id).rename(gone)
        shutil.rmtree(gone)


def record_of(id: str) -> Record:
    with _setting_aside(id, RECORD):
        stored = json.loads((folder_of(id) / RECORD).read_bytes())
        if (version := stored.pop("format")) > FORMAT:
            raise too_new(f"Session {id[:8]}", version, FORMAT)
        return Record(**stored | {"id": id})


@contextmanager
def _setting_aside(id: str, name: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise _set_aside(id, name, error) from error
    except (ArithmeticError, RecursionError) as error:
        raise _set_aside(id, name, error) from error


def _set_aside(id: str, name: str, fault: Exception) -> CarlError:
    if not folder_of(id).exists():
        return _not_found(id)
    aside = _root() / "damaged" / f"{id}-{new_id()[:4]}"
    aside.parent.mkdir(exist_ok=True)
    folder_of(id).rename(aside)
    return CarlError(
        DAMAGED,
        f"Session {id[:8]} is damaged ({name}: {type(fault).__name__}), and has been set aside.",
        f"Nothing was deleted: its files are in {aside}.",
    )


def _ids() -> list[str]:
    return [each.name for each in _root().glob("[0-9a-f]" * 16) if each.is_dir()]


def listed(cwd: Path | None, on_damage: OnDamage) -> list[Record]:
    """Those of the project that `cwd` is in, or with None all. The latest used is first."""
    records = []
    for id in _ids():
        try:
            records.append(record_of(id))
        except CarlError as error:
            on_damage(error)
    records = [each for each in records if each.intent != OF_A_NOTE]
    if cwd:
        project, cwd = find_project(cwd), cwd.resolve()
        folders = {Path(each.project) for each in records}
        # Outside a project: the nearest folder upward in which there was a chat, but not home.
        above = (each for each in cwd.parents if each not in (Path.home(), *Path.home().parents))
        nearest = project or next((each for each in (cwd, *above) if each in folders), cwd)
        records = [each for each in records if _belongs(Path(each.project), nearest, project)]
    return sorted(records, key=lambda each: each.updated, reverse=True)


def _belongs(folder: Path, nearest: Path, project: Path | None) -> bool:
    return folder == nearest or bool(
        project and folder.is_dir() and find_project(folder) == project
    )


def find(reference: str, cwd: Path, on_damage: OnDamage) -> str:
    """By id or unique prefix. `last` is the latest here that can be read."""
    if reference == "last":
        for record in listed(cwd, on_damage):
            try:
                return load(record.id).id
            except CarlError as error:
                on_damage(error)
        raise InputError(
            "carl.session.not_found", "There is no session here yet.", "Start one with `carl`."
        )
    found = [id for id in _ids() if reference and id.startswith(reference)]
    if len(found) > 1:
        raise InputError(
            "carl.session.ambiguous",
            f"'{reference}' could be {', '.join(sorted(id[:8] for id in found)[:5])}.",
            "Give more of the id.",
        )
    if not found:
        raise _not_found(reference)
    return found[0]


def _not_found(reference: str) -> CarlError:
    return InputError(
        "carl.session.not_found",
        f"No session's id starts with '{reference}'.",
        "`carl session list --all` shows every session.",
    )
