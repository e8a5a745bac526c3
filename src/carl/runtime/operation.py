"""An operation is one typed function. It returns data and emits events, and never prints."""

import inspect
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_type_hints

from carl_core.errors import CarlError, Interrupted

Effect = Literal["read", "write", "train", "exec", "network", "spend"]


@dataclass(frozen=True)
class Event:
    """Progress. `message` stands alone as a plain line; `data` is for richer displays."""

    kind: str
    message: str
    data: dict[str, Any] = field(default_factory=dict)
    time: float = field(default_factory=time.time)


@dataclass
class Context:
    """What a front door gives an operation."""

    cwd: Path = field(default_factory=Path.cwd)
    emit: Callable[[Event], None] = lambda event: None
    stop_requested: bool = False
    """Set by the front door. An operation that `stops_safely` polls it."""

    def poll(self) -> None:
        if self.stop_requested:
            raise Interrupted

    def warn_of(self, error: CarlError) -> None:
        """Report a fault that the work can go on without."""
        self.emit(Event("warning", f"{error.message} {error.hint or ''}", {"code": error.code}))


@dataclass(frozen=True)
class About:
    """Describes a parameter, inside `Annotated`."""

    help: str
    flag: str | None = None
    metavar: str | None = None
    positional: bool = False
    piped: bool = False
    """On the command line, `-` stands for what is on stdin."""


ColumnNames = Annotated[
    str | None, About("Which column is what: prompt=a,answer=b.", metavar="PART=COLUMN,...")
]
Device = Annotated[str | None, About("auto, cpu, mps, cuda or cuda:N.", metavar="DEVICE")]


@dataclass(frozen=True)
class Parameter:
    name: str
    type: Any
    default: Any
    about: About

    @property
    def required(self) -> bool:
        return self.default is inspect.Parameter.empty


@dataclass(frozen=True)
class Operation:
    function: Callable[..., Any]
    effects: Callable[[Context, Mapping[str, Any]], Iterable[Effect]]
    exit_code: Callable[[Any], int]
    """For a result that is complete but is still a no, such as a failed eval gate."""
    stops_safely: bool
    """It polls `Context.stop_requested`, so Ctrl-C should set that flag instead of raising."""

    @property
    def parameters(self) -> list[Parameter]:
        hints = get_type_hints(self.function, include_extras=True)
        _context, *declared = inspect.signature(self.function).parameters.values()
        return [
            Parameter(each.name, kind, each.default, about)
            for each in declared
            for kind, about in [get_args(hints[each.name])]
        ]


def operation(
    effects: set[Effect] | Callable[[Context, Mapping[str, Any]], Iterable[Effect]],
    *,
    exit_code: Callable[[Any], int] = lambda result: 0,
    stops_safely: bool = False,
) -> Callable[[Callable[..., Any]], Operation]:
    """Declare `function(context, **arguments)`. Its effects may depend on the arguments."""
    effects_of = effects if callable(effects) else lambda context, arguments: effects
    return lambda function: Operation(function, effects_of, exit_code, stops_safely)
