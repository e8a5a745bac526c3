"""Which measure suits a set of rows, and which rows it can be taken on."""

import math
from collections.abc import Sequence
from itertools import islice

from carl.data.encoding import Encoder
from carl.data.rows import BadRow, Row
from carl.evals import characters
from carl.evals.coding.tasks import Task, has_solution, untold_name
from carl.evals.environments.environment import Environment
from carl.evals.environments.episodes import try_opening
from carl.evals.making import Means, make_scorer
from carl.evals.numbers import is_number
from carl.evals.scorers import (
    BITS,
    CALCULATOR,
    CHECKS,
    CODE,
    LIKELIHOODS,
    LOSS,
    PREFERENCE,
    Attempt,
    BuiltIn,
    Scorer,
    UnusableGold,
    score_each,
)
from carl.evals.user_scorer import describe_failure
from carl_core.errors import CarlError

Measure = Scorer | str
"""A scorer of generated text, or the name of one of the `LIKELIHOODS`."""

LABEL_WORDS = 5
OPEN_ENDED_TOKENS = 256
MOST_NEW_TOKENS = 1024
ROWS_FOR_LENGTHS = 2000
GOLD_ROWS = 32


def load_measure(name: str, means: Means) -> Measure:
    return name if name in LIKELIHOODS else make_scorer(name, means)


def name_of(measure: Measure) -> str:
    return measure if isinstance(measure, str) else measure.name


def scorer_for(rows: Sequence[Row]) -> str | None:
    """`numeric` for numbers, `exact` for short labels; for free text, `preference` or `loss`."""
    golds = [row.gold for row in rows if row.gold is not None]
    if not golds:
        return LOSS if rows[0].text is not None else None
    if sum(map(is_number, golds)) >= 0.95 * len(golds):
        return "numeric"
    short = sum(0 < len(gold.split()) <= LABEL_WORDS and len(gold) <= 60 for gold in golds)
    if short >= 0.95 * len(golds):
        return "exact"
    return PREFERENCE if all(row.chosen for row in rows) else LOSS


def reply_room(rows: Sequence[Row], encoder: Encoder) -> int:
    """Enough new tokens for nearly every gold reply."""
    replies = islice(filter(None, (row.taught.reply for row in rows)), ROWS_FOR_LENGTHS)
    if not (lengths := sorted(len(encoder.chat.reply(reply)) for reply in replies)):
        return OPEN_ENDED_TOKENS
    nearly_longest = lengths[math.ceil(0.99 * len(lengths)) - 1]
    return min(MOST_NEW_TOKENS, math.ceil(nearly_longest * 1.25) + 4)


def eval_room(scorer: str, fitting: int) -> int:
    """A model that was never taught to be brief needs room. Cutting it short would fake a gain."""
    # Only under `exact` is a reply that is longer than the gold one sure to be wrong.
    return fitting if scorer in ("exact", *LIKELIHOODS) else max(fitting, OPEN_ENDED_TOKENS)


def check_gold(row: Row, scorer: Scorer | str) -> None:
    """A built-in scorer's name will do."""
    if (name := name_of(scorer)) == CODE:
        try:
            Task.of(row)
        except UnusableGold as fault:
            raise BadRow(f"{fault}, which the {name} scorer can't run") from fault
        return
    if name == CALCULATOR or isinstance(scorer, str):
        scorer = BuiltIn.named("numeric" if name == CALCULATOR else name)
    if isinstance(scorer, BuiltIn) and (error := scorer([Attempt(row, "")])[0].error):
        raise BadRow(f"{error}, which the {name} scorer needs")


def check_measurable(row: Row, encoder: Encoder, measure: Measure) -> None:
    """Only the model's context limits held-out rows, so `max_length` never changes a test set."""
    context = encoder.chat.context
    if measure == PREFERENCE:
        encoder.pair(row, context)
    elif measure == LOSS:
        encoder.examples(row, context)
    elif measure == BITS and not characters.covered(row, encoder):
        raise BadRow(f"no text to predict, which the {BITS} scorer needs")
    elif not isinstance(measure, str):
        check_gold(row, measure)
    if (measure not in (LOSS, BITS) or row.text is None) and len(encoder.prompt(row)) >= context:
        raise BadRow(f"a prompt over the model's {context} tokens")


def doubt_about_gold(rows: Sequence[Row], encoder: Encoder, scorer: Scorer) -> str | None:
    """Score the right replies as if a model had given them. If they fail, the scorer is amiss."""
    if isinstance(scorer, BuiltIn) and scorer.check is CHECKS["regex"]:
        # The answers are patterns, which need not match themselves.
        return None
    if isinstance(scorer, Environment):
        # One gold reply is no episode.
        try_opening(scorer, rows[0], encoder)
        return None
    if scorer.name == CODE:
        solved = [*islice(filter(has_solution, rows), GOLD_ROWS)]
        untold = _doubt_about_names([*map(encoder.shown, rows)])
        return (
            " ".join(filter(None, [_doubt_about_replies(solved, encoder, scorer), untold])) or None
        )
    return _doubt_about_replies(rows, encoder, scorer)


def _doubt_about_replies(rows: Sequence[Row], encoder: Encoder, scorer: Scorer) -> str | None:
    shown = [encoder.shown(row) for row in rows[: None if scorer.best else GOLD_ROWS]]
    attempts = [
        Attempt(row, reply, () if scorer.best else encoder.chat.reply(reply))
        for row in shown
        if (reply := row.taught.reply)
    ]
    scores = score_each(scorer, attempts)
    errors = [score.error for score in scores if score.error]
    if errors and len(errors) == len(scores):
        raise CarlError(
            "carl.eval.no_scores",
            f"The scorer {scorer.name} fails on every gold reply: "
            f"{describe_failure(errors[0], scorer.name)}",
            "Mend it, or choose another with eval.scorer.",
        )
    failed = [a.row.line for a, score in zip(attempts, scores, strict=True) if not score.value]
    # A user's own scorer may have any scale, so only nothing at all for every reply is suspect.
    if not failed or (scorer.best is None and len(failed) < len(attempts)):
        return None
    return (
        f"{len(failed)} of {len(attempts)} gold replies earn nothing from {scorer.name} (the first "
        f"is on line {failed[0]}), so neither would a model that learned them. Check the scorer."
    )


def _doubt_about_names(rows: Sequence[Row]) -> str | None:
    if not (untold := [(row, name) for row in rows if (name := untold_name(row))]):
        return None
    row, name = untold[0]
    return (
        f"In {len(untold)} of {len(rows)} rows the tests call a function that the prompt doesn't "
        f"name, such as {name} on line {row.line}, so a right program under another name scores "
        "0. Name it in the prompt, or show the tests too, as with --columns input=test_list."
    )
