"""The gate's result as Markdown, for a job's summary or a comment on a pull request."""

import re
from collections.abc import Iterator
from typing import Any

from carl.evals.gating.deciding import BETTER, NO_REGRESSION, NO_WORSE
from carl.evals.gating.entrants import Entrant
from carl.runtime import markdown, score_words
from carl_core.redaction import excerpt

MOST_ROWS = 10
CELL = 120
DEMANDED = {
    NO_REGRESSION: "fails on a regression that the rows show, and passes what they leave open",
    NO_WORSE: "passes only a candidate that is shown to be no worse",
    BETTER: "passes only a candidate that is shown to be better",
}
HARMLESS = ("carl.eval.not_better", "carl.eval.left_out", "carl.eval.unchecked")
"""Notes that cast no doubt on "better" or "no worse"."""
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# What GitHub turns into a mention, a reference or a link, whatever is escaped.
_LIVE = re.compile(r"[@#](?=\w)|:(?=//)|\bwww(?=\.)")


def headline(result: dict[str, Any]) -> str:
    if not result["passed"]:
        return "Failed"
    if result["verdict"] != "better" and not result["no_worse"]:
        return "Passed, but inconclusive"
    if any(each["code"] not in HARMLESS for each in result["findings"]):
        return "Passed, but see the notes"
    return "Passed: better" if result["verdict"] == "better" else "Passed: no worse"


def worsened(before: Entrant, after: Entrant, *, higher_is_better: bool) -> list[dict[str, Any]]:
    """The rows that fell furthest."""
    sign, now = 1 if higher_is_better else -1, after.side.scores
    falls = {
        row: sign * (score - new)
        for row, score in before.side.scores.items()
        if score is not None and (new := now.get(row)) is not None
    }
    rows = sorted((row for row in falls if falls[row] > 0), key=lambda row: -falls[row])
    lines = after.lines()
    return [
        {"id": row, "baseline": before.side.scores[row], "candidate": now[row]}
        | {key: _cut(lines.get(row, {}).get(key)) for key in ("prompt", "answer", "completion")}
        for row in rows[:MOST_ROWS]
    ]


def _cut(text: str | None) -> str | None:
    return text and excerpt(text, CELL) + "\N{HORIZONTAL ELLIPSIS}" * (len(text) > CELL)


def write(result: dict[str, Any]) -> str:
    return "\n\n".join(_blocks(result)) + "\n"


def _blocks(result: dict[str, Any]) -> Iterator[str]:
    yield f"### Eval gate. {result['headline']}"
    scores = [score_words.score(result, key) for key in ("baseline", "candidate")]
    names = [_quoted(_cut(name)) for name in result["names"]]
    cells = zip(("Baseline", "Candidate"), names, scores, strict=True)
    scorer = _quoted(_cut(result["scorer"])) if result["scorer"] else "score"
    yield markdown.table(["", "scores of", scorer], cells)
    lower = " Lower scores are better, and a gain is a fall." * (not result["higher_is_better"])
    yield (
        f"**Gain: {score_words.gain(result)}.** The verdict is **{result['verdict']}**, on "
        f"{result['n']} rows: {result['improved']} improved, {result['worsened']} worsened.{lower}"
    )
    for title, messages in (("Why it fails", result["reasons"]), ("Notes", result["notes"])):
        if messages:
            yield f"**{title}**"
            yield "\n".join(f"- {_prose(each)}" for each in messages)
    if rows := result["worsened_rows"]:
        shown = f"{len(rows)} of the {result['worsened']} rows that worsened"
        yield f"<details><summary>{shown}</summary>"
        texts = [key for key in ("prompt", "answer", "completion") if any(r[key] for r in rows)]
        texts = texts if "prompt" in texts else ["id", *texts]
        yield markdown.table(
            [*texts, "baseline", "candidate"],
            ([*(_quoted(_cut(row[key])) for key in texts), *_numbers(row)] for row in rows),
        )
        yield "</details>"
    yield f"`--require {result['require']}` {DEMANDED[result['require']]}."


def _numbers(row: dict[str, Any]) -> list[str]:
    return [f"{row[key]:.4g}" for key in ("baseline", "candidate")]


def _inert(text: str) -> str:
    # A job's log obeys `##[`, wherever it stands in a line.
    return _CONTROL.sub(" ", text).replace("##[", "## [")


def _quoted(text: str | None) -> str:
    return markdown.code(_inert(text)) if text and text.strip() else ""


def _prose(text: str) -> str:
    return markdown.plain(_LIVE.sub("\\g<0>\N{ZERO WIDTH SPACE}", _inert(excerpt(text, 450))))
