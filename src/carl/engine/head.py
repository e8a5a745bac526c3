"""The model split at its output layer, so that logits can be made in chunks, where needed."""

from typing import Any

import torch
from torch import Tensor

_TINY, _HUGE = 2.0**-10, 2.0**20


class Head:
    """Models scale or cap their logits in many ways, under many names. We measure what one does.

    If that isn't a scale and a soft cap, `separable` is false: the "hidden state" is then the
    model's own logits, which is correct and takes more memory.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._layer = model.get_output_embeddings()
        self.scale, self.cap = 1.0, None
        self.vocabulary = 0
        self.separable = self._measure()

    def hidden(self, **inputs: Any) -> Tensor:
        """Run the model on one row, as far as the output layer: [tokens, width]."""
        if not self.separable:
            logits: Tensor = self._model(**inputs, use_cache=False).logits
            return logits[0]
        seen: list[Tensor] = []

        def intercept(_: object, arguments: tuple[Tensor]) -> Tensor:
            seen.append(arguments[0])
            return arguments[0][..., :0, :]

        with self._layer.register_forward_pre_hook(intercept):
            self._model(**inputs, use_cache=False)
        return seen[0].flatten(0, -2)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocabulary], in float32."""
        return self._finish(self._layer(hidden).float()) if self.separable else hidden.float()

    def _finish(self, raw: Tensor) -> Tensor:
        if self.cap is not None:
            return torch.tanh(raw * (self.scale / self.cap)) * self.cap
        return raw if self.scale == 1 else raw * self.scale

    @torch.no_grad()
    def _measure(self) -> bool:
        """Put known values in place of the layer's output, and see what comes out of the model."""
        ramps: list[Tensor] = []

        def substitute(_: object, __: object, output: Tensor) -> Tensor:
            ramp = torch.linspace(-100, 100, output.shape[-1], device=output.device)
            ramp[0], ramp[1] = _TINY, _HUGE
            ramps.append(ramp)
            return ramp.expand(output.shape).clone()

        ids = torch.ones(1, 2, dtype=torch.long, device=self._model.device)
        watched = self._layer if self._layer is not None else torch.nn.Identity()
        with watched.register_forward_hook(substitute):
            logits = self._model(input_ids=ids, use_cache=False).logits[0, -1].float()
        self.vocabulary = len(logits)
        if len(ramps) != 1 or ramps[0].shape != logits.shape:
            return False
        self.scale = logits[0].item() / _TINY
        if logits[1].item() < 0.99 * self.scale * _HUGE:
            self.cap = logits[1].item()
        return torch.allclose(self._finish(ramps[0]), logits, rtol=1e-5, atol=1e-5)
