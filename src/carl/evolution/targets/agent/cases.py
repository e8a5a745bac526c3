"""Which examples the proposer sees, which rank the candidates, and which give the verdict."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from typing import Any, TypeVar

from carl.autonomy.suite.task import Task
from carl.autonomy.suite.tasks import TASKS
from carl.evolution.targets.agent import grading, tasks
from carl.evolution.targets.agent.moments import Moment
from carl.evolution.targets.target import Example
from carl_core.hashing import derive_seed
from carl_core.redaction import excerpt

SIDES = ("train", "dev", "test")
MOST_TRAIN = 200
MOST_OF_A_REQUEST = 4
_T = TypeVar("_T")


@dataclass(frozen=True)
class Case:
    """What is behind one example: a task, or decisions of one request, whose mean is its score."""

    task: Task | None = None
    moments: Sequence[Moment] = ()

    @property
    def example(self) -> Example:
        if self.task:
            return tasks.example_of(self.task)
        first = self.moments[0]
        asked = excerpt(first.asked, 4 * grading.SHOWN)
        return Example(f"replay:{first.id}", asked, grading.wanted_of(first) or None)

    def to_dict(self) -> dict[str, Any]:
        moments = [each.to_dict() for each in self.moments]
        return {"task": self.task and self.task.name, "moments": moments}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Case":
        task = TASKS[stored["task"]] if stored["task"] else None
        return cls(task, [*map(Moment.from_dict, stored["moments"])])


def is_held_out(request_key: str) -> bool:
    """By the request alone, so that no seed or later trajectory brings it to the proposer."""
    return derive_seed("held out", request_key) % 2 == 0


def chosen(
    found: Iterable[Moment], suite: Sequence[Task], most: Mapping[str, int], seed: int
) -> dict[str, list[Case]]:
    requests = _by_request(found, seed)
    # Failures come first, since there is more to gain on them, and go to train and dev by turns.
    keys = sorted(requests, key=lambda it: (not requests[it][0].failed, derive_seed(seed, it)))
    seen = [requests[key] for key in keys if not is_held_out(key)]
    held_out = [requests[key] for key in keys if is_held_out(key)]
    replays = {
        "train": _singly(seen[0::2]),
        "dev": _singly(seen[1::2]),
        # One row a request, so that the rows are independent. Its success keeps a mend honest.
        "test": [Case(moments=each[: 1 + _is_mixed(each)]) for each in _by_turns(held_out)],
    }
    sides = {}
    for side in SIDES:
        own = [Case(task) for task in suite if tasks.side_of(task) == side]
        sides[side] = [*islice(_alternately(replays[side], own), most.get(side, MOST_TRAIN))]
    return sides


def _by_request(found: Iterable[Moment], seed: int) -> dict[str, list[Moment]]:
    """A few of each: a failure, a success, a failure and so on, as far as it has both."""
    kept: dict[str, dict[bool, dict[str, Moment]]] = defaultdict(lambda: {True: {}, False: {}})
    for moment in found:
        alike = kept[moment.request_key][bool(moment.failed)]
        alike.setdefault(moment.id, moment)
        if len(alike) > MOST_OF_A_REQUEST:
            del alike[max(alike, key=lambda id: derive_seed(seed, id))]

    def in_order(kinds: dict[bool, dict[str, Moment]]) -> list[Moment]:
        # Where the same moment once failed and once didn't, it is there to be mended.
        ids = sorted(kinds[True]), sorted(kinds[False].keys() - kinds[True].keys())
        both = kinds[False] | kinds[True]
        return [both[id] for id in islice(_alternately(*ids), MOST_OF_A_REQUEST)]

    return {key: in_order(kinds) for key, kinds in kept.items()}


def _is_mixed(moments: Sequence[Moment]) -> bool:
    return len({bool(each.failed) for each in moments[:2]}) == 2


def _by_turns(requests: Sequence[list[Moment]]) -> Iterator[list[Moment]]:
    """So that a limit leaves both what is to be mended and what is to be kept."""
    failing = [each for each in requests if each[0].failed]
    return _alternately(failing, [each for each in requests if not each[0].failed])


def _singly(requests: Sequence[list[Moment]]) -> list[Case]:
    """Every request's first decision, then every request's second."""
    return [Case(moments=[each]) for each in _alternately(*_by_turns(requests))]


def _alternately(*lists: Sequence[_T]) -> Iterator[_T]:
    return (each for each in chain.from_iterable(zip_longest(*lists)) if each is not None)
