"""`carl camp job list`, `status`, `logs`, `cancel` and `download`."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Annotated, Any

from carl.camp import session as sessions
from carl.camp.client import Client
from carl.camp.operations import at_the_camp
from carl.runtime.operation import About, Context, Event, Use, operation
from carl.train.managed import following
from carl.train.managed.wire import JOBS, LIVE, Job, Jobs
from carl_core.errors import InputError

Result = dict[str, Any]
JobId = Annotated[str, About("A job's id, a unique prefix of it, or `last`.", positional=True)]


@operation(at_the_camp)
def list_jobs(
    context: Context, limit: Annotated[int, About("How many of the newest.", metavar="N")] = 20
) -> list[Result]:
    if not 1 <= limit <= 1000:
        raise InputError("carl.usage.invalid", "--limit is from 1 to 1000.", "Try 20.")
    with Client(poll=context.poll) as camp:
        found = following.understood(Jobs, camp.get(JOBS, limit=limit))
    return [job.model_dump() for job in found.jobs]


def _how_it_ended(job: Result) -> int:
    codes = {"gate_failed": 3, "failed": 1, "cancelled": 1}
    return codes.get(job["status"], 0) if job["waited"] else 0


@operation(at_the_camp, exit_code=_how_it_ended, stops_safely=True)
def status(
    context: Context,
    job: JobId = "last",
    wait: Annotated[bool, About("Watch it until it ends, and exit as it did.")] = False,
    timeout: Annotated[float | None, About("Wait only this long.", metavar="SECONDS")] = None,
) -> Result:
    if timeout is not None and not timeout >= 0:
        raise InputError("carl.usage.invalid", "--timeout can't be negative.", "Try --timeout 60.")
    with Client(poll=context.poll) as camp:
        found = following.find(camp, job)
        if wait := wait or timeout is not None:
            with following.leaving(found):
                seconds = math.inf if timeout is None else timeout
                found = following.watch(camp, context, found, seconds)
    return found.model_dump() | {"waited": wait}


@operation(at_the_camp)
def logs(
    context: Context,
    job: JobId = "last",
    follow: Annotated[bool, About("Keep printing until the job ends.")] = False,
) -> list[Result]:
    lines: list[Result] = []

    def hear(event: Event) -> None:
        lines.append(asdict(event))
        if follow:
            context.emit(Event("log", event.message, lines[-1]))

    with Client(poll=context.poll) as camp:
        found = following.find(camp, job)
        following.read_log(camp, context, found, hear, math.inf if follow else 0)
    return lines


def _cancel_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    yield (camp := sessions.require().use())
    # It throws away what the org has paid for.
    yield Use("spend", host=camp.host)


@operation(_cancel_effects)
def cancel(context: Context, job: JobId) -> Result:
    with Client(poll=context.poll) as camp:
        if (found := following.find(camp, job)).status not in LIVE:
            context.emit(Event("info", f"Job {found.job_id} had ended already."))
        return following.understood(Job, camp.post(f"{JOBS}/{found.job_id}/cancel")).model_dump()


def _download_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    yield from (sessions.require().use(), Use("write"))


@operation(
    _download_effects,
    exit_code=lambda run: 3 if run["status"] == "gate_failed" else 0,
    stops_safely=True,
)
def download(
    context: Context,
    job: JobId = "last",
    wait: Annotated[bool, About("If it hasn't ended, watch it until it has.")] = False,
) -> Result:
    from carl.train.managed import downloading

    with Client(poll=context.poll) as camp:
        found = following.find(camp, job)
        with following.leaving(found):
            found = following.watch(camp, context, found) if wait else found
            return downloading.fetch(camp, context, found)
