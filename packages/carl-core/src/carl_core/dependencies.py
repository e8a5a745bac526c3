"""What state a dependency is in, whose fault that is, and what mends it.

Imports are tried in a child process, so that a crash or a hang is a finding like any other.
"""

import json
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
_REQUIREMENT = re.compile(r"([A-Za-z0-9][\w.-]*)(?:\[.*?\])? *\(?([<>=!~][\w<>=!~.,*+ ]*)?\)?")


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
                if found := _REQUIREMENT.fullmatch(line.strip()):
                    yield Dependency(canonical(found[1]), "", (found[2] or "").replace(" ", ""))

    def owner(self, file: str) -> str | None:
        """The package that a file came with. For one with no record, its top folder's name."""
        if not (inside := self.inside(file)):
            return None
        return self.provider(f"{inside},") or canonical(_top(inside))

    def inside(self, file: str) -> str | None:
        """Its path from the folder that it is imported from. None for the standard library."""
        holders = [each for each in self.path if Path(file).is_relative_to(each)]
        inside = Path(file).relative_to(max(holders, key=len)).as_posix() if holders else None
        return inside if inside and _top(inside) not in sys.stdlib_module_names else None

    def provider(self, start: str) -> str | None:
        """The package with a file whose path starts so."""
        for name, (record, *_) in self._records.items():
            if f"\n{start}" in f"\n{_text(record / 'RECORD')}":
                return name
        return None

    def _file_of(self, module: str) -> str | None:
        path, spec = self.path, None
        for part in filter(None, module.split(".")):
            if not (spec := PathFinder.find_spec(part, path)):
                return None
            path = [*(spec.submodule_search_locations or ())]
        # An empty folder that an uninstall left behind has no origin.
        return spec.origin if spec else None


def _top(path: str) -> str:
    return re.split("[/.]", path)[0]


def _text(file: Path) -> str:
    """Empty if it is gone or unreadable, which `examine` reports as damage."""
    try:
        return file.read_text(encoding="utf-8")
    except (OSError, UnicodeError):
        return ""


def _headers(record: Path) -> str:
    files = (record / "METADATA", record / "PKG-INFO", record)
    return next(filter(None, map(_text, files)), "").partition("\n\n")[0]


def _version(record: Path) -> str | None:
    headers = message_from_string(_headers(record))
    version = headers.get("Version", "").strip()
    return version if headers.get("Name") and _VERSION.fullmatch(version) else None


@dataclass(frozen=True)
class Failure:
    """How an import ended badly."""

    status: Status
    message: str
    importing: list[str] = field(default_factory=list)
    """The files that were being imported, outermost first."""
    absent: str | None = None
    """A module that wasn't found."""
    hung: bool = False


def probe(
    wanted: Sequence[Dependency], site: Site, environment: Mapping[str, str], seconds: float
) -> list[Finding]:
    found = {each.name: site.examine(each) for each in wanted}
    tried = [each for each in wanted if found[each.name].status == "ok"]
    failures = dict(_import_each([each.module for each in tried], site, environment, seconds))
    for each in tried:
        if failure := failures.get(each.module):
            cause = _Inquiry(site, found, failure).cause(each.name)
            found[each.name] = replace(
                cause,
                dependency=each,
                status=failure.status,
                version=found[each.name].version,
                detail=failure.message,
            )
    return [*found.values()]


class _Inquiry:
    """Which package made an import fail. The answer's `blamed`, `remove` and `install` count."""

    def __init__(self, site: Site, known: Mapping[str, Finding], failure: Failure) -> None:
        self._site, self._known, self._failure = site, known, failure

    def cause(self, name: str) -> Finding:
        # Top-level code only: a function that raises is usually just refusing its caller.
        involved = [name, *filter(None, map(self._site.owner, self._failure.importing))]
        return next(self._suspects(involved))

    def _suspects(self, involved: list[str]) -> Iterator[Finding]:
        """The likeliest first."""
        innermost = involved[-1]
        yield from filter(_is_amiss, map(self._ours, reversed(involved)))
        yield from self._named_in_message()
        if absent := self._failure.absent:
            yield from filter(_is_amiss, map(self._examine, self._site.needs(innermost)))
            folder = absent.replace(".", "/")
            holder = self._site.provider(f"{folder}/") or self._site.provider(f"{folder}.")
            holder = holder or (None if self._failure.importing else innermost)
            # A module's name need not be its package's, so no name is guessed for pip.
            yield self._reinstalled(holder) if holder else self._upgraded(innermost)
        for name in reversed(involved):
            for finding in map(self._examine, self._site.needs(name)):
                if finding.status == "wrong_version":
                    yield finding
        if re.search(r"size changed|NumPy 1\.x|undefined symbol|::\w+ does not exist", self._said):
            # It was compiled against another version of something.
            yield self._upgraded(innermost)
        yield self._reinstalled(innermost)

    @property
    def _said(self) -> str:
        return self._failure.message

    def _named_in_message(self) -> Iterator[Finding]:
        """transformers checks its dependencies, and raises in its own frames."""
        for pattern in (
            r"(\S+) is required for a normal functioning of this module",
            r"Unable to compare versions for (\S+): need=",
            r"The '(\S+)' distribution was not found",
            r"No package metadata was found for (\S+)",
        ):
            if (said := re.search(pattern, self._said)) and (it := _REQUIREMENT.match(said[1])):
                name = canonical(it[1])
                finding = self._examine(Dependency(name, name.replace("-", "_"), it[2] or ""))
                yield finding if _is_amiss(finding) else self._reinstalled(name)
                return

    def _ours(self, name: str) -> Finding:
        module = name.replace("-", "_")
        ours = self._known[name].dependency if name in self._known else Dependency(name, module)
        finding = self._site.examine(ours)
        # A file that no package claims has no name that pip could be given.
        return finding if name in self._known or finding.remove else replace(finding, status="ok")

    def _examine(self, needed: Dependency) -> Finding:
        """Against both its user's range and ours."""
        ours = self._known[needed.name].dependency.specifier if needed.name in self._known else ""
        both = dict.fromkeys(filter(None, f"{needed.specifier},{ours}".split(",")))
        return self._site.examine(needed._replace(specifier=",".join(both)))

    def _reinstalled(self, name: str) -> Finding:
        finding = self._ours(name)
        if not finding.version:
            return replace(finding, install=())
        pinned = f"{name}=={finding.version.partition('+')[0]}"
        return replace(finding, blamed=name, install=["--force-reinstall", "--no-deps", pinned])

    def _upgraded(self, name: str) -> Finding:
        finding = self._reinstalled(name)
        wanted = ["--upgrade", finding.dependency.requirement]
        return replace(finding, install=wanted) if finding.version else finding


def _is_amiss(finding: Finding) -> bool:
    return finding.status != "ok"


# Run with -I, so neither the working folder nor PYTHONPATH can put code of its own here.
_CHILD = """
import faulthandler, importlib, json, os, sys, traceback
job = json.loads(sys.argv[1])
sys.path[:] = job["path"]
sys.modules.update(dict.fromkeys(job["barred"]))
report, dump = open("report", "w", buffering=1), open("dump", "w")
faulthandler.enable(dump, all_threads=False)
for module in job["modules"]:
    faulthandler.dump_traceback_later(job["seconds"], file=dump, exit=True)
    try:
        importlib.import_module(module)
    except BaseException as error:
        chain = []
        while error is not None and error not in chain:
            chain.append(error)
            error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        frames = [frame for each in chain for frame in traceback.extract_tb(each.__traceback__)]
        files = [frame.filename for frame in frames if frame.name == "<module>"]
        root, texts = chain[-1], [f"{type(each).__name__}: {each}"[:2000] for each in chain]
        if isinstance(root, SyntaxError):
            files.append(root.filename or "")
        elif isinstance(root, ImportError) and root.path:
            files.append(root.path)
        absent = getattr(root, "name", None) if type(root) is ModuleNotFoundError else None
        kind = "value_error_on_import" if isinstance(chain[0], ValueError) else "import_error"
        print(json.dumps([kind, " <- ".join(texts), files, absent]), file=report)
        break
    print("null", file=report)
os._exit(0)
"""


def _import_each(
    modules: list[str], site: Site, environment: Mapping[str, str], seconds: float
) -> Iterator[tuple[str, Failure]]:
    """One process for as many as succeed, since several import torch. A failure ends it."""
    hung: dict[str, Failure] = {}
    while modules:
        passed, failure = _run_child(modules, [*hung], site, environment, seconds)
        if failure:
            yield modules[passed], hung.get(_top(failure.absent or ""), failure)
        if (
            failure
            and failure.hung
            and (files := [*filter(None, map(site.inside, failure.importing))])
        ):
            # It is barred from now on, so that it is waited for only once.
            hung[_top(files[-1])] = failure
        modules = modules[passed + 1 :]


def _run_child(
    modules: list[str],
    barred: list[str],
    site: Site,
    environment: Mapping[str, str],
    seconds: float,
) -> tuple[int, Failure | None]:
    """How many were imported, and what stopped the next."""
    job = {"path": site.path, "modules": modules, "barred": barred, "seconds": seconds}
    with tempfile.TemporaryDirectory(prefix="carl-doctor-") as scratch:
        try:
            code = subprocess.run(
                [sys.executable, "-I", "-c", _CHILD, json.dumps(job)],
                cwd=scratch,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=seconds * len(modules) + 30,
                check=False,
            ).returncode
        except subprocess.TimeoutExpired:
            code = None
        reports = [*map(json.loads, _text(Path(scratch, "report")).splitlines())]
        dump = _text(Path(scratch, "dump"))
    passed = reports.count(None)
    if passed < len(reports):
        return passed, Failure(*reports[-1])
    if passed == len(modules):
        return passed, None
    hung = code is None or dump.startswith("Timeout")
    if hung or code is None:
        ending = f"The import had not ended after {seconds:g} s."
    elif code < 0:
        ending = f"The import crashed Python: {signal.strsignal(-code)}."
    else:
        ending = f"The import ended Python, with status {code}."
    files = re.findall(r'File "(.*)", line \d+ in <module>', dump)
    return passed, Failure("import_error", ending, files[::-1], hung=hung)
