"""The rows that a finished run trained on and held out, read again from its files."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice

from carl.data.dataset import RECORDS_FOR_DETECTION, Dataset
from carl.data.readers import Record, read_records
from carl.data.rows import Row
from carl.data.values import name_key
from carl.evals.lineage import HELD_OUT
from carl.runtime.operation import Use
from carl.runtime.runs import Run
from carl.train.config import config_of
from carl.train.needs import data_uses
from carl.train.planning import outline
from carl.train.schema import Config, Stage
from carl_core.errors import InputError


def reads(run: Run) -> Iterator[Use]:
    """What `Known.of` opens."""
    yield Use("read", run.path)
    yield from data_uses(config_of(run))


@dataclass(frozen=True)
class Known:
    run: Run
    config: Config
    stages: list[Stage]
    sets: dict[str, Dataset]
    """As in its plan, but with the rows that didn't fit the model."""

    @classmethod
    def of(cls, run: Run, poll: Callable[[], None], only: Collection[str] = ()) -> "Known":
        """A file that has changed is an error; with `only`, just if it is of those sets."""
        known = cls(run, *outline(config_of(run), poll))
        for name, then in run.surface()["data"].items():
            if (not only or name in only) and known.sets[name].sha256 != then["sha256"]:
                raise changed(run, then["path"])
        return known

    def rows(self, *names: str) -> list[Row]:
        return [row for name in names if name in self.sets for row in self.sets[name].rows]

    @property
    def trained(self) -> list[Row]:
        return self.rows(*(name for name in self.sets if name not in HELD_OUT))


def changed(run: Run, path: str) -> InputError:
    return InputError(
        "carl.data.changed",
        f"{path} has changed since run {run.id} began, so its held-out rows can't be told apart.",
        "Put it back as it was, or train again on the data as it is now.",
    )


def in_runs_columns(source: str, known: Known, like: Dataset) -> dict[str, str | None]:
    """How to read further rows: by the names that the run's had, where they have those too."""
    records = islice(read_records(source, like.columns.values()), RECORDS_FOR_DETECTION)
    names = {name_key(name) for each in records if isinstance(each, Record) for name in each.value}
    unwanted = {"system": None} if known.config.preprocessing.system_prompt else {}
    return {**unwanted, **{p: name for p, name in like.columns.items() if name_key(name) in names}}
