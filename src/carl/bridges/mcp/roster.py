"""An HTTP server's connections: each begins with its first use, and ends when it has gone quiet."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from carl.bridges.mcp import tools, traces
from carl.bridges.mcp.connection import Connection, Terms
from carl.runtime.access import tokens
from carl.runtime.operation import Context
from carl.runtime.principal import Principal
from carl_core.errors import CarlError, Refused, as_carl_error
from carl_core.files import locked
from carl_core.steps import new_id

IDLE_SECONDS = 3600
MOST_FOR_A_TOKEN = 32
TENDING_SECONDS = 10


class Key(NamedTuple):
    bearer: Principal
    kind: str
    """`session` for one that the SDK made, and `named` for one that a stateless client names."""
    name: str


class Roster:
    def __init__(self, server: Context, terms: Terms) -> None:
        self._server, self._terms = server, terms
        self._open: dict[Key, Connection] = {}
        self._heard: dict[Key, float] = {}
        self._requests: Counter[Key] = Counter()
        self._loans: dict[Principal, traces.Loan] = {}
        self._held = ExitStack()
        self._closing: list[threading.Thread] = []
        self._lock, self._tended = threading.Lock(), float("-inf")
        self.connections = self.calls = 0

    def of(self, key: Key) -> Connection:
        with self._lock:
            if key not in self._open:
                self._open[key] = self._begin(key.bearer)
                self._heard[key] = time.monotonic()
                self.connections += 1
            return self._open[key]

    def _begin(self, bearer: Principal) -> Connection:
        if sum(each.bearer == bearer for each in self._open) >= MOST_FOR_A_TOKEN:
            message = f"A token may have {MOST_FOR_A_TOKEN} connections at once."
            raise Refused("carl.mcp.busy", message, "Close one, or ask for another token.")
        # A token that names its operations is offered those.
        own = () if bearer.capabilities == ("*",) else bearer.capabilities
        folder, session = self._terms.folder, new_id()
        token = tokens.branch(bearer, tools.wanted(self._terms.can or own), session)
        assert bearer.project
        cwd = folder if folder.is_relative_to(bearer.project) else bearer.project
        if self._terms.allow_minutes:
            self._lend(bearer, session)
        return Connection(self._server, token, cwd)

    def _lend(self, bearer: Principal, session: str) -> None:
        """Once for a token, or another connection would buy more."""
        if not (loan := self._loans.get(bearer)):
            assert bearer.session
            loan = self._loans[bearer] = traces.Loan(self._terms.allow(bearer.session), [])
            loan.folder.mkdir(parents=True)
            self._held.enter_context(locked(loan.folder))
        loan.sessions.append(session)
        loan.save()

    @contextmanager
    def request(self, key: Key) -> Iterator[None]:
        """In the event loop, which mustn't wait for the lock."""
        self._requests[key] += 1
        try:
            yield
        finally:
            if key in self._open:
                self._heard[key] = time.monotonic()
            self._requests[key] -= 1
            if not self._requests[key]:
                del self._requests[key]

    def end(self, key: Key) -> None:
        with self._lock:
            self._heard.pop(key, None)
            if connection := self._open.pop(key, None):
                self.calls += connection.calls
                closing = threading.Thread(target=connection.close, daemon=True)
                self._closing = [*(each for each in self._closing if each.is_alive()), closing]
                closing.start()

    def tend(self) -> None:
        if (now := time.monotonic()) - self._tended < TENDING_SECONDS:
            return
        self._tended = now
        try:
            for key in self._open.copy():
                is_idle = not self._requests[key] and now - self._heard.get(key, now) > IDLE_SECONDS
                if is_idle or tokens.ended(key.bearer):
                    self.end(key)
            traces.finish_abandoned(self._server)
        except (CarlError, OSError) as cause:
            self._server.warn_of(as_carl_error(cause))

    def close(self) -> None:
        for key in self._open.copy():
            self.end(key)
        for each in self._closing:
            each.join()
        self._held.close()
        traces.finish_abandoned(self._server)
