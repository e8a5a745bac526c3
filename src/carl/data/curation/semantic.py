"""Rows that say the same in other words, by the cosine of their sentence embeddings."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from carl.data.curation.duplicates import Likeness, likenesses, numbers_in
from carl.data.curation.items import Flow, Item, Stage
from carl.data.curation.phrases import digest
from carl.data.curation.schema import SemanticDedup
from carl.runtime.operation import Event

Vectors = NDArray[np.float32]
"""[sides, rows, width]"""
Member = tuple[int, list[str]]
"""A row's number and its sides."""

BATCH_ROWS = 256
BLOCK_ROWS = 8192
ROUNDING = 1e-5


def semantic(settings: SemanticDedup, stage: Stage, device: str) -> Flow:
    stage.context.emit(Event("activity", "Loading the embedding model"))
    from carl.engine.embedding import Encoder

    encoder = Encoder(settings.model, settings.revision, device)
    stage.facts["model_commit"] = encoder.commit
    groups: dict[bytes, _Kept] = defaultdict(_Kept)
    alone: dict[bytes, Member] = {}

    def compare(rows: list[tuple[Item, Likeness]]) -> None:
        arrivals: dict[bytes, list[Member]] = defaultdict(list)
        for item, likeness in rows:
            # Embeddings barely tell one number from another, so those must be the same.
            key = digest([likeness.group, numbers_in(likeness.sides[0])])
            if key in alone:
                arrivals[key].append(alone.pop(key))
            if key in arrivals or key in groups:
                arrivals[key].append((item.number, likeness.sides))
            else:
                # Embedding is the slow part, and the first of a group may be its only row.
                alone[key] = (item.number, likeness.sides)
        sides = (side for members in arrivals.values() for _, own in members for side in own)
        texts = list(dict.fromkeys(sides))
        vectors = dict(zip(texts, np.array(encoder.embed(texts), np.float32), strict=True))
        items = {item.number: item for item, _ in rows}
        for key, members in arrivals.items():
            numbers = [number for number, _ in members]
            new = np.array([[vectors[side] for side in own] for _, own in members]).swapaxes(0, 1)
            matches = groups[key].find_or_add(numbers, new, settings.threshold)
            for number, found in zip(numbers, matches, strict=True):
                if found:
                    details = {"duplicate_of": found[0], "similarity": round(found[1], 3)}
                    stage.remove(items[number], "the same meaning as an earlier row", **details)

    def flow(items: Iterable[Item]) -> Iterator[Item]:
        waiting = likenesses(items, settings, stage)
        while batch := list(islice(waiting, BATCH_ROWS)):
            compare([(item, likeness) for item, likeness in batch if likeness])
            yield from (item for item, _ in batch)

    return flow


def _cosines(first: Vectors, second: Vectors) -> NDArray[np.float32]:
    """For each pair of rows, that of their least similar side."""
    least: NDArray[np.float32] = (first @ second.swapaxes(1, 2)).min(0)
    return least


class _Kept:
    """The kept rows of one group. Each new row is compared with them all."""

    def __init__(self) -> None:
        self._numbers: list[int] = []
        self._vectors: Vectors = np.zeros((0, 0, 0), np.float32)

    def find_or_add(
        self, numbers: list[int], new: Vectors, threshold: float
    ) -> list[tuple[int, float] | None]:
        nearest = self._nearest(new)
        within = _cosines(new, new)
        kept: list[int] = []
        matches: list[tuple[int, float] | None] = []
        for at, best in enumerate(nearest):
            if kept:
                peer = kept[within[at, kept].argmax()]
                best = max(best, (numbers[peer], float(within[at, peer])), key=lambda m: m[1])
            matches.append(best if best[1] >= threshold - ROUNDING else None)
            if matches[-1] is None:
                kept.append(at)
        self._add([numbers[at] for at in kept], new[:, kept])
        return matches

    def _nearest(self, new: Vectors) -> list[tuple[int, float]]:
        best = [(0, -1.0)] * new.shape[1]
        for start in range(0, len(self._numbers), BLOCK_ROWS):
            end = min(start + BLOCK_ROWS, len(self._numbers))
            cosines = _cosines(new, self._vectors[:, start:end])
            for at, place in enumerate(cosines.argmax(1)):
                if cosines[at, place] > best[at][1]:
                    best[at] = (self._numbers[start + place], float(cosines[at, place]))
        return best

    def _add(self, numbers: list[int], new: Vectors) -> None:
        held, needed = len(self._numbers), len(self._numbers) + len(numbers)
        if needed > self._vectors.shape[1]:
            larger = np.empty((len(new), needed + held // 2, new.shape[2]), np.float32)
            if held:
                larger[:, :held] = self._vectors[:, :held]
            self._vectors = larger
        self._vectors[:, held:needed] = new
        self._numbers += numbers
