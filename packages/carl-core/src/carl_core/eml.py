"""The eml head: a small tree that predicts task reward from the three parts of coherence."""

import hashlib
import io
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from carl_core.errors import InputError

MAX_DEPTH = 4
"""Levels of `eml`. A lone input or constant has depth 0."""
CLIP = 20.0
FLOOR = 1e-12
INPUTS = ("multiscale", "cloud", "discontinuity")

Point = Sequence[float]
"""A value for each of the `INPUTS`."""

_MAGIC = b"eml\x01"
_NODE, _CONSTANT = b"e", b"k"
_INPUT_TAGS = (b"m", b"c", b"d")
_DOUBLE = struct.Struct(">d")


@dataclass(frozen=True)
class Input:
    name: str

    def __post_init__(self) -> None:
        if self.name not in INPUTS:
            raise _invalid(f"'{self.name}' is not one of {', '.join(INPUTS)}")


@dataclass(frozen=True)
class Constant:
    value: float

    def __post_init__(self) -> None:
        if not math.isfinite(self.value):
            raise _invalid(f"a constant is {self.value}")


@dataclass(frozen=True)
class Node:
    left: "Tree"
    right: "Tree"

    def __post_init__(self) -> None:
        if depth(self) > MAX_DEPTH:
            raise InputError(
                "carl.resonant.too_deep",
                f"That tree would have depth {depth(self)}, and the limit is {MAX_DEPTH}.",
                f"Join heads of depth {MAX_DEPTH - 1} or less: `carl resonant fit --depth "
                f"{MAX_DEPTH - 1}` makes them.",
            )


Tree = Input | Constant | Node


@dataclass(frozen=True)
class Head:
    """A tree whose 0 and 1 stand for the rewards `low` and `high`."""

    tree: Tree
    low: float = 0.0
    high: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.span < math.inf:
            raise _invalid(f"its rewards run from {self.low} to {self.high}")

    @property
    def span(self) -> float:
        return self.high - self.low

    def share(self, point: Point) -> float:
        """Held between 0 and 1, since the tree itself can reach 5e8."""
        return min(1.0, max(0.0, evaluate(self.tree, point)))

    def predict(self, point: Point) -> float:
        return self.low + self.span * self.share(point)


def eml(x: float, y: float) -> float:
    return math.exp(min(CLIP, max(-CLIP, x))) - math.log(max(y, FLOOR))


def evaluate(tree: Tree, point: Point) -> float:
    if isinstance(tree, Node):
        return eml(evaluate(tree.left, point), evaluate(tree.right, point))
    return tree.value if isinstance(tree, Constant) else point[INPUTS.index(tree.name)]


def depth(tree: Tree) -> int:
    return 1 + max(depth(tree.left), depth(tree.right)) if isinstance(tree, Node) else 0


def inputs_of(tree: Tree) -> set[str]:
    if isinstance(tree, Node):
        return inputs_of(tree.left) | inputs_of(tree.right)
    return {tree.name} if isinstance(tree, Input) else set()


def compose(first: Head, second: Head) -> Head:
    """eml(first, second), on the first's scale of rewards."""
    return Head(Node(first.tree, second.tree), first.low, first.high)


def formula(tree: Tree) -> str:
    if isinstance(tree, Node):
        return f"eml({formula(tree.left)}, {formula(tree.right)})"
    return f"{tree.value:z.8g}" if isinstance(tree, Constant) else tree.name


def encode(head: Head) -> bytes:
    """Equal heads give equal bytes, and no other bytes decode to them."""
    return _MAGIC + _number(head.low) + _number(head.high) + _encoded(head.tree)


def decode(encoded: bytes) -> Head:
    stream = io.BytesIO(encoded)
    if stream.read(len(_MAGIC)) != _MAGIC:
        raise _invalid("it doesn't begin as version 1 of the encoding does")
    low, high = _read_number(stream), _read_number(stream)
    head = Head(_read_tree(stream, MAX_DEPTH), low, high)
    if encode(head) != encoded:
        raise _invalid("it has bytes after its end, or a negative zero")
    return head


def digest(head: Head) -> str:
    return hashlib.sha256(encode(head)).hexdigest()


def _number(value: float) -> bytes:
    # Adding 0.0 turns -0.0, which equals 0.0 but has other bits, into 0.0.
    return _DOUBLE.pack(value + 0.0)


def _encoded(tree: Tree) -> bytes:
    if isinstance(tree, Node):
        return _NODE + _encoded(tree.left) + _encoded(tree.right)
    if isinstance(tree, Constant):
        return _CONSTANT + _number(tree.value)
    return _INPUT_TAGS[INPUTS.index(tree.name)]


def _read_number(stream: io.BytesIO) -> float:
    if len(raw := stream.read(_DOUBLE.size)) < _DOUBLE.size:
        raise _invalid("it is cut short")
    return float(_DOUBLE.unpack(raw)[0])


def _read_tree(stream: io.BytesIO, levels: int) -> Tree:
    tag = stream.read(1)
    if tag == _NODE:
        if not levels:
            raise _invalid(f"it is deeper than {MAX_DEPTH}")
        return Node(_read_tree(stream, levels - 1), _read_tree(stream, levels - 1))
    if tag == _CONSTANT:
        return Constant(_read_number(stream))
    if tag not in _INPUT_TAGS:
        raise _invalid(f"it has the unknown tag {tag!r}" if tag else "it is cut short")
    return Input(INPUTS[_INPUT_TAGS.index(tag)])


def _invalid(cause: str) -> InputError:
    return InputError(
        "carl.resonant.invalid",
        f"That is no eml head: {cause}.",
        "Make one with `carl resonant fit`.",
    )
