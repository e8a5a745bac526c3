"""The eval gate: is the trained model shown to be better than the one it started from?"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from carl.evals import labels, paired
from carl.evals.evaluate import Result
from carl.evals.judging import backing
from carl.evals.profiles import commonest, profile
from carl_core.coherence import SIGMA
from carl_core.comparison import luck

CHANCE = 0.05
NEGLIGIBLE_LOSS_SHARE = 0.001
WRECKED_LOSS_RISE = 0.5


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
    found = _compare(baseline, candidate, rules)
    before, after = profile(baseline), profile(candidate)
    guessing = commonest([result.answer for result in candidate if result.answer])[1]
    reasons = []
    if found["n"]:
        reasons += _comparison_reasons(found, rules.min_gain) or [
            *_hollow_gain_reasons(found, guessing, rules),
            *_hollow_label_reasons(found, candidate),
            *_hollow_preference_reasons(found, before, after),
        ]
    sentinel = found.get("sentinel")
    if sentinel and not sentinel["backs"] and (not reasons or sentinel["verdict"] == "worse"):
        reasons.append(sentinel["reason"])
    reasons += _unscored_reasons(baseline, candidate, "rows")
    reasons += _coherence_reasons(before, after, rules)

    # A model that gave one answer to everything from the start wasn't collapsed by this run.
    harmed = after["collapsed"] and not before["collapsed"]
    return found | {
        "passed": not reasons,
        "reasons": reasons,
        "fails_run": _fails(rules, reasons, harmed=harmed or _shows_harm(found)),
        "commonest_answer_share": guessing or None,
        "before": before,
        "after": after,
        "retain": None,
    }


def with_retention(
    gate: dict[str, Any], baseline: Sequence[Result], candidate: Sequence[Result], rules: Rules
) -> dict[str, Any]:
    """Add the second set, on which the model must be no worse. `rules` are that set's."""
    found = _compare(baseline, candidate, rules)
    reasons = _unscored_reasons(baseline, candidate, "retain rows")
    if found["n"] and not found["no_worse"]:
        # Against the margin, `rows_needed` is what it would take to show that it is no worse.
        again = _compare(baseline, candidate, replace(rules, min_gain=-found["margin"]))
        needed = again["rows_needed"]
        reasons.append(
            "On the retain rows the model is worse: the whole interval is below zero."
            if found["verdict"] == "worse"
            else f"On the retain rows the model is not shown to be within {found['margin']:.3g} "
            "of where it began." + f" It would take about {needed} rows to tell." * bool(needed)
        )
    harmed = _shows_harm(found) and not found["no_worse"]
    sentinel = found.get("sentinel")
    if sentinel and (not sentinel["no_worse"] or sentinel["n"] < found["n"]):
        reasons.append(
            f"On the retain rows the sentinel ({sentinel['scorer']}) doesn't show the model to be "
            f"within {sentinel['margin'] or 0:.3g} of where it began."
        )
        harmed = harmed or sentinel["verdict"] == "worse"
    return gate | {
        "passed": gate["passed"] and not reasons,
        "reasons": gate["reasons"] + reasons,
        "fails_run": gate["fails_run"] or _fails(rules, reasons, harmed=harmed),
        "retain": found,
    }


def _compare(
    baseline: Sequence[Result], candidate: Sequence[Result], rules: Rules
) -> dict[str, Any]:
    sentinel = backing.compared(
        [r.details for r in baseline], [r.details for r in candidate], rules.margin
    )
    return paired.describe(
        paired.scored_by_both([r.score for r in baseline], [r.score for r in candidate]),
        higher_is_better=rules.higher_is_better,
        min_gain=rules.min_gain,
        margin=rules.margin,
    ) | ({"sentinel": sentinel} if sentinel else {})


def _shows_harm(found: dict[str, Any]) -> bool:
    verdicts = (found["verdict"], found.get("sentinel", {}).get("verdict"))
    return not found["n"] or "worse" in verdicts


def _fails(rules: Rules, reasons: list[str], *, harmed: bool) -> bool:
    return harmed if rules.gate is None else rules.gate != "none" and bool(reasons)


def _unscored_reasons(
    baseline: Sequence[Result], candidate: Sequence[Result], rows: str
) -> list[str]:
    both = zip(baseline, candidate, strict=True)
    unscored = sum(before.score is None or after.score is None for before, after in both)
    cause = why_unscored([*candidate, *baseline])
    return [f"{unscored} of {len(baseline)} {rows} have no score ({cause})."] * bool(unscored)


def why_unscored(results: Sequence[Result]) -> str:
    causes = (result.error or backing.cause_of(result.details) for result in results)
    return next(filter(None, causes), "None or NaN")


def _comparison_reasons(found: dict[str, Any], min_gain: float) -> list[str]:
    if found["verdict"] == "better":
        return []
    if found["verdict"] == "worse":
        return ["The trained model is worse: the whole interval is below zero."]
    more = f" It would take about {found['rows_needed']} held-out rows to tell."
    cause = (
        f"{found['n']} rows are too few for a verdict."
        if found["low"] > min_gain
        else f"The gain is not shown to be above {min_gain:g}."
    )
    return [cause + more * (found["rows_needed"] is not None)]


def _hollow_gain_reasons(found: dict[str, Any], guessing: float, rules: Rules) -> list[str]:
    """A gain can be certain and still mean that nothing was learned."""
    if not rules.higher_is_better:
        negligible = found["gain"] < NEGLIGIBLE_LOSS_SHARE * found["baseline"]
        return [f"The loss fell by less than {NEGLIGIBLE_LOSS_SHARE:.1%}."] * negligible
    right = round(found["candidate"] * found["n"])
    if rules.checks_answers and 0 < guessing < 1 and luck(right, found["n"], guessing) > CHANCE:
        return [
            f"{found['candidate']:.1%} is not shown to beat always giving the commonest answer "
            f"({guessing:.1%}): the model may have learned only what an answer looks like."
        ]
    return []


def _hollow_label_reasons(found: dict[str, Any], candidate: Sequence[Result]) -> list[str]:
    """A log loss also falls if the model learns only how common each label is."""
    golds = [each.label for each in candidate if each.label and each.chosen_loss is None]
    if not golds or found["candidate"] < (guessing := labels.guessing_loss(golds)):
        return []
    return [
        f"A log loss of {found['candidate']:.3f} does not beat guessing by how common each label "
        f"is ({guessing:.3f})."
    ]


def _hollow_preference_reasons(
    found: dict[str, Any], before: dict[str, Any], after: dict[str, Any]
) -> list[str]:
    """The odds also rise if both sides grow unlikely, and the rejected one faster."""
    then, now = before["chosen_loss"], after["chosen_loss"]
    if then is None or now is None:
        return []
    if now > max(2 * then, then + WRECKED_LOSS_RISE):
        return [
            f"The loss on the chosen replies rose from {then:.2f} to {now:.2f}: the model prefers "
            "them, but would no longer write them. Raise training.beta, or train less."
        ]
    if luck(found["improved"], found["n"], 0.5) > CHANCE:
        return [f"Only {found['improved']} of {found['n']} pairs moved toward the chosen reply."]
    return []


def _coherence_reasons(before: dict[str, Any], after: dict[str, Any], rules: Rules) -> list[str]:
    reasons = []
    if after["collapsed"]:
        reasons.append(
            f"The model has collapsed: it answers {after['commonest_completion']!r} to "
            f"{after['commonest_share']:.0%} of the prompts"
            + (", and it was as uniform before training." if before["collapsed"] else ".")
        )
    if after["phi"] is not None and after["phi"] < SIGMA:
        reasons.append(f"Mean phi is {after['phi']:.3f}, under the floor of {SIGMA}.")
    low, high = rules.discontinuity
    if rules.gate == "crystallization" and None in (before["phi"], after["phi"]):
        reasons.append("Discontinuity couldn't be measured: the replies came with no entropies.")
    elif rules.gate == "crystallization" and not low <= after["discontinuity"] <= high:
        reasons.append(
            f"Discontinuity is {after['discontinuity']:.2f}, outside {low:g} to {high:g} "
            f"(before training: {before['discontinuity']:.2f})."
        )
    return reasons
