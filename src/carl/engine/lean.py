"""The commonest decoder layer, written in fewer operations, for float32 on a CPU.

Streaming the weights empties the processor's caches at every layer, so each small operation of a
sampling step is slow, and together they cost as much as its matrix products.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from carl.engine.attention import Layer, MaskRule, current_layout
from carl.engine.elementwise import gated, normalise, rotate
from carl.engine.linear import Pass, Projection, current_pass

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3", "Granite", "GraniteMoeHybrid")
"""A list, and not only a trial: others look the same, and differ only far into a long row."""


def make_lean(model: Any) -> bool:
    """After `speed_up`. Whether any layer can now be lean, in a pass that asks for it."""
    names = {f"{family}DecoderLayer" for family in FAMILIES}
    layers = [it for it in model.modules() if type(it).__name__ in names and _fits(it)]
    for layer in layers:
        layer.forward = _LeanLayer(layer).run
    return bool(layers)


def _mlp(layer: Any) -> tuple[Any, list[nn.Module]]:
    """Its activation, and its linear layers in order. Granite 4 has gate and up as one."""
    if mlp := getattr(layer, "shared_mlp", None):
        return mlp.activation, [mlp.input_linear, mlp.output_linear]
    return layer.mlp.act_fn, [layer.mlp.gate_proj, layer.mlp.up_proj, layer.mlp.down_proj]


def _projections(layer: Any) -> list[Any]:
    modules = [getattr(layer.self_attn, f"{name}_proj") for name in "qkvo"] + _mlp(layer)[1]
    return [getattr(module.forward, "__self__", None) for module in modules]


def _fits(layer: Any) -> bool:
    if layer.self_attn is None or getattr(layer, "has_experts", False):
        return False
    # PEFT may have wrapped a norm, and quantized layers are no `Projection`.
    norms = [it for name, it in layer.named_modules() if name.endswith("norm")]
    return (
        isinstance(_mlp(layer)[0], SiLUActivation | nn.SiLU)
        and all(type(norm).__name__.endswith("RMSNorm") for norm in norms)
        and all(isinstance(it, Projection) for it in _projections(layer))
    )


class _LeanLayer:
    def __init__(self, layer: Any) -> None:
        attention = layer.self_attn
        self._own: Callable[..., Tensor] = layer.forward
        self._q, self._k, self._v, self._o, *self._widening, self._down = _projections(layer)
        self._norms = _norm(layer.input_layernorm), _norm(layer.post_attention_layernorm)
        self._head_norms = [_norm(getattr(attention, f"{name}_norm", None)) for name in "qk"]
        self._width, self._scale = attention.head_dim, attention.scaling
        self._rotates = getattr(attention, "use_rope", True)
        self._multiplier = getattr(layer, "residual_multiplier", 1)

    def run(self, hidden: Tensor, /, *given: Any, **named: Any) -> Tensor:
        current = current_pass()
        if not current.lean:
            return self._own(hidden, *given, **named)
        x = current.laid_out(hidden[0])
        mixed = self._attend(
            _normed(x, self._norms[0]),
            named["attention_mask"],
            named["position_embeddings"],
            current,
        )
        x = torch.add(x, self._o.product(mixed, current), alpha=self._multiplier)
        normed = _normed(x, self._norms[1])
        wide = [layer.product(normed, current) for layer in self._widening]
        gate, up = wide if len(wide) == 2 else wide[0].chunk(2, -1)
        out = self._down.product(gated(gate, up), current)
        return torch.add(x, out, alpha=self._multiplier)[None]

    def _attend(
        self, x: Tensor, rule: MaskRule, angles: tuple[Tensor, Tensor] | None, current: Pass
    ) -> Tensor:
        shape = (1, x.shape[0], -1, self._width)
        parts = []
        for layer, norm in zip((self._q, self._k), self._head_norms, strict=True):
            part = layer.product(x, current)
            if norm:
                part = _normed(part.reshape(-1, self._width), norm)
            if angles and self._rotates:
                halves = part.view(x.shape[0], -1, 2, self._width // 2)
                part = rotate(halves, *self._tables(angles, current))
            parts.append(part)
        parts.append(self._v.product(x, current))
        query, key, value = (part.reshape(shape).transpose(1, 2) for part in parts)
        layer = Layer(rule, self._scale, None, None)
        return current_layout().attend(query, key, value, layer).view(x.shape[0], -1)

    def _tables(self, angles: tuple[Tensor, Tensor], current: Pass) -> list[Tensor]:
        """Every layer of a pass has the same. A table's two halves are equal."""
        if not current.tables:
            halves = (table[0, :, : self._width // 2] for table in angles)
            current.tables.extend(current.laid_out(half).unsqueeze(1) for half in halves)
        return current.tables


def _norm(module: Any) -> tuple[Tensor, float] | None:
    return None if module is None else (module.weight, module.variance_epsilon)


def _normed(x: Tensor, norm: tuple[Tensor, float] | None) -> Tensor:
    return normalise(x, *norm) if norm else x
