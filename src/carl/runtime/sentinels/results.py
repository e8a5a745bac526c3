"""An operation's result is a claim too: that what it names is there."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from carl.runtime.operation import Use
from carl.runtime.runs import RECORD, Run
from carl.runtime.sentinels import run_facts
from carl.runtime.sentinels.trip import Fault, trips_of

MAKE_RUNS = ("train", "demo", "eval.run", "eval.inspect", "adapt")
NAMED_FILES = {
    "data.convert": ("output",),
    "data.curate": ("output", "data", "card", "lineage", "recipe"),
    "demo": ("folder",),
    "eval.score": ("output",),
    "export": ("output",),
    "handle.write": ("file",),
    "ledger.export": ("output",),
}
"""The keys of a result that hold the path of something it wrote."""


def trips(name: str, uses: Sequence[Use], result: Mapping[str, Any]) -> list[dict[str, str]]:
    checks: dict[str, Callable[..., Iterator[Fault]]] = {"state": _state, "work": _work}
    written = [use.path for use in uses if use.effect == "write" and use.path]
    paths = [Path(result[key]) for key in NAMED_FILES.get(name, ()) if result.get(key)]
    if name not in (*NAMED_FILES, *MAKE_RUNS):
        # An operation that isn't listed: whatever it declared a write to, and now names.
        named = {value for value in result.values() if isinstance(value, str)}
        paths = [path for path in written if str(path) in named and not name.startswith("process.")]
    made = name in (*MAKE_RUNS, "run.wait", "camp.job.download") and result.get("run_dir")
    run = Run(Path(result["run_dir"])) if made else None
    return [
        trip
        for sentinel, check in checks.items()
        for trip in trips_of(sentinel, partial(check, result, paths, run))
    ]


def _state(result: Mapping[str, Any], paths: list[Path], run: Run | None) -> Iterator[Fault]:
    for path in paths:
        if not path.exists():
            yield Fault(f"{path.name}, which the result names", "no such file", str(path))
    files = result.get("files")
    # An export gives the size of each of its files, and a write the size of its one.
    if paths and isinstance(files, dict) and paths[0].is_dir():
        for name, size in files.items():
            yield from _of_size(paths[0] / name, size)
    elif paths and "size" in result and paths[0].is_file():
        yield from _of_size(paths[0], result["size"])
    if run and not (run.path / RECORD).is_file():
        yield Fault("the run that the result names", "no such run", f"run {run.id}")
    elif run:
        record = run.read()
        if result["status"] not in ("running", record["status"]):
            yield Fault(f"status {result['status']}", record["status"], f"run {run.id}")
        yield from run_facts.missing_parts(run, record)


def _of_size(file: Path, size: object) -> Iterator[Fault]:
    found = file.stat().st_size if file.is_file() else None
    if isinstance(size, int) and found != size:
        shown = "no such file" if found is None else f"{found} bytes"
        yield Fault(f"{file.name}, of {size} bytes", shown, str(file))


def _work(result: Mapping[str, Any], paths: list[Path], run: Run | None) -> Iterator[Fault]:
    for path in paths[:2] if result.get("kept") or result.get("n") else ():
        if path.is_file() and not path.stat().st_size:
            yield Fault("the rows that the result counts", "an empty file", str(path))
    if run and (run.path / RECORD).is_file():
        yield from run_facts.missing_work(run, run.read())
