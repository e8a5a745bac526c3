"""How long rows are in one model's tokens, and which of those tokens are trained."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from carl.data.checking import place
from carl.data.encoding import Encoder
from carl.data.request import Request
from carl.data.rows import BadRow, Row
from carl.engine.types import Example
from carl.runtime.extras import require_extra
from carl.runtime.models import ModelSource

SAMPLES = 3
PERCENTILES = {"min": 0, "p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}


class TokenReport:
    def __init__(self, model: ModelSource, request: Request) -> None:
        require_extra("train")
        from carl.engine.opening import open_chat, resolved

        model = resolved(model)
        chat = open_chat(model)
        template = chat.choose_template(request.chat_template, lora=True)
        given = request.system_prompt
        self._encoder = Encoder(chat, model.system_prompt if given is None else given)
        self._limit = min(request.max_length or chat.context, chat.context)
        self._truncates = request.truncate
        self._about = {"model": model.name, "template": template}
        self._lengths: Counter[int] = Counter()
        self._trained: Counter[int] = Counter()
        self._samples: list[dict[str, Any]] = []

    def add(self, row: Row) -> None:
        """Raises `BadRow` where training would. A row that is too long still counts in lengths."""
        sides = self._sides(row, None)
        length = max(len(each.tokens) for side in sides.values() for each in side)
        self._lengths[length] += 1
        self._trained[sum(len(each.targets) for each in next(iter(sides.values())))] += 1
        if length + ("prompt" in sides) > self._limit:
            if not self._truncates or "prompt" in sides:
                raise BadRow(f"being over {self._limit} tokens")
            sides = self._sides(row, self._limit)
        if len(self._samples) < SAMPLES:
            sequences = [
                {"kind": kind, "tokens": len(each.tokens), "spans": self._spans(each)}
                for kind, side in sides.items()
                for each in side
            ]
            self._samples.append(place(row) | {"sequences": sequences})

    def summary(self) -> dict[str, Any]:
        return self._about | {
            "max_length": self._limit,
            "over_max_length": sum(n for size, n in self._lengths.items() if size > self._limit),
            "lengths": _percentiles(self._lengths),
            "trained": _percentiles(self._trained),
            "samples": self._samples,
        }

    def _sides(self, row: Row, cut: int | None) -> dict[str, Sequence[Example]]:
        if row.chosen:
            pair = self._encoder.pair(row, cut)
            return {"chosen": pair.chosen, "rejected": pair.rejected}
        if row.text is None and row.reply is None:
            return {"prompt": [Example(self._encoder.prompt(row), ())]}
        return {"example": self._encoder.examples(row, cut)}

    def _spans(self, example: Example) -> list[dict[str, Any]]:
        targets = set(example.targets)
        pieces = enumerate(self._encoder.chat.pieces(example.tokens))
        return [
            {"text": "".join(piece for _, piece in run), "trained": trained}
            for trained, run in groupby(pieces, lambda piece: piece[0] in targets)
        ]


def _percentiles(counts: Counter[int]) -> dict[str, int] | None:
    found: dict[str, int] = {}
    total, seen = counts.total(), 0
    for size in sorted(counts):
        seen += counts[size]
        for name, share in PERCENTILES.items():
            if seen >= math.ceil(round(share * total, 6)):
                found.setdefault(name, size)
    return found or None
