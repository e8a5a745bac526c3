"""An evolution is a run in the user's state, where no agent and no cloned project can forge one."""

import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from carl.runtime import locking
from carl.runtime.access.places import project_of
from carl.runtime.operation import Context, Event
from carl.runtime.prefixes import refuse_several
from carl.runtime.project import user_state
from carl.runtime.runs import RECORD, Run
from carl_core.errors import CarlError, InputError
from carl_core.files import drop_half_line, read_lines

METHOD = "evolve"
_T = TypeVar("_T")

State = Literal[
    "created",
    "selecting",
    "evaluating",
    "reflecting",
    "proposing",
    "verifying",
    "scoring",
    "updating",
    "awaiting_approval",
    "deploying",
    "completed",
    "failed",
]
MOVES: dict[State, tuple[State, ...]] = {
    "created": ("evaluating",),
    "selecting": ("evaluating", "scoring"),
    "evaluating": ("reflecting", "updating", "selecting"),
    "reflecting": ("proposing",),
    "proposing": ("verifying", "selecting"),
    "verifying": ("proposing", "scoring", "selecting"),
    "scoring": ("updating", "selecting", "awaiting_approval", "completed"),
    "updating": ("selecting",),
    "awaiting_approval": ("deploying", "completed"),
    "deploying": ("completed", "awaiting_approval"),
    "completed": (),
    "failed": (),
}
"""Any state but the last two may also fail. A resumed search sets out from `created` again."""


@dataclass(frozen=True)
class Evolution(Run):
    def held(self) -> AbstractContextManager[None]:
        """Whoever changes the record holds this."""
        message = f"Another process is working on evolution {self.id}."
        hint = f"`carl evolve show {self.id}` says how far it is."
        return locking.alone(self.path, InputError("carl.evolve.busy", message, hint))

    def discard_unless_begun(self) -> None:
        if not (self.path / RECORD).exists():
            shutil.rmtree(self.path)

    def move(self, state: State, **fields: Any) -> None:
        now = self.read()["state"]
        assert state in (now, *MOVES[now]), f"{now} doesn't lead to {state}"
        self.update(state=state, **fields)
        if state != now:
            self.log(Event("state", state))


@contextmanager
def reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        message = f"{file} is damaged: {type(error).__name__}: {error}."
        raise CarlError("carl.evolve.damaged", message, "Start a new evolution.") from error


def reopened(file: Path, parse: Callable[[Any], _T]) -> list[_T]:
    """The lines of a file that is to be added to. One that a kill cut short is taken off."""
    drop_half_line(file)
    with reading(file):
        return [*map(parse, read_lines(file)[0])]


def _root() -> Path:
    return user_state() / "evolutions"


def new() -> Evolution:
    """Nobody sees it until it has begun."""
    _root().mkdir(mode=0o700, parents=True, exist_ok=True)
    evolution = Evolution(_root() / secrets.token_hex(5))
    evolution.path.mkdir(mode=0o700)
    return evolution


def records(project: Path | None, on_damage: Callable[[CarlError], None]) -> list[dict[str, Any]]:
    """Newest first. With None, of every project."""
    found = []
    for file in _root().glob(f"*/{RECORD}"):
        try:
            found.append(Evolution(file.parent).read())
        except CarlError as error:
            on_damage(error)
    found = [each for each in found if not project or each["project"] == str(project)]
    return sorted(found, key=lambda each: each["created_at"], reverse=True)


def find(context: Context, reference: str) -> Evolution:
    """By id, unique prefix or `last`. An agent finds only its own project's."""
    anywhere = reference != "last" and not context.principal.is_agent
    known = records(None if anywhere else project_of(context), context.warn_of)
    ids = [each["run_id"] for each in known]
    ids = ids[:1] if reference == "last" else [it for it in ids if it.startswith(reference or "?")]
    refuse_several("carl.evolve.ambiguous", reference, ids)
    if not ids:
        raise InputError(
            "carl.evolve.not_found",
            f"There is no evolution '{reference}' here."
            if known
            else "There is no evolution here.",
            "`carl evolve list` shows them." if known else "Start one with `carl evolve run`.",
        )
    return Evolution(_root() / ids[0])
