"""The work between a layer's products, in few passes over memory and with little saved.

Tensors keep the layout that they come in, so a sampling step's can stay transposed.
"""

from functools import cache
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import silu


def normalise(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """RMSNorm of each row, in float32 on a CPU."""
    if torch.is_grad_enabled():
        return applied(_Normalise, x, gain, eps)
    return (x * _inverse_rms(x, eps)).mul_(gain)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions. `x` is [tokens, heads, 2, half], and the tables [tokens, 1, half]."""
    if torch.is_grad_enabled():
        return applied(_Rotate, x, cos, sin)
    return _turned(x, cos, sin, 1)


def gated(gate: Tensor, up: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        return applied(_Gated, gate, up)
    return silu(gate).mul_(up)


def chosen_logprobs(logits: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
    """`logits.log_softmax(-1)[rows, tokens]`, whose backward pass needs no more memory."""
    return applied(_Chosen, logits, rows, tokens)


def applied(function: Any, *inputs: Any) -> Tensor:
    """torch's `apply` has no types."""
    return cast(Tensor, function.apply(*inputs))


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    least, shares = _constants(eps, x.shape[-1])
    return torch.addmm(least, x * x, shares).rsqrt_()


@cache
def _constants(eps: float, width: int) -> tuple[Tensor, Tensor]:
    """Wrapping a Python number takes as long as a sampling step's arithmetic with it."""
    return torch.tensor([eps], device="cpu"), torch.full((width, 1), 1 / width, device="cpu")


def _turned(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    out = x * cos.unsqueeze(2)
    (first, second), (new_first, new_second) = x.unbind(2), out.unbind(2)
    new_first.addcmul_(second, sin, value=-direction)
    new_second.addcmul_(first, sin, value=direction)
    return out


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        inverse = _inverse_rms(x, eps)
        ctx.save_for_backward(x, gain, inverse)
        return (x * inverse).mul_(gain)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, inverse = ctx.saved_tensors
        both = slope * x
        gain_slope = (both * inverse).sum(0) if ctx.needs_input_grad[1] else None
        along = (both @ gain).unsqueeze(-1).mul_(inverse.square()).div_(-x.shape[-1])
        return torch.mul(slope, gain, out=both).addcmul_(x, along).mul_(inverse), gain_slope, None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turned(x, cos, sin, 1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _turned(slope, cos, sin, -1), None, None


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        gate_slope = torch.ops.aten.silu_backward(slope, gate).mul_(up)
        return gate_slope, silu(gate).mul_(slope)


class _Chosen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        ctx.logprobs = logits.log_softmax(-1)
        ctx.save_for_backward(rows, tokens)
        return ctx.logprobs[rows, tokens]  # type: ignore[no-any-return]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        rows, tokens = ctx.saved_tensors
        logprobs, ctx.logprobs = ctx.logprobs, None
        by_row = slope.new_zeros(len(logprobs)).index_put_((rows,), slope, accumulate=True)
        spread = logprobs.exp_().mul_(-by_row[:, None])
        return spread.index_put_((rows, tokens), slope, accumulate=True), None, None
