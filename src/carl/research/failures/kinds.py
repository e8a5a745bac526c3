"""Which rows are failures, and the kind of each."""

import json
import math
import re
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from carl.data.rows import Row
from carl.evals.evaluate import Result
from carl.evals.numbers import final_number
from carl.evals.scorers import (
    CALCULATOR,
    CHECKS,
    CODE,
    LOG_LOSS,
    LOWER_IS_BETTER,
    PREFERENCE,
    plain,
)
from carl.research.failures.answers import final
from carl.research.failures.store import Scored

CONFUSION = "confusion"
WORST_SHARE = 0.25
NEAR = Fraction(1, 10)

SAYINGS = {
    CONFUSION: "Answers {1} where the label is {0}",
    "missed_label": "Gives various other labels where the label is {0}",
    "overused_label": "Answers {0} where it should give one of various other labels",
    "not_a_label": "Answers with something that is not one of the labels",
    "extra_words": "Has the right answer in it, but with other words too",
    "cut_off": "Is cut off at the limit of {limit} new tokens",
    "out_of_turns": "Runs out of turns before its episode ends",
    "failed_tests": "Writes a program whose tests end in {0}",
    "empty": "Gives an empty reply",
    "unparsed": "Gives a reply in which the {scorer} scorer finds no answer",
    "wrong_sign": "Gives the right number with the wrong sign",
    "wrong_scale": "Gives the right digits, out by a power of ten",
    "near_number": "Gives a wrong number that is within a tenth of the right one",
    "wrong_number": "Gives a wrong number",
    "wrong_field": "Gives JSON in which only {0} is wrong, missing or unwanted",
    "wrong_answer": "Gives a wrong answer",
    "prefers_shorter": "Prefers the rejected reply, which is the shorter",
    "prefers_rejected": "Prefers the rejected reply, though it is no shorter",
    "highest_loss": "Is among the quarter of rows with the highest {scorer}",
    "lowest_score": "Is among the rows with the lowest scores from {scorer}",
    "no_score": "Got no score from {scorer}",
    "other": "Failures of several rarer kinds",
}


class Kind(NamedTuple):
    name: str
    about: tuple[str, ...] = ()
    """The labels or the field that its saying names."""


def is_pass_fail(scored: Scored) -> bool:
    scores = {result.score for result in scored.after} - {None}
    return scored.scorer not in (*LOWER_IS_BETTER, PREFERENCE) and scores <= {0, 1}


def rule(scored: Scored) -> tuple[Callable[[Result], bool], str]:
    """What a failure is, and that in words. The starting model is held to the same bar."""
    if scored.scorer == LOG_LOSS:
        return lambda it: _rival(it) is not None or it.score is None, "another label is as likely"
    if scored.scorer == PREFERENCE:
        return lambda it: (it.score or 0) <= 0, "the rejected reply is as likely as the chosen one"
    if is_pass_fail(scored):
        return lambda it: (it.score or 0) < 1, "the answer is not right"
    # A loss or a reward has no right and wrong, so the worst rows stand in. All may be tied.
    sign = 1 if scored.higher_is_better else -1
    ranked = sorted(sign * it.score for it in scored.after if it.score is not None)
    worst = [each for each in ranked[: math.ceil(WORST_SHARE * len(ranked))] if each < ranked[-1]]
    bar = max(worst, default=math.nextafter(ranked[0], -math.inf))
    said = f"the score is {sign * bar:z.3f} or {'less' if sign > 0 else 'more'}, the worst quarter"
    return (
        lambda it: it.score is None or sign * it.score <= bar,
        said if worst else "it is worse than others, and all these rows score alike",
    )


def kind_of(row: Row, result: Result, scored: Scored) -> Kind:
    if result.score is None:
        return Kind("no_score")
    if scored.scorer in (PREFERENCE, LOG_LOSS) and row.chosen:
        sides = [sum(len(turn["content"]) for turn in side) for side in (row.rejected, row.chosen)]
        return Kind("prefers_shorter" if sides[0] < sides[1] else "prefers_rejected")
    if scored.scorer == LOG_LOSS:
        return Kind(CONFUSION, (str(result.label), str(_rival(result))))
    if not scored.higher_is_better:
        return Kind("highest_loss")
    if not result.stopped:
        return Kind("cut_off")
    details = result.details or {}
    # Where an environment never ends an episode, the best ones run out too.
    if details.get("ending") == "max_turns" and any(map(_ended_by_itself, scored.after)):
        return Kind("out_of_turns")
    if not (reply := final(last_reply(result))):
        return Kind("empty")
    if scored.scorer == CODE and (
        raised := re.match(r"\w+(?=$|[:;]| \()", details.get("failure", ""))
    ):
        return Kind("failed_tests", (raised[0],))
    if result.status == "unparsed":
        return Kind("unparsed")
    otherwise = Kind("wrong_answer" if is_pass_fail(scored) else "lowest_score")
    return (_against_gold(reply, final(row.gold), scored) if row.gold else None) or otherwise


def last_reply(result: Result) -> str | None:
    """An episode's answer is in its last turn, and a call is no empty reply."""
    replies = [turn for turn in result.transcript or () if turn["role"] == "assistant"]
    if not replies or replies[-1].get("tool_calls"):
        return result.completion
    return str(replies[-1]["content"])


def _ended_by_itself(result: Result) -> bool:
    return (result.details or {}).get("ending") == "done"


def likeliest(result: Result) -> str | None:
    return _rival(result) or result.label


def _rival(result: Result) -> str | None:
    """The likeliest wrong label, if it is at least as likely as the right one."""
    if not (chances := result.probabilities) or result.label is None:
        return None
    best = max(sorted(chances.keys() - {result.label}), key=chances.__getitem__)
    return best if chances[best] >= chances[result.label] else None


def _against_gold(reply: str, gold: str, scored: Scored) -> Kind | None:
    labels = {*map(plain, scored.labels)}
    if plain(reply) == plain(gold):
        # Only a user's scorer can find fault with that.
        return None
    if plain(reply) in labels:
        return Kind(CONFUSION, (plain(gold), plain(reply)))
    if scored.scorer in ("numeric", CALCULATOR):
        return _number(final_number(reply), final_number(gold))
    if scored.scorer == "json":
        return _field(reply, gold)
    if scored.scorer == "exact" and CHECKS["contains"](reply, gold):
        return Kind("extra_words")
    return Kind("not_a_label") if labels and scored.scorer in ("exact", "contains") else None


def _number(given: Fraction | None, right: Fraction | None) -> Kind:
    if not (given and right):
        return Kind("wrong_number")
    if given == -right:
        return Kind("wrong_sign")
    ratio = max(given / right, right / given)
    if ratio in (10**power for power in range(1, 10)):
        return Kind("wrong_scale")
    return Kind("near_number" if abs(given - right) <= NEAR * abs(right) else "wrong_number")


def _field(reply: str, gold: str) -> Kind | None:
    found = re.search(r"\{.*\}", reply, re.DOTALL)
    try:
        given, right = json.loads(found[0] if found else reply), json.loads(gold)
    except (ValueError, RecursionError):
        # The scorer reads more forms than this does. It is a wrong answer all the same.
        return None
    if not (isinstance(given, dict) and isinstance(right, dict)):
        return None
    differing = [key for key in right | given if given.get(key, ...) != right.get(key, ...)]
    return Kind("wrong_field", (differing[0],)) if len(differing) == 1 else None
