"""The vault of processes. `run` is the plain way in."""

import atexit
import copy
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from carl.handles.data import opening
from carl.handles.processes import preview
from carl.handles.processes.job import Job, invalid, is_passable
from carl.handles.processes.plan import NOT_ISOLATED, Plan
from carl.handles.processes.process import Process, not_started
from carl.handles.table import holder
from carl.runtime.operation import Context, Event, Use
from carl_core.errors import CarlError, InputError, Interrupted, as_carl_error
from carl_core.vault import Holder, Vault

POLL_SECONDS = 0.1
STREAMS = ("stdout", "stderr")


class Held:
    """A process, and the data handles of what it gives."""

    def __init__(self, context: Context, job: Job, *, prepaid: bool) -> None:
        # The gate puts its fields back when the call returns, and the process goes on.
        self._context, self._prepaid = copy.copy(context), prepaid
        self.plan = plan = Plan(self._context, job)
        plan.check()
        secrets = {variable: _secret(context, name) for variable, name in job.secrets.items()}
        self._files: dict[str, str] = {}
        self._streams: list[str] = []
        self._ttl = job.timeout + opening.DEFAULT_TTL
        with ExitStack() as on_failure:
            outputs = [opening.new_file() for _ in STREAMS]
            for stream, path in zip(STREAMS, outputs, strict=True):
                ref = opening.adopt(context, path, f"{stream} of {self.label}", self._ttl)
                on_failure.callback(opening.VAULT.revoke, ref, holder(context))
                self._streams.append(ref)
            self.process = Process(plan, secrets, outputs, self._ended)
            on_failure.pop_all()
        self.ref = ""

    @property
    def label(self) -> str:
        return self.plan.argv[0].rpartition("/")[2]

    def _ended(self, process: Process) -> None:
        if self._prepaid and process.ending:
            self._context.give_back(max(0, self.plan.job.timeout - process.ending["seconds"]))
        for name, path in process.kept.items():
            label = name.encode(errors="backslashreplace").decode()
            self._files[label] = opening.adopt(self._context, path, label)

    def stop_with_identity(self) -> None:
        """The gate watches an identity only until the call returns."""
        from carl.runtime.access.tokens import ended

        try:
            while not self.process.done.wait(0.5) and not ended(self._context.principal):
                pass
        except (CarlError, OSError) as cause:
            error = as_carl_error(cause)
            self.process.warnings.append({"code": error.code, "message": error.message})
        finally:
            self.process.ask_to_stop()

    def summary(self) -> dict[str, Any]:
        ending = self.process.ending if self.process.done.is_set() else None
        seconds = ending["seconds"] if ending else time.monotonic() - self.process.began
        return {
            "handle": self.ref,
            "argv": self.plan.argv,
            "pid": self.process.pid,
            "status": ending["status"] if ending else "running",
            "exit_code": ending["exit_code"] if ending else None,
            "reason": ending["reason"] if ending else None,
            "seconds": round(seconds, 3),
            "sandboxed": self.plan.sandboxed,
        }

    def result(self) -> dict[str, Any]:
        plan, process, summary = self.plan, self.process, self.summary()
        dropped = process.ending["dropped"] if process.ending else [0, 0]
        previews = preview.of_both(process.outputs)
        return {
            **summary,
            "not_isolated": [] if plan.sandboxed else list(NOT_ISOLATED),
            "cwd": str(plan.cwd or process.scratch),
            "limits": {"timeout": plan.job.timeout, **asdict(plan.limits)},
            "files": {} if summary["status"] == "running" else dict(self._files),
            "warnings": [*filter(None, [plan.warning()]), *process.warnings],
            **{
                stream: {"handle": self._streams[at], "dropped_bytes": dropped[at], **previews[at]}
                for at, stream in enumerate(STREAMS)
            },
        }

    def wait(self, context: Context, seconds: float | None = None) -> None:
        deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
        while (left := deadline - time.monotonic()) > 0:
            if self.process.done.wait(min(POLL_SECONDS, left)):
                return
            context.poll()


VAULT: Vault[Held] = Vault("process", release=lambda held: held.process.stop())


@atexit.register
def _end_all() -> None:
    """The supervisors would do it unasked. Waiting for them returns the time that wasn't used."""
    for handle in VAULT.handles(Holder("", may_use_any=True)):
        if handle.value:
            handle.value.process.ask_to_stop()
    VAULT.close()


def effects(context: Context, job: Job, *, outlives_call: bool = False) -> Iterator[Use]:
    """What an operation must declare before it starts this job."""
    return Plan(context, job).effects(outlives_call=outlives_call)


def start(context: Context, job: Job, *, prepaid: bool = False) -> Held:
    """`prepaid`: the gate has charged the whole timeout, so what isn't used goes back."""
    with ExitStack() as on_failure:
        if prepaid:
            on_failure.callback(context.give_back, job.timeout)
        held = Held(context, job, prepaid=prepaid)
        on_failure.pop_all()
        on_failure.callback(held.process.stop)
        ttl = job.timeout + opening.DEFAULT_TTL
        held.ref = VAULT.put(held, holder(context), ttl=ttl, label=held.label).ref
        if context.principal.is_agent and prepaid:
            threading.Thread(target=held.stop_with_identity, daemon=True).start()
        if warning := held.plan.warning():
            context.emit(Event("warning", warning["message"], {"code": warning["code"]}))
        on_failure.pop_all()
    return held


def run(context: Context, job: Job) -> dict[str, Any]:
    """Start it and wait. That it fails or runs out of time is a result, not an exception."""
    held = start(context, job)
    try:
        held.wait(context)
    except Interrupted as error:
        held.process.stop()
        result = held.result()
        error.context |= {stream: {"handle": result[stream]["handle"]} for stream in STREAMS}
        error.hint = f"Its output so far is behind {result['stdout']['handle']}."
        raise
    finally:
        held.process.stop()
    if (result := held.result())["status"] == "not_started":
        raise not_started(held.plan, result["reason"])
    return result


def find(context: Context, reference: str, purpose: str) -> Held:
    try:
        return VAULT.use(reference, holder(context), purpose)
    except InputError as error:
        if error.code == "carl.handle.not_found":
            error.hint = (
                "See `process.list`. A process lasts only as long as the CARL that began it."
            )
        raise


def _secret(context: Context, name: str) -> str:
    # The secrets' store brings in cryptography, which most processes can do without.
    from carl.handles.secrets.using import reveal

    if not is_passable(value := reveal(context, name, "process")):
        raise invalid(f"The secret '{name}' holds a NUL.", "Store it as base64.")
    return value
