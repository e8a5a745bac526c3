"""An operation is one typed function. It returns data and emits events, and never prints."""

import inspect
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_type_hints

from carl.runtime import command_session
from carl.runtime.principal import IDENTITY_VARIABLE, Principal, inherited_tokens, person
from carl_core.errors import CarlError, Interrupted
from carl_core.steps import Chain, Coherence

Effect = Literal[
    "read", "write", "train", "exec", "network", "spend", "publish", "secret", "approve", "govern"
]
"""`secret` is the use of one. `govern` changes the rules: policy, consent, identities, secrets."""
EFFECTS: tuple[Effect, ...] = get_args(Effect)


@dataclass(frozen=True)
class Use:
    """An effect, and what it is on. A read or a write with no path is of CARL's own records."""

    effect: Effect
    path: Path | None = None
    host: str | None = None
    private: bool = False
    """The host may be on this machine or its own network."""
    dollars: Decimal = Decimal(0)
    seconds: float = 0
    """How long the work may go on after the operation has returned."""
    consent: str | None = None
    """A flag that must be on."""
    entitlement: str | None = None
    """Of a camp's resource: what the member's tier or a grant must give."""
    screened: bool = False
    """Of a folder: the operation leaves out whatever `Context.excludes`, so the gate needn't."""


UNCONFINED = Use("exec", Path("/"))
"""Code outside a sandbox, which can do whatever the user can."""


@dataclass(frozen=True)
class Event:
    """Progress. `message` stands alone as a plain line; `data` is for richer displays."""

    kind: str
    message: str
    data: dict[str, Any] = field(default_factory=dict)
    time: float = field(default_factory=time.time)


@dataclass(frozen=True)
class Answer:
    approved: bool
    comment: str | None = None
    tokens: tuple[str, ...] = field(default_factory=inherited_tokens)
    """Who answers. With none, it is the person."""


@dataclass
class Context:
    """What a front door gives an operation."""

    cwd: Path = field(default_factory=Path.cwd)
    emit: Callable[[Event], None] = lambda event: None
    stop_requested: bool = False
    """Set by the front door. An operation that `stops_safely` polls it."""
    tokens: tuple[str, ...] = field(default_factory=inherited_tokens)
    """Who is asking. With none, it is the person."""
    ask: Callable[[dict[str, Any]], Answer | None] | None = None
    """Puts a request for approval to someone. None, from it or for it, leaves the request open."""
    call_id: str | None = None
    """Stays the same when a call is made again after a crash. Its step and its runs carry it."""
    ask_secret: Callable[[str], str] | None = None
    """Has the person type a passphrase, unseen."""
    confirm: Callable[[dict[str, Any]], bool] | None = None
    """Has the person say yes or no to a payment."""
    wire: int | None = None
    """The descriptor of the real stdout, for an operation that speaks a protocol on it."""

    # The gate sets these while an operation runs.
    principal: Principal = field(default_factory=person)
    chain: Chain = field(default_factory=Chain)
    """For steps taken within the operation's own."""
    require: Callable[[Use], None] = lambda use: None
    """Raises if the policy refuses a use that turns up only now, such as a redirect's host."""
    excludes: Callable[[Use], bool] | None = None
    """If the policy has rules on files: whether it withholds this one of an allowed folder."""
    give_back: Callable[[float], None] = lambda seconds: None
    """Returns to the allowance what was left of `Use.seconds`. It may be kept and called later."""
    hand_over: Callable[[str, Mapping[str, Any]], None] = lambda name, arguments: None
    """Lets a child process make this one call under the approval that the operation had."""

    def sessions(self) -> list[str]:
        """The chat, note or command that this is part of. An agent's chat may be in a command."""
        if self.call_id:
            # A note is a session of its own, whichever heartbeat works it.
            return [self.principal.session or self.chain.id]
        return [*dict.fromkeys(filter(None, [self.principal.session, *command_session.current()]))]

    def inherited(self) -> dict[str, str]:
        """What every child process's environment must hold."""
        identity = {IDENTITY_VARIABLE: " ".join(self.tokens)} if self.tokens else {}
        return identity | {command_session.VARIABLE: " ".join(self.sessions())}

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
    secret: bool = False
    """It is never recorded. The command line takes it from stdin or a prompt, never as a word."""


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


Effects = Callable[[Context, Mapping[str, Any]], Iterable[Effect | Use]]
"""The gate checks each as it is yielded, so yield a file's `Use` before looking inside the file."""
Preview = Callable[[Context, Mapping[str, Any], Callable[[Use], bool]], str]
"""For whoever approves: what the arguments don't say. It runs none of the user's code, and since
the asker sees it too, it reads only what its last argument says needs no approval."""
ChatCap = Callable[[Mapping[str, Any]], str | None]
"""For a call that consults a chat model of its own accord: which argument caps what that costs.
It is given only the arguments that were passed."""


@dataclass(frozen=True)
class Operation:
    function: Callable[..., Any]
    effects: Effects
    exit_code: Callable[[Any], int]
    """For a result that is complete but is still a no, such as a failed eval gate."""
    stops_safely: bool
    """It polls `Context.stop_requested`, so Ctrl-C should set that flag instead of raising."""
    looks_at_record: bool
    """It only shows steps or blocks, so when the person runs it, it adds no step of its own."""
    gives_token: bool
    """Its result is an identity token, which must reach an agent unmasked."""
    coherence: Callable[[Any], Coherence | None]
    """What the result says of a model's coherence, for the step."""
    preview: Preview
    unrecorded: tuple[str, ...]
    """Arguments and keys of the result that its step leaves out, since a step can't be erased."""
    chat_cap: ChatCap
    is_hosted: bool
    """It stands for the tool of another agent's host that its argument `tool` names."""
    fixed: frozenset[Effect] | None = None
    """Its effects, if they are the same whatever the arguments."""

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
    effects: set[Effect] | Effects,
    *,
    exit_code: Callable[[Any], int] = lambda result: 0,
    stops_safely: bool = False,
    looks_at_record: bool = False,
    gives_token: bool = False,
    coherence: Callable[[Any], Coherence | None] = lambda result: None,
    preview: Preview = lambda context, arguments, allowed: "",
    unrecorded: tuple[str, ...] = (),
    chat_cap: ChatCap = lambda arguments: None,
    is_hosted: bool = False,
) -> Callable[[Callable[..., Any]], Operation]:
    """Declare `function(context, **arguments)`. Its effects may depend on the arguments."""
    effects_of = effects if callable(effects) else lambda context, arguments: effects
    return lambda function: Operation(
        function,
        effects_of,
        exit_code,
        stops_safely,
        looks_at_record,
        gives_token,
        coherence,
        preview,
        unrecorded,
        chat_cap,
        is_hosted,
        None if callable(effects) else frozenset(effects),
    )


def by_budget(arguments: Mapping[str, Any]) -> str:
    """The usual `ChatCap`."""
    return "max_budget_usd"
