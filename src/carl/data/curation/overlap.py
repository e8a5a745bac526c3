"""Removing the rows that would show a model its eval prompts."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from carl.data.curation.items import Flow, Item, Stage, row_by_row, said
from carl.data.curation.phrases import PhraseCounter, among, digest, distinct, word_runs, words_of
from carl.data.curation.schema import EvalOverlap
from carl.data.dataset import Dataset, load_dataset
from carl.data.rows import Row
from carl_core.errors import InputError
from carl_core.personal import scrubbed

SHINGLE_WORDS = 3
FEWEST_WORDS = 8
"""A shorter prompt turns up inside other text by chance, so it must be the whole of a turn."""
FEWEST_OWN_WORDS = 3
TEMPLATE_ROWS = 3


def without_overlap(
    settings: EvalOverlap,
    stage: Stage,
    columns: Mapping[str, str | None],
    redacted: Callable[[Row], Row],
) -> Flow:
    """`redacted` does to an eval row what the steps before this one did to the others."""
    prompts: dict[str, dict[str, Any]] = {}
    questions: list[tuple[list[str], dict[str, Any]]] = []
    stage.facts["eval_sets"] = []
    for source in settings.against:
        dataset = _eval_set(source, settings, columns, stage)
        name = scrubbed(dataset.name)
        facts = {"name": name, "sha256": dataset.sha256, "rows": len(dataset.rows)}
        stage.facts["eval_sets"].append(facts)
        for row in map(redacted, dataset.rows):
            stage.context.poll()
            place = {"file": scrubbed(row.file or name), "line": row.line}
            prompts.setdefault(row.prompt_key, place)
            questions.append((words_of(question(row)), place))
    near = NearMatches(questions) if settings.threshold else None

    def visit(item: Item, row: Row) -> None:
        if same := sorted(row.seen_prompt_keys & prompts.keys()):
            stage.remove(item, "a prompt that is in the eval set", overlaps=prompts[same[0]])
        elif near and (found := near.best(row)) and found[1] >= (settings.threshold or 1):
            details = {"overlaps": found[0], "similarity": round(found[1], 3)}
            stage.remove(item, "holds most of an eval prompt", **details)

    return row_by_row(visit)


def _eval_set(
    source: str, settings: EvalOverlap, columns: Mapping[str, str | None], stage: Stage
) -> Dataset:
    given = columns if settings.columns is None else settings.columns
    try:
        dataset = load_dataset(source, given, stage.context.poll)
    except InputError as error:
        if error.code != "carl.data.columns":
            raise
        hint = f"Give step {stage.number} its own `columns`; `columns: {{}}` detects them."
        raise InputError(error.code, error.message, hint) from error
    if dataset.dropped:
        message = f"Some rows of {dataset.name} weren't compared: {dataset.describe_drops()}."
        stage.context.warn_of(InputError("carl.data.dropped", scrubbed(message)))
    return dataset


def question(row: Row) -> str:
    if row.text is not None:
        return row.text
    return "\n".join(turn["content"] for turn in row.prompt if turn["role"] == "user")


class NearMatches:
    """How much of an eval prompt, less its template, a row holds anywhere in its text."""

    def __init__(self, questions: list[tuple[list[str], dict[str, Any]]]) -> None:
        with PhraseCounter() as counter:
            for words, _ in questions:
                counter.add(words)
            self.templates = counter.templates(max(2, min(TEMPLATE_ROWS, len(questions))))
        self._places = [place for _, place in questions]
        self._whole: dict[bytes, dict[str, Any]] = {}
        shingles = []
        for words, place in questions:
            own, _ = self.templates.split(words)
            for spelling in (words, own if len(own) >= FEWEST_OWN_WORDS else words):
                if spelling:
                    self._whole.setdefault(digest(spelling), place)
            enough = own if len(own) >= FEWEST_WORDS else []
            shingles.append(distinct(word_runs(enough, SHINGLE_WORDS)))
        self._sizes = np.array([*map(len, shingles)])
        everything = np.concatenate(shingles)
        order = everything.argsort(kind="stable")
        self._shingles = everything[order]
        self._owners = np.repeat(np.arange(len(shingles)), self._sizes)[order]

    def best(self, row: Row) -> tuple[dict[str, Any], float] | None:
        turns = [*row.messages, *row.chosen, *row.rejected]
        spoken = [(turn["role"], words_of(said(turn))) for turn in turns]
        spoken = spoken or [("user", words_of(row.text or ""))]
        # A follow-up such as "thanks" is no one's question, so only the first turn counts.
        opening = next((words for role, words in spoken if role == "user"), [])
        if place := self._whole.get(digest(opening)):
            return place, 1.0
        if not len(self._shingles):
            return None
        held = distinct(word_runs([word for _, words in spoken for word in words], SHINGLE_WORDS))
        held = held[among(held, self._shingles)]
        if not len(held):
            return None
        starts, ends = self._shingles.searchsorted(held), self._shingles.searchsorted(held, "right")
        owners = np.concatenate([self._owners[a:b] for a, b in zip(starts, ends, strict=True)])
        candidates, counts = np.unique(owners, return_counts=True)
        shares = counts / self._sizes[candidates]
        return self._places[candidates[shares.argmax()]], float(shares.max())
