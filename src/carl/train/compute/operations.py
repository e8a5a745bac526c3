"""`carl run status`, `logs` and `stop`, which ask the target about a job that nobody tends."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from itertools import chain
from typing import Annotated, Any

from carl.runtime.operation import About, Context, Event, Use, operation
from carl.runtime.operations import POLL_SECONDS, LiveRunId, RunId, live_run, reads_run
from carl.runtime.runs import Run, is_out
from carl_core.errors import CarlError, InputError

_IN_A_STATUS = ("run_id", "name", "status", "step", "total_steps", "failure")


def _asks_target(context: Context, record: Mapping[str, Any]) -> Iterator[Use]:
    from carl.train.compute import finding

    if target := finding.of_run(record, context):
        yield from target.uses()


def _status_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    yield from reads_run(context, arguments)
    if (record := live_run(context, arguments["run"], quiet=True).read())["status"] == "untended":
        yield from _asks_target(context, record)


@operation(_status_effects)
def run_status(context: Context, run: LiveRunId = None) -> dict[str, Any]:
    record = (found := live_run(context, run)).read()
    events = [each for each in found.events()[0] if each.kind in ("step", "activity", "info")]
    steps = [each.data for each in events if each.kind == "step"]
    is_running = record["status"] == "running"
    status = {key: record[key] for key in _IN_A_STATUS} | {
        "verdict": record["gate"] and record["gate"]["verdict"],
        "doing": events[-1].message if events and is_running else None,
        "metrics": steps[-1]["metrics"] if steps else None,
        "seconds_left": steps[-1]["seconds_left"] if steps and is_running else None,
        "compute": None,
    }
    if job := record.get("compute"):
        status["compute"] = {key: job.get(key) for key in ("address", "job", "phase", "detail")}
    if record["status"] == "untended":
        from carl.train.compute import untended

        asked = untended.status(found, context)
        status |= {"compute": status["compute"] | asked.pop("compute"), "metrics": None} | asked
    return status


@operation(reads_run)
def run_logs(
    context: Context,
    run: RunId,
    follow: Annotated[bool, About("Keep printing until the run ends.")] = False,
    tail: Annotated[int | None, About("Only the last N lines.", metavar="N")] = None,
) -> list[dict[str, Any]]:
    if tail is not None and tail < 0:
        raise InputError("carl.usage.invalid", "--tail can't be negative.", "Try --tail 20.")
    looks = _log(live_run(context, run), context, follow=follow)
    events = next(looks)
    if tail is not None:
        events = events[max(0, len(events) - tail) :]
    shown = []
    for fresh in chain([events], looks):
        shown += fresh
        for event in fresh if follow else ():
            context.emit(Event("log", event.message, asdict(event)))
    return [asdict(event) for event in shown]


def _log(run: Run, context: Context, *, follow: bool) -> Iterator[list[Event]]:
    """All that there is by now, and then what each further look finds."""
    status, (events, offset) = run.read()["status"], run.events()
    while follow and status == "running":
        yield events
        time.sleep(POLL_SECONDS)
        status, (events, offset) = run.read()["status"], run.events(offset)
    if status != "untended":
        yield events
        return
    from carl.train.compute import untended

    try:
        # Asked for late, since whoever may not reach the target can still read what is here.
        for use in _asks_target(context, run.read()):
            context.require(use)
        for fresh in untended.news(run, context, follow=follow):
            yield events + fresh
            events = []
    except CarlError as error:
        message = f"This is only what has come home of the job's log. {error.message}"
        context.emit(Event("warning", message, {"code": error.code}))
        yield events


def _stop_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    yield from reads_run(context, arguments)
    record = (run := live_run(context, arguments["run"], quiet=True)).read()
    # A session's own run is its to stop. Anyone else's folder is protected.
    yield Use("write", None if record.get("session") == context.principal.session else run.path)
    if is_out(record) and (arguments["force"] or record["status"] == "untended"):
        yield from _asks_target(context, record)


@operation(_stop_effects)
def stop_run(
    context: Context,
    run: LiveRunId = None,
    force: Annotated[bool, About("Kill it. Steps since its last checkpoint are lost.")] = False,
    timeout: Annotated[float, About("How long to wait for it to save.", metavar="SECONDS")] = 120,
) -> dict[str, Any]:
    record = (found := live_run(context, run)).read()
    deadline = time.monotonic() + timeout

    def mind_the_time() -> None:
        if time.monotonic() > deadline:
            raise CarlError(
                "carl.run.still_running",
                f"Run {found.id} was asked to stop, and hasn't yet after {timeout:g} s.",
                f"Wait, or kill it with `carl run stop {found.id} --force`.",
            )

    if record["status"] not in ("running", "untended"):
        context.emit(Event("info", f"Run {found.id} was not running."))
    elif record["status"] == "running" and force:
        _kill(found, record["process"]["pid"], context)
    elif record["status"] == "running":
        found.request_stop()
    while (record := found.read())["status"] == "running":
        mind_the_time()
        time.sleep(POLL_SECONDS)
    if record["status"] == "untended":
        from carl.train.compute import untended

        for use in _asks_target(context, record):
            context.require(use)
        untended.stop(found, context, mind_the_time, force=force)
    return found.read()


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
