"""One pass over a chain's lines, in bounded memory. A sound block costs a signature and a hash."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from carl.runtime.ledger import lines
from carl.runtime.ledger.lines import EMPTY, Head

MOST_FAULTS = 20
"""After these, lines are only counted."""

REASONS = {
    "edited": "Block {n} is not as it was signed.",
    "unreadable": "What stands in the place of block {n} is not a block.",
    "missing": "Block {n} is missing from its place.",
    "out_of_order": "An earlier block stands in the place of block {n}.",
    "broken_link": "Block {n} doesn't follow from the one before it.",
    "other_key": "Block {n} was signed with another key.",
    "cut": "Block {n} was cut off, with any that followed it.",
    "rewritten": "Block {n} is not the one that the head names. It, or any before it, was changed.",
    "head_missing": "The signed head was lost, so blocks from {n} on may have been cut off.",
    "head_forged": "The head's signature was wrong, so blocks from {n} on may have been cut off.",
    "head_stale": "An older head was put back, so blocks from {n} on may have been cut off.",
    "head_not_found": "No block has the hash of the kept head: the chain was cut or rewritten.",
    "key_missing": "The ledger's key is gone, so nothing vouches for any block.",
    "key_changed": "The signing key is not the one that the ledger began with.",
}


class Fault(NamedTuple):
    block: int
    reason: str

    def to_dict(self) -> dict[str, int | str]:
        message = REASONS[self.reason].format(n=self.block)
        return {"block": self.block, "reason": self.reason, "message": message}


class Walk:
    """It goes on past a fault, so that an old one doesn't hide the next."""

    def __init__(self, key: str, wanted: Collection[Head]) -> None:
        self.key = key
        self._public = lines.public_key(key)
        self._numbers = {head.blocks for head in wanted}
        self._hashes = {head.hash for head in wanted}
        self.seen = {EMPTY}
        """The signed blocks that have a wanted number or hash."""
        self.end = EMPTY
        """After a line that isn't signed, its hash is empty."""
        self.highest = 0
        self.count = 0
        self.faults: list[Fault] = []

    def over(self, chain: Iterable[bytes]) -> None:
        for line in chain:
            self.count += line.endswith(b"\n")
            if len(self.faults) < MOST_FAULTS:
                self._take(line)

    def _take(self, line: bytes) -> None:
        number = self.end.blocks + 1
        signed = lines.is_signed(line, self._public)
        if not (signed and line.startswith(lines.opening(self.end))):
            if signed:
                lines.refuse_newer(line)
            label = lines.label_of(line)
            if reason := self._misplaced(label) if signed and label else self._unsigned(line):
                # Not `number`, which goes back after a repeated block.
                self.faults.append(Fault(self.highest + 1, reason))
            if not (signed and label):
                self.end, self.highest = Head(number, ""), max(self.highest, number)
                return
            number = label.number
        self.end, self.highest = Head(number, lines.digest(line)), max(self.highest, number)
        if number in self._numbers or self.end.hash in self._hashes:
            self.seen.add(self.end)

    def _misplaced(self, label: lines.Label) -> str | None:
        step = label.number - self.end.blocks
        # The unsigned line before may have been a block, or have been put in between two.
        if not self.end.hash and step in (0, 1) and not label.damage:
            return None
        if step != 1:
            return "missing" if step > 1 else "out_of_order"
        return label.damage if label.damage in REASONS else "broken_link"

    def _unsigned(self, line: bytes) -> str:
        if not line.endswith(b"\n") and len(line) < lines.LONGEST:
            return "cut"
        signer = lines.signer_of(line)
        if signer and signer != self.key and lines.is_signed(line, lines.public_key(signer)):
            return "other_key"
        return "edited" if signer or b'"signature"' in line else "unreadable"
