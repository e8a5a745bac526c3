from hypothesis import given
from hypothesis import strategies as st

from carl.engine.decode import assign_slots
from carl.engine.tree import build_trees

sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12).map(tuple), max_size=20)


@given(sequences, st.integers(2, 40))
def test_every_sequence_is_a_path_in_exactly_one_tree(batch, budget):
    seen = []
    for tree in build_trees(batch, budget):
        longest = max(map(len, tree.paths.values()))
        assert len(tree) <= max(budget, longest + budget // 2)
        for index, path in tree.paths.items():
            seen.append(index)
            assert tuple(tree.tokens[node] for node in path) == batch[index]
            assert [tree.positions[node] for node in path] == list(range(len(path)))
            assert tree.ancestors(path[-1]) == path[:-1]
    assert sorted(seen) == list(range(len(batch)))


@given(sequences)
def test_a_tree_has_one_node_for_each_distinct_prefix(batch):
    prefixes = {sequence[:end] for sequence in batch for end in range(1, len(sequence) + 1)}
    assert sum(map(len, build_trees(batch, 10_000))) == len(prefixes)


@given(sequences)
def test_subtree_ends_say_who_is_an_ancestor(batch):
    for tree in build_trees(batch, 30):
        ends = tree.subtree_ends()
        for node in range(len(tree)):
            assert [a for a in range(len(tree)) if a < node < ends[a]] == tree.ancestors(node)


def test_a_prompt_longer_than_the_budget_is_still_shared():
    batch = [(1,) * 500 + (number, 0, 0) for number in range(2, 12)]
    assert [len(tree) for tree in build_trees(batch, 64)] == [530]


@given(st.sets(st.tuples(st.integers(0, 8), st.integers(0, 3))))
def test_slots_hold_every_branch_and_parents_keep_theirs(branches):
    slots = assign_slots(sorted(branches))
    assert sorted(slots) == sorted(branches)
    assert all(slots[parent][0] == parent for parent, _ in branches if parent < len(slots))
