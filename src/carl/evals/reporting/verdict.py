"""The top of the report: what the held-out rows show, and no more than that."""

from collections.abc import Iterator
from typing import Any

from carl.evals.profiles import MANY_CUT
from carl.evals.reporting import charts
from carl.evals.reporting.markup import Content, Html, counted, own, table, tag
from carl.evals.reporting.reading import Stored, number
from carl.evals.scorers import LIKELIHOODS
from carl.runtime import score_words

MOST_REMARKS = 30
PROFILE = (
    ("Likeliest label is right", "label_accuracy", ".1%"),
    ("Brier score", "brier", ".3f"),
    ("ROC AUC", "roc_auc", ".3f"),
    ("Loss on the chosen replies", "chosen_loss", ".3f"),
    ("Replies that end in time", "stop_rate", ".0%"),
    ("Mean phi", "phi", ".2f"),
    ("Discontinuity", "discontinuity", ".2f"),
    ("No answer found", "unparsed", ","),
    ("Scorer errors", "errors", ","),
)


def section(stored: Stored) -> Iterator[Html]:
    record = stored.record
    if gate := record.get("gate"):
        least = number((stored.config.get("eval") or {}).get("min_gain")) or 0
        yield from _of_gate(gate, least)
    elif found := record.get("evaluation"):
        yield from _of_evaluation(found)
    else:
        yield tag("div.verdict", tag("h2", "No verdict"), tag("p", _why_none(record)))
    warnings = [each["message"] for each in record.get("warnings") or ()]
    yield from _remarks("Warnings", warnings, "warnings")
    yield from _remarks("How to read this", [*_caveats(record)], "caveats")


def _headline(gate: dict[str, Any]) -> tuple[str, str]:
    if gate["verdict"] == "worse":
        return "Worse", "bad"
    if gate["verdict"] != "better":
        return "Not shown to be better", "doubt"
    return ("Better", "good") if gate["passed"] else ("A gain, but not a pass", "doubt")


def _of_gate(gate: dict[str, Any], least: float) -> Iterator[Html]:
    headline, mood = _headline(gate)
    outcome = "passed" if gate["passed"] else "failed" if gate["fails_run"] else "was not passed"
    said: Content = "No held-out row has a score both before and after training."
    if gate["n"]:
        before, after = (score_words.score(gate, key) for key in ("baseline", "candidate"))
        said = (
            (f"On {counted(gate['n'], 'held-out row')}, the ", _measure(gate), " went from "),
            (tag("b", before), " to ", tag("b", after), "."),
            " Lower is better, so a fall is a gain." * (not gate["higher_is_better"]),
            f" The gain is {score_words.gain(gate)}.",
        )
    words = tag("div", tag("h2", headline), tag("p", said, f" The gate {outcome}."))
    yield tag(f"div.verdict.{mood}", words, _interval(gate, least))
    yield from _remarks("Why the gate was not passed", gate["reasons"], "warnings")
    retain = gate.get("retain")
    scores = [
        (
            (f"{name} ", _measure(found), f", {counted(found['n'], 'row')}"),
            *(tag("b", score_words.score(found, key)) for key in ("baseline", "candidate")),
        )
        for name, found in (("Held-out", gate), ("Retained", retain))
        if found and found["n"]
    ]
    yield table(("", "before", "after"), [*scores, *_profile(gate, gate["before"], gate["after"])])
    if retain:
        kept = "no worse" if retain["no_worse"] else "not shown to be no worse"
        kept = "worse" if retain["verdict"] == "worse" and not retain["no_worse"] else kept
        gained = f". The gain there is {score_words.gain(retain)}."
        yield tag("p", "On the retain rows the model is ", tag("b", kept), gained)


def _interval(gate: dict[str, Any], least: float) -> Html | None:
    if None in (ends := [gate[key] for key in ("gain", "low", "high")]):
        return None
    factor, unit = (100, " in points") if gate["pass_fail"] else (1, "")
    gain, low, high = (factor * each for each in ends)
    caption = f"The gain{unit}, and its 95% interval."
    caption += f" The dashed line is the least that counts, {factor * least:g}." * bool(least)
    drawn = charts.interval(gain, low, high, factor * least, f"Gain {score_words.gain(gate)}")
    return tag("figure", drawn, tag("figcaption.note", caption))


def _of_evaluation(found: dict[str, Any]) -> Iterator[Html]:
    mean, low, high = (score_words.score(found, key) for key in ("mean", "low", "high"))
    said = (
        (f"Over {counted(found['n'] - (found.get('errors') or 0), 'row')}, the ", _measure(found)),
        f" is {mean} (95% interval {low} to {high}).",
        " Lower is better." * (not found.get("higher_is_better", True)),
        " This run scored one model, so it has no verdict on a change.",
    )
    yield tag("div.verdict", tag("div", tag("h2", f"Scored {mean}"), tag("p", said)))
    if rows := [*_profile(found, found)]:
        yield table(("", "measured"), rows)


def _measure(found: dict[str, Any]) -> Content:
    name = own(found.get("scorer") or "unnamed", 200)
    return ("accuracy" if found["pass_fail"] else "score", " (", name, ")")


def _profile(result: dict[str, Any], *seen: dict[str, Any]) -> Iterator[tuple[Content, ...]]:
    for label, key, form in PROFILE:
        values = [each.get(key) for each in seen]
        if None not in values and (form != "," or any(values)):
            if key == "stop_rate" and result.get("scorer") in LIKELIHOODS:
                label = "Replies that end in a short trial"
            yield label, *(format(value, form) for value in values)


def _why_none(record: dict[str, Any]) -> Content:
    total = record.get("total_steps")
    step = f" at step {record.get('step')} of {total}" * bool(total)
    if record["status"] == "running":
        return f"The run was still going when this page was written{step and ','}{step}."
    if record["status"] == "completed":
        return "The run was not scored on held-out rows, so nothing here shows that it helped."
    ended = "failed" if record["status"] == "failed" else f"was {record['status']}"
    return f"The run {ended}{step}. ", own((record.get("failure") or {}).get("message", ""))


def _caveats(record: dict[str, Any]) -> Iterator[str]:
    result = record.get("gate") or record.get("evaluation") or {}
    if record.get("gate"):
        yield "The interval is over the held-out rows. It doesn't cover another training seed."
        cut = [1 - result[when].get("stop_rate", 1) for when in ("before", "after")]
        gained = result["verdict"] == "better" and result.get("scorer") not in LIKELIHOODS
        if gained and cut[0] - cut[1] > MANY_CUT:
            yield (
                f"{cut[0]:.0%} of the starting model's replies were cut off at the length limit, "
                "so some of the gain may come from answering briefly."
            )
    if result.get("pass_fail") and (share := result.get("commonest_answer_share") or 0) >= 0.1:
        yield f"Always giving the commonest answer would score {share:.1%}."
    if (uses := result.get("test_set_uses") or 0) > 1:
        yield f"These test rows have judged {uses} runs. The best of many overstates its gain."
    if result:
        yield (
            "Phi is how sure the model is, from 0 to 1, and discontinuity scores the jumps in it. "
            "Neither says whether a reply is right."
        )


def _remarks(title: str, remarks: list[str], kind: str) -> Iterator[Html]:
    if remarks:
        more = len(remarks) - MOST_REMARKS
        shown = [*remarks[:MOST_REMARKS], *[f"And {more} more: see `carl run show`."] * (more > 0)]
        items = tag("ul", (tag("li", own(each)) for each in shown))
        yield tag(f"div.{kind}", tag("h3", title), items)
