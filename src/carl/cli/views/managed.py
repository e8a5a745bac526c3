"""`carl camp job`."""

from typing import Any

from carl.cli.views import runs
from carl.cli.views.parts import Arguments, Parts, View, columns, field, line, text, word
from carl.cli.wording import log_line, moment

Job = dict[str, Any]


def _job(job: Job, arguments: Arguments) -> Parts:
    id, status = job["job_id"], job["status"]
    steps = f" at step {job['step']} of {job['total_steps']}" * bool(job["total_steps"])
    ahead = f", {job['ahead']} ahead" * bool(job["ahead"])
    yield field("Job", line(f"{id} ({job['name']}), "), word(status), steps + ahead)
    yield field("Model", line(job["model"]))
    yield field("Sent", line(f"{moment(job['created_at'])} by {job['member']}"))
    yield field("Credits", f"{job['price']}{', returned' * job['refunded']}")
    if job["failure"]:
        yield field("Cause", line(job["failure"]["message"]))
        yield field("Next", line(job["failure"]["hint"] or f"Read `carl camp job logs {id}`."))
    elif status in ("queued", "running"):
        yield field("Next", f"Watch it, and get its run: `carl camp job download {id} --wait`.")
    elif status != "cancelled":
        yield field("Next", f"Get its run: `carl camp job download {id}`.")


def _trained(result: dict[str, Any], arguments: Arguments) -> Parts:
    """`carl train`, which gives a job where it leaves one at a camp."""
    is_job = result.get("job_id") and not result["run_id"]
    return (_job if is_job else runs.trained)(result, arguments)


def _jobs(jobs: list[Job], arguments: Arguments) -> Parts:
    if not jobs:
        yield text("No jobs yet. Start one with `carl train --managed`.")
        return
    rows = [
        (
            it["job_id"],
            it["name"],
            it["member"],
            word(it["status"]),
            moment(it["created_at"]),
            f"{it['step']}/{it['total_steps']}" if it["total_steps"] else "",
            f"{it['price']}{' returned' * it['refunded']}",
        )
        for it in jobs
    ]
    yield from columns(("job", "name", "member", "status", "sent", "steps", "credits"), rows)


def _log(events: list[dict[str, Any]], arguments: Arguments) -> Parts:
    # A followed log has already been printed, line by line.
    if not arguments.get("follow"):
        yield text("\n".join(map(log_line, events)) or "Its log is empty so far.")


VIEWS: dict[str, View] = {
    "train": _trained,
    "camp.job.list": _jobs,
    "camp.job.status": _job,
    "camp.job.cancel": _job,
    "camp.job.logs": _log,
    "camp.job.download": runs.show_run,
}
