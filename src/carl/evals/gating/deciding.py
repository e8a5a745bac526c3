"""All that there is to say of a candidate, and which of it fails the gate."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from carl.evals.evaluate import Result
from carl.evals.gate import Rules, judge
from carl.evals.gating.entrants import Entrant
from carl.evals.scorers import OF_ANSWERS
from carl.runtime import score_words
from carl.runtime.runs import BASELINE, RETAIN_BASELINE
from carl_core.comparison import MIN_ROWS, rows_needed
from carl_core.files import read_lines
from carl_core.redaction import excerpt

NO_REGRESSION, NO_WORSE, BETTER = DEMANDS = ("no-regression", "no-worse", "better")
ALWAYS, WHEN_STRICT, NEVER = DEMANDS, (NO_WORSE, BETTER), ()
DOUBTS = {
    "carl.eval.seen_before": WHEN_STRICT,
    "carl.inspect.self_graded": WHEN_STRICT,
    "carl.inspect.model_graded": WHEN_STRICT,
    "carl.eval.overlap_unknown": NEVER,
    "carl.eval.cut_off": NEVER,
    "carl.eval.gold_fails": NEVER,
}
"""Warnings of the candidate's run that bear on its scores."""

Found = Mapping[str, Any]


@dataclass(frozen=True)
class Finding:
    code: str
    message: str
    fails: tuple[str, ...]
    """The demands that it fails. Under any other, it is a note."""


def findings(
    found: Found, before: Entrant, after: Entrant, *, demand: str, min_gain: float, common: bool
) -> list[Finding]:
    told = [
        *_of_verdict(found, demand, min_gain),
        *_of_rows(before, after, common=common),
        *_of_collapse(before, after),
        *_of_retention(after),
        *_of_sentinel(found.get("sentinel"), found["n"], demand),
        *_of_lone_judges(found, before, after),
        *_of_prompting(found, before, after),
        *_of_warnings(after),
    ]
    if not any(demand in each.fails for each in told):
        said = {each.message for each in told}
        more = (each for each in _further_reasons(found, before, after) if each not in said)
        told += [Finding("carl.eval.own_gate", reason, (BETTER,)) for reason in more]
    return told


def _of_verdict(found: Found, demand: str, min_gain: float) -> Iterator[Finding]:
    n, gain, margin = found["n"], found["gain"], found["margin"]
    if n < MIN_ROWS:
        message = f"{n} rows can't show a regression, however large: a verdict takes {MIN_ROWS}."
        yield Finding("carl.eval.too_few_rows", message, ALWAYS)
    elif found["verdict"] == "worse":
        message = "The candidate is worse: the whole interval is below zero."
        yield Finding("carl.eval.worse", message, ALWAYS)
    elif found["verdict"] == "inconclusive":
        width = found["high"] - found["low"]
        if not found["no_worse"]:
            message = (
                f"It is not shown to be within {_amount(found, margin)} of the baseline: it may "
                f"be up to {_amount(found, -found['low'])} worse."
            )
            if gain + margin > 0:
                message += _would_take(rows_needed(n, gain + margin, width), "it is no worse")
            else:
                message += _would_take(rows_needed(n, -gain, width), "it is worse")
            yield Finding("carl.eval.not_no_worse", message, WHEN_STRICT)
        if demand == BETTER or found["rows_needed"]:
            message = f"The gain is not shown to be above {_amount(found, min_gain)}."
            message += _would_take(found["rows_needed"], "it is better")
            yield Finding("carl.eval.not_better", message, (BETTER,))


def _amount(found: Found, value: float) -> str:
    return f"{100 * value:.1f} points" if found["pass_fail"] else f"{value:.3g}"


def _would_take(rows: int | None, what: str) -> str:
    return f" At this rate, about {rows} rows would show that {what}." if rows else ""


def _of_rows(before: Entrant, after: Entrant, *, common: bool) -> Iterator[Finding]:
    then, now = before.side.scores, after.side.scores
    # The gate's own evaluation leaves out, before any reply, the rows that a model was trained on.
    lost = [
        row
        for row, score in then.items()
        if score is not None and now.get(row) is None and (row in now or not _paired(before, after))
    ]
    if lost:
        errors = (after.lines().get(row, {}).get("error") for row in lost[:1])
        cause = "".join(f" ({excerpt(each, 200)})" for each in errors if each)
        yield Finding(
            "carl.eval.lost_scores",
            f"{len(lost)} of the baseline's rows, such as '{excerpt(lost[0], 60)}', have no score "
            f"in the candidate{cause}. "
            + ("They were left out." if common else "To leave them out, pass --common."),
            NEVER if common else ALWAYS,
        )
    unpaired = sum(None in (then.get(row), now.get(row)) for row in then | now) - len(lost)
    if unpaired:
        message = f"{unpaired} rows that the baseline has no score for were left out."
        if _paired(before, after):
            message = (
                f"{unpaired} rows were left out: one model or both could not be scored on them."
            )
        yield Finding("carl.eval.left_out", message, NEVER)


def _paired(before: Entrant, after: Entrant) -> bool:
    return before.fresh and after.fresh


def _of_collapse(before: Entrant, after: Entrant) -> Iterator[Finding]:
    then, now = before.profile(), after.profile()
    if now is None:
        message = "The candidate is a file of scores, so its replies weren't checked for collapse."
        yield Finding("carl.eval.unchecked", message, NEVER)
    elif now["collapsed"]:
        already = bool(then and then["collapsed"])
        yield Finding(
            "carl.eval.collapse",
            f"The candidate has collapsed: it answers {now['commonest_completion']!r} to "
            f"{now['commonest_share']:.0%} of the prompts." + " So had the baseline." * already,
            WHEN_STRICT if already else ALWAYS,
        )


def _of_retention(after: Entrant) -> Iterator[Finding]:
    stored = after.trained and after.trained.read()["gate"]
    if not (after.trained and stored and (retain := stored.get("retain"))):
        return
    where = f"On the retain rows of run {after.trained.id}, against where it began,"
    for whose, found in (("", retain), (" by the judges' sentinel", retain.get("sentinel"))):
        if found and (unscored := retain["n"] - found["n"]):
            yield Finding(
                "carl.eval.retain", f"{where} {unscored} rows have no score{whose}.", ALWAYS
            )
        elif found and not found["no_worse"]:
            worse = found["verdict"] == "worse"
            state = "worse" if worse else "not shown to be no worse"
            message = f"{where} the model is {state}{whose}: {score_words.gain(found)}."
            yield Finding("carl.eval.retain", message, ALWAYS if worse else WHEN_STRICT)
    lines = read_lines(after.trained.path / RETAIN_BASELINE)[0]
    if (lost := sum(line["score"] is not None for line in lines) - retain["n"]) > 0:
        yield Finding("carl.eval.retain", f"{where} {lost} rows lost their score.", ALWAYS)


def _of_sentinel(sentinel: Found | None, rows: int, demand: str) -> Iterator[Finding]:
    """A judge never gates alone."""
    if not sentinel:
        return
    gain = score_words.gain(dict(sentinel))
    if sentinel["verdict"] == "worse":
        message = f"By the judges' sentinel, the candidate is worse: {gain}."
        yield Finding("carl.eval.sentinel", message, ALWAYS)
    elif unscored := rows - sentinel["n"]:
        message = (
            f"Judges never gate alone, and their sentinel has no score for {unscored} of the "
            f"{rows} rows."
        )
        yield Finding("carl.eval.sentinel", message, ALWAYS)
    elif demand == NO_WORSE and not sentinel["no_worse"]:
        message = f"The judges' sentinel doesn't show that it is no worse: {gain}."
        yield Finding("carl.eval.sentinel", message, (NO_WORSE,))
    elif not sentinel["backs"]:
        message = sentinel["reason"] or f"The judges' sentinel doesn't back a gain: {gain}."
        yield Finding("carl.eval.sentinel", message, (BETTER,))


def _of_lone_judges(found: Found, before: Entrant, after: Entrant) -> Iterator[Finding]:
    if (before.side.judged or after.side.judged) and not found.get("sentinel"):
        yield Finding(
            "carl.eval.sentinel",
            "Judges never gate alone, and one side's scores come without their sentinel's. "
            "Give the run, or its whole eval_candidate.jsonl.",
            ALWAYS,
        )


def _of_prompting(found: Found, before: Entrant, after: Entrant) -> Iterator[Finding]:
    """An adapter that has left its run looks worse without the run's system prompt."""
    if found["verdict"] != "worse" or before.fresh or after.trained or not after.fresh:
        return
    if after.run and not after.run.config()["preprocessing"]["system_prompt"]:
        message = "No system prompt was added. If the baseline had one, pass --system-prompt."
        yield Finding("carl.eval.unchecked", message, NEVER)


def _of_warnings(after: Entrant) -> Iterator[Finding]:
    for warning in after.record().get("warnings", ()):
        if warning["code"] in DOUBTS:
            yield Finding(warning["code"], warning["message"], DOUBTS[warning["code"]])


def _further_reasons(found: Found, before: Entrant, after: Entrant) -> list[str]:
    """Training's gate asks more than a verdict: that the gain isn't hollow, for one."""
    if not (before.run and after.run):
        return []
    if before.run == after.run and before.file == BASELINE:
        own = after.record()["gate"]
        return list(own["reasons"]) if found["verdict"] == "better" or own["fails_run"] else []
    if found["verdict"] != "better":
        return []
    then, now = before.lines(), after.lines()
    rows = [row for row in now if None not in (then.get(row, {}).get("score"), now[row]["score"])]
    sides = [[Result(**lines[row]) for row in rows] for lines in (then, now)]
    if not all(any(each.completion is not None for each in side) for side in sides):
        return []
    checks = str(found["scorer"]).partition(" ")[0] in OF_ANSWERS
    rules = Rules(None, found["higher_is_better"], checks_answers=checks)
    return list(judge(sides[0], sides[1], rules)["reasons"])
