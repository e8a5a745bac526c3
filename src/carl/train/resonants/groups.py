"""What a head learns from: groups of completions, each with its reward and its coherence."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from carl.data.readers import Files, Record, unreadable
from carl.data.sources import locate, short_name
from carl.data.values import as_text, name_key, unpacked
from carl.runtime import registry
from carl.runtime.operation import Context
from carl.runtime.runs import COMPLETIONS, RECORD, Run
from carl_core.eml import INPUTS
from carl_core.errors import InputError
from carl_core.files import read_lines
from carl_core.hashing import derive_seed, hash_file
from carl_core.paths import real
from carl_core.redaction import excerpt

COLUMNS = ("reward", *INPUTS)
HELD_OUT_PERCENT = 30
LARGEST_REWARD = 1e15
_FORM = f"Give rows with {', '.join(COLUMNS)} and, for completions of one prompt, the same group."


class Sample(NamedTuple):
    reward: float
    point: tuple[float, ...]


Group = tuple[Sample, ...]


@dataclass(frozen=True)
class Source:
    name: str
    run_id: str | None
    sha256: str
    groups: list[Group]
    unrewarded: int
    """Completions with no reward, which are left out."""

    def describe(self) -> dict[str, Any]:
        known = {"name": self.name, "run_id": self.run_id, "sha256": self.sha256}
        return known | {"groups": len(self.groups), "unrewarded": self.unrewarded}

    def is_among(self, described: Sequence[Mapping[str, Any]]) -> bool:
        """A run that has gone on since has another hash, and is the same source."""
        return any(
            each["sha256"] == self.sha256 or (self.run_id and each["run_id"] == self.run_id)
            for each in described
        )


def is_held_out(group: Group) -> bool:
    """By content alone, so that no seed, order or later fit moves a group to the other side."""
    return derive_seed("held out", sorted(group)) % 100 < HELD_OUT_PERCENT


def find(reference: str, context: Context) -> Run | str:
    path = real(context.cwd / Path(reference).expanduser())
    if (path / RECORD).is_file():
        return Run(path)
    if path.is_file() or not re.fullmatch("last|[0-9a-f]*", reference):
        return locate(reference, context.cwd)
    return registry.find(context.cwd, reference, context.warn_of, trained=True)


def read(references: Sequence[str], context: Context) -> list[Source]:
    """One that is named twice counts once."""
    found = (find(each, context) for each in references)
    sources = (_of_run(it) if isinstance(it, Run) else _of_file(it, context) for it in found)
    return list({source.sha256: source for source in sources}.values())


def _of_run(run: Run) -> Source:
    file = run.path / COMPLETIONS
    try:
        # Unlike a file's reader, this leaves a line that a live run is still writing.
        lines = read_lines(file)[0]
    except ValueError as error:
        raise unreadable(f"{file} is damaged: {error}.", "Restore it from a backup.") from error
    if not lines:
        raise InputError(
            "carl.resonant.no_completions",
            f"Run {run.id} has no rewarded completions: it has taken no GRPO step, or an earlier "
            "release made it.",
            "Give a run with a GRPO stage, as from `carl train --method grpo`.",
        )
    groups = [
        group for at, line in enumerate(lines, 1) for group in _nested(line, f"{file}, line {at}")
    ]
    return _source(run.id, run.id, hash_file(file), groups)


def _of_file(path: str, context: Context) -> Source:
    files = Files(path, (*COLUMNS, "group"))
    groups: dict[object, list[Sample | None]] = {}
    for number, record in enumerate(files):
        context.poll()
        where = f"{path}, line {record.line}"
        if not isinstance(record, Record):
            raise unreadable(f"{where}: {record.reason}.", _FORM)
        row = _keyed(record.value, where)
        if "groups" in row:
            groups |= {(number, at): each for at, each in enumerate(_nested(row, where))}
            continue
        name = as_text(row.get("group"))
        key = (record.file, _label(row.get("step")), _label(name)) if name else number
        groups.setdefault(key, []).append(_sample(row, where))
    return _source(short_name(path), None, files.sha256(), [*groups.values()])


def _label(value: Any) -> str:
    # pandas writes 1 as 1.0 in a column that has a gap.
    return re.sub(r"\A(\d+)\.0\Z", r"\1", (as_text(value) or "").strip())


def _source(name: str, run: str | None, sha256: str, read: list[list[Sample | None]]) -> Source:
    groups = [kept for group in read if (kept := tuple(filter(None, group)))]
    if not groups:
        raise unreadable(f"{name} has no completion with a reward.", _FORM)
    return Source(name, run, sha256, groups, sum(group.count(None) for group in read))


def _nested(line: Any, where: str) -> Iterator[list[Sample | None]]:
    groups = unpacked(_keyed(line, where).get("groups"))
    if not isinstance(groups, list) or not all(isinstance(each, list) for each in groups):
        raise unreadable(f"{where}: `groups` is not a list of lists of completions.", _FORM)
    for group in groups:
        yield [_sample(_keyed(each, where), where) for each in group]


def _keyed(row: Any, where: str) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise unreadable(f"{where}: a completion is not an object.", _FORM)
    return {name_key(key): value for key, value in row.items()}


def _sample(row: dict[str, Any], where: str) -> Sample | None:
    if "reward" not in row and {"id", "score", "status"} <= row.keys():
        raise InputError(
            "carl.resonant.test_rows",
            f"{where} is a score on a run's held-out rows, which are kept for the verdict.",
            "Give the run itself: its GRPO steps' completions are used.",
        )
    if missing := [name for name in COLUMNS if name not in row]:
        raise unreadable(f"{where} has no {' or '.join(missing)}.", _FORM)
    if (as_text(row["reward"]) or "nan").strip().lower() == "nan":
        return None
    reward = _number(row, "reward", -LARGEST_REWARD, LARGEST_REWARD, where)
    return Sample(reward, tuple(_number(row, name, 0, 1, where) for name in INPUTS))


def _number(row: dict[str, Any], name: str, low: float, high: float, where: str) -> float:
    written = (as_text(row[name]) or "").strip()
    try:
        number = float({"true": "1", "false": "0"}.get(written.lower(), written))
    except ValueError:
        number = math.nan
    if not low <= number <= high:
        raise unreadable(
            f"{where}: {name} is {excerpt(written, 40)!r}.",
            f"Give a number from {low:g} to {high:g}, with a point for decimals.",
        )
    return number + 0.0
