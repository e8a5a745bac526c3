"""Faster forwards for linear and LoRA layers. The weights, and what is saved, are untouched."""

from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from torch.nn.functional import linear, pad

THIN_ROWS = range(5, 49)
"""For this many rows, MKL computes W·xᵀ up to three times as fast as x·Wᵀ."""
THIN_MULTIPLE = 16
"""And it is fastest when the rows fill whole vector registers."""


def speed_up(model: Any) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and _uses_mkl(module.weight):
            module.forward = _Forward(module.weight, module.bias, True, None).run  # type: ignore[assignment]
        elif type(module) is LoraLinear and _is_ordinary(module):
            (name,) = module.scaling
            base, dropout = module.base_layer, module.lora_dropout[name]
            adapter = _Adapter(
                module.lora_A[name].weight,
                module.lora_B[name].weight,
                module.scaling[name],
                dropout if isinstance(dropout, nn.Dropout) else None,
            )
            module.forward = _Forward(base.weight, base.bias, _uses_mkl(base.weight), adapter).run


def _uses_mkl(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkl.is_available()


def _is_ordinary(layer: Any) -> bool:
    """One adapter on a plain layer, with no variant such as DoRA and no bias of its own."""
    plain = type(layer.base_layer) is nn.Linear and len(layer.lora_A) == 1
    return plain and not layer.lora_variant and not any(layer.lora_bias.values())


@dataclass(frozen=True, slots=True)
class _Adapter:
    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank]
    scale: float
    dropout: nn.Dropout | None


@dataclass(frozen=True, slots=True)
class _Forward:
    """PEFT's sum, with the adapter's product, scaling and addition as one operation, in place."""

    weight: Tensor
    bias: Tensor | None
    uses_mkl: bool
    adapter: _Adapter | None

    def run(self, x: Tensor) -> Tensor:
        """Not `__call__`: torch.compile would compile each layer apart, and give up after eight."""
        flat = x.reshape(-1, x.shape[-1])
        thin = self.uses_mkl and not torch.is_grad_enabled() and flat.shape[0] in THIN_ROWS
        out = self._thin(flat) if thin else self._wide(flat)
        return out.view(*x.shape[:-1], out.shape[-1])

    def _wide(self, x: Tensor) -> Tensor:
        out = linear(x, self.weight, self.bias)
        if adapter := self.adapter:
            dropped = adapter.dropout(x) if adapter.dropout else x
            narrow = linear(dropped, adapter.down.to(out.dtype))
            out.addmm_(narrow, adapter.up.to(out.dtype).T, alpha=adapter.scale)
        return out

    def _thin(self, x: Tensor) -> Tensor:
        rows = x.shape[0]
        spare = -rows % THIN_MULTIPLE
        columns = (pad(x, (0, 0, 0, spare)) if spare else x).T
        out = torch.mm(self.weight, columns)
        if adapter := self.adapter:
            out.addmm_(adapter.up, torch.mm(adapter.down, columns), alpha=adapter.scale)
        # With a third dimension, torch doesn't take its single-threaded path for transposes.
        out = out.T[None, :rows].contiguous()
        return out if self.bias is None else out.add_(self.bias)
