"""Where the next block belongs.

It follows the signed head, not whatever the file ends with. So a block that was cut off leaves a
gap in the numbers, and a head that can't be trusted leaves a block that says so.
"""

from itertools import islice
from typing import NamedTuple

from carl.runtime.ledger import lines
from carl.runtime.ledger.layout import Snapshot
from carl.runtime.ledger.lines import EMPTY, Head

LOOK_BACK = 100


class Tail(NamedTuple):
    end: Head
    damage: str | None = None
    behind: bool = False
    """A kill came between the last block and its head."""
    in_place: bool = False
    """The chain's last line is the block that `end` names."""


def find(chain: Snapshot, key: str) -> Tail:
    head = lines.head_of(chain.head or b"", key)
    if head is None:
        return Tail(_last_readable(chain), "head_forged" if chain.head else "head_missing")
    last = next(chain.newest_first(), b"")
    label = lines.label_of(last)
    if label and label.number > head.blocks and lines.is_signed(last, lines.public_key(key)):
        end = Head(label.number, lines.digest(last))
        if last.startswith(lines.opening(head)):
            return Tail(end, behind=True, in_place=True)
        return Tail(end, "head_stale")
    return Tail(head, in_place=head.hash == (lines.digest(last) if last else EMPTY.hash))


def _last_readable(chain: Snapshot) -> Head:
    for line in islice(chain.newest_first(), LOOK_BACK):
        if label := lines.label_of(line):
            return Head(label.number, lines.digest(line))
    return EMPTY
