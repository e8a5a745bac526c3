"""The agent that a host is, for as long as CARL is installed in it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from carl.runtime import gate
from carl.runtime.access import identities
from carl.runtime.operation import Context
from carl.runtime.principal import inherited_tokens
from carl_core.errors import InputError

DAY = 24 * 60
_live: set[str] = set()
"""While one host's tool runs, its token is in the environment. That isn't who installs the next."""


@dataclass(frozen=True)
class Agent:
    name: str
    session: str
    project: Path
    token: str = field(repr=False)


def invalid(message: str, hint: str) -> InputError:
    return InputError("carl.host.invalid", message, hint)


@contextmanager
def issued(
    name: str, can: Sequence[str], folder: Path, session: str | None, minutes: float
) -> Iterator[Agent]:
    """In a process that is itself an agent, a delegate: installing gains nobody any right."""
    caller = Context(folder, tokens=tuple(it for it in inherited_tokens() if it not in _live))
    wanted = {"name": name, "can": can, "minutes": minutes}
    if not caller.tokens:
        made = gate.run("identity.issue", wanted | {"session": session}, caller)
    elif session:
        raise invalid("An agent's delegate is in that agent's session.", "Leave out `session`.")
    else:
        made = gate.run("identity.delegate", wanted, caller)
    try:
        _live.add(made["access_token"])
        yield Agent(made["name"], made["session"], Path(made["project"]), made["access_token"])
    finally:
        _live.discard(made["access_token"])
        # First and directly, since neither an agent nor a damaged ledger may keep it alive.
        identities.revoke([made["id"]])
        if not caller.tokens:
            gate.run("identity.revoke", {"identity": made["id"]}, Context(folder, tokens=()))
