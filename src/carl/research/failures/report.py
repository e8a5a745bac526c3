"""The result of `carl eval failures`. It is small enough to be read by a chat model."""

import os
import re
from typing import Any

from carl.data.curation.overlap import question
from carl.evals.evaluate import mean_score
from carl.evals.scorers import LIKELIHOODS
from carl.research.failures import kinds
from carl.research.failures.clusters import Cluster, clusters_of
from carl.research.failures.store import Scored
from carl_core.comparison import MIN_ROWS
from carl_core.redaction import excerpt

PROMPT_LENGTH = 240
REPLY_LENGTH = 120
LONGEST_OPENING = 60
MOST_LABELS = 64


def report(scored: Scored, examples: int) -> dict[str, Any]:
    fails, failing = kinds.rule(scored)
    now = {at for at, result in enumerate(scored.after) if fails(result)}
    then = {at for at, result in enumerate(scored.before or []) if fails(result)}
    opening, start = _shared_opening(scored), None
    if scored.before is not None:
        start = {"mean": mean_score(scored.before), "failures": len(then)}
        start |= {"fixed": len(then - now), "broken": len(now - then)}

    def described(cluster: Cluster) -> dict[str, Any]:
        return {
            "id": cluster.id,
            "kind": cluster.kind.name,
            "description": cluster.description(scored),
            "size": len(cluster.rows),
            "share": round(len(cluster.rows) / len(now), 3),
            "broken": len(set(cluster.rows) - then) if start else None,
            "examples": [
                _example(scored, at, opening) for at in _worst(cluster, scored)[:examples]
            ],
        }

    return {
        "data": scored.source,
        "n": len(scored.rows),
        "scorer": scored.scorer,
        "pass_fail": kinds.is_pass_fail(scored),
        "mean": mean_score(scored.after),
        "fails_if": failing,
        "failures": len(now),
        "start": start,
        "row_form": scored.row_form,
        "labels": scored.labels[:MOST_LABELS],
        "prompts_open_with": _cut(opening, 4 * PROMPT_LENGTH) or None,
        "clusters": [*map(described, clusters_of(scored))],
        "notes": scored.notes,
        "warnings": [{"code": code, "message": message} for code, message in _warnings(scored)],
    }


def _worst(cluster: Cluster, scored: Scored) -> list[int]:
    sign = 1 if scored.higher_is_better else -1
    return sorted(cluster.rows, key=lambda at: sign * (scored.after[at].score or 0))


def _shared_opening(scored: Scored) -> str:
    """A long template would fill every example, so it is given once."""
    asked = [*map(question, scored.rows)]
    shared = os.path.commonprefix(asked)  # noqa: RUF071 - these are prompts, not paths
    words = re.match(r".*\s", shared, re.DOTALL)
    return words[0] if words and len(asked) > 1 and len(words[0]) > LONGEST_OPENING else ""


def _example(scored: Scored, at: int, opening: str) -> dict[str, Any]:
    row, result = scored.rows[at], scored.after[at]
    asked = "... " * bool(opening) + question(row).removeprefix(opening)
    # Under a likelihood, only a few rows have a reply, and it played no part.
    reply = None if scored.scorer in LIKELIHOODS else result.completion
    texts = {
        "chosen" if row.chosen else "answer": row.gold,
        "rejected": row.rejected[0]["content"] if row.rejected else None,
        "reply": reply if row.chosen else kinds.likeliest(result) or reply,
        "error": result.error,
    }
    graded = result.score is not None and not kinds.is_pass_fail(scored)
    return {
        "line": row.line,
        **({"file": row.file} if row.file else {}),
        "prompt" if row.text is None else "text": _cut(asked, PROMPT_LENGTH),
        **{name: _cut(text, REPLY_LENGTH) for name, text in texts.items() if text is not None},
        **({"score": round(result.score or 0, 3)} if graded else {}),
    }


def _cut(text: str, length: int) -> str:
    """Both ends, since a question or an answer is often last. The tail begins on a whole word."""
    if len(text) <= length:
        return text
    tail = re.search(r"\s(.*)", text[-length // 3 :], re.DOTALL)
    return f"{excerpt(text, 2 * length // 3)} ... {tail[1] if tail else ''}".rstrip()


def _warnings(scored: Scored) -> list[tuple[str, str]]:
    if (count := len(scored.rows)) >= MIN_ROWS:
        return scored.warnings
    more = "raise data.dev_fraction, or pass --data" if scored.own else "give a larger --data"
    message = f"With only {count} dev rows, a cluster may be chance. For more, {more}."
    return [*scored.warnings, ("carl.failures.few_dev_rows", message)]
