"""Jobs in the database. A job's credits move in the transaction that changes its status."""

import json
import secrets
import time
from sqlite3 import Connection
from typing import Any

from carl.bridges.camp import credits
from carl.bridges.camp.accounts import Member
from carl.bridges.camp.jobs import pieces
from carl.runtime.prefixes import refuse_several
from carl.train.managed.wire import INPUTS, LIVE, Job, Submission
from carl.train.schema import Config
from carl_core.errors import CarlError, InputError, Refused
from carl_core.files import to_json
from carl_core.redaction import excerpt

_SHOWN = """SELECT jobs.id, key, jobs.name, model, members.name, status, price, refunded,
    CASE status WHEN 'queued' THEN (SELECT count(*) FROM jobs AS other
        WHERE other.status IN ('queued', 'running') AND other.number < jobs.number) END,
    step, total_steps, created, started, finished, failure
    FROM jobs JOIN members ON members.id = member WHERE jobs.org = :org"""


def add(db: Connection, caller: Member, key: str, submission: Submission, config: Config) -> str:
    id, base = secrets.token_hex(5), config.model.base
    name = excerpt(config.name or "job", 200).encode(errors="replace").decode()
    model = base.rpartition("/")[2] if base.startswith(INPUTS) else base
    credits.change(db, caller.org_id, -submission.price, f"Job {id}", f"job:{id}", caller.id)
    row = (id, caller.org_id, caller.id, key, name, model, submission.price, time.time())
    db.execute(
        """INSERT INTO jobs (id, org, member, key, name, model, price, created, submission, status)
        VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, 'queued')""",
        (*row, to_json(submission.model_dump())),
    )
    pieces.keep(db, caller.org_id, pieces.digests_of(submission.files), pieces.JOB_DAYS)
    return id


def listed(db: Connection, caller: Member, limit: int, key: str | None = None) -> list[Job]:
    """Newest first. A key finds only the caller's own."""
    where = "AND (:key IS NULL OR (key = :key AND member = :me)) ORDER BY number DESC LIMIT :limit"
    return _select(db, caller, where, key=key, limit=limit)


def find(db: Connection, caller: Member, reference: str) -> Job:
    """`last` is the caller's own newest, if they have one."""
    if reference == "last":
        found = _select(db, caller, "ORDER BY member = :me DESC, number DESC LIMIT 1")
    else:
        where = "AND substr(jobs.id, 1, length(:start)) = :start LIMIT 5"
        found = _select(db, caller, where, start=reference)
    if not found:
        message = f"{caller.org} has no job '{excerpt(reference, 60)}'."
        raise InputError("carl.camp.not_found", message, "`carl camp job list` shows its jobs.")
    refuse_several("carl.managed.ambiguous", reference, [job.job_id for job in found])
    return found[0]


def _select(db: Connection, caller: Member, rest: str, **values: Any) -> list[Job]:
    rows = db.execute(f"{_SHOWN} {rest}", values | {"org": caller.org_id, "me": caller.id})
    named = (
        zip(Job.model_fields, (*row[:-1], json.loads(row[-1] or "null")), strict=True)
        for row in rows
    )
    return [Job.model_validate(dict(each)) for each in named]


def live(db: Connection) -> int:
    query = "SELECT count(*) FROM jobs WHERE status IN ('queued', 'running')"
    return int(db.execute(query).fetchone()[0])


def submission_of(db: Connection, id: str) -> Submission:
    (stored,) = db.execute("SELECT submission FROM jobs WHERE id = ?", (id,)).fetchone()
    return Submission.model_validate(json.loads(stored))


def cancel(db: Connection, caller: Member, job: Job) -> None:
    """Credits come back only if the camp's machine did nothing for them."""
    (owner,) = db.execute("SELECT member FROM jobs WHERE id = ?", (job.job_id,)).fetchone()
    if owner != caller.id and not caller.is_admin:
        message = f"Job {job.job_id} is {job.member}'s."
        raise Refused("carl.managed.not_yours", message, "Ask them, or an admin of your org.")
    end(db, job.job_id, "cancelled", refund=job.status == "queued")


def fail(db: Connection, id: str, error: CarlError) -> None:
    if end(db, id, "failed", refund=True):
        said = {key: text and excerpt(str(text), 2000) for key, text in error.to_dict().items()}
        said = {key: text and text.encode(errors="replace").decode() for key, text in said.items()}
        db.execute("UPDATE jobs SET failure = ? WHERE id = ?", (to_json(said), id))


def end(db: Connection, id: str, status: str, *, refund: bool = False) -> bool:
    """False if it had ended already: of a cancel and a result, the first stands."""
    query = "SELECT org, member, price, status FROM jobs WHERE id = ?"
    org, member, price, before = db.execute(query, (id,)).fetchone()
    if before not in LIVE:
        return False
    query = "UPDATE jobs SET status = ?, finished = ?, refunded = ? WHERE id = ?"
    db.execute(query, (status, time.time(), refund, id))
    if refund:
        credits.change(db, org, price, f"Job {id} {status}", f"refund:{id}", member)
    return True
