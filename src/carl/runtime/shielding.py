"""Between an agent and its operation: no secret gets out, and no code sheds the identity."""

import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from carl.runtime.access.lineage import root_session
from carl.runtime.operation import Context, Event
from carl.runtime.principal import IDENTITY_VARIABLE
from carl.runtime.spool import Spool
from carl_core.errors import CarlError, as_carl_error
from carl_core.redaction import mask, mask_all

_lock = threading.RLock()
_lent: list[str] = []
_own: str | None = None


def masked_result(result: Any) -> Any:
    if not isinstance(result, Spool):
        return mask_all(result)
    return Spool(
        line if mask(line) == line else json.dumps(mask_all(json.loads(line)))
        for line in result.lines()
    )


def masked_events(emit: Callable[[Event], None]) -> Callable[[Event], None]:
    return lambda it: emit(replace(it, message=mask(it.message), data=mask_all(it.data)))


def masked_error(cause: Exception) -> CarlError:
    found = as_carl_error(cause)
    error = type(found)(found.code, mask(found.message), found.hint and mask(found.hint))
    error.context = mask_all(found.context)
    return error.with_traceback(cause.__traceback__)


@contextmanager
def identity_in_environment(tokens: Sequence[str]) -> Iterator[None]:
    """For a reward or a scorer, which runs in this process and may start others or call `carl`."""
    _lend(add=tokens)
    try:
        yield
    finally:
        _lend(remove=tokens)


@contextmanager
def lent_for(context: Context) -> Iterator[None]:
    """A process has one environment, so a server's connections take turns."""
    session = context.principal.session
    takes_turns, has_said = session and root_session(session) != session, False
    while True:
        with _lock:
            if not (takes_turns and {*_lent} - {*context.tokens}):
                _lend(add=context.tokens)
                break
        if not has_said:
            has_said = True
            context.emit(Event("activity", "Waiting for another connection's code to end"))
        context.poll()
        time.sleep(0.05)
    try:
        yield
    finally:
        _lend(remove=context.tokens)


def _lend(add: Sequence[str] = (), remove: Sequence[str] = ()) -> None:
    global _own
    with _lock:
        if not _lent:
            _own = os.environ.get(IDENTITY_VARIABLE)
        _lent.extend(add)
        for token in remove:
            _lent.remove(token)
        if _lent or _own is not None:
            os.environ[IDENTITY_VARIABLE] = " ".join(dict.fromkeys(_lent)) or _own or ""
        else:
            os.environ.pop(IDENTITY_VARIABLE, None)
