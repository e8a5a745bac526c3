"""The cache behind sampling: prompts' keys are held once, and each live branch has its own."""

import torch
from torch import Tensor

from carl.engine.attention import Layer, MaskRule, TreeLayout


class DecodeLayout:
    """One new token for each branch. A branch is a distinct sequence that is still growing."""

    def __init__(self, prompts: TreeLayout, leaves: list[int], slots: int, steps: int) -> None:
        assert prompts.kept is not None
        self._shared = prompts.kept
        self._shared_positions = prompts.positions
        device = prompts.positions.device
        leaf_nodes = torch.tensor(leaves, device=device)
        self._sees = prompts.sees(leaf_nodes, torch.arange(len(prompts.positions), device=device))
        self._prompt_lengths = prompts.positions[leaf_nodes] + 1
        # For each layer, keys and values as [slots, kv heads, steps, width].
        self._own: list[list[Tensor]] = [
            [part.new_empty(slots, part.shape[0], steps, part.shape[2]) for part in pair]
            for pair in self._shared
        ]
        self._length = 0
        self._layer = 0
        self._biases: dict[MaskRule, Tensor] = {}

    def advance(self, parents: list[int]) -> Tensor:
        """Make branch i continue branch `parents[i]`, and return the new tokens' positions."""
        moved = [branch for branch, parent in enumerate(parents) if branch != parent]
        if moved and self._length:
            target = self._prompt_lengths.new_tensor(moved)
            source = self._prompt_lengths.new_tensor([parents[branch] for branch in moved])
            for pair in self._own:
                for cache in pair:
                    cache[target, :, : self._length] = cache[source, :, : self._length]
        self._sees, self._prompt_lengths = self._sees[parents], self._prompt_lengths[parents]
        self._length += 1
        self._layer = 0
        self._biases.clear()
        return self._prompt_lengths + self._length - 1

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        _, kv_heads, branches, width = key.shape
        shared_keys, shared_values = self._shared[self._layer]
        keys, values = (cache[:branches, :, : self._length] for cache in self._own[self._layer])
        self._layer += 1
        keys[:, :, -1], values[:, :, -1] = key[0].transpose(0, 1), value[0].transpose(0, 1)

        query = query[0].reshape(
            kv_heads, -1, branches, width
        )  # [kv heads, group, branches, width]
        on_shared = layer.scores(query.flatten(1, 2), shared_keys).unflatten(1, (-1, branches))
        on_own = layer.scores(query.permute(2, 0, 1, 3), keys).permute(1, 2, 0, 3)
        scores = torch.cat([on_shared, on_own], -1) + self._bias(layer.rule, query.dtype)
        to_shared, to_own = layer.weights(scores).split([on_shared.shape[-1], self._length], -1)

        mixed: Tensor = to_own.permute(2, 0, 1, 3) @ values  # [branches, kv heads, group, width]
        from_shared: Tensor = (to_shared.flatten(1, 2) @ shared_values).unflatten(1, (-1, branches))
        return (mixed + from_shared.permute(2, 0, 1, 3)).flatten(1, 2)[None].contiguous()

    def _bias(self, rule: MaskRule, dtype: torch.dtype) -> Tensor:
        if rule not in self._biases:
            steps = torch.arange(self._length, device=self._sees.device)
            own = self._prompt_lengths[:, None] + steps
            positions = torch.cat([self._shared_positions.expand(len(own), -1), own], 1)
            related = torch.cat([self._sees, torch.ones_like(own, dtype=torch.bool)], 1)
            self._biases[rule] = rule.bias(related, own[:, -1:], positions, dtype)
        return self._biases[rule]


def assign_slots(branches: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Order (parent slot, token) pairs so that most keep their parent's slot and need no copy."""
    staying = {parent: (parent, token) for parent, token in branches if parent < len(branches)}
    moving = (branch for branch in branches if staying.get(branch[0]) != branch)
    return [staying.get(slot) or next(moving) for slot in range(len(branches))]
