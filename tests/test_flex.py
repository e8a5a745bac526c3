"""FlexAttention against the blocks. Its kernels and its gradients need CUDA; its masks don't."""

import random

import pytest
import torch

from carl.engine import flex, losses
from carl.engine.attention import TreeLayout
from carl.engine.policy import Policy
from carl.engine.tree import build_trees
from carl.engine.types import Example, ModelSpec, Sampling
from carl_core.errors import InputError
from tests.test_engine import assert_same_gradients, logprobs, tokens
from tests.test_engine import load as load

RULES = {
    "causal": lambda b, h, q, k: k <= q,
    "sliding": lambda b, h, q, k: (k <= q) & (k > q - 300),
    "chunked": lambda b, h, q, k: (k <= q) & (k // 400 == q // 400),
}
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="FlexAttention's kernels need CUDA")


def rows(seed, longest):
    """Stems that fork at any depth, beside strangers."""
    rng = random.Random(seed)
    found = [tokens(rng, rng.randint(longest // 2, longest)) for _ in range(2)]
    for _ in range(5):
        stem = rng.choice(found)
        stem = stem[: rng.randrange(len(stem))]
        found.append(stem + tokens(rng, rng.randint(2, longest + 2 - len(stem))))
    return found


def as_table(counts, indices):
    table = torch.zeros(indices.shape[-2:], dtype=torch.bool)
    for row, (count, listed) in enumerate(zip(counts[0, 0], indices[0, 0], strict=True)):
        table[row, listed[:count].long()] = True
    return table


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("seed", range(2))
def test_the_block_mask_allows_exactly_the_ancestors_that_the_rule_does(rule, seed):
    (tree,) = build_trees(rows(seed, 900), 10**6)
    layout, size = TreeLayout(tree, torch.device("cpu")), len(tree)
    nodes, at = torch.arange(size), layout.positions
    wanted = layout.sees(nodes, nodes) & RULES[rule](0, 0, at[:, None], at[None])
    earliest = flex.earliest_seen(RULES[rule], int(at.max()) + 1, at.device)
    mask = flex.block_mask(torch.tensor(tree.subtree_ends()), at, earliest[at])
    partly = as_table(mask.kv_num_blocks, mask.kv_indices)
    wholly = as_table(mask.full_kv_num_blocks, mask.full_kv_indices)
    cells = nodes[:, None] // flex.BLOCK, nodes[None] // flex.BLOCK
    found = wholly[cells] | partly[cells] & mask.mask_mod(0, 0, nodes[:, None], nodes[None])
    assert torch.equal(found, wanted)
    assert wholly.any() and not (partly & wholly).any()
    assert (partly | wholly).float().mean() < 0.35


def test_a_rule_with_gaps_is_left_to_the_blocks():
    assert flex.earliest_seen(lambda b, h, q, k: (q - k) % 2 == 0, 9, torch.device("cpu")) is None


def examples(seed):
    return [Example(row, range(len(row) // 2, len(row))) for row in rows(seed, 400)]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt_oss", "llama4_text"])
def test_scores_and_samples_equal_the_blocks(load, architecture, monkeypatch):
    policy, _ = load(architecture, token_budget=4096)
    prompts, sampling = [each.tokens for each in examples(0)], Sampling(4)
    wanted, said = policy.logprobs(examples(0)), policy.sample(prompts, sampling)
    policy.path.flex = True
    monkeypatch.delattr(TreeLayout, "_make_biases")
    for ours, theirs in zip(policy.logprobs(examples(0)), wanted, strict=True):
        assert ours == pytest.approx(theirs, abs=2e-4)
    assert [each.tokens for each in policy.sample(prompts, sampling)] == [it.tokens for it in said]


@cuda
@pytest.mark.parametrize(
    ("architecture", "lora"),
    [("llama", True), ("granite", False), ("mistral", True), ("gemma2", True), ("gpt_oss", False)],
)
def test_gradients_equal_the_ordinary_ones(load, architecture, lora, monkeypatch):
    policy, reference = load(architecture, lora, token_budget=700)
    policy.path.flex = True
    monkeypatch.delattr(TreeLayout, "_make_biases")
    batch = [*examples(1), *examples(2), Example.of((20,) * 3, (9,))]
    expected = -torch.cat([logprobs(reference, example) for example in batch]).mean()
    expected.backward()
    assert losses.sft(policy, batch)["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(policy, reference)


def test_flex_is_refused_where_it_cannot_train(tiny_model):
    spec = ModelSpec(tiny_model(), device="cpu")
    assert Policy(spec, (), 512, attention=None).describe()["flex_from"] is None
    with pytest.raises(InputError, match="trains only on CUDA, and the device is cpu"):
        Policy(spec, (), 512, attention="flex")


@cuda
@pytest.mark.parametrize(("asked", "depth"), [(None, None), ("flex", 0), ("blocks", None)])
def test_on_cuda_flex_is_taken_when_asked_for(load, asked, depth):
    assert load(attention=asked)[0].describe()["flex_from"] == depth
