"""Several processes with one model between them.

The first one leads: it alone has the data, the rewards and the run's folder. It hands each of the
others a share of a batch, and they hold nothing but the model and its optimiser. A loss is divided
by the whole step's tokens before it is shared out, so the shares' gradients only have to be added.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from carl_core.errors import CarlError
from carl_core.redaction import excerpt

BUCKET = 1 << 25
"""Numbers that are added up in one message."""

Given = ParamSpec("Given")
Result = TypeVar("Result")


class Team:
    """As it is made here, it is one process alone, and every call is an ordinary one."""

    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        self.device: str | None = None
        self.splits_model = False
        self.busy = False
        """The others are at work on a call, which must not be abandoned halfway."""

    @property
    def leading(self) -> bool:
        return self.size > 1 and self.rank == 0 and not self.busy

    def build(self, make: Callable[..., Result]) -> Result:
        """Each process calls `make(team=...)`."""
        return make(team=self)

    def each(
        self, work: Callable[..., Result], target: object, shares: Sequence[tuple[Any, ...]]
    ) -> list[Result]:
        """Each process's `work(its own target, *its share)`."""
        return [work(target, *shares[0])]

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Make each the sum of all the processes'."""

    def most(self, value: int) -> int:
        """The highest that any process gives."""
        return value


def everywhere(
    method: Callable[Concatenate[Any, Given], Result],
) -> Callable[Concatenate[Any, Given], Result]:
    """For a method that every process must call. The caller gets its own process's result."""

    @wraps(method)
    def call(self: Any, /, *given: Given.args, **named: Given.kwargs) -> Result:
        team: Team = self.team
        if not team.leading:
            return method(self, *given, **named)
        return cast(Result, team.each(_own, self, [(call, given, named)] * team.size)[0])

    return call


def _own(target: Any, method: Callable[..., Any], given: Any, named: Any) -> Any:
    result = method(target, *given, **named)
    return None if target.team.rank else result


class Group(Team):
    def __init__(
        self,
        device: str,
        control: Any,
        last_words: Callable[[], CarlError | None] = lambda: None,
    ) -> None:
        """`control` is a gloo group, for calls and results. Tensors take the default group."""
        super().__init__()
        self.rank, self.size, self.device = dist.get_rank(), dist.get_world_size(), device
        self.control, self._last_words = control, last_words
        self._fault: BaseException | None = None

    def build(self, make: Callable[..., Result]) -> Result:
        with self._at_work():
            self._send([(make, self.splits_model)] * self.size)
            made = make(team=self)
            self._collect(None)
        return made

    def each(
        self, work: Callable[..., Result], target: object, shares: Sequence[tuple[Any, ...]]
    ) -> list[Result]:
        with self._at_work():
            kind = type(target).__name__
            self._send([None, *((work, kind, share) for share in shares[1:])])
            own = work(target, *shares[0])
            return [own, *self._collect(None)[1:]]

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        for bucket in _buckets(tensors):
            flat = torch.cat([each.flatten() for each in bucket])
            dist.all_reduce(flat)
            for each, total in zip(bucket, flat.split([it.numel() for it in bucket]), strict=True):
                each.copy_(total.view_as(each))

    def most(self, value: int) -> int:
        vote = torch.tensor([value])
        dist.all_reduce(vote, dist.ReduceOp.MAX, group=self.control)
        return int(vote)

    def compare(self, value: Any) -> list[Any]:
        found = [None] * self.size
        dist.all_gather_object(found, value, group=self.control)
        return found

    def follow(self, equip: Callable[[Any], Sequence[object]]) -> None:
        """Do as the leader says until it has finished. `equip` gives the objects that it calls."""
        self.busy = True
        if (first := self._send(None)) is None:
            return
        make, self.splits_model = first
        targets = {type(each).__name__: each for each in equip(make(team=self))}
        self._collect(None)
        while (call := self._send(None)) is not None:
            work, kind, share = call
            self._collect(work(targets[kind], *share))

    def dismiss(self) -> None:
        if self._fault is None:
            with self._at_work():
                self._send([None] * self.size)

    @contextmanager
    def _at_work(self) -> Iterator[None]:
        if self._fault:
            # The others are somewhere in the call that failed, and can't be asked anything more.
            raise self._fault
        self.busy = True
        try:
            yield
        except BaseException as error:
            self._fault = self._explained(error)
            if self._fault is error:
                raise
            raise self._fault from error
        finally:
            self.busy = False

    def _explained(self, error: BaseException) -> BaseException:
        return (self._last_words() or lost(error)) if is_disconnection(error) else error

    def _send(self, messages: list[Any] | None) -> Any:
        received = [None]
        dist.scatter_object_list(received, messages, src=0, group=self.control)
        return received[0]

    def _collect(self, result: Any) -> list[Any]:
        results = [None] * self.size
        dist.gather_object(result, None if self.rank else results, dst=0, group=self.control)
        return results


def is_disconnection(error: BaseException) -> bool:
    # gloo has no exception of its own.
    return isinstance(error, dist.DistError) or (
        isinstance(error, RuntimeError) and "gloo" in str(error).lower()
    )


def lost(cause: object) -> CarlError:
    return CarlError(
        "carl.train.process_lost",
        f"Lost one of the training processes: {excerpt(' '.join(str(cause).split()), 300)}",
        "If it was killed for want of memory, try fewer processes or --strategy fsdp.",
    )


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and size + tensor.numel() > BUCKET:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.numel()
    if bucket:
        yield bucket
