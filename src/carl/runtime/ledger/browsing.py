"""Finding blocks, from the end of the chain."""

import json
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

from carl.runtime.ledger import layout, lines
from carl.runtime.ledger.layout import Snapshot
from carl_core.errors import InputError

Block = dict[str, Any]
WHOLE_ID = 16


class Browser:
    """`only` maps a step's fields to their values, where `*` stands for any text."""

    def __init__(
        self, chain: Snapshot, key: str | None, only: Mapping[str, str], session: str | None
    ) -> None:
        self._chain, self._only, self._session = chain, only, session
        self._key = lines.public_key(key) if key else None
        exact = [value for value in only.values() if not re.search(r"[*?[]", value)]
        # A line without these can be passed over unparsed.
        self._needles = [json.dumps(each).encode() for each in [*exact, session] if each]
        self.unreadable = 0

    def latest(self, limit: int) -> list[Block]:
        found = filter(None, map(self._wanted, self._chain.newest_first()))
        return list(islice(found, limit))[::-1]

    def find(self, reference: str) -> Block:
        if reference == "last":
            found = self.latest(1)
        elif self._is_number(reference):
            found = list(islice(self._numbered(int(reference)), 1))
        elif re.fullmatch(r"[\w-]+", reference, re.ASCII):
            enough = 1 if len(reference) >= WHOLE_ID else 2
            found = list(islice(self._starting(reference.lower()), enough))
        else:
            found = []
        if not found:
            raise InputError(
                "carl.ledger.not_found",
                f"There is no block '{reference}'.",
                "See `carl ledger show`.",
            )
        if len(found) > 1:
            raise InputError(
                "carl.ledger.ambiguous",
                f"Several blocks' hashes or step ids start with '{reference}'.",
                "Give more of it, or the block's number.",
            )
        return found[0]

    def _is_number(self, reference: str) -> bool:
        """Digits may start a hash too. A short run of them that is in range is a number."""
        if not re.fullmatch(r"0|[1-9][0-9]{0,14}", reference):
            return False
        newest = next(filter(None, map(lines.label_of, self._chain.newest_first())), None)
        return len(reference) < 6 or (newest is not None and int(reference) <= newest.number)

    def _numbered(self, number: int) -> Iterator[Block]:
        start = f'{{"format":{lines.FORMAT},"number":{number},'.encode()
        for line in self._chain.newest_first():
            if line.startswith(start) and (block := self._wanted(line)):
                yield block

    def _starting(self, prefix: str) -> Iterator[Block]:
        needle = f'"id":"{prefix}'.encode()
        for line in self._chain.newest_first():
            by_hash = lines.digest(line).startswith(prefix)
            block = self._wanted(line) if by_hash or needle in line else None
            if block and (by_hash or str(block["step"].get("id")).startswith(prefix)):
                yield block

    def _wanted(self, line: bytes) -> Block | None:
        if not all(needle in line for needle in self._needles):
            return None
        if not (block := _parse(line)):
            self.unreadable += 1
            return None
        step = block["step"]
        if self._session is not None and step.get("chain") != self._session:
            return None
        if not all(fnmatchcase(str(step.get(name)), value) for name, value in self._only.items()):
            return None
        signed = self._key is not None and lines.is_signed(line, self._key)
        return block | {"hash": lines.digest(line), "signed": signed}


def holds(step: str) -> bool:
    """Whether the step with this id has a block."""
    needle = f'"id":"{step}"'.encode()
    with layout.snapshot(layout.folder()) as chain:
        blocks = (_parse(line) for line in chain.newest_first() if needle in line)
        return any(block and block["step"].get("id") == step for block in blocks)


def _parse(line: bytes) -> Block | None:
    try:
        block = json.loads(line)
    except (ValueError, RecursionError):
        return None
    is_block = isinstance(block, dict) and isinstance(block.get("step"), dict) and "number" in block
    return block if is_block else None
