"""`carl run list`, `show`, `logs` and `stop`."""

import time
from dataclasses import asdict
from typing import Annotated, Any

from carl.runtime import registry
from carl.runtime.operation import About, Context, Event, operation
from carl.runtime.runs import Run
from carl_core.errors import CarlError, InputError

POLL_SECONDS = 0.2
RunId = Annotated[str, About("A run's id, a unique prefix of it, or `last`.", positional=True)]


@operation({"read"})
def list_runs(
    context: Context,
    everywhere: Annotated[bool, About("Include other projects' runs.", flag="--all")] = False,
) -> list[dict[str, Any]]:
    runs = registry.known_runs(context.cwd, everywhere=everywhere)
    return registry.newest_first(runs, context.warn_of)


@operation({"read"})
def show_run(context: Context, run: RunId) -> dict[str, Any]:
    return registry.find(context.cwd, run, context.warn_of).read()


@operation({"read"})
def run_logs(
    context: Context,
    run: RunId,
    follow: Annotated[bool, About("Keep printing until the run ends.")] = False,
    tail: Annotated[int | None, About("Only the last N lines.", metavar="N")] = None,
) -> list[dict[str, Any]]:
    if tail is not None and tail < 0:
        raise InputError("carl.usage.invalid", "--tail can't be negative.", "Try --tail 20.")
    found = registry.find(context.cwd, run, context.warn_of)
    events, offset = found.events()
    if tail is not None:
        events = events[max(0, len(events) - tail) :]
    shown = 0
    while follow:
        follow = found.read()["status"] == "running"
        fresh, offset = found.events(offset)
        events += fresh
        for event in events[shown:]:
            context.emit(Event("log", event.message, asdict(event)))
        shown = len(events)
        time.sleep(POLL_SECONDS * follow)
    return [asdict(event) for event in events]


@operation({"write"})
def stop_run(
    context: Context,
    run: RunId,
    force: Annotated[bool, About("Kill it. Steps since its last checkpoint are lost.")] = False,
    timeout: Annotated[float, About("Seconds to wait for it to save.")] = 120,
) -> dict[str, Any]:
    found = registry.find(context.cwd, run, context.warn_of)
    record = found.read()
    if record["status"] != "running":
        context.emit(Event("info", f"Run {found.id} was not running."))
        return record
    if force:
        _kill(found, record["process"]["pid"], context)
    else:
        found.request_stop()
    deadline = time.monotonic() + timeout
    while (record := found.read())["status"] == "running":
        if time.monotonic() > deadline:
            raise CarlError(
                "carl.run.still_running",
                f"Run {found.id} was asked to stop, and hasn't yet after {timeout:g} s.",
                f"Wait, or kill it with `carl run stop {found.id} --force`.",
            )
        time.sleep(POLL_SECONDS)
    return record


def _kill(run: Run, pid: int, context: Context) -> None:
    import psutil

    try:
        psutil.Process(pid).kill()
    except psutil.NoSuchProcess:
        context.emit(Event("info", f"Run {run.id} had just ended."))
    except psutil.AccessDenied as error:
        raise CarlError(
            "carl.run.not_yours",
            f"Process {pid}, which runs {run.id}, belongs to another user.",
            "Stop it without --force, or as that user.",
        ) from error
