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

from carl.engine.policy import Policy, out_of_memory_explained
from carl_core.errors import CarlError
from carl_core.files import atomic_path


class Learner:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._weights = policy.trainable
        self._snapshots: dict[str, dict[str, Tensor]] = {}
        self._optimiser = torch.optim.AdamW(
            [
                {"params": [w for w in self._weights.values() if w.ndim > 1]},
                {"params": [w for w in self._weights.values() if w.ndim <= 1]},
            ],
            weight_decay=0,
            fused=True,
        )

    def begin_stage(self) -> None:
        """One objective's momentum would mislead the next."""
        self._optimiser.state.clear()
        self._snapshots.clear()

    @contextmanager
    def dropout(self, seed: int) -> Iterator[None]:
        """Turn on LoRA's dropout. The base model's own always stays off."""
        modules = self._policy.model.named_modules()
        layers = [module for name, module in modules if name.endswith("lora_dropout")]
        torch.manual_seed(seed)
        for layer in layers:
            layer.train()
        try:
            yield
        finally:
            for layer in layers:
                layer.eval()

    def step(
        self, learning_rate: float, max_grad_norm: float | None, weight_decay: float
    ) -> dict[str, Any]:
        """Apply and clear the gradient. Returns its norms before clipping."""
        gradients = []
        for weight in self._weights.values():
            # So that a skipped backward pass gives the same update as one that adds only zeros.
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            gradients.append(weight.grad)
        norms = torch.stack([gradient.norm() for gradient in gradients])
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

    def snapshot(self, name: str) -> None:
        self._snapshots[name] = {
            key: weight.detach().to("cpu", copy=True) for key, weight in self._weights.items()
        }

    @torch.no_grad()
    def restore(self, name: str) -> None:
        for key, weight in self._weights.items():
            weight.copy_(self._snapshots[name][key])

    @contextmanager
    def using(self, name: str) -> Iterator[None]:
        """Compute with a snapshot's weights for a while."""
        current = {key: weight.data for key, weight in self._weights.items()}
        try:
            for key, weight in self._weights.items():
                weight.data = self._snapshots[name][key].to(weight.device)
            yield
        finally:
            for key, weight in self._weights.items():
                weight.data = current[key]

    def save(self, path: Path, progress: dict[str, Any]) -> None:
        """One file, so that the weights and the caller's `progress` can never be out of step."""
        tensors = {f"weights/{key}": weight.data for key, weight in self._weights.items()}
        for key, weight in self._weights.items():
            for part, value in self._optimiser.state.get(weight, {}).items():
                tensors[f"optimiser.{part}/{key}"] = value
        for name, snapshot in self._snapshots.items():
            tensors |= {f"snapshot.{name}/{key}": value for key, value in snapshot.items()}
        with atomic_path(path) as scratch:
            contiguous = {key: value.contiguous() for key, value in tensors.items()}
            save_file(contiguous, scratch, metadata={"progress": json.dumps(progress)})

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

    def _take(self, stored: str, value: Tensor) -> None:
        group, _, key = stored.partition("/")
        kind, _, name = group.partition(".")
        weight = self._weights[key]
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
