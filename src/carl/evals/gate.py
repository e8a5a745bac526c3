"""The eval gate: is the trained model shown to be better than the one it started from?"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from statistics import fmean
from typing import Any

from carl.data.rows import normalise
from carl.evals.evaluate import Result, mean_score
from carl_core.coherence import SIGMA
from carl_core.comparison import Comparison, compare, luck

COLLAPSE_SHARE = 0.95
COLLAPSE_LEAST_ROWS = 5
CHANCE = 0.05
NEGLIGIBLE_LOSS_SHARE = 0.001


@dataclass(frozen=True)
class Rules:
    gate: str | None
    """`metric`, `crystallization`, `none`, or None if the user didn't say."""
    higher_is_better: bool = True
    min_gain: float = 0.0
    margin: float | None = None
    discontinuity: tuple[float, float] = (0.3, 0.7)
    checks_answers: bool = True
    """The scorer compares with the gold answer, which a user's own need not do."""


def judge(baseline: Sequence[Result], candidate: Sequence[Result], rules: Rules) -> dict[str, Any]:
    """The comparison, plus `passed` (shown to be better), `reasons` and `fails_run`."""
    pairs = [
        (before.score, after.score)
        for before, after in zip(baseline, candidate, strict=True)
        if before.score is not None and after.score is not None
    ]
    before, after = _profile(baseline), _profile(candidate)
    guessing = _commonest([result.answer for result in candidate if result.answer])[1]
    reasons = []
    comparison = None
    if pairs:
        comparison = compare(
            *zip(*pairs, strict=True),
            higher_is_better=rules.higher_is_better,
            min_gain=rules.min_gain,
        )
        reasons += _comparison_reasons(comparison, rules.min_gain) or _hollow_gain_reasons(
            comparison, guessing, rules
        )
    if unscored := len(baseline) - len(pairs):
        error = next((r.error for r in (*candidate, *baseline) if r.error), "None or NaN")
        reasons.append(f"{unscored} of {len(baseline)} rows have no score ({error}).")
    reasons += _coherence_reasons(before, after, rules)

    # A model that gave one answer to everything from the start wasn't collapsed by this run.
    harmed = after["collapsed"] and not before["collapsed"]
    harmed = harmed or comparison is None or comparison.verdict == "worse"
    return {
        **(asdict(comparison) if comparison else _NO_COMPARISON),
        "passed": not reasons,
        "reasons": reasons,
        "fails_run": harmed if rules.gate is None else rules.gate != "none" and bool(reasons),
        "no_worse": comparison is not None and comparison.no_worse(_margin(comparison, rules)),
        "higher_is_better": rules.higher_is_better,
        "pass_fail": bool(pairs) and {score for pair in pairs for score in pair} <= {0, 1},
        "commonest_answer_share": guessing or None,
        "before": before,
        "after": after,
    }


_NO_COMPARISON = {each.name: None for each in fields(Comparison)} | {
    "n": 0,
    "verdict": "inconclusive",
}


def _margin(comparison: Comparison, rules: Rules) -> float:
    if rules.margin is not None:
        return rules.margin
    return 0.02 if rules.higher_is_better else 0.02 * comparison.baseline


def _comparison_reasons(comparison: Comparison, min_gain: float) -> list[str]:
    if comparison.verdict == "better":
        return []
    if comparison.verdict == "worse":
        return ["The trained model is worse: the whole interval is below zero."]
    more = f" It would take about {comparison.rows_needed} held-out rows to tell."
    cause = (
        f"{comparison.n} rows are too few for a verdict."
        if comparison.low > min_gain
        else f"The gain is not shown to be above {min_gain:g}."
    )
    return [cause + more * (comparison.rows_needed is not None)]


def _hollow_gain_reasons(comparison: Comparison, guessing: float, rules: Rules) -> list[str]:
    """A gain can be certain and still mean that nothing was learned."""
    if not rules.higher_is_better:
        negligible = comparison.gain < NEGLIGIBLE_LOSS_SHARE * comparison.baseline
        return [f"The loss fell by less than {NEGLIGIBLE_LOSS_SHARE:.1%}."] * negligible
    right = round(comparison.candidate * comparison.n)
    if rules.checks_answers and 0 < guessing < 1 and luck(right, comparison.n, guessing) > CHANCE:
        return [
            f"{comparison.candidate:.1%} is not shown to beat always giving the commonest answer "
            f"({guessing:.1%}): the model may have learned only what an answer looks like."
        ]
    return []


def _coherence_reasons(before: dict[str, Any], after: dict[str, Any], rules: Rules) -> list[str]:
    reasons = []
    if after["collapsed"]:
        reasons.append(
            f"The model has collapsed: it answers {after['commonest_completion']!r} to "
            f"{after['commonest_share']:.0%} of the prompts"
            + (", and it was as uniform before training." if before["collapsed"] else ".")
        )
    if after["phi"] < SIGMA:
        reasons.append(f"Mean phi is {after['phi']:.3f}, under the floor of {SIGMA}.")
    low, high = rules.discontinuity
    if rules.gate == "crystallization" and not low <= after["discontinuity"] <= high:
        reasons.append(
            f"Discontinuity is {after['discontinuity']:.2f}, outside {low:g} to {high:g} "
            f"(before training: {before['discontinuity']:.2f})."
        )
    return reasons


def _profile(results: Sequence[Result]) -> dict[str, Any]:
    generated = [result for result in results if result.completion is not None]
    text, share = _commonest([result.completion or "" for result in generated])
    statuses = Counter(result.status for result in results)
    return {
        "phi": fmean(result.phi or 0 for result in generated),
        "discontinuity": fmean(result.discontinuity or 0 for result in generated),
        "stop_rate": fmean(bool(result.stopped) for result in generated),
        "unparsed": statuses["unparsed"],
        "errors": statuses["error"] + statuses["missing"],
        "commonest_completion": text[:80],
        "commonest_share": share,
        "collapsed": _collapsed(generated, text, share),
    }


def _commonest(texts: Sequence[str]) -> tuple[str, float]:
    if not texts:
        return "", 0.0
    ((text, count),) = Counter(map(normalise, texts)).most_common(1)
    return text, count / len(texts)


def _collapsed(generated: Sequence[Result], text: str, share: float) -> bool:
    """One answer to nearly every prompt, where the right answers vary much more than that."""
    if len(generated) < COLLAPSE_LEAST_ROWS or share < COLLAPSE_SHARE:
        return False
    answers = [result.answer for result in generated if result.answer is not None]
    if not answers:
        # With no answers to go by, a reply that earns full marks everywhere is not a collapse.
        return mean_score(generated) != 1
    # A completion that was cut short is fairly compared only with the answers' openings.
    cut = None if any(result.stopped for result in generated) else len(text) or None
    return 1 - share < (1 - _commonest([normalise(answer)[:cut] for answer in answers])[1]) / 4
