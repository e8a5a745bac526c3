"""Text as words and hashed runs of them, and the phrases that a template repeats."""

import hashlib
import re
import tempfile
import unicodedata
import zlib
from collections.abc import Sequence

import numpy as np
import regex
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]

TEMPLATE_WORDS = 8
"""Shorter runs are shared by chance."""
HASHES_IN_MEMORY = 1 << 21
SLICES = 256

# Scripts without spaces go a character at a time. Operators count, so 6 + 7 is not 6 - 7.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"[^\W{_UNSPACED}]+|[{_UNSPACED}\p{{S}}*/%-]")
_ASCII_WORD = re.compile(r"[a-z0-9_]+|[$+<=>^`|~*/%-]")
_ODD = np.uint64(0x9E3779B97F4A7C15)


def words_of(text: str) -> list[str]:
    if text.isascii():
        return _ASCII_WORD.findall(text.lower())
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def digest(value: object) -> bytes:
    """Of strings and nested lists of them."""
    return hashlib.blake2b(ascii(value).encode(), digest_size=16).digest()


def runs(codes: Hashes, length: int) -> Hashes:
    """A hash for each run of `length` codes, in order."""
    count = max(0, len(codes) - length + 1)
    hashes = np.zeros(count, np.uint64)
    for offset in range(length):
        hashes = (hashes + codes[offset : offset + count]) * _ODD
    return hashes


def word_runs(words: Sequence[str], length: int) -> Hashes:
    return runs(np.array([zlib.crc32(word.encode()) for word in words], np.uint64), length)


def distinct(hashes: Hashes) -> Hashes:
    ordered = np.sort(hashes)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def among(hashes: Hashes, ordered: Hashes) -> NDArray[np.bool_]:
    """Which of `hashes` are in `ordered`, which is sorted and not empty."""
    found: NDArray[np.bool_] = ordered.take(ordered.searchsorted(hashes), mode="clip") == hashes
    return found


class Templates:
    def __init__(self, phrases: Hashes | None = None) -> None:
        self._phrases = np.zeros(0, np.uint64) if phrases is None else phrases

    def split(self, words: list[str]) -> tuple[list[str], list[str]]:
        """The words that are the text's own, and those that belong to a template."""
        if not len(self._phrases) or len(words) < TEMPLATE_WORDS:
            return words, []
        starts = among(word_runs(words, TEMPLATE_WORDS), self._phrases)
        covered = np.convolve(starts, np.ones(TEMPLATE_WORDS, bool)).tolist()
        own = [word for word, shared in zip(words, covered, strict=True) if not shared]
        return own, [word for word, shared in zip(words, covered, strict=True) if shared]


class PhraseCounter:
    """Counts the different texts that hold each phrase, by sorting their hashes on disk."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - closed by __exit__
        self._seen: set[bytes] = set()
        self._waiting: list[Hashes] = []
        self._size = 0
        self._blocks: list[list[int]] = []
        """For each sorted block in the file, where each slice of the range of hashes starts."""

    def __enter__(self) -> "PhraseCounter":
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, words: Sequence[str]) -> None:
        if len(words) < TEMPLATE_WORDS or (key := digest(words)) in self._seen:
            return
        self._seen.add(key)
        self._waiting.append(distinct(word_runs(words, TEMPLATE_WORDS)))
        self._size += len(words)
        if self._size >= HASHES_IN_MEMORY:
            self._flush()

    def templates(self, least_texts: int) -> Templates:
        self._flush()
        self._seen.clear()
        common = []
        for at in range(SLICES if self._blocks else 0):
            stored = b"".join(self._read(*block[at : at + 2]) for block in self._blocks)
            phrases, counts = np.unique(np.frombuffer(stored, np.uint64), return_counts=True)
            common.append(phrases[counts >= least_texts])
        return Templates(np.concatenate(common) if common else None)

    def _flush(self) -> None:
        if not self._waiting:
            return
        block = np.sort(np.concatenate(self._waiting))
        firsts = np.arange(SLICES, dtype=np.uint64) * np.uint64(2**64 // SLICES)
        edges = [*block.searchsorted(firsts).tolist(), len(block)]
        self._blocks.append([self._file.tell() + block.itemsize * edge for edge in edges])
        self._file.write(block.tobytes())
        self._waiting, self._size = [], 0

    def _read(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        return self._file.read(end - start)
