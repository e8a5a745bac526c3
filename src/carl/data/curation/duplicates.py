"""Exact duplicates, and what fuzzy and semantic de-duplication compare."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from carl.data.curation.items import Flow, Item, Stage, after_all, row_by_row, said
from carl.data.curation.phrases import PhraseCounter, Templates, digest, words_of
from carl.data.curation.schema import ExactDedup, NearDedup
from carl.data.rows import Row, normalise
from carl_core.hashing import hash_value

LONGEST_LABEL = 8
"""In a reply of so few words, one more, such as "not", makes another answer."""
MOSTLY_TEMPLATE = "mostly template, and compared without it"

_NUMBER = re.compile(r"-?\d+(?:[.,]\d+)*")


def exact(settings: ExactDedup, stage: Stage) -> Flow:
    first: dict[bytes, int] = {}

    def visit(item: Item, row: Row) -> None:
        content = [row.text, row.prompt, row.tools]
        if settings.part == "all":
            content += [row.messages[-1:], row.answer, row.chosen, row.rejected, _judged_by(row)]
        key = hash_value(_normalised(content) if settings.normalise else content)
        earlier = first.setdefault(bytes.fromhex(key[:30]), item.number)
        if earlier != item.number:
            what = "a duplicate" if settings.part == "all" else "the prompt"
            stage.remove(item, f"{what} of an earlier row", duplicate_of=earlier)

    return row_by_row(visit)


def _normalised(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _normalised(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_normalised, value)]
    return normalise(value) if isinstance(value, str) else value


def _judged_by(row: Row) -> dict[str, Any] | None:
    """As in training: with no gold answer, a reward function tells rows by their other columns."""
    return row.columns if row.gold is None and row.text is None else None


@dataclass(frozen=True)
class Likeness:
    """Two rows are alike if their groups are the same and each of their sides is similar."""

    group: bytes
    sides: list[str]
    """The prompt less its template, then each reply that is more than a label."""


def numbers_in(text: str) -> list[str]:
    return sorted(set(_NUMBER.findall(text)))


def likenesses(
    items: Iterable[Item], settings: NearDedup, stage: Stage
) -> Iterator[tuple[Item, Likeness | None]]:
    """Every item. A template shows only in the whole dataset, so finding it takes a first pass."""
    templates: Templates | None = None
    with PhraseCounter() as counter:
        if settings.template_rows:
            count = row_by_row(lambda item, row: counter.add(words_of(_asked(row))))
            items = after_all(count(items), stage.context)
        for item in items:
            if templates is None:
                templates = counter.templates(settings.template_rows or 0)
            if item.row is None:
                yield item, None
                continue
            asked = _asked(item.row)
            own, template = templates.split(words_of(asked))
            if len(template) > len(own):
                stage.note(item, MOSTLY_TEMPLATE)
            yield (
                item,
                _likeness(item.row, " ".join(own) if template else asked, template, settings),
            )


def _asked(row: Row) -> str:
    if row.text is not None:
        return row.text
    return "\n".join(said(turn) for turn in row.prompt if turn["role"] != "system")


def _likeness(row: Row, own: str, template: list[str], settings: NearDedup) -> Likeness:
    system = [normalise(turn["content"]) for turn in row.messages if turn["role"] == "system"]
    # Punctuation alone has no words to compare.
    group: list[Any] = [system, template, row.text is None, bool(words_of(own[:200])) or own]
    group.append(row.tools and hash_value(row.tools))
    sides = [own]
    if settings.part == "all":
        final = row.messages[-1:] if row.reply is not None else []
        for turns in (final, row.chosen, row.rejected):
            reply = "\n".join(map(said, turns))
            if len(words_of(reply)) <= LONGEST_LABEL or any(t.get("tool_calls") for t in turns):
                group.append(normalise(reply).rstrip(".!"))
            else:
                group.append(numbers_in(reply))
                sides.append(reply)
        group.append(normalise(row.answer) if row.answer and row.answer != row.reply else None)
        group.append((columns := _judged_by(row)) and hash_value(columns))
    return Likeness(digest(group), sides)
