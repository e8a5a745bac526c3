"""Every score and every proposal that was paid for.

The search is deterministic, so it resumes by running again and finding its calls here. That needs
no pickled state, and ends just as a search that was never stopped would.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from decimal import Decimal
from pathlib import Path
from typing import Any

from carl.evolution.purse import Purse
from carl.evolution.record import reopened
from carl.evolution.targets.target import Example, Outcome, Target
from carl_core.errors import Refused
from carl_core.files import append_line
from carl_core.hashing import hash_value

CALLS = "calls.jsonl"
OUT_OF_CALLS = "carl.budget.out_of_calls"
Reply = dict[str, Any]


class Book:
    def __init__(
        self, folder: Path, target: Target, purse: Purse, most: int, poll: Callable[[], None]
    ) -> None:
        self._file, self._target, self._purse, self._poll = folder / CALLS, target, purse, poll
        self.most = most
        self._entries: dict[str, dict[str, Any]] = {}
        self._touched: set[str] = set()
        for line in reopened(self._file, _checked):
            self._entries |= line

    @property
    def calls(self) -> int:
        return len(self._entries)

    @property
    def used(self) -> int:
        """As `calls`, but up to the point that a resumed search has reached."""
        return len(self._touched)

    def scores(
        self,
        text: str,
        examples: Sequence[Example],
        report: Callable[[int], None] = lambda done: None,
    ) -> list[Outcome]:
        keys = _keys(text, examples)
        missing = {
            key: it for key, it in zip(keys, examples, strict=True) if key not in self._entries
        }
        waiting = [*missing]
        while some := waiting[: self._target.chunk]:
            self._admit(len(some))
            report(len(examples) - len(waiting))
            before = self._purse.spent
            outcomes = self._target.score(text, [missing[key] for key in some])
            each = f"{(self._purse.spent - before) / len(some):f}"
            paired = zip(some, outcomes, strict=True)
            self._keep({key: {"outcome": asdict(it), "dollars": each} for key, it in paired})
            del waiting[: len(some)]
        self._touched.update(keys)
        return [Outcome(**self._entries[key]["outcome"]) for key in keys]

    def dollars(self, text: str, examples: Sequence[Example]) -> Decimal:
        """What scoring these has cost."""
        paid = (Decimal(self._entries[key]["dollars"]) for key in _keys(text, examples))
        return sum(paid, Decimal(0))

    def proposal(self, place: object, ask: Callable[[], Reply]) -> Reply:
        if (key := hash_value(["proposal", place])[:24]) not in self._entries:
            self._admit(1)
            self._keep({key: ask()})
        self._touched.add(key)
        return self._entries[key]

    def _admit(self, count: int) -> None:
        self._poll()
        if self.calls + count > self.most:
            message = f"{self.calls} of the {self.most} calls are used, and {count} more are next."
            raise Refused(OUT_OF_CALLS, message, "Raise --max-calls.")

    def _keep(self, entries: dict[str, dict[str, Any]]) -> None:
        append_line(self._file, entries)
        self._entries |= entries


def _checked(line: dict[str, Any]) -> dict[str, Any]:
    for entry in line.values():
        if "outcome" in entry:
            Outcome(**entry["outcome"]), Decimal(entry["dollars"])
        elif not {"text", "whole"} <= entry.keys():
            raise ValueError("a line is neither a score nor a proposal")
    return line


def _keys(text: str, examples: Sequence[Example]) -> list[str]:
    digest = hash_value(text)[:16]
    return [f"{digest}:{each.id}" for each in examples]
