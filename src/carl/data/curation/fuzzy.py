"""Near duplicates: MinHash bands propose earlier rows, and exact Jaccard similarity decides."""

import hashlib
import json
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from carl.data.curation.duplicates import Likeness, likenesses
from carl.data.curation.items import Flow, Item, Stage
from carl.data.curation.phrases import Hashes, among, distinct, runs, words_of
from carl.data.curation.schema import FuzzyDedup
from carl.data.seen import scratch_database

SHINGLE_CHARACTERS = 5
BANDS = 20
WIDEST_BAND = 16
RECALL_AT_THRESHOLD = 0.99
# These two keep the time linear when many rows are alike, but not alike enough.
FULLEST_BUCKET = 16
MOST_CANDIDATES = 8

TABLES = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -65536;
CREATE TABLE kept (number INTEGER PRIMARY KEY, sides TEXT);
CREATE TABLE buckets (key INTEGER, number INTEGER, PRIMARY KEY (key, number)) WITHOUT ROWID;
"""
LOOK_UP = f"SELECT key, number FROM buckets WHERE key IN ({', '.join('?' * BANDS)})"


def fuzzy(settings: FuzzyDedup, stage: Stage) -> Flow:
    def flow(items: Iterable[Item]) -> Iterator[Item]:
        with indexing(settings.threshold, f"step {stage.number}") as index:
            for item, likeness in likenesses(items, settings, stage):
                if likeness and (found := index.find_or_add(item.number, likeness)):
                    details = {"duplicate_of": found[0], "similarity": round(found[1], 3)}
                    stage.remove(item, "nearly the same as an earlier row", **details)
                yield item

    return flow


@contextmanager
def indexing(threshold: float, what: str) -> Iterator["_Index"]:
    with scratch_database(what) as database:
        yield _Index(database, threshold)


def shingles(text: str) -> Hashes:
    padded = f" {text} ".ljust(SHINGLE_CHARACTERS).encode("utf-32-le")
    return distinct(runs(np.frombuffer(padded, "<u4").astype(np.uint64), SHINGLE_CHARACTERS))


def jaccard(first: Hashes, second: Hashes) -> float:
    shared = int(among(first, second).sum())
    return shared / (len(first) + len(second) - shared)


def _band_width(threshold: float) -> int:
    """The widest that still finds pairs at the threshold. Wider bands propose fewer wrong ones."""
    chance_in_a_band = 1 - (1 - RECALL_AT_THRESHOLD) ** (1 / BANDS)
    return max(w for w in range(1, WIDEST_BAND + 1) if w == 1 or threshold**w >= chance_in_a_band)


class _Index:
    def __init__(self, database: sqlite3.Connection, threshold: float) -> None:
        self._database, self._threshold = database, threshold
        database.executescript(TABLES)
        # From a hash, since NumPy doesn't promise the same random numbers in every version.
        noise = hashlib.shake_128(b"minhash").digest(8 * BANDS * _band_width(threshold))
        self._multipliers = np.frombuffer(noise, "<u8") | np.uint64(1)

    def find_or_add(self, number: int | None, likeness: Likeness) -> tuple[int, float] | None:
        """An earlier row that this one repeats, and their similarity.

        Without one it is kept, if it has a number to be kept under.
        """
        texts = [" ".join(words_of(side)) for side in likeness.sides]
        sides = [*map(shingles, texts)]
        keys = self._keys(likeness.group, sides)
        hits = self._database.execute(LOOK_UP, keys).fetchall()
        votes = Counter(earlier for _, earlier in hits)
        for earlier in sorted(votes, key=lambda at: (-votes[at], at))[:MOST_CANDIDATES]:
            if (similarity := self._similarity(sides, earlier)) >= self._threshold:
                return earlier, similarity
        if number is None:
            return None
        filled = Counter(key for key, _ in hits)
        self._database.execute("INSERT INTO kept VALUES (?, ?)", (number, json.dumps(texts)))
        self._database.executemany(
            "INSERT OR IGNORE INTO buckets VALUES (?, ?)",
            [(key, number) for key in keys if filled[key] < FULLEST_BUCKET],
        )
        return None

    def _keys(self, group: bytes, sides: list[Hashes]) -> list[int]:
        """The sides take turns in a band, so rows with only a prompt in common seldom meet."""
        signature = np.empty_like(self._multipliers)
        for at, side in enumerate(sides):
            turns = slice(at, None, len(sides))
            mixed = side ^ (side >> np.uint64(32))
            pieces = (mixed[start : start + 4096] for start in range(0, len(mixed), 4096))
            least = [(piece[:, None] * self._multipliers[turns]).min(0) for piece in pieces]
            signature[turns] = least[0] if len(least) == 1 else np.min(least, 0)
        salt = np.uint64(int.from_bytes(group[:8]))
        bands = (signature * self._multipliers[::-1]).reshape(BANDS, -1).sum(1)
        keys: list[int] = (bands ^ salt).view(np.int64).tolist()
        return keys

    def _similarity(self, sides: list[Hashes], earlier: int) -> float:
        query = self._database.execute("SELECT sides FROM kept WHERE number = ?", (earlier,))
        others = map(shingles, json.loads(query.fetchone()[0]))
        return min(map(jaccard, sides, others))
