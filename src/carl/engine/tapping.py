"""Coherence, from forward passes that someone else's trainer makes."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from carl.engine.head import Head
from carl.engine.sampler import entropy
from carl_core import coherence

IGNORED = -100
CHUNK = 1 << 23
"""Logits that are held at a time."""


class Measured(NamedTuple):
    trace: coherence.Trace
    entropy: float
    tokens: int


class Tap:
    """A fault in measuring is told once and ends the measuring, never the training."""

    def __init__(self, model: Any, warn: Callable[[str], None]) -> None:
        self._model, self._warn = model, warn
        self._inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._hooks: list[Any] = []
        self._measured: list[Measured] = []
        self._most: int | None = None
        self._failed = self._told_of_labels = False
        # DataParallel runs each replica in a thread.
        self._seen = threading.local()
        with self._guarded():
            if not self._inner.can_generate():
                raise TypeError(f"{type(self._inner).__name__} doesn't predict next tokens")
            self._shift = int(not self._inner.config.is_encoder_decoder)
            with torch.random.fork_rng(devices=[]), _evaluating(self._inner):
                self._head = Head(self._inner) if self._shift else None

    def open(self, most: int | None) -> None:
        self.close()
        self._most = most
        if not self._failed:
            keep, take = map(torch.compiler.disable, (self._keep_hidden, self._take))
            self._hooks = [
                self._inner.base_model.register_forward_hook(keep),
                self._model.register_forward_hook(take, with_kwargs=True),
            ]

    def close(self) -> list[Measured]:
        while self._hooks:
            self._hooks.pop().remove()
        measured, self._measured, self._seen.hidden = self._measured, [], None
        return measured

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - it is shown, and hours of training go on
            self._failed = True
            self._warn(f"Training goes on without coherence. {type(error).__name__}: {error}")

    def _keep_hidden(self, module: Any, arguments: Any, output: Any) -> None:
        self._seen.hidden = getattr(output, "last_hidden_state", None)

    def _take(self, module: Any, arguments: Any, inputs: dict[str, Any], output: Any) -> None:
        hidden, self._seen.hidden = getattr(self._seen, "hidden", None), None
        # Sampling, and a reference model's pass, are made without gradients.
        if self._failed or not torch.is_grad_enabled():
            return
        with self._guarded(), torch.no_grad():
            if arguments:
                inputs = {"input_ids": arguments[0]} | inputs
            logits = output.get("logits") if isinstance(output, dict) else None
            if logits is None and (hidden is None or not self._head or not self._head.separable):
                raise TypeError("the forward pass gives neither logits nor hidden states")
            states: Any = hidden if logits is None else logits
            for row, positions, targets in self._sequences(inputs, states.shape[1]):
                if self._most is not None and len(self._measured) >= self._most:
                    break
                places = positions.to(states.device)
                self._measure(states[row], places, targets, are_logits=logits is not None)

    def _sequences(self, inputs: dict[str, Any], kept: int) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each one's row, the positions that predict its trained tokens, and those tokens."""
        targets = inputs.get("shift_labels")
        if targets is None:
            labels = inputs.get("labels")
            labels = self._unlabelled(inputs, kept) if labels is None else labels
            targets = torch.nn.functional.pad(
                labels[:, self._shift :], (0, self._shift), value=IGNORED
            )
        # `logits_to_keep` leaves only the last positions, and a soft prompt adds some in front.
        skipped, starts = targets.shape[1] - kept, inputs.get("position_ids")
        if starts is None or starts.shape != targets.shape:
            starts = torch.ones_like(targets)
        for row, wanted in enumerate(targets):
            at = (wanted != IGNORED).nonzero()[:, 0]
            at = at[at >= skipped]
            # In a packed row, each sequence counts its positions from 0.
            owners = (starts[row] == 0).cumsum(0)[at]
            for part in at.split(owners.unique_consecutive(return_counts=True)[1].tolist()):
                yield row, part - skipped, wanted[part]

    def _unlabelled(self, inputs: dict[str, Any], kept: int) -> Tensor:
        ids: Tensor = inputs["input_ids"]
        if not self._shift:
            raise TypeError("the trainer gives the model no labels")
        if kept >= ids.shape[1] and not self._told_of_labels:
            self._told_of_labels = True
            self._warn("The trainer gives the model no labels, so prompts are measured too.")
        if (mask := inputs.get("attention_mask")) is None or mask.shape != ids.shape:
            return ids
        # A token is predicted only if there is one before it.
        return ids.masked_fill((mask == 0) | (mask.roll(1, 1) == 0), IGNORED)

    def _measure(self, states: Tensor, at: Tensor, targets: Tensor, *, are_logits: bool) -> None:
        vocabulary = states.shape[-1] if are_logits or not self._head else self._head.vocabulary
        size = max(1, CHUNK // vocabulary)
        entropies: list[float] = []
        chosen: list[float] = []
        for places, tokens in zip(at.split(size), targets.split(size), strict=True):
            logits = states[places].float() if are_logits else self._logits(states[places])
            logprobs = logits.log_softmax(-1)
            probabilities = logprobs.exp()
            chosen += probabilities.gather(1, tokens.to(logits.device)[:, None])[:, 0].tolist()
            entropies += entropy(logprobs, probabilities).tolist()
        # A NaN has no phi, and the trainer's own loss will show it.
        if math.isfinite(total := sum(entropies)):
            trace = coherence.trace([coherence.phi_of(it, vocabulary) for it in entropies], chosen)
            self._measured.append(Measured(trace, total / len(chosen), len(chosen)))

    def _logits(self, hidden: Tensor) -> Tensor:
        """TRL never builds the logits, and its own entropy is taken after the temperature."""
        assert self._head
        layer = self._inner.get_output_embeddings()
        with _evaluating(layer):
            return self._head.logits(hidden.to(layer.weight))


@contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    """Dropout would draw random numbers, and so change the training."""
    modes = [(each, each.training) for each in module.modules()]
    for each, _ in modes:
        each.training = False
    try:
        yield
    finally:
        for each, mode in modes:
            each.training = mode
