"""The optimiser, copies of the weights, and checkpoints that hold both."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from carl.engine import sharding
from carl.engine.hardware import out_of_memory_explained
from carl.engine.policy import Policy
from carl.engine.team import everywhere
from carl_core.errors import CarlError
from carl_core.files import atomic_path


class Learner:
    def __init__(self, policy: Policy) -> None:
        self._policy, self.team = policy, policy.team
        # Under FSDP, all that is kept here is this process's slices.
        self._weights = {key: sharding.own_slice(it) for key, it in policy.trainable.items()}
        self._split = [key for key, it in policy.trainable.items() if sharding.is_split(it)]
        self._set_aside: dict[str, Tensor] = {}
        self._snapshots: dict[str, dict[str, Tensor]] = {}
        modules = policy.model.named_modules()
        self._dropouts = [module for name, module in modules if name.endswith("lora_dropout")]
        self._optimiser = torch.optim.AdamW(
            [
                {"params": [w for w in self._weights.values() if w.ndim > 1]},
                {"params": [w for w in self._weights.values() if w.ndim <= 1]},
            ],
            weight_decay=0,
            fused=True,
        )

    @everywhere
    def begin_stage(self) -> None:
        """One objective's momentum would mislead the next."""
        self._optimiser.state.clear()
        self._snapshots.clear()

    @contextmanager
    def dropout(self, seed: int) -> Iterator[None]:
        """Turn on LoRA's dropout. The base model's own always stays off."""
        self._set_dropout(seed)
        try:
            yield
        finally:
            self._set_dropout(None)

    @everywhere
    def _set_dropout(self, seed: int | None) -> None:
        if seed is not None:
            torch.manual_seed(seed + self.team.rank)
        for layer in self._dropouts:
            layer.train(seed is not None)

    @everywhere
    def step(
        self, learning_rate: float, max_grad_norm: float | None, weight_decay: float
    ) -> dict[str, Any]:
        """Apply and clear the gradient. Returns its norms before clipping."""
        self._before_change()
        norms = self._gather_gradients()
        total = norms.norm()
        if not total.isfinite():
            raise CarlError(
                "carl.train.diverged",
                "The gradient is NaN or infinite.",
                "Lower training.learning_rate, or set model.dtype to float32.",
            )
        if max_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(self._weights.values(), max_grad_norm, total)
        for group in self._optimiser.param_groups:
            group["lr"] = learning_rate
        # Matrices decay; biases and norms' scales don't.
        self._optimiser.param_groups[0]["weight_decay"] = weight_decay
        with out_of_memory_explained(self._policy.device):
            self._optimiser.step()
        self._optimiser.zero_grad()
        by_weight = dict(zip(self._weights, norms.tolist(), strict=True))
        return {"grad_norm": total.item(), **_by_module(by_weight)}

    def _before_change(self) -> None:
        self._policy.path.kept, self._policy.is_its_reference = None, False

    def _gather_gradients(self) -> Tensor:
        """Put the whole step's gradient on each weight, and return their norms."""
        gradients = {}
        for key, weight in self._weights.items():
            if (source := self._policy.trainable[key]) is not weight and source.grad is not None:
                weight.grad, source.grad = sharding.own_slice(source.grad), None
            # So that a skipped backward pass gives the same update as one that adds only zeros.
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            gradients[key] = weight.grad
        split = set(self._split)
        self.team.add_up([gradient for key, gradient in gradients.items() if key not in split])
        norms = torch.stack(torch._foreach_norm([*gradients.values()]))
        if split:
            is_split = torch.tensor([key in split for key in gradients], device=norms.device)
            self.team.add_up([squares := norms.square()])
            norms = torch.where(is_split, squares.sqrt(), norms)
        return norms

    @everywhere
    def snapshot(self, name: str) -> None:
        self._snapshots[name] = {
            key: weight.detach().to("cpu", copy=True) for key, weight in self._weights.items()
        }

    @everywhere
    @torch.no_grad()
    def restore(self, name: str) -> None:
        self._before_change()
        for key, weight in self._weights.items():
            weight.copy_(self._snapshots[name][key])

    @contextmanager
    def using(self, name: str) -> Iterator[None]:
        """Compute with a snapshot's weights for a while."""
        self._put_in(name)
        try:
            yield
        finally:
            try:
                self._put_back()
            finally:
                # With the team broken, a checkpoint may still be made of this process's weights.
                self._take_back()

    @everywhere
    def _put_in(self, name: str) -> None:
        self._set_aside = self._exchange(self._snapshots[name])
        same = all(torch.equal(it, self._weights[key]) for key, it in self._set_aside.items())
        self._policy.is_its_reference = not self.team.most(int(not same))

    @everywhere
    def _put_back(self) -> None:
        self._take_back()

    def _take_back(self) -> None:
        if self._set_aside:
            self._exchange(self._set_aside)
            self._set_aside = {}

    def _exchange(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        before, split = {}, set(self._split)
        for key, weight in self._weights.items():
            if key in split:
                # FSDP reads the memory that it was given, so that must be written to.
                before[key] = weight.clone()
                weight.copy_(values[key])
            else:
                before[key], weight.data = weight.data, values[key].to(weight.device)
        return before

    def save(self, path: Path, progress: dict[str, Any]) -> None:
        """One file, so that the weights and the caller's `progress` can never be out of step.

        It is the same for any number of processes.
        """
        tensors = self._joined() if self._split else self._own_state()
        with atomic_path(path) as scratch:
            contiguous = {key: value.contiguous() for key, value in tensors.items()}
            save_file(contiguous, scratch, metadata={"progress": json.dumps(progress)})

    def _own_state(self) -> dict[str, Tensor]:
        tensors = {f"weights/{key}": weight.data for key, weight in self._weights.items()}
        for key, weight in self._weights.items():
            for part, value in self._optimiser.state.get(weight, {}).items():
                tensors[f"optimiser.{part}/{key}"] = value
        for name, snapshot in self._snapshots.items():
            tensors |= {f"snapshot.{name}/{key}": value for key, value in snapshot.items()}
        return tensors

    @everywhere
    def _joined(self) -> dict[str, Tensor]:
        tensors = {}
        for stored, part in sorted(self._own_state().items()):
            whole = sharding.joined(part, self._policy.trainable[stored.partition("/")[2]])
            if not self.team.rank:
                tensors[stored] = whole.cpu()
        return tensors

    def load(self, path: Path) -> dict[str, Any]:
        """Return to a checkpoint, and give back the `progress` that was saved with it."""
        try:
            with safe_open(path, "pt") as file:
                for stored in file.offset_keys():
                    self._take(stored, file.get_tensor(stored))
                progress: dict[str, Any] = json.loads(file.metadata()["progress"])
        except (SafetensorError, KeyError, RuntimeError) as error:
            raise CarlError(
                "carl.run.unreadable",
                f"Can't use the checkpoint {path}: {error}",
                "Delete it and resume, and the run starts again from its first step.",
            ) from error
        return progress

    @everywhere
    def _take(self, stored: str, value: Tensor) -> None:
        self._before_change()
        group, _, key = stored.partition("/")
        kind, _, name = group.partition(".")
        weight, value = self._weights[key], sharding.sliced(value, self._policy.trainable[key])
        if kind == "weights":
            weight.data.copy_(value)
        elif kind == "optimiser":
            self._optimiser.state[weight][name] = value.to(weight.device, copy=True)
        else:
            self._snapshots.setdefault(name, {})[key] = value.clone()


def _by_module(norms: dict[str, float]) -> dict[str, dict[str, float]]:
    """Norms for each kind of module across the layers, and for each layer across its modules."""
    modules, layers = defaultdict(list), defaultdict(list)
    for key, norm in norms.items():
        module = re.sub(r"\.(lora_.*|weight|bias)$", "", key)
        if inside := re.fullmatch(r".*?\.(\d+)\.(.+)", module):
            layers[inside[1]].append(norm)
        modules[inside[2] if inside else module].append(norm)
    return {
        "modules": {name: math.hypot(*values) for name, values in modules.items()},
        "layers": {name: math.hypot(*values) for name, values in layers.items()},
    }
