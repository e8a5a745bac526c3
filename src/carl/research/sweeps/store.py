"""A project's research/ folder: finding, reading and rewriting its files."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from carl.research import commented
from carl.research.sweeps.schema import FORMAT, NAME, Catalogue, Definition, Index
from carl.runtime.access.places import project_of
from carl.runtime.manual import page
from carl.runtime.operation import Context, Use
from carl.runtime.prefixes import refuse_several
from carl.runtime.validation import Schema
from carl.runtime.yaml_file import Document, read_yaml
from carl_core.errors import InputError, too_new
from carl_core.files import atomic_path, locked
from carl_core.paths import real

FOLDER = "research"
DEFINITION, QUEUE, MATRIX, IMAGE = "sweep.yaml", "queue.yaml", "matrix.md", "forest.png"
EXPORT, TEST_ROWS, PROMOTED = "registry.jsonl", "test_rows.txt", "promoted.yaml"
SHIPPED = Path(__file__).with_name("deltas.yaml")

Stored = TypeVar("Stored", bound=BaseModel)


def checked(kind: type[Stored], document: Document) -> Stored:
    version = document.value.get("format") if isinstance(document.value, dict) else None
    if str(version).isdecimal() and int(str(version)) > FORMAT:
        raise too_new(document.origin(()), version, FORMAT)
    return Schema(kind, f"{page('sweeps.md')} describes every key.").validate(document)


@dataclass(frozen=True)
class Store:
    context: Context
    root: Path

    @classmethod
    def of(cls, context: Context) -> "Store":
        project, here = project_of(context), real(context.cwd)
        # A clone has no .carl/, and may have no carl.yaml to mark it as a project.
        above = [here, *here.parents] if project == here and not context.tokens else []
        marked = (it for it in above if (it / FOLDER / "index.yaml").is_file())
        is_project = (project / "carl.yaml").is_file() or (project / ".carl").is_dir()
        return cls(context, project if is_project else next(marked, project))

    @property
    def folder(self) -> Path:
        return self.root / FOLDER

    @property
    def catalogue_file(self) -> Path:
        return self.folder / "deltas.yaml"

    @property
    def index_file(self) -> Path:
        return self.folder / "index.yaml"

    def folder_of(self, sweep_id: str) -> Path:
        if not re.fullmatch(NAME, sweep_id) or sweep_id == "last":
            raise InputError(
                "carl.usage.invalid",
                f"'{sweep_id}' can't be a sweep's id.",
                "Use up to 64 letters, digits, dots, - and _, such as first-look.",
            )
        return self.folder / "sweeps" / sweep_id

    def ids(self) -> list[str]:
        return sorted(each.parent.name for each in self.folder.glob(f"sweeps/*/{DEFINITION}"))

    def find(self, reference: str) -> Path:
        ids = self.ids()
        if reference == "last" and ids:
            made = {it: self.read(Definition, self.folder_of(it) / DEFINITION) for it in ids}
            return self.folder_of(max(ids, key=lambda each: made[each].created_at))
        matches = [each for each in ids if reference and each.startswith(reference)]
        if reference in ids or len(matches) == 1:
            return self.folder_of(reference if reference in ids else matches[0])
        refuse_several("carl.sweep.ambiguous", reference, matches)
        hint = (
            f"Those here are: {', '.join(ids)}."
            if ids
            else "`carl research sweep create` makes one."
        )
        raise InputError("carl.sweep.not_found", f"There is no sweep '{reference}'.", hint)

    def document(self, file: Path) -> Document:
        self.context.require(Use("read", file))
        return read_yaml(file)

    def read(self, kind: type[Stored], file: Path) -> Stored:
        return checked(kind, self.document(file))

    def catalogue(self) -> Catalogue:
        if self.catalogue_file.exists():
            return self.read(Catalogue, self.catalogue_file)
        return checked(Catalogue, read_yaml(SHIPPED))

    def start_catalogue(self) -> None:
        if not self.catalogue_file.exists():
            self.write(self.catalogue_file, SHIPPED.read_bytes())

    def index(self) -> Index:
        return self.read(Index, self.index_file) if self.index_file.exists() else Index()

    def holds(self, file: Path, content: str | bytes) -> bool:
        self.context.require(Use("read", file))
        wanted = content.encode() if isinstance(content, str) else content
        # Git may have checked a text file out with other line endings.
        return file.is_file() and wanted in (raw := file.read_bytes(), raw.replace(b"\r\n", b"\n"))

    def write(self, file: Path, content: str | bytes) -> None:
        if self.holds(file, content):
            return
        self.context.require(Use("write", file))
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(file) as scratch:
            scratch.write_bytes(content.encode() if isinstance(content, str) else content)

    def rewrite(self, file: Path, edit: Callable[[Any], None]) -> None:
        self.context.require(Use("read", file))
        self.write(file, commented.edited(file, edit))

    def list_in_index(self, sweep: Definition) -> None:
        listed = {"sweep_id": sweep.sweep_id, "status": sweep.status, "parent": sweep.parent}
        ids = [each.sweep_id for each in self.index().sweeps]

        def edit(index: Any) -> None:
            if sweep.sweep_id in ids:
                commented.update(index["sweeps"][ids.index(sweep.sweep_id)], listed)
            else:
                commented.update(index, {"sweeps": [*(index.get("sweeps") or []), listed]})

        if not self.index_file.exists():
            self.write(self.index_file, "# This project's sweeps.\nformat: 1\nsweeps: []\n")
        self.rewrite(self.index_file, edit)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Held from reading a file to rewriting it, and never while training."""
        self.folder.mkdir(exist_ok=True)
        with locked(self.folder):
            yield
