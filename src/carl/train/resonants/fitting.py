"""Finding a head: grow a tree a leaf at a time, for as long as each leaf earns its place."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

from carl.train.resonants.constants import Fitted, Table, tuned, values, with_logarithm
from carl.train.resonants.groups import Group
from carl.train.rewards import is_tied
from carl_core import eml
from carl_core.eml import FLOOR, INPUTS, Constant, Head, Input, Node, Tree
from carl_core.errors import InputError

ROWS_FOR_SHAPE = 512
ROWS_FOR_CONSTANTS = 8192
ROUNDS = 5
FINALISTS = 3
TRIAL_ITERATIONS, FULL_ITERATIONS = 5, 40
PRICE = 3
"""A larger tree must lower ln(error) by this, over the number of groups, as in Akaike's rule.
Groups are counted because the completions of one prompt are not independent."""


def fit_head(
    groups: Sequence[Group], seed: int, depth: int, shape: Tree | None, poll: Callable[[], None]
) -> Head:
    """With a `shape`, only its constants are fitted."""
    rewards = [each.reward for group in groups for each in group]
    if is_tied(rewards):
        raise InputError(
            "carl.resonant.no_spread",
            f"Every completion to fit on has the reward {rewards[0]:g}: there is nothing to learn.",
            "Give a run in which some completions earned more than others.",
        )
    low, high = min(rewards), max(rewards)
    shuffled = random.Random(seed).sample(groups, len(groups))

    def table(most: int) -> tuple[Table, int]:
        count = max(1, len(groups) * most // len(rewards))
        some = [each for group in shuffled[:count] for each in group]
        shares = [(each.reward - low) / (high - low) for each in some]
        return Table.of([each.point for each in some], shares), min(count, len(groups))

    tree = shape or _grown(*table(ROWS_FOR_SHAPE), depth, poll)
    final = tuned(tree, table(ROWS_FOR_CONSTANTS)[0], FULL_ITERATIONS)
    return Head(_rounded(final.tree), low, high)


def _grown(table: Table, groups: int, depth: int, poll: Callable[[], None]) -> Tree:
    best = tuned(Constant(fmean(table.targets)), table, 0)
    for _ in range(ROUNDS):
        trials: list[Fitted] = []
        for tree in _larger(best.tree, table, depth):
            poll()
            trials.append(tuned(tree, table, TRIAL_ITERATIONS))
        trials.sort(key=lambda each: each.error)
        finalists = (tuned(each.tree, table, FULL_ITERATIONS) for each in trials[:FINALISTS])
        found = min(finalists, key=lambda each: each.error, default=best)
        if found.error >= best.error * math.exp(-PRICE / groups):
            break
        best = found
    return best.tree


def _larger(tree: Tree, table: Table, room: int) -> Iterator[Tree]:
    """Each way to put a twig in place of one leaf. The twig starts at that leaf's mean."""
    if isinstance(tree, Node):
        yield from (Node(each, tree.right) for each in _larger(tree.left, table, room - 1))
        yield from (Node(tree.left, each) for each in _larger(tree.right, table, room - 1))
        return
    mean = fmean(values(tree, table))
    for leaf in [tree] if isinstance(tree, Input) else map(Input, INPUTS):
        yield from (each for each in _twigs(leaf, mean, table) if eml.depth(each) <= room)


def _twigs(leaf: Input, mean: float, table: Table) -> Iterator[Tree]:
    """Two that rise with the input and two that fall. The deeper ones' slopes can be tuned."""

    def rising(inner: Tree) -> Tree:
        level = fmean(eml.eml(value, 1) for value in values(inner, table))
        return Node(inner, with_logarithm(level - mean))

    def falling(inner: Tree) -> Tree:
        level = fmean(math.log(max(value, FLOOR)) for value in values(inner, table))
        return Node(Constant(math.log(max(mean + level, 1e-3))), inner)

    yield from (rising(leaf), falling(leaf))
    yield rising(Node(leaf, Constant(100.0)))
    yield falling(Node(leaf, Constant(0.1)))


def _rounded(tree: Tree) -> Tree:
    """So that the formula that is shown is the head, to the last digit."""
    if isinstance(tree, Node):
        return Node(_rounded(tree.left), _rounded(tree.right))
    return Constant(float(eml.formula(tree))) if isinstance(tree, Constant) else tree
