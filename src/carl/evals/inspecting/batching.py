"""Inspect asks for one reply at a time, from many samples at once. The engine wants a batch."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from carl.engine.types import Completion, Sampling, Tokens
from carl_core.errors import Interrupted

if TYPE_CHECKING:
    from carl.engine.chat import Chat
    from carl.engine.policy import Policy

SETTLE_SECONDS = 0.05
"""A batch starts once this long has passed with no new request."""


@dataclass(frozen=True)
class Wish:
    prompt: Tokens
    max_new_tokens: int
    temperature: float
    stream: int
    """Of random numbers. It is the wish's own, so the reply doesn't depend on its batch."""
    stops: Sequence[str] = ()


Waiting = tuple[Wish, "asyncio.Future[Completion]"]


class Batcher:
    def __init__(self, policy: "Policy", chat: "Chat", on_batch: Callable[[int], None]) -> None:
        self.policy, self.chat, self._on_batch = policy, chat, on_batch
        self.size = 64 if policy.device.type == "cpu" else 512
        self.connections = 2 * self.size
        """So that the next batch gathers while this one is drawn."""
        self.fault: Exception | None = None
        """The engine's own, such as running out of memory, which is no sample's doing."""
        self.closed = False
        self._waiting: list[Waiting] = []
        self._server: asyncio.Task[None] | None = None

    async def complete(self, wish: Wish) -> Completion:
        future: asyncio.Future[Completion] = asyncio.get_running_loop().create_future()
        self._waiting.append((wish, future))
        if self._server is None or self._server.done():
            self._server = asyncio.ensure_future(self._serve())
        return await future

    async def _serve(self) -> None:
        while self._waiting and not self.fault:
            seen = 0
            while seen < len(self._waiting) < self.size:
                seen = len(self._waiting)
                await asyncio.sleep(SETTLE_SECONDS)
            batch = self._take()
            try:
                self._on_batch(len(batch))
                # In a thread, so that tools go on running, and limits and Ctrl-C are noticed.
                completions = await asyncio.to_thread(self._sample, batch)
            except Interrupted:
                continue
            except Exception as error:  # noqa: BLE001 - the evaluation's poll raises it
                self.fault = error
                return
            for (_, future), completion in zip(batch, completions, strict=True):
                if not future.done():
                    future.set_result(completion)

    def _take(self) -> list[Waiting]:
        """The oldest request, and those that can be drawn with it."""
        first, batch, left = self._waiting[0][0], list[Waiting](), list[Waiting]()
        for wish, future in self._waiting:
            alike = (wish.max_new_tokens, wish.temperature) == (
                first.max_new_tokens,
                first.temperature,
            )
            (batch if alike and len(batch) < self.size else left).append((wish, future))
        self._waiting = left
        return batch

    def _sample(self, batch: Sequence[Waiting]) -> list[Completion]:
        wishes = [wish for wish, _ in batch]

        def watch(completions: list[Completion]) -> None:
            # A request is done early only if its sample was cancelled, or hit a time limit.
            if self.closed or all(future.done() for _, future in batch):
                raise Interrupted
            for (wish, future), completion in zip(batch, completions, strict=True):
                if completion.tokens and not completion.stopped:
                    completion.stopped = future.done() or self._says(completion, wish.stops)

        streams = [wish.stream for wish in wishes]
        sampling = Sampling(wishes[0].max_new_tokens, wishes[0].temperature, streams=streams)
        return self.policy.sample([wish.prompt for wish in wishes], sampling, watch)

    def _says(self, completion: Completion, stops: Sequence[str]) -> bool:
        if not stops:
            return False
        # A token holds at least a byte, so a stop that has just ended lies within these.
        tail = completion.tokens[-max(len(stop.encode()) for stop in stops) - 1 :]
        return any(stop in self.chat.verbatim(tail) for stop in stops)
