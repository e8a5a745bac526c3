"""A model that holds one long conversation, and computes each part of it once."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import transformers

from carl.engine import hardware
from carl.engine.chat import Chat, Message
from carl.engine.loading import load_model
from carl.engine.opening import resolved
from carl.engine.tree import shared_length
from carl.engine.types import ModelSpec, Tokens, Unrenderable
from carl.runtime.models import ModelSource
from carl_core.errors import CarlError, InputError

PREFILL_TOKENS = 256
"""At a time, so that a long prompt's attention fits in memory."""


class AgentChat(Chat):
    def asking(self, turns: Sequence[Message], tools: Any) -> Tokens:
        first, *rest = turns = [
            turn | {"content": self.inert(turn["content"])} for turn in map(dict, turns)
        ]
        try:
            try:
                return self.prompt(turns, tools)
            except Unrenderable:
                if first["role"] != "system":
                    raise
                # Some templates have no place for a system message.
                rest[0]["content"] = f"{first['content']}\n\n{rest[0]['content']}"
                return self.prompt(rest, tools)
        except Unrenderable as error:
            message = f"This model can't be given the conversation, which has {error}."
            hint = "Start a new session, or use another model."
            raise InputError("carl.llm.rejected", message, hint) from error

    def written_call(self, turns: Sequence[Message], tools: Any) -> str | None:
        """The last turn, as the template writes it. None if it leaves out tools or calls."""
        if not self.has_own_template:
            return None
        try:
            self.prompt(turns, tools)
            asked = len(self.prompt(turns[:-1], tools))
            return self.verbatim(self.turn(turns, tools).tokens[asked:-1])
        except Unrenderable:
            return None


class Speaker:
    def __init__(self, source: ModelSource, device: str) -> None:
        source = resolved(source)
        self.chat = AgentChat(source.base, source.revision, saved=source.adapter)
        self._device = hardware.pick_device(device)
        spec = ModelSpec(
            source.base,
            source.revision,
            start_adapter=source.adapter,
            quantize=source.quantize,
            trainable=False,
        )
        dtype = hardware.pick_dtype(source.dtype, self._device)
        self._model, _ = load_model(spec, self._device, dtype)
        self._cache: Any = None
        self._cached: Tokens = ()
        self._poll: Callable[[], None] = lambda: None
        for module in self._model.modules():
            if isinstance(module, transformers.modeling_layers.GradientCheckpointingLayer):
                module.register_forward_pre_hook(lambda module, inputs: self._poll())

    def keep_start_of(self, prompt: Tokens) -> int:
        """Forget all but what this prompt starts with. Returns how many tokens that is."""
        shared = min(shared_length(self._cached, prompt), len(prompt) - 1)
        if shared < len(self._cached):
            if shared and _can_rewind(self._cache):
                self._cache.crop(shared - len(self._cached))
            else:
                self._cache, shared = None, 0
        self._cached = prompt[:shared]
        return shared

    def continuation(self, prompt: Tokens, most: int, poll: Callable[[], None]) -> Iterator[int]:
        """Greedy, so that a call's JSON isn't left to chance. `poll` may raise to end it."""
        self._poll = poll
        for start in range(self.keep_start_of(prompt), len(prompt), PREFILL_TOKENS):
            token = self._feed(prompt[start : start + PREFILL_TOKENS])
        for _ in range(most - 1):
            yield token
            token = self._feed((token,))
        yield token

    def _feed(self, tokens: Tokens) -> int:
        self._poll()
        try:
            with torch.inference_mode():
                ids = torch.tensor([tokens], device=self._device)
                output = self._model(ids, cache=self._cache, use_cache=True, logits_to_keep=1)
        except BaseException as error:
            self._undo()
            if isinstance(error, torch.OutOfMemoryError):
                hint = "Use a smaller model, or a lower context_window."
                raise CarlError("carl.llm.out_of_memory", "The device is full.", hint) from error
            raise
        self._cache, self._cached = output.cache, self._cached + tokens
        return int(output.logits[0, -1].argmax())

    def _undo(self) -> None:
        """After a pass that stopped part of the way, the first layers hold more than the rest."""
        if not _can_rewind(self._cache):
            self._cache, self._cached = None, ()
            return
        for layer in self._cache.layers:
            if extra := layer.get_seq_length() - len(self._cached):
                layer.crop(-extra)


def _can_rewind(cache: Any) -> bool:
    """A sliding window or a recurrent state has forgotten its past."""
    layers = getattr(cache, "layers", None) or [None]
    return all(type(each) is transformers.cache_utils.DynamicLayer for each in layers)
