"""Each adapter has layers of its own, around the base's very tensors.

Nothing is ever switched on or off, so no request can be given another's adapter, and whatever PEFT
can load is served as it is elsewhere.
"""

import copy
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from carl.engine import hardware
from carl.engine.adapters import load_adapter
from carl.engine.attention import IMPLEMENTATION
from carl.engine.head import Head
from carl.engine.lean import make_lean
from carl.engine.linear import speed_up
from carl.engine.loading import load_model
from carl.engine.paths import PlainPath, TreePath
from carl.engine.probe import Probe
from carl.engine.reading import reading
from carl.engine.sampler import Sampler
from carl.engine.serving.turns import Turns
from carl.engine.types import ModelSpec, Poll
from carl.runtime.models import ModelSource

WEIGHTS = "adapter_model.safetensors"
LONG_PROMPT = 512
"""Tokens. Reading more would keep the other requests waiting, so it hands on between layers."""
ONE_THREAD = ("mps",)
"""Devices on which torch can't be used by two threads at once."""
Hold = AbstractContextManager[None]


class Variant:
    def __init__(self, path: TreePath | PlainPath, own: list[Tensor], touching: Hold) -> None:
        self.path, self._own, self._touching = path, own, touching
        self.bytes = sum(each.nbytes for each in own)

    def move(self, device: torch.device | str) -> None:
        """All or nothing. Never while it is in use."""
        with self._touching, hardware.out_of_memory_explained(torch.device(device)):
            moved = [each.data.to(device) for each in self._own]
        for tensor, data in zip(self._own, moved, strict=True):
            tensor.data = data

    def free(self) -> None:
        """Its layers hold cycles, which would keep the memory until the next collection."""
        for tensor in self._own:
            tensor.data = tensor.new_empty(0)


class Base:
    def __init__(self, source: ModelSource, device: str) -> None:
        self.device = hardware.pick_device(device)
        self.dtype = hardware.pick_dtype(source.dtype, self.device)
        self._name, self._turns = source.base, Turns()
        self._touching: Hold = self._turns if self.device.type in ONE_THREAD else nullcontext()
        spec = ModelSpec(source.base, source.revision, quantize=source.quantize, trainable=False)
        hardware.keep_freed_memory()
        with hardware.out_of_memory_explained(self.device):
            # It is never run, since a copy made in the middle of a pass would have its hooks.
            self._pattern, _ = load_model(spec, self.device, self.dtype)
            model = _twin(self._pattern)
            probe = Probe(model, Head(model), exact=self.dtype == torch.float32)
            path, _ = probe.choose_path(LONG_PROMPT, plain=False)
            probe.speed_up(path)
        self.plain = Variant(path, [], self._touching)
        self._path = copy.copy(path)

    def computes_in(self, dtype: str) -> bool:
        return hardware.pick_dtype(dtype, self.device) == self.dtype

    def release_memory(self) -> None:
        hardware.release_memory()

    def adapted(self, folder: Path) -> Variant:
        """On the device."""
        with hardware.out_of_memory_explained(self.device):
            with self._touching:
                model = _twin(self._pattern, apart=_overwritten(folder))
                load_adapter(model, str(folder), self._name)
            model.requires_grad_(False).eval()
            path = copy.copy(self._path)
            with self._turns:
                path.model, path.head = model, Head(model)
        if isinstance(path, TreePath):
            _attend_as_trees(model)
        speed_up(model)
        path.lean = path.lean and make_lean(model)
        shared = {each.data_ptr() for each in _tensors(self._pattern)}
        own = [each for each in _tensors(model) if each.data_ptr() not in shared]
        return Variant(path, own, self._touching)

    def sample(self, variant: Variant, sampler: Sampler, token_budget: int, poll: Poll) -> None:
        """`poll` is called after each token, and within a long prompt."""

        def pause(*_: object) -> None:
            poll()
            self._turns.offer()

        with self._turns, torch.no_grad(), hardware.out_of_memory_explained(self.device):
            poll()
            path = copy.copy(variant.path)
            if max(map(len, sampler.prompts)) > LONG_PROMPT:
                # A pass that is left half done must have its layers to itself.
                path = copy.deepcopy(path, _sharing(path.model))
                for module in path.model.modules():
                    if isinstance(module, GradientCheckpointingLayer):
                        module.register_forward_pre_hook(pause)
            path.token_budget = token_budget
            path.sample(sampler, pause)


def _attend_as_trees(model: Any) -> None:
    model.set_attn_implementation(IMPLEMENTATION)
    # A layer that PEFT has copied has a copy of the config too.
    kind = type(model.config.get_text_config())
    for module in model.modules():
        if type(getattr(module, "config", None)) is kind:
            module.config._attn_implementation = IMPLEMENTATION


def _tensors(model: Any) -> Iterator[Tensor]:
    return chain(model.parameters(), model.buffers())


def _sharing(model: Any) -> dict[int, Any]:
    """For `deepcopy`, which takes these as copied already."""
    packing = (getattr(each, "quant_state", None) for each in model.parameters())
    return {id(each): each for each in chain(_tensors(model), packing)}


def _twin(model: Any, apart: Collection[str] = ()) -> Any:
    """The same layers and tensors. Those named in `apart` are copies."""
    known = _sharing(model)
    for weight in model.parameters():
        if type(weight) is nn.Parameter:
            # PiSSA and its kind point a weight at other data as they load.
            known[id(weight)] = nn.Parameter(weight.data, requires_grad=False)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name in apart:
            known.pop(id(tensor), None)
    return copy.deepcopy(model, known)


def _overwritten(folder: Path) -> set[str]:
    """An adapter may bring biases or embeddings, which PEFT writes over the base's."""
    with reading(str(folder), "adapter"), safetensors.safe_open(folder / WEIGHTS, "pt") as file:
        names = file.keys()
    return {name.removeprefix("base_model.model.").replace(".base_layer", "") for name in names}
