"""Installed packages, going by their files alone."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from email import message_from_string
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Literal, NamedTuple

Status = Literal[
    "ok",
    "missing",
    "import_error",
    "value_error_on_import",
    "metadata_missing",
    "metadata_corrupt",
    "wrong_version",
]
_VERSION = re.compile(r"v?(\d+!)?\d+(\.\d+)*([-_.]?[a-z]+[-_.]?\d*|-\d+)*(\+[\w.-]+)?", re.I)
REQUIREMENT = re.compile(r"([A-Za-z0-9][\w.-]*)(?:\[.*?\])? *\(?([<>=!~][\w<>=!~.,*+ ]*)?\)?")


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


class Dependency(NamedTuple):
    name: str
    module: str
    specifier: str = ""

    @property
    def requirement(self) -> str:
        return self.name + self.specifier


@dataclass(frozen=True)
class Finding:
    dependency: Dependency
    status: Status
    version: str | None = None
    detail: str = ""
    blamed: str | None = None
    """The package at fault, which may be another."""
    remove: Sequence[str] = ()
    install: Sequence[str] = ()
    """The repair: delete `remove`, then give these to `pip install`."""


class Site:
    """What is installed on an import path, going by its files. It imports nothing."""

    def __init__(self, path: Sequence[str], satisfies: Callable[[str, str], bool]) -> None:
        """`satisfies(version, specifier)`, which the standard library can't say."""
        self.path, self.satisfies = [*path], satisfies
        self._records: dict[str, list[Path]] = {}
        for folder in filter(Path.is_dir, map(Path, path)):
            for record in sorted(folder.glob("*.*-info")):
                known = self._records.setdefault(canonical(record.stem.partition("-")[0]), [])
                if not known or known[0].parent == folder:
                    known.append(record)

    def examine(self, wanted: Dependency) -> Finding:
        """`ok` here says only that nothing is amiss short of importing it."""
        name, records = wanted.name, self._records.get(wanted.name, [])
        fault = Finding(wanted, "missing", blamed=name, install=[wanted.requirement])
        if not records:
            if not (file := self._file_of(wanted.module)):
                return replace(fault, detail="It is not installed.")
            detail = f"{file} is there, but pip's record of the package is not."
            return replace(fault, status="metadata_missing", detail=detail)
        if damaged := [each for each in records if not _version(each)]:
            # pip can't uninstall what it can't read, and writes over files that have no record.
            detail, remove = f"{damaged[0]} gives no version.", [*map(str, damaged)]
            return replace(fault, status="metadata_corrupt", detail=detail, remove=remove)
        version = _version(records[0]) or ""
        if not self.satisfies(version, wanted.specifier):
            detail = f"{name} {version} is installed, and {wanted.specifier} is needed."
            return replace(fault, status="wrong_version", version=version, detail=detail)
        return Finding(wanted, "ok", version)

    def needs(self, name: str) -> Iterator[Dependency]:
        """What a package always requires."""
        for record in self._records.get(name, [])[:1]:
            for line in message_from_string(_headers(record)).get_all("Requires-Dist", []):
                if found := REQUIREMENT.fullmatch(line.strip()):
                    yield Dependency(canonical(found[1]), "", (found[2] or "").replace(" ", ""))

    def owner(self, file: str) -> str | None:
        """The package that a file came with. For one with no record, its top folder's name."""
        if not (inside := self.inside(file)):
            return None
        return self.provider(f"{inside},") or canonical(top_of(inside))

    def inside(self, file: str) -> str | None:
        """Its path from the folder that it is imported from. None for the standard library."""
        holders = [each for each in self.path if Path(file).is_relative_to(each)]
        inside = Path(file).relative_to(max(holders, key=len)).as_posix() if holders else None
        return inside if inside and top_of(inside) not in sys.stdlib_module_names else None

    def provider(self, start: str) -> str | None:
        """The package with a file whose path starts so."""
        for name, (record, *_) in self._records.items():
            if f"\n{start}" in f"\n{text_of(record / 'RECORD')}":
                return name
        return None

    def is_shadowed(self, package: Dependency) -> bool:
        """Whether Python would import some other copy, which installing it again wouldn't mend."""
        records, file = self._records.get(package.name), self._file_of(package.module)
        if not (records and file) or Path(file).is_relative_to(records[0].parent):
            return False
        return records[0].suffix == ".dist-info" and not (records[0] / "direct_url.json").exists()

    def _file_of(self, module: str) -> str | None:
        path, spec = self.path, None
        for part in filter(None, module.split(".")):
            if not (spec := PathFinder.find_spec(part, path)):
                return None
            path = [*(spec.submodule_search_locations or ())]
        # An empty folder that an uninstall left behind has no origin.
        return spec.origin if spec else None


def top_of(path: str) -> str:
    return re.split("[/.]", path)[0]


def text_of(file: Path) -> str:
    """Empty if it is gone or unreadable, which each caller takes for damage."""
    try:
        return file.read_text(encoding="utf-8")
    except (OSError, UnicodeError):
        return ""


def _headers(record: Path) -> str:
    files = (record / "METADATA", record / "PKG-INFO", record)
    return next(filter(None, map(text_of, files)), "").partition("\n\n")[0]


def _version(record: Path) -> str | None:
    headers = message_from_string(_headers(record))
    version = headers.get("Version", "").strip()
    return version if headers.get("Name") and _VERSION.fullmatch(version) else None
