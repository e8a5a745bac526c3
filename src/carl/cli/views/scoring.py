"""`carl eval`."""

from typing import Any

from carl.cli import wording
from carl.cli.views import judging
from carl.cli.views.parts import Arguments, Parts, View, field, text, warnings, word
from carl.cli.views.runs import show_run


def _scored(result: dict[str, Any], arguments: Arguments) -> Parts:
    known = [score for score in result["scores"] if score is not None]
    mean = wording.score(result | {"pass_fail": set(known) <= {0, 1}}, "mean") if known else "none"
    yield field("Score", text(mean, "bold"), f" by {result['scorer']}, over {len(known)} rows")
    if result["unparsed"]:
        yield field("Unparsed", f"{result['unparsed']} rows had no answer in them, and score 0")
    if result["errors"]:
        yield field("Errors", text(f"{result['errors']} rows have no score", "yellow"))
        for failure in result["failures"][:5]:
            yield field("", f"line {failure['line']}: {failure['error']}")
    if result.get("judging"):
        yield from (*judging.judged(result["judging"]), *warnings(result))
    if result["output"]:
        yield field("Wrote", result["output"])


def _compared(found: dict[str, Any], arguments: Arguments) -> Parts:
    for label, name in zip(("baseline", "candidate"), found["names"], strict=True):
        yield field(label.capitalize(), text(wording.score(found, label), "bold"), f"  {name}")
    rows = f"{found['n']}: {found['improved']} improved, {found['worsened']} worsened"
    if found.get("judging"):
        ties = found["n"] - found["improved"] - found["worsened"]
        rows = f"{found['n']}: the candidate won {found['improved']}, lost {found['worsened']}"
        rows += f" and tied {ties}"
    yield field("Rows", rows + f"; {found['left_out']} left out" * bool(found["left_out"]))
    yield field("Gain", wording.gain(found) + "; lower is better" * (not found["higher_is_better"]))
    no_worse = found["verdict"] == "inconclusive" and found["no_worse"]
    yield field("Verdict", word(found["verdict"]), ", but no worse" * no_worse)
    if found["rows_needed"]:
        yield field("", f"It would take about {found['rows_needed']} rows to tell.")
    yield from judging.sentinel_word(found)
    if found["verdict"] == "better" and (reason := found.get("sentinel", {}).get("reason")):
        yield field("", text(reason, "yellow"))
    if found.get("judging"):
        yield from (*judging.judged(found["judging"]), *warnings(found))


VIEWS: dict[str, View] = {"eval.run": show_run, "eval.score": _scored, "eval.compare": _compared}
