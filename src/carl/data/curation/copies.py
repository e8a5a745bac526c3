"""Curation's tests for overlap and near duplicates, for rows that are in memory."""

from collections.abc import Sequence

from carl.data.curation.duplicates import Likeness
from carl.data.curation.fuzzy import fuzzy, indexing
from carl.data.curation.items import Item, Stage
from carl.data.curation.overlap import NearMatches, question
from carl.data.curation.phrases import digest, words_of
from carl.data.curation.schema import EvalOverlap, FuzzyDedup
from carl.data.rows import Row
from carl.runtime.operation import Context

_MOST_OF_IT = EvalOverlap.model_fields["threshold"].default


def copies(rows: Sequence[Row], held: Sequence[Row], context: Context) -> list[bool]:
    """Whether each shows a held-out prompt, whole, in large part or with a few letters changed.

    The held-out answers play no part, so nothing can be learnt of them from this.
    """
    if not held or not rows:
        return [False] * len(rows)
    keys = {row.prompt_key for row in held}
    near = NearMatches([(words_of(question(row)), {"line": row.line}) for row in held])

    def likeness(row: Row) -> Likeness:
        # Templates are those of the held-out rows alone, or many copies of one would become one.
        context.poll()
        words = words_of(question(row))
        return Likeness(digest(""), [" ".join(near.templates.split(words)[0] or words)])

    with indexing(FuzzyDedup().threshold, "the held-out prompts") as index:
        for number, row in enumerate(held):
            index.find_or_add(number, likeness(row))
        return [
            not keys.isdisjoint(row.seen_prompt_keys)
            or bool((found := near.best(row)) and found[1] >= _MOST_OF_IT)
            or bool(index.find_or_add(None, likeness(row)))
            for row in rows
        ]


def repeats(rows: Sequence[Row], earlier: Sequence[Row], context: Context) -> list[bool]:
    """Whether each is nearly the same as one of `earlier`, or as one before it."""
    items = [Item(at, "", row.line, None, row) for at, row in enumerate([*earlier, *rows])]
    flow = fuzzy(FuzzyDedup(), Stage(1, "fuzzy_dedup", context))
    return [item.row is None for item in flow(items)][len(earlier) :]
