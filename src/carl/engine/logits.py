"""From hidden states to their targets' log-probabilities, and back, a chunk of logits at a time."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from carl.engine.elementwise import chosen_logprobs
from carl.engine.head import Head
from carl.engine.paths import Piece

CPU_CHUNK_LOGITS = 7 << 20
ACCELERATOR_CHUNK_LOGITS = 1 << 26

TokenLoss = Callable[[Tensor, Tensor], Tensor]
"""From some targets' log-probabilities and their numbers in the batch, their part of the loss."""


@dataclass(frozen=True)
class Logits:
    head: Head
    temperature: float
    most_rows: int | None

    def score(self, piece: Piece, into: Tensor) -> None:
        """Each target's log-probability goes to its number."""
        for rows, targets in self._chunks(piece):
            into[targets[2]] = self._logprobs(piece.hidden[rows], targets)

    def pass_back(
        self, piece: Piece, loss: TokenLoss, backward: Callable[[Tensor], None], total: Tensor
    ) -> Tensor:
        """The loss's gradient at the hidden states. Its value is added to `total`."""
        gradient = torch.empty_like(piece.hidden)
        for rows, targets in self._chunks(piece):
            hidden = piece.hidden[rows].detach().requires_grad_()
            part = loss(self._logprobs(hidden, targets), targets[2])
            backward(part)
            assert hidden.grad is not None
            gradient[rows] = hidden.grad
            total += part.detach()
        return gradient

    def _chunks(self, piece: Piece) -> Iterator[tuple[slice, Tensor]]:
        """Rows of the piece, and their targets as [3, targets]: row in the chunk, token, number."""
        room = CPU_CHUNK_LOGITS if piece.hidden.is_cpu else ACCELERATOR_CHUNK_LOGITS
        size = max(1, min(room // self.head.vocabulary, self.most_rows or room))
        table = torch.tensor(piece.targets, device=piece.hidden.device)
        for start in range(0, len(piece.hidden), size):
            first, end = (bisect_left(piece.targets, (row,)) for row in (start, start + size))
            targets = table[first:end].T.clone()
            targets[0] -= start
            yield slice(start, start + size), targets

    def _logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        logits = self.head.logits(hidden)
        if self.temperature != 1:
            logits = logits / self.temperature
        return chosen_logprobs(logits, targets[0], targets[1])
