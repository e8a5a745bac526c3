"""A batch as prefix trees: a token that several sequences share is one node."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from carl.engine.types import Tokens


@dataclass
class Tree:
    """Nodes are in depth-first order, so each subtree is a run of consecutive nodes."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    """-1 for a root."""
    paths: dict[int, list[int]] = field(default_factory=dict)
    """For each sequence, by its index in the batch: the node of each of its tokens."""

    def __len__(self) -> int:
        return len(self.tokens)

    def subtree_ends(self) -> list[int]:
        """Node `a` is node `b` or an ancestor of it exactly when a <= b < ends[a]."""
        ends = list(range(1, len(self) + 1))
        for node in reversed(range(len(self))):
            if (parent := self.parents[node]) >= 0:
                ends[parent] = max(ends[parent], ends[node])
        return ends

    def ancestors(self, node: int) -> list[int]:
        found = []
        while (node := self.parents[node]) >= 0:
            found.append(node)
        return found[::-1]

    def _grow(self, index: int, sequence: Tokens, shared_path: list[int]) -> None:
        path = shared_path
        for token in sequence[len(path) :]:
            self.parents.append(path[-1] if path else -1)
            self.positions.append(len(path))
            path.append(len(self.tokens))
            self.tokens.append(token)
        self.paths[index] = path


def build_trees(
    sequences: Sequence[Tokens], token_budget: int, max_sequences: int | None = None
) -> Iterator[Tree]:
    """Cut the batch into trees of at most `token_budget` nodes. No sequence is split.

    A tree always has room for its first sequence and half a budget more. Otherwise a prompt
    as long as the budget would be computed again for every row that shares it.
    """
    tree, room = Tree(), 0
    previous: Tokens = ()
    path: list[int] = []
    # Sorting puts each sequence next to the one that it shares the most with.
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[index]
        shared = shared_length(previous, sequence)
        too_big = len(tree) + len(sequence) - shared > room
        if tree.paths and (too_big or len(tree.paths) == max_sequences):
            yield tree
            tree, shared = Tree(), 0
        if not tree.paths:
            room = max(token_budget, len(sequence) + token_budget // 2)
        tree._grow(index, sequence, path[:shared])
        previous, path = sequence, tree.paths[index]
    if tree.paths:
        yield tree


def bundle(groups: Sequence[Sequence[Tokens]], token_budget: int) -> Iterator[list[int]]:
    """The groups' indices, in lots whose trees fit as `build_trees`' do. No group is split."""
    lot: list[int] = []
    size = room = 0
    previous: Tokens = ()
    ordered = [sorted(group) for group in groups]
    for index in sorted(range(len(groups)), key=ordered.__getitem__):
        group = ordered[index]
        alone = sum(map(len, group)) - sum(map(shared_length, group, group[1:]))
        added = alone - shared_length(previous, group[0])
        if lot and size + added > room:
            yield lot
            lot = []
        if not lot:
            size, added, room = 0, alone, max(token_budget, alone + token_budget // 2)
        lot.append(index)
        size, previous = size + added, group[-1]
    if lot:
        yield lot


def shared_length(a: Tokens, b: Tokens) -> int:
    differences = (at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))
