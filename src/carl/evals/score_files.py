"""Scoring completions that were made elsewhere."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from carl.data.readers import Record, read_records
from carl.data.rows import Drop, Message, Row
from carl.data.sources import short_name
from carl.data.values import name_key
from carl.evals.judging.backing import cause_of
from carl.evals.scorers import JUDGE, Attempt, BuiltIn, Score, Scorer, score_each
from carl.evals.user_scorer import describe_failure
from carl_core.errors import InputError
from carl_core.files import write_lines
from carl_core.hashing import hash_value

if TYPE_CHECKING:
    from carl.evals.judging.filing import Filing

PARTS = {
    "completion": ("completion", "prediction", "response", "output"),
    "answer": ("answer", "reference", "target", "gold", "expected"),
    "prompt": ("prompt", "question"),
    "id": ("id",),
}
BATCH = 256
FAILURES_LISTED = 20


def score(
    source: str, scorer: Scorer, named: Mapping[str, str | None], output: Path | None
) -> dict[str, Any]:
    """Every row has a place in `scores`: null if it couldn't be read or the scorer failed on it."""
    if output and output.exists():
        raise InputError("carl.usage.invalid", f"{output} already exists.", "Choose another name.")
    columns, records = _opened(source, scorer, named)
    filing = _filing(scorer, source)
    repeats: Counter[str] = Counter()
    lines: list[dict[str, Any]] = []
    failures, unparsed = [], 0
    for record, attempt, found in _scored(records, columns, scorer, filing):
        if filing and attempt:
            filing.add(len(lines), attempt, found)
        details = {"details": found.details} if found.details else {}
        lines.append({"id": _id(_parts(record, columns), repeats), "score": found.value} | details)
        unparsed += found.status == "unparsed"
        if found.value is None:
            cause = found.error and describe_failure(found.error, scorer.name)
            cause = cause or cause_of(found.details) or "None or NaN"
            failures.append({"line": record.line, "error": cause})
    if output:
        output.parent.mkdir(parents=True, exist_ok=True)
        write_lines(output, lines)
    values = [line["score"] for line in lines]
    known = [value for value in values if value is not None]
    return {
        "n": len(values),
        "mean": fmean(known) if known else None,
        "unparsed": unparsed,
        "errors": len(failures),
        "scores": values,
        "scorer": scorer.name,
        "failures": failures[:FAILURES_LISTED],
        "output": str(output) if output else None,
        **(filing.conclude(columns) if filing else {}),
    }


def answers_in(source: str) -> dict[str, Attempt]:
    """By the ids that `score` gives. A row that can't be read is refused."""
    columns, records = _opened(source, None, {})
    repeats: Counter[str] = Counter()
    found: dict[str, Attempt] = {}
    for record in records:
        id, attempt = str(_id(_parts(record, columns), repeats)), _attempt(record, columns, None)
        if isinstance(attempt, Score) or id in found:
            fault = attempt.error if isinstance(attempt, Score) else f"the id '{id}' is there twice"
            message = f"{source}, line {record.line}: {fault}."
            raise InputError("carl.data.unreadable", message, "Mend that line, or take it out.")
        found[id] = attempt
    return found


def _filing(scorer: Scorer, source: str) -> "Filing | None":
    if scorer.name != JUDGE:
        return None
    from carl.evals.judging.filing import Filing
    from carl.evals.judging.panel import Panel

    assert isinstance(scorer, Panel)
    return Filing(scorer, source)


def _id(parts: Mapping[str, Any], repeats: Counter[str]) -> Any:
    """Made from what was asked, so that files of other rows can't be paired with this one."""
    asked = hash_value([_text(parts.get("prompt")), _text(parts.get("answer"))])[:16]
    repeats[asked] += 1
    return f"{asked}-{repeats[asked]}" if parts.get("id") is None else parts["id"]


def _opened(
    source: str, scorer: Scorer | None, named: Mapping[str, str | None]
) -> tuple[dict[str, str], Iterator[Record | Drop]]:
    records = iter(read_records(source))
    opening = list(islice(records, BATCH))
    names = dict.fromkeys(key for each in opening if isinstance(each, Record) for key in each.value)
    return _match(names, named, scorer, short_name(source)), chain(opening, records)


def _scored(
    records: Iterator[Record | Drop],
    columns: Mapping[str, str],
    scorer: Scorer,
    filing: "Filing | None",
) -> Iterator[tuple[Record | Drop, Attempt | None, Score]]:
    while batch := list(islice(records, BATCH)):
        attempts = [_attempt(each, columns, scorer) for each in batch]
        readable = [each for each in attempts if isinstance(each, Attempt)]
        if filing and readable:
            filing.check(readable)
        scores = iter(score_each(scorer, readable))
        for record, attempt in zip(batch, attempts, strict=True):
            if isinstance(attempt, Attempt):
                yield record, attempt, next(scores)
            else:
                yield record, None, attempt


def _parts(record: Record | Drop, columns: Mapping[str, str]) -> dict[str, Any]:
    values = record.value if isinstance(record, Record) else {}
    return {part: values.get(name) for part, name in columns.items()}


def _match(
    names: Collection[str], named: Mapping[str, str | None], scorer: Scorer | None, file: str
) -> dict[str, str]:
    if not names:
        raise InputError(
            "carl.data.unreadable",
            f"{file} has no rows that can be read.",
            'Each line should be like {"completion": "It is 4.", "answer": "4"}.',
        )
    by_key, columns = {name_key(name): name for name in names}, {}
    for part, usual in PARTS.items():
        wanted = [name_key(named[part] or "")] if part in named else usual
        if found := next((by_key[key] for key in wanted if key in by_key), None):
            columns[part] = found
    needed = ["completion", *(part for part in named if named[part])]
    needed += ["answer"] * (isinstance(scorer, BuiltIn) and scorer.needs_answer)
    if missing := next((part for part in needed if part not in columns), None):
        raise InputError(
            "carl.data.columns",
            f"{file} has no column for the {missing}. It has: {', '.join(names)}.",
            "Name them, such as --columns completion=A,answer=B.",
        )
    return columns


def _attempt(
    record: Record | Drop, columns: Mapping[str, str], scorer: Scorer | None
) -> Attempt | Score:
    if isinstance(record, Drop):
        return Score(None, "error", ValueError(record.reason))
    parts = _parts(record, columns)
    if (text := _text(parts["completion"])) is None:
        return Score(None, "error", ValueError("no completion"))
    listed = isinstance(parts.get("answer"), list) and not _are_messages(parts["answer"])
    if listed and isinstance(scorer, BuiltIn) and scorer.name != "json":
        # It could mean any of them or all of them.
        cause = "an answer that is a list, which needs the json scorer or one of your own"
        return Score(None, "error", ValueError(cause))
    prompt, answer = parts.get("prompt"), _text(parts.get("answer"))
    conversational = _are_messages(prompt)
    asked = prompt if conversational else [{"role": "user", "content": _text(prompt) or ""}]
    messages: list[Message] = list(asked or [])
    row = Row(
        record.line,
        messages,
        answer=answer if answer and answer.strip() else None,
        columns=record.value,
        conversational=conversational,
    )
    return Attempt(row, text)


def _are_messages(value: Any) -> bool:
    turns = value if isinstance(value, list) else []
    return bool(turns) and all(
        isinstance(t, dict) and {"role", "content"} <= t.keys() for t in turns
    )


def _text(value: Any) -> str | None:
    if _are_messages(value):
        return _text(value[-1]["content"])
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False)
    return None if value is None else str(value)
