"""Where a search stands: in its record, for `carl evolve show`, and as events."""

from typing import Any

from carl.evolution.book import Book
from carl.evolution.purse import Purse
from carl.evolution.record import Evolution, State
from carl.runtime import score_words
from carl.runtime.journal import Journal
from carl.runtime.operation import Event
from carl_core.redaction import mask


class Progress:
    def __init__(self, evolution: Evolution, journal: Journal, book: Book, purse: Purse) -> None:
        self._evolution, self._journal, self._book, self._purse = evolution, journal, book, purse
        self.round = 0
        self._rounds: list[dict[str, Any]] = []
        self._told = int(evolution.read()["round"])
        """A resume goes through the rounds before this one again, at once and in silence."""

    @property
    def _is_replay(self) -> bool:
        return self.round < self._told

    def spent(self) -> dict[str, Any]:
        return {"calls": self._book.calls, "usd": f"{self._purse.spent:f}"}

    def move(self, state: State, **fields: Any) -> None:
        if not self._is_replay:
            fields |= {"round": self.round, "rounds": self._rounds}
        self._evolution.move(state, spent=self.spent(), **fields)

    def busy(self, doing: str) -> None:
        dollars = f", ${self._purse.spent:.2f} of ${self._purse.most:f}" * bool(self._purse.spent)
        budget = f"{self._book.calls} of {self._book.most} calls{dollars}"
        where = f"Round {self.round}. " * bool(self.round)
        self._journal.context.emit(Event("activity", f"{where}{doing} ({budget})"))

    def next_round(self) -> None:
        self.round += 1
        self._rounds.append({"round": self.round, "result": None, "text": None, "refused": []})

    def refused(self, text: str, fault: str) -> None:
        self._rounds[-1]["refused"].append({"text": mask(text), "fault": fault})
        self._say(f"a proposal was refused. {fault}")

    def ended(self, how: str, result: str, text: str | None = None) -> None:
        self._rounds[-1] |= {"result": result, "text": text}
        self._say(f"{how}.")

    def admitted(
        self, candidates: list[dict[str, Any]], frontier: list[int], *, pass_fail: bool
    ) -> None:
        new = candidates[-1]
        score = score_words.score({"score": new["score"], "pass_fail": pass_fail}, "score")
        told = f"scores {score} on the dev examples, at {new['tokens']:.0f} tokens each"
        if self.round:
            place = "on" if new["number"] in frontier else "off"
            self.ended(f"prompt {new['number']} {told}; {place} the frontier", "kept", new["text"])
        else:
            self._say(f"The current prompt {told}.")
        known = {"candidates": candidates, "frontier": frontier, "pass_fail": pass_fail}
        self.move("updating", **{} if self._is_replay else known)

    def _say(self, message: str) -> None:
        if not self._is_replay:
            self._journal.say("info", f"Round {self.round}: " * bool(self.round) + message)
