"""Faster forwards for linear and LoRA layers. The weights, and what is saved, are untouched."""

from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from torch.nn.functional import linear

THIN_ROWS = range(4, 97)
"""For this many rows, MKL computes W·xᵀ up to three times as fast as x·Wᵀ."""


def speed_up(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and _uses_mkl(module.weight):
            module.forward = partial(_linear, module)  # type: ignore[method-assign]
        elif type(module) is LoraLinear and _is_ordinary(module):
            module.forward = partial(_lora, module)


def _uses_mkl(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkl.is_available()


def _is_ordinary(layer: Any) -> bool:
    """One adapter, with no variant such as DoRA and no bias of its own."""
    return len(layer.lora_A) == 1 and not layer.lora_variant and not any(layer.lora_bias.values())


def _linear(layer: nn.Linear, x: Tensor) -> Tensor:
    rows = x.numel() // x.shape[-1]
    if rows not in THIN_ROWS or torch.is_grad_enabled():
        return linear(x, layer.weight, layer.bias)
    out = torch.mm(layer.weight, x.reshape(rows, -1).T).T.contiguous()
    if layer.bias is not None:
        out += layer.bias
    return out.view(*x.shape[:-1], -1)


def _lora(layer: Any, x: Tensor) -> Tensor:
    """PEFT's sum, with the product, the scaling and the addition as one operation, in place."""
    (name,) = layer.scaling
    flat = x.reshape(-1, x.shape[-1])
    out: Tensor = layer.base_layer(flat)
    down, up = (part[name].weight.to(out.dtype) for part in (layer.lora_A, layer.lora_B))
    narrow = linear(layer.lora_dropout[name](flat), down)
    out.addmm_(narrow, up.T, alpha=layer.scaling[name])
    return out.view(*x.shape[:-1], out.shape[-1])
