"""Blocks as they are sent.

A block's own signature covers its input and output, so it can't be checked without them. A seal
says what the block is without them: its number, links and summary, signed with the same key.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from carl.camp.forwarding import signals
from carl.camp.forwarding.outbox import Ranges
from carl.runtime.ledger import layout, lines
from carl.runtime.ledger.layout import Snapshot
from carl.runtime.ledger.lines import Head, Label
from carl_core.files import to_json
from carl_core.steps import Step

FORMAT = 1
SIGNED_AS = b"carl-seal\n"
"""It comes before what is signed, so that a seal can never pass for a block or a head."""
_STEP = re.compile(rb'"step":\{"format":\d+,"id":"([^"]+)"')


@dataclass(frozen=True)
class Found:
    """A block that is to be sent."""

    step: str
    label: Label
    line: bytes
    follows: Head | None
    """The nearest block before it that the camp has by then, with the hash that it has here."""
    is_sound: bool


def seal(block: Found, account: str, key: Ed25519PrivateKey) -> dict[str, str]:
    fields = {
        "format": FORMAT,
        "account": account,
        "number": block.label.number,
        "hash": lines.digest(block.line),
        "previous": block.label.previous or None,
        "follows": block.follows and {"number": block.follows.blocks, "hash": block.follows.hash},
        "step": signals.summary(step_in(block.line)),
    }
    text = to_json(fields)
    return {"seal": text, "signature": key.sign(SIGNED_AS + text.encode()).hex()}


def step_in(line: bytes) -> Step:
    return Step.from_dict(json.loads(line)["step"])


def located(chain: Snapshot, steps: Mapping[str, Any]) -> dict[str, int]:
    """The numbers of these steps' blocks. It reads from the end, only as far as it must."""
    found: dict[str, int] = {}
    for line in chain.newest_first():
        if (id := _step_id(line)) in steps and (label := lines.label_of(line)):
            found.setdefault(id, label.number)
            if len(found) == len(steps):
                break
    return found


def in_order(chain: Snapshot, wanted: Mapping[str, int], held: Ranges, key: str) -> Iterator[Found]:
    """`wanted` is what `located` gave, and `held` is what the camp has."""
    public, left = lines.public_key(key), dict(wanted)
    start = _held_below(held, lowest := min(left.values())) or lowest
    sent, seen = 0, dict[int, str]()
    may_be_followed = {last for _, last in held} | {n - i for n in left.values() for i in (0, 1)}
    for line in _lines_from(chain, start):
        if not (label := lines.label_of(line)) or label.number not in may_be_followed:
            continue
        seen[label.number] = lines.digest(line)
        if left.get(id := _step_id(line)) != label.number:
            continue
        before = max(_held_below(held, label.number), sent if sent < label.number else 0)
        # If that block is gone from here, the camp is told so by a hash that no block has.
        follows = Head(before, seen.get(before, lines.EMPTY.hash)) if before else None
        if is_sound := lines.is_signed(line, public):
            lines.refuse_newer(line)
            sent = label.number
        yield Found(id, label, line, follows, is_sound)
        del left[id]
        if not left:
            return


def _held_below(held: Ranges, number: int) -> int:
    return next((min(last, number - 1) for first, last in reversed(held) if first < number), 0)


def _step_id(line: bytes) -> str:
    found = _STEP.search(line, 0, 512)
    return found[1].decode(errors="replace") if found else ""


def _lines_from(chain: Snapshot, number: int) -> Iterator[bytes]:
    """From the start of the file that holds this block."""
    older = chain.files()
    skipped = len(older)
    first = next(layout.forwards(chain.current, chain.whole), b"") if chain.current else b""
    while skipped and not ((label := lines.label_of(first)) and label.number <= number):
        skipped -= 1
        first = layout.read_small(older[skipped]) or b""
    return Snapshot(
        chain.where, None, chain.current, chain.whole, older=older[skipped:]
    ).oldest_first()
