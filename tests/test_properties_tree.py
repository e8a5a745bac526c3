"""Budgets, bundles and kept rows, against sets of prefixes. test_tree.py has the paths."""

from itertools import pairwise

import torch
from hypothesis import given
from hypothesis import strategies as st

from carl.engine.keeping import Kept
from carl.engine.tree import build_trees, bundle
from tests.properties import examples

sequence = st.lists(st.integers(0, 2), min_size=1, max_size=8).map(tuple)
batches = st.lists(sequence, min_size=1, max_size=10)
budgets = st.integers(1, 24)


def prefixes(sequences):
    return {each[:end] for each in sequences for end in range(1, len(each) + 1)}


def spelt(tree, node):
    return tuple(tree.tokens[each] for each in [*tree.ancestors(node), node])


@examples(50)
@given(batches, budgets, st.none() | st.integers(1, 4))
def test_each_tree_shares_all_it_can_and_is_cut_only_when_full(batch, budget, most):
    def fits(lot):
        room = max(budget, len(lot[0]) + budget // 2)
        return len(prefixes(lot)) <= room and len(lot) <= (most or len(batch))

    trees = [*build_trees(batch, budget, most)]
    lots = [[batch[index] for index in tree.paths] for tree in trees]
    assert [each for lot in lots for each in lot] == sorted(batch)
    for tree, lot in zip(trees, lots, strict=True):
        # Depth-first order is the prefixes' own.
        assert [spelt(tree, node) for node in range(len(tree))] == sorted(prefixes(lot))
        assert fits(lot)
    assert not any(fits([*lot, after[0]]) for lot, after in pairwise(lots))


@examples(40)
@given(st.lists(st.lists(sequence, min_size=1, max_size=3), max_size=6), budgets)
def test_every_group_is_in_one_lot_that_fits(groups, budget):
    lots = [*bundle(groups, budget)]
    assert sorted(index for lot in lots for index in lot) == [*range(len(groups))]
    for lot in lots:
        size = len(prefixes(each for index in lot for each in groups[index]))
        assert size <= max(budget, len(prefixes(groups[lot[0]])) + budget // 2)
    if sum(len(prefixes(group)) for group in groups) <= budget:
        assert len(lots) <= 1


class Numbering:
    """A layer whose output for a kept token names its prefix, and for any other is -1."""

    def wide(self, x):
        return torch.full((len(x), 1), -1.0)


@examples(30)
@given(batches, batches, budgets, st.data())
def test_a_node_recalls_only_what_was_kept_for_its_own_prefix(prompts, others, budget, data):
    kept, layer, numbers, ends = Kept(10_000), Numbering(), {}, []

    def keep(fed):
        kept.keep(
            layer, torch.tensor([[numbers.setdefault(it, len(numbers))] for it in fed]).float()
        )

    for tree in build_trees(prompts, budget):
        rows = kept.add_tree(tree)
        keep([spelt(tree, node) for node in range(len(tree))])
        ends += [(rows[path[-1]], prompts[index]) for index, path in tree.paths.items()]
    for tokens in data.draw(st.lists(st.tuples(*[st.integers(0, 2)] * len(ends)), max_size=2)):
        longer = [(*before, token) for (_, before), token in zip(ends, tokens, strict=True)]
        rows = kept.add((row, it[-1]) for (row, _), it in zip(ends, longer, strict=True))
        keep(longer)
        ends = [*zip(rows, longer, strict=True)]

    trees = [*build_trees([*others, *((*it, 0) for _, it in ends)], budget)]
    for tree, hand in zip(trees, kept.deal(trees, torch.device("cpu")), strict=True):
        x = torch.zeros(len(tree), 1)
        found = layer.wide(x) if (known := hand.recall(layer, x)) is None else known
        assert found[:, 0].tolist() == [numbers.get(spelt(tree, it), -1) for it in range(len(tree))]
