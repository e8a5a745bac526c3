"""A vault keeps values behind handles. Secrets, data and live resources all have this one shape."""

import logging
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, Protocol, TypeVar

from carl_core.errors import InputError, Refused
from carl_core.redaction import redact
from carl_core.steps import Chain

T = TypeVar("T")
State = Literal["live", "expired", "revoked"]

LONGEST_TTL = 10 * 365 * 86400
REMEMBERED_SECONDS = 7 * 86400
"""How long a handle that has ended is still told apart from one that never was."""


@dataclass(frozen=True)
class Holder:
    """Who is asking, and where their steps go."""

    owner: str
    chain: Chain = field(default_factory=Chain)
    may_use_any: bool = False
    name: str = ""


@dataclass(frozen=True)
class Handle(Generic[T]):
    ref: str
    kind: str
    owner: str
    label: str
    created: float
    expires: float | None
    value: T | None = field(repr=False)
    """None once it has been released."""
    shared: bool = False
    """Anyone may use it, though only its owner may revoke it."""
    revoked: bool = False
    ended: float | None = None
    owner_name: str = ""
    """For people to read, where `owner` is an id."""

    def state(self, now: float) -> State:
        if self.revoked:
            return "revoked"
        overdue = self.expires is not None and now >= self.expires
        return "expired" if overdue or self.ended is not None else "live"

    def to_dict(self, now: float | None = None) -> dict[str, Any]:
        """Everything but the value."""
        state = self.state(time.time() if now is None else now)
        shown = {key: getattr(self, key) for key in ("label", "owner", "created", "expires")}
        name = self.owner_name or self.owner
        return {"handle": self.ref, **shown, "owner_name": name, "state": state}


class Store(Protocol[T]):
    """The handles of one kind. Each method is atomic."""

    def add(self, handle: Handle[T]) -> None: ...

    def get(self, ref: str) -> Handle[T] | None: ...

    def all(self) -> list[Handle[T]]:
        """Oldest first."""

    def due(self, now: float) -> list[Handle[T]]:
        """Those whose time is up, and that haven't ended yet."""

    def change(self, ref: str, how: Callable[[Handle[T]], Handle[T]]) -> Handle[T] | None:
        """Returns the handle as it was before."""

    def forget(self, ended_before: float) -> None: ...


class MemoryStore(Generic[T]):
    def __init__(self) -> None:
        self._handles: dict[str, Handle[T]] = {}
        # A signal handler may revoke while its thread is in here.
        self._lock = threading.RLock()

    def add(self, handle: Handle[T]) -> None:
        with self._lock:
            self._handles[handle.ref] = handle

    def get(self, ref: str) -> Handle[T] | None:
        return self._handles.get(ref)

    def all(self) -> list[Handle[T]]:
        with self._lock:
            return list(self._handles.values())

    def due(self, now: float) -> list[Handle[T]]:
        return [each for each in self.all() if each.ended is None and each.state(now) != "live"]

    def change(self, ref: str, how: Callable[[Handle[T]], Handle[T]]) -> Handle[T] | None:
        with self._lock:
            if before := self._handles.get(ref):
                self._handles[ref] = how(before)
            return before

    def forget(self, ended_before: float) -> None:
        with self._lock:
            for each in self.all():
                if each.ended is not None and each.ended < ended_before:
                    del self._handles[each.ref]


class Vault(Generic[T]):
    """`release` is called once for each value, when its handle is revoked or has expired.

    An expired value is released at the vault's next use. A `live` vault doesn't wait for that.
    """

    def __init__(
        self,
        kind: str,
        store: Store[T] | None = None,
        *,
        release: Callable[[T], None] = lambda value: None,
        live: bool = False,
        clock: Callable[[], float] = lambda: time.time(),
        where_listed: str = "Check it against the list of handles.",
    ) -> None:
        self._where_listed = where_listed
        self.kind, self._release, self._live, self._clock = kind, release, live, clock
        self._store: Store[T] = MemoryStore() if store is None else store
        self._timers: dict[str, threading.Timer] = {}

    def put(
        self, value: T, holder: Holder, *, ttl: float | None, label: str = "", shared: bool = False
    ) -> Handle[T]:
        """`ttl` is in seconds. With None, it lasts until it is revoked."""
        self.sweep()
        with holder.chain.step("vault.put", {"kind": self.kind, "label": label}) as step:
            check_ttl(ttl)
            now, ref = self._clock(), f"{self.kind}_{os.urandom(16).hex()}"
            expires = None if ttl is None else now + ttl
            handle = Handle(ref, self.kind, holder.owner, label, now, expires, value, shared)
            handle = replace(handle, owner_name=holder.name)
            self._store.add(handle)
            if self._live and ttl is not None:
                self._timers[ref] = timer = threading.Timer(ttl, self._expire, [ref])
                timer.daemon = True
                timer.start()
            step.output = {"handle": ref, "expires": expires}
        return handle

    def use(self, reference: str, holder: Holder, purpose: str) -> T:
        """The value. The step is recorded whether or not it is given."""
        return self.use_handle(reference, holder, purpose)[1]

    def use_handle(self, reference: str, holder: Holder, purpose: str) -> tuple[Handle[T], T]:
        self.sweep()
        with holder.chain.step("vault.use", {"handle": reference, "purpose": purpose}) as step:
            handle = self.find(reference, holder)
            step.output = {"handle": handle.ref}
            if (state := handle.state(self._clock())) != "live" or handle.value is None:
                told = "was revoked" if state == "revoked" else "has expired"
                raise Refused(
                    f"carl.handle.{state}", f"The handle {handle.ref} {told}.", "Make a new one."
                )
            return handle, handle.value

    def revoke(self, reference: str, holder: Holder) -> Handle[T]:
        """One that has already ended is left as it is."""
        self.sweep()
        with holder.chain.step("vault.revoke", {"handle": reference}) as step:
            handle = self.find(reference, holder)
            step.output = {"handle": handle.ref}
            if not holder.may_use_any and handle.owner != holder.owner:
                raise _not_yours(handle.ref)
            self._end(handle.ref, revoked=True)
            return self._store.get(handle.ref) or handle

    def find(self, reference: str, holder: Holder) -> Handle[T]:
        """By reference, unique prefix or `last`. It is no use of the value, so it takes no step."""
        if handle := self._store.get(reference):
            if not _may_use(holder, handle):
                raise _not_yours(handle.ref)
            return handle
        # Only among the holder's own, or trying prefixes would spell out other people's.
        own = self.handles(holder)
        found = [each for each in own if reference and each.ref.startswith(reference)]
        if reference == "last":
            found = own[-1:]
        if len(found) > 1:
            raise InputError(
                "carl.handle.ambiguous",
                f"Several handles start with '{reference}'.",
                "Give more of it.",
            )
        if not found:
            raise InputError(
                "carl.handle.not_found",
                f"There is no {self.kind} handle '{reference}'.",
                self._where_listed,
            )
        return found[0]

    def handles(self, holder: Holder) -> list[Handle[T]]:
        """Those that the holder may use, oldest first, with those that have ended lately."""
        return [each for each in self._store.all() if _may_use(holder, each)]

    def update(self, ref: str, value: T) -> None:
        """Replace the value, unless it has been released."""
        self._store.change(ref, lambda now: now if now.value is None else replace(now, value=value))

    def sweep(self) -> None:
        """Release what has expired."""
        for handle in self._store.due(self._clock()):
            self._expire(handle.ref)

    def close(self) -> None:
        """Release everything, as at exit."""
        for handle in self._store.all():
            self._expire(handle.ref)

    def _expire(self, ref: str) -> None:
        try:
            self._end(ref, revoked=False)
        except Exception as error:  # noqa: BLE001 - it is nothing to do with whoever came next
            reason = redact(f"{type(error).__name__}: {error}")
            logging.getLogger("carl").warning("Handle %s was not released: %r", ref, reason)

    def _end(self, ref: str, *, revoked: bool) -> None:
        now = self._clock()

        def end(handle: Handle[T]) -> Handle[T]:
            ended = replace(handle, value=None, revoked=revoked, ended=now)
            return ended if handle.ended is None else handle

        if timer := self._timers.pop(ref, None):
            timer.cancel()
        # Of several threads or processes, only one finds the value still there.
        before = self._store.change(ref, end)
        if before and before.value is not None:
            self._release(before.value)
        self._store.forget(now - REMEMBERED_SECONDS)


def check_ttl(ttl: float | None) -> None:
    if ttl is not None and not 0 < ttl <= LONGEST_TTL:
        raise InputError(
            "carl.usage.invalid",
            f"A time to live must be above 0 seconds and at most ten years, and this is {ttl}.",
            "For an hour, give 3600.",
        )


def _may_use(holder: Holder, handle: Handle[T]) -> bool:
    return holder.may_use_any or handle.shared or handle.owner == holder.owner


def _not_yours(ref: str) -> Refused:
    return Refused(
        "carl.handle.not_yours", f"The handle {ref} belongs to someone else.", "Make your own."
    )
