"""Asking a camp about a job, and watching it to its end."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from carl.camp.client import Client
from carl.runtime.operation import Context, Event
from carl.train.managed.wire import JOBS, LIVE, Job, Line, Log
from carl_core.errors import CarlError, InputError, Interrupted
from carl_core.redaction import excerpt
from carl_core.retry import Backoff, Transient, retry

POLL_SECONDS = 0.4
PATIENTLY = Backoff(attempts=60, first=0.5, longest=10)
"""Long enough for a camp to be restarted."""

Answer = TypeVar("Answer", bound=BaseModel)


def understood(kind: type[Answer], answer: object) -> Answer:
    try:
        return kind.model_validate(answer)
    except ValidationError as error:
        first = error.errors()[0]
        fault = excerpt(f"{'.'.join(map(str, first['loc']))}: {first['msg']}", 300)
        raise bad_answer(fault) from error


def bad_answer(fault: str) -> CarlError:
    return CarlError(
        "carl.managed.bad_answer",
        f"The camp's answer can't be used: {fault}.",
        "Nothing of it was kept. Try again, and check that the camp has your version of CARL.",
    )


def find(camp: Client, reference: str) -> Job:
    if not re.fullmatch("last|[0-9a-f]{1,10}", reference):
        message = f"There is no job '{excerpt(reference, 60)}'."
        raise InputError("carl.camp.not_found", message, "`carl camp job list` shows them.")
    return understood(Job, camp.get(f"{JOBS}/{reference}"))


def event_of(line: Line) -> Event:
    data: dict[str, Any] = line.progress.model_dump() if line.progress else {}
    kind = "info" if line.kind == "step" and not data else line.kind
    return Event(kind, line.message, data | ({"code": line.code} if line.code else {}), line.time)


def read_log(
    camp: Client, context: Context, job: Job, hear: Callable[[Event], None], seconds: float
) -> Job:
    """All of it so far, then what comes until the job ends or the time is up."""
    deadline, offset, ahead = time.monotonic() + seconds, 0, None

    def page() -> Log:
        return understood(Log, camp.get(f"{JOBS}/{job.job_id}/log", offset=offset))

    def tell(error: Transient, delay: float) -> None:
        if time.monotonic() + delay > deadline:
            raise error
        context.emit(Event("activity", f"{error.message} Trying again."))

    while True:
        log = retry(page, PATIENTLY, context.poll, tell)
        job, offset = log.job, log.offset
        for line in log.lines:
            hear(event_of(line))
        if not log.more and (job.status not in LIVE or time.monotonic() >= deadline):
            return job
        if job.ahead and job.ahead != ahead:
            context.emit(Event("activity", f"Waiting in the camp's queue: {job.ahead} ahead"))
        ahead = job.ahead
        context.poll()
        time.sleep(0 if log.more else POLL_SECONDS)


def watch(camp: Client, context: Context, job: Job, seconds: float = float("inf")) -> Job:
    def hear(event: Event) -> None:
        # An error comes again as the job's failure.
        if event.kind != "error":
            context.emit(Event(event.kind, event.message, event.data | {"watching": job.job_id}))

    return read_log(camp, context, job, hear, seconds) if job.status in LIVE else job


@contextmanager
def leaving(job: Job) -> Iterator[None]:
    """Whatever ends the watching, the member learns that the job is still theirs."""
    hint = (
        f"`carl camp job download {job.job_id} --wait` fetches its run, "
        f"and `carl camp job cancel {job.job_id}` stops it."
    )
    try:
        try:
            yield
        except (Interrupted, KeyboardInterrupt) as cause:
            raise Interrupted(
                message=f"Job {job.job_id} goes on at the camp.", hint=hint
            ) from cause
        except Transient as error:
            error.hint = f"{error.hint or ''} Job {job.job_id} is kept there: {hint}".lstrip()
            raise
    except CarlError as error:
        error.context = {"job_id": job.job_id} | error.context
        raise
