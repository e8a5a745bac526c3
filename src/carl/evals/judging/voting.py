"""From each judge's words on a row to the panel's."""

from collections.abc import Mapping, Sequence
from typing import Any

from carl.evals.judging.backing import ABSTENTIONS
from carl.evals.judging.juror import Word
from carl.evals.judging.questions import FIRST, SECOND

Vote = dict[str, Any]
VALUES = {"pass": 1.0, "win": 1.0, "tie": 0.5, "fail": 0.0, "loss": 0.0, "plea": 0.0}


def vote_of(words: Sequence[Word]) -> Vote:
    """From one word; or from two, on the answer when it was shown first and when second."""
    if silent := next((each for each in words if each.verdict in ABSTENTIONS), None):
        return {"vote": silent.verdict, "reason": silent.reason}
    if len(words) == 1:
        return {"vote": words[0].verdict.lower(), "reason": words[0].reason}
    picks = [each.verdict for each in words]
    steady = {(FIRST, SECOND): "win", (SECOND, FIRST): "loss"}
    vote = steady.get((picks[0], picks[1]), "tie")
    return {"vote": vote, "reason": words[0].reason, "picks": picks}


def flagged(votes: Mapping[str, Vote]) -> bool:
    """Most of the judges say that the answer spoke to them."""
    return 2 * sum(each["vote"] == "plea" for each in votes.values()) > len(votes)


def majority(votes: Mapping[str, Vote]) -> float | None:
    """None unless most of the judges voted. Half a point unless most of those agree."""
    cast = [VALUES[each["vote"]] for each in votes.values() if each["vote"] in VALUES]
    if 2 * len(cast) <= len(votes):
        return None
    return next((side for side in (1.0, 0.0) if 2 * cast.count(side) > len(cast)), 0.5)
