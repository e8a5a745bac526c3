"""The file that new rows go to. No file of the user's is it, nor one that a run has read."""

from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path

from carl.data.curation.records import Records
from carl.data.dataset import RowStream
from carl.data.rows import Drop, Row
from carl.data.sources import is_remote, split_selector
from carl.data.values import to_written_json
from carl.runtime import registry
from carl.runtime.access.places import project_of
from carl.runtime.operation import Context
from carl.runtime.runs import Run
from carl.train.config import config_of
from carl_core.errors import CarlError, InputError
from carl_core.files import atomic_path
from carl_core.paths import real

FOLDER = "augmented"


def choose(run: Run, given: str | None, context: Context) -> tuple[Path, Path]:
    """The file to write, and the one whose rows it begins with, which is usually itself.

    More rows in a file that a run has read would stop that run from being resumed or repeated.
    """
    read = _read_by_runs(context)
    if given is not None:
        path = earlier = real(context.cwd / Path(given).expanduser())
        if path.suffix != ".jsonl" or (path.exists() and not path.is_file()):
            raise _refusal(f"--output {path} is not a file whose name ends in .jsonl.")
        if path in read:
            raise _refusal(f"Run {read[path]} has read {path}, and its record holds the hash.")
    else:
        folder = project_of(context) / FOLDER
        names = (f"{run.id}{f'-{number}' * (number > 1)}.jsonl" for number in count(1))
        path = earlier = real(folder / next(names))
        while path in read:
            earlier, path = path, real(folder / next(names))
    for source in _local(config_of(run).sources()):
        if path.is_relative_to(source):
            raise _refusal(f"{path} would be read as part of {source}.")
    return path, path if path.exists() else earlier


def _local(sources: Iterable[str]) -> list[Path]:
    return [split_selector(each)[0] for each in sources if not is_remote(each)]


def _read_by_runs(context: Context) -> dict[Path, str]:
    read: dict[Path, str] = {}
    for run in registry.known_runs(context.cwd, everywhere=False):
        try:
            sources = [rows["path"] for rows in run.surface()["data"].values()]
        except CarlError as error:
            context.warn_of(error)
        else:
            read |= dict.fromkeys(_local(sources), run.id)
    return read


def rows_in(path: Path, carried: Sequence[Row]) -> list[Row]:
    """All are marked, but for the copies of `carried`. Otherwise the file is the user's."""
    if not path.exists() or not (content := path.read_bytes().strip()):
        return []
    theirs = _refusal(f"{path} holds rows that `carl data augment` didn't write.")
    try:
        items = [*RowStream(str(path), {})]
    except InputError as error:
        raise theirs from error
    rows, ids = [], {row.id for row in carried}
    for item in items:
        if isinstance(item, Drop):
            raise _refusal(f"{path}, line {item.line} can't be used, for {item.reason}.")
        if not (item.model_written or item.id in ids):
            raise theirs
        rows.append(item)
    is_lines = len({row.line for row in rows}) == sum(
        map(bool, map(bytes.strip, content.split(b"\n")))
    )
    if not (content.startswith(b"{") and is_lines and any(row.model_written for row in rows)):
        raise theirs
    return rows


def lines_of(rows: Iterable[Row], columns: dict[str, str]) -> list[str]:
    records = Records(columns, None)
    return [to_written_json(records.of(row)) for row in rows]


def append(path: Path, earlier: Path, lines: list[str]) -> None:
    """All of them or none, whenever the process is killed."""
    old = earlier.read_bytes() if earlier.exists() else b""
    gap = b"\n" * (bool(old) and not old.endswith(b"\n"))
    with atomic_path(path) as scratch:
        scratch.write_bytes(old + gap + "".join(f"{line}\n" for line in lines).encode())


def _refusal(message: str) -> InputError:
    hint = "Nothing was changed. Give another --output, such as new-rows.jsonl."
    return InputError("carl.augment.output_taken", message, hint)
