"""What other runs say of a change: whether it has been tried, and what it gained."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from carl.evals import comparing, stored_scores
from carl.runtime import registry
from carl.runtime.operation import Context, Use
from carl.runtime.runs import EVALUATION, RECORD, Run
from carl.train.config import config_of
from carl.train.keys import THE_EXAM, Keys, changes, is_without, keys_of, written
from carl.train.proposals import advice
from carl.train.proposals.experiment import Start
from carl.train.proposals.facts import has_result
from carl_core.errors import CarlError, InputError


def gain(control: Run, run: Run, context: Context) -> dict[str, Any]:
    before, after = stored_scores.read_sides(str(control.path), str(run.path), context)
    return comparing.compare(
        before, after, context, min_gain=0, margin=None, lower_is_better=False, common=False
    )


def edited_files(one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    """Of two surface records. A file that was edited between two runs is a second change."""
    first, second = (
        {it["path"]: it.get("sha256") for it in each["data"].values()} | each.get("code", {})
        for each in (one, other)
    )
    return [path for path, digest in first.items() if second.get(path, digest) != digest]


def test_set(surface: Mapping[str, Any]) -> str | None:
    found: str | None = surface["data"].get("test", {}).get("rows_hash")
    return found


@dataclass(frozen=True)
class _Trained:
    run: Run
    keys: Keys
    scorer: str | None
    surface: dict[str, Any]


@dataclass
class History:
    """The training runs in some folders, as far as the caller may read them."""

    context: Context
    runs: list[Run]
    _read: dict[str, _Trained | None] = field(default_factory=dict)

    @classmethod
    def beside(cls, run: Run, context: Context) -> "History":
        return cls(context, [Run(file.parent) for file in run.path.parent.glob(f"*/{RECORD}")])

    @cached_property
    def records(self) -> list[dict[str, Any]]:
        """Newest first."""
        withheld = self.context.excludes or (lambda use: False)
        shown = [run for run in self.runs if not withheld(Use("read", run.path))]
        records = registry.newest_first(shown, self.context.warn_of)
        return [each for each in records if each["method"] != EVALUATION]

    def run_with(self, keys: Keys, start: Run) -> Run | None:
        """One that had, or has, these keys and all else as `start` had it."""
        if not (own := self._trained(start)):
            return None
        keys = _apart_from_the_exam(keys)
        # Some keys are open until the model is loaded, and match anything unless they are named.
        named = {it["key"]: written(it["to"]) for it in changes(own.keys, keys) if it["to"]}
        for other in self._by_outline.get(_outline(keys), ()):
            exam = (test_set(other.surface), other.scorer) == (test_set(own.surface), own.scorer)
            same = exam and not edited_files(own.surface, other.surface)
            if same and is_without(other.keys, keys, named):
                return other.run
        return None

    @cached_property
    def _by_outline(self) -> dict[object, list[_Trained]]:
        """So that listing proposals doesn't compare each with every run."""
        found: dict[object, list[_Trained]] = {}
        for record in self.records:
            counts = record["status"] == "running" or has_result(record)
            if counts and (other := self._trained(Run(Path(record["run_dir"])))):
                found.setdefault(_outline(other.keys), []).append(other)
        return found

    def _trained(self, run: Run) -> _Trained | None:
        if run.id not in self._read:
            try:
                config = config_of(run)
                keys = _apart_from_the_exam(keys_of(config))
                self._read[run.id] = _Trained(run, keys, config.eval.scorer, run.surface())
            except CarlError as error:
                self.context.warn_of(error)
                self._read[run.id] = None
        return self._read[run.id]


def _outline(keys: Keys) -> object:
    often_varied = (".learning_rate", ".seed", ".steps", ".epochs", ".rank")
    return frozenset((key, written(it)) for key, it in keys.items() if key.endswith(often_varied))


def _apart_from_the_exam(keys: Keys) -> Keys:
    """A sweep names the same test rows in another way."""
    return {key: value for key, value in keys.items() if not key.startswith(THE_EXAM)}


def untried(start: Start, facts: advice.Facts, history: History) -> Iterator[advice.Idea]:
    """What the rules suggest after the start's run, the most pressing first."""
    assert start.run
    for idea in advice.ideas(facts, start.settled.keys):
        try:
            keys = start.changed(idea.assignments).keys
        except InputError as error:
            passed_over = (f"{start.kind}.no_change", "config.invalid", "config.unsupported")
            if error.code.removeprefix("carl.") not in passed_over:
                raise
            continue
        if not history.run_with(keys, start.run):
            yield idea
