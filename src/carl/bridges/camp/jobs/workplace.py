"""A job's folder: what goes in before it trains, and what is taken out after."""

import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from carl.bridges.camp.jobs import pieces
from carl.bridges.camp.store import Camp
from carl.runtime.project import CONFIG_NAME
from carl.runtime.runs import RECORD
from carl.train.managed import references
from carl.train.managed.wire import INPUTS, PIECE, ROOT, File, Submission, pieces_of
from carl.train.schema import Config
from carl_core.errors import CarlError
from carl_core.files import atomic_path, remove_partial_writes

OUTCOME = "outcome.json"
RUNS = ".carl/runs"


@dataclass(frozen=True)
class Workplace:
    camp: Camp
    id: str

    @property
    def folder(self) -> Path:
        return self.camp.folder / "jobs" / self.id

    @property
    def inputs(self) -> Path:
        return self.folder / "inputs"

    @property
    def work(self) -> Path:
        """The job's project. A member's code may have written anything in it, links included."""
        return self.folder / "work"

    @property
    def log(self) -> Path:
        return self.camp.folder / "logs" / f"{self.id}.log"

    @property
    def hub(self) -> Path:
        """Public models only. The server's own cache may hold what its token could fetch."""
        return self.camp.folder / "hub"

    @property
    def spellings(self) -> dict[str, str]:
        return {str(self.folder): ROOT, str(self.camp.folder): "/camp"}

    def fill(self, org: str, submission: Submission, config: Config) -> None:
        """Once: a job that is taken up again finds its files and its checkpoint."""
        for folder in (self.folder.parent, self.log.parent, self.hub):
            folder.mkdir(mode=0o700, exist_ok=True)
        if self.folder.exists():
            return
        remove_partial_writes(self.folder.parent)

        def here(kind: references.Kind, name: str) -> str:
            return f"{self.inputs}/{name.removeprefix(INPUTS)}" if name.startswith(INPUTS) else name

        given = references.mapped(config, here).model_dump(mode="json", exclude_unset=True)
        with atomic_path(self.folder) as scratch:
            (scratch / "work").mkdir(parents=True)
            (scratch / "work" / CONFIG_NAME).write_text(yaml.safe_dump(given, sort_keys=False))
            for name, file in submission.files.items():
                (path := scratch / "inputs" / name).parent.mkdir(parents=True, exist_ok=True)
                with path.open("xb") as written:
                    written.writelines(pieces.content_of(self.camp, org, file))

    def outcome(self, folder: Path) -> dict[str, Any] | None:
        """What the child that worked there said last. None if it was stopped, or died."""
        if not _is_own(file := folder / OUTCOME) or file.stat().st_size > 1 << 20:
            return None
        try:
            told = references.respelt(json.loads(file.read_bytes()), self.spellings)
        except (ValueError, RecursionError) as error:
            raise damaged(OUTCOME) from error
        return told if isinstance(told, dict) else None

    def results(self, org: str) -> dict[str, File]:
        """The run's files, stored as pieces."""
        records = [*filter(_is_own, self.work.glob(f"{RUNS}/*/{RECORD}"))]
        if len(records) != 1:
            raise damaged(RECORD)
        run, files = records[0].parent, {}
        for path in sorted([*run.glob("*"), *run.glob("*/*")]):
            if references.is_result(name := path.relative_to(run).as_posix()) and _is_own(path):
                size, digests = 0, []
                for piece in self._content(run, name):
                    size += len(piece)
                    digests.append(pieces.put(self.camp, org, piece, is_upload=False))
                files[name] = File(size=size, pieces=digests)
        if not any(name.endswith(".safetensors") for name in files):
            raise damaged("weights")
        return files

    def _content(self, run: Path, name: str) -> Iterator[bytes]:
        if name not in references.NAME_PATHS:
            yield from pieces_of(run / name)
            return
        if (run / name).stat().st_size > references.LARGEST_DOCUMENT:
            raise damaged(name)
        spellings = self.spellings | {run.name: self.id}
        try:
            content = references.respelt_file(name, (run / name).read_bytes(), spellings)
        except ValueError as error:
            raise damaged(name) from error
        yield from (content[at : at + PIECE] for at in range(0, len(content), PIECE))

    def clear(self) -> None:
        """All but its log."""
        if self.folder.exists():
            remove(self.folder)


def remove(folder: Path) -> None:
    # A job may have left folders that even their owner can't enter.
    for parent, inner, _ in os.walk(folder):
        for each in (Path(parent, name) for name in inner):
            if not each.is_symlink():
                each.chmod(0o700)
    shutil.rmtree(folder)


def damaged(what: str) -> CarlError:
    message = f"The job ended with its {what} missing or damaged."
    return CarlError(
        "carl.managed.no_result", message, "A reward must leave the run's files alone."
    )


def _is_own(path: Path) -> bool:
    """An ordinary file, reached by no link."""
    return os.path.realpath(path) == str(path) and path.is_file()
