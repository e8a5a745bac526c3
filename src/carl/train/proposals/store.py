"""Proposals are files in the folder of the run that they change. Runs say what came of them."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from carl.runtime import registry
from carl.runtime.operation import Context
from carl.runtime.prefixes import refuse_several
from carl.runtime.project import find_project, runs_folder
from carl.runtime.runs import Run
from carl.train.keys import Keys
from carl.train.proposals.earlier import History
from carl.train.proposals.facts import has_result
from carl_core.errors import CarlError, InputError, too_new
from carl_core.files import locked, write_json

FORMAT = 1
FOLDER = "proposals"
RULES = "rules"
COMMAND = "carl train --from-queue"
_AUTHORS = (RULES, "agent", "person")

Status = Literal["open", "running", "done", "tried", "dismissed"]


class Written(BaseModel):
    format: int = FORMAT
    id: str
    settings: list[str]
    reason: str
    author: str
    """`rules`, `person:NAME` or `agent:NAME`."""
    session: str | None
    created_at: str
    folder: str
    """Where the paths in `settings` start."""
    changes: list[dict[str, Any]]
    keys: Keys
    """Of the config with the change, to know it by when it has been trained."""
    saw_test_rows: bool
    """The scores on test rows had a part in choosing it, or may have had."""
    dismissed_by: str | None = None

    @property
    def by_agent(self) -> bool:
        return self.author.startswith("agent:")

    @property
    def rank(self) -> int:
        return _AUTHORS.index(self.author.partition(":")[0])


@dataclass(frozen=True)
class Proposal:
    run: Run
    written: Written

    @property
    def id(self) -> str:
        return self.written.id

    @property
    def file(self) -> Path:
        return self.run.path / FOLDER / f"{self.id}.json"

    def save(self) -> None:
        """Call it within `changing`."""
        self.file.parent.mkdir(exist_ok=True)
        write_json(self.file, self.written.model_dump())

    def described(self) -> dict[str, Any]:
        shown = {"settings", "reason", "author", "created_at", "changes", "saw_test_rows"}
        return {"id": self.id, "run_id": self.run.id, **self.written.model_dump(include=shown)}


class Queue:
    """The project's proposals, as they stood when it was first asked."""

    def __init__(self, context: Context) -> None:
        runs = registry.known_runs(context.cwd, everywhere=False)
        if not find_project(context.cwd):
            # There, every project's runs are known.
            runs = [run for run in runs if run.path.parent == runs_folder(context.cwd)]
        self._context, self.history = context, History(context, runs)

    @cached_property
    def proposals(self) -> list[Proposal]:
        """The person's come first. Then the latest run's, and of those an agent's."""
        found: list[tuple[tuple[object, ...], Proposal]] = []
        for record in self.history.records:
            own = [*self._of(Run(Path(record["run_dir"])))]
            latest = max((each.written.created_at for each in own), default="")
            for each in own:
                rank, at = each.written.rank, each.written.created_at
                by_person = _AUTHORS[rank] == "person"
                found.append(((by_person, at if by_person else latest, rank, at), each))
        return [each for _, each in sorted(found, key=lambda pair: pair[0], reverse=True)]

    def _of(self, run: Run) -> Iterator[Proposal]:
        for file in (run.path / FOLDER).glob("[!.]*.json"):
            try:
                yield Proposal(run, _read(file))
            except CarlError as error:
                self._context.warn_of(error)

    def add(self, proposal: Proposal) -> dict[str, Any]:
        """Call it within `changing`. The runs, which are slow to read, are not read again."""
        proposal.save()
        for stale in ("proposals", "next"):
            vars(self).pop(stale, None)
        return self.described(proposal)

    def attempt(self, proposal: Proposal) -> dict[str, Any] | None:
        """The record of the run that was started for it: the best, of several."""
        own = [it for it in self.history.records if _made_for(it) == proposal.id]
        return max(own, key=lambda it: (has_result(it), it["status"] == "running"), default=None)

    def standing(self, proposal: Proposal) -> tuple[Status, str | None]:
        """And the run that trained it. One whose run broke off is open again."""
        attempt = self.attempt(proposal)
        if attempt and (has_result(attempt) or attempt["status"] == "running"):
            return "done" if has_result(attempt) else "running", attempt["run_id"]
        if proposal.written.dismissed_by:
            return "dismissed", None
        if twin := self.history.run_with(proposal.written.keys, proposal.run):
            return "tried", twin.id
        return "open", attempt["run_id"] if attempt else None

    def is_open(self, proposal: Proposal) -> bool:
        return self.standing(proposal)[0] == "open"

    @cached_property
    def next(self) -> Proposal | None:
        return next(filter(self.is_open, self.proposals), None)

    def with_id(self, id: str) -> Proposal | None:
        return next((each for each in self.proposals if each.id == id), None)

    def find(self, reference: str) -> Proposal:
        """By id, unique prefix or `last`."""
        found = [each for each in self.proposals if reference and each.id.startswith(reference)]
        if reference == "last":
            found = sorted(self.proposals, key=lambda each: each.written.created_at)[-1:]
        refuse_several("carl.proposal.ambiguous", reference, [each.id for each in found])
        if not found:
            message, hint = f"There is no proposal '{reference}'.", "See `carl queue proposals`."
            raise InputError("carl.proposal.not_found", message, hint)
        return found[0]

    def described(self, proposal: Proposal) -> dict[str, Any]:
        status, trained_in = self.standing(proposal)
        command = COMMAND
        if not (self.next and self.next.id == proposal.id):
            command += f" --proposal {shlex.quote(proposal.id)}"
        return proposal.described() | {
            "status": status,
            "trained_in": trained_in,
            "command": command if status == "open" else None,
        }

    def require_open(self, proposal: Proposal) -> None:
        status, run = self.standing(proposal)
        if status == "open":
            return
        why = {
            "running": f"is being trained, as run {run}",
            "done": f"has been trained, as run {run}",
            "tried": f"would repeat run {run}",
            "dismissed": f"was dismissed by {proposal.written.dismissed_by}",
        }
        hint = "`carl queue proposals` lists the open ones."
        raise InputError("carl.proposal.closed", f"Proposal {proposal.id} {why[status]}.", hint)


@contextmanager
def changing(context: Context) -> Iterator[Queue]:
    """Held from looking at a proposal to writing it, or to making its run. Never while training."""
    (folder := runs_folder(context.cwd)).mkdir(parents=True, exist_ok=True)
    with locked(folder):
        yield Queue(context)


def _made_for(record: dict[str, Any]) -> str | None:
    return (record.get("from_proposal") or {}).get("id")


def _read(file: Path) -> Written:
    try:
        if (values := json.loads(file.read_bytes()))["format"] > FORMAT:
            raise too_new(file, values["format"], FORMAT)
        written = Written.model_validate(values)
        if written.id != file.stem or written.author.partition(":")[0] not in _AUTHORS:
            raise ValueError(file.stem)
    except (OSError, ValueError, KeyError, TypeError) as error:
        message = f"{file} is not a proposal, and is passed over."
        raise CarlError("carl.proposal.unreadable", message, "Delete it.") from error
    return written
