"""Whether a model can take the tree path. It is tried, not looked up in a list."""

from typing import Any

import torch
from torch import Tensor

from carl.engine.attention import IMPLEMENTATION
from carl.engine.head import Head
from carl.engine.paths import PlainPath, TreePath
from carl.engine.sampler import Sampler
from carl.engine.types import Example, Sampling

# Two branches from one stem, and in the tree the first lies between the stem and the second.
_STEM, _FIRST, _SECOND = (5, 6, 7), (8, 9, 10, 11, 12, 13), (14, 15, 16)
_EXAMPLES = [Example.of(_STEM, _FIRST), Example.of(_STEM, _SECOND)]
_BUDGET = 64


def choose_path(
    model: Any, head: Head, token_budget: int, *, exact: bool
) -> tuple[TreePath | PlainPath, str | None]:
    """The tree path if it agrees with the plain one; else the plain path, and why."""
    plain = PlainPath(model, head, token_budget)
    if not head.separable:
        return plain, "its logits can't be computed apart from the rest of the model"
    with torch.no_grad():
        expected = torch.cat([piece.hidden for piece in plain.forward(_EXAMPLES)])
    own_attention = model.config._attn_implementation
    try:
        model.set_attn_implementation(IMPLEMENTATION)
        obstacle = _obstacle(TreePath(model, head, _BUDGET), expected, 1e-3 if exact else 0.1)
    except Exception as error:  # noqa: BLE001 - any model's code may object; the run says how
        obstacle = f"it failed on a trial tree ({type(error).__name__}: {error})"
    if obstacle:
        model.set_attn_implementation(own_attention)
        return plain, obstacle
    return TreePath(model, head, token_budget), None


def _obstacle(tree: TreePath, expected: Tensor, tolerance: float) -> str | None:
    hidden, leaks = _trial(tree)
    if leaks:
        return "it has layers that mix tokens outside attention (recurrent or convolutional ones)"
    errors = (hidden - expected).float().norm(dim=-1) / expected.float().norm(dim=-1)
    # In half precision a mixture of experts may route one token differently by rounding alone.
    if not errors.topk(2).values[-1] <= tolerance:
        return "it gives other results for a tree than for separate rows"
    with torch.no_grad():
        tree.sample(Sampler([_STEM, _FIRST], Sampling(2), (), _BUDGET), lambda: None)
    return None


def _trial(tree: TreePath) -> tuple[Tensor, bool]:
    """Each target's hidden state, and whether one branch reaches the other.

    The gradient across branches must be exactly zero, which holds in any precision.
    """
    embedded: list[Tensor] = []

    def track(_: object, __: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with tree.model.get_input_embeddings().register_forward_hook(track), torch.enable_grad():
        (piece,) = tree.forward(_EXAMPLES)
        (gradient,) = torch.autograd.grad(piece.hidden[-1, ::2].sum(), embedded[0])
    first_branch = gradient[0, len(_STEM) : len(_STEM) + len(_FIRST) - 1]
    rows = [row for row, _, _ in sorted(piece.targets, key=lambda target: target[2])]
    return piece.hidden.detach()[rows], bool(first_branch.any())
