"""Files as pieces, each under its hash. An org's pieces are its own, also where they are equal."""

import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from sqlite3 import Connection

from carl.bridges.camp.jobs.limits import limits
from carl.bridges.camp.store import Camp
from carl.train.managed.wire import File, digest_of
from carl_core.errors import CarlError, InputError
from carl_core.files import atomic_path

UPLOAD_DAYS, JOB_DAYS = 1, 30
"""How long a piece is kept that no job has used, and one that a job has."""


def path_of(camp: Camp, org: str, digest: str) -> Path:
    return camp.folder / "pieces" / org / digest


def put(camp: Camp, org: str, piece: bytes, *, is_upload: bool) -> str:
    """A job's results are kept even if the org has no room left."""
    path = path_of(camp, org, digest := digest_of(piece))
    with camp.transaction() as db:
        query = "SELECT coalesce(sum(size), 0) FROM pieces WHERE org = ? AND hash != ?"
        held, most = db.execute(query, (org, digest)).fetchone()[0], limits().org_bytes
        if is_upload and held + len(piece) > most:
            raise InputError(
                "carl.camp.too_large",
                f"The camp keeps at most {most:,} bytes for one org, and yours has {held:,}.",
                f"A job's files go after {JOB_DAYS} days. The admin can raise CARL_CAMP_ORG_GB.",
            )
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic_path(path) as scratch:
            scratch.write_bytes(piece)
        db.execute("INSERT OR IGNORE INTO pieces VALUES (?, ?, ?, 0)", (org, digest, len(piece)))
        keep(db, org, [digest], UPLOAD_DAYS)
    return digest


def keep(db: Connection, org: str, digests: Iterable[str], days: int) -> None:
    query = "UPDATE pieces SET kept_until = max(kept_until, ?) WHERE org = ? AND hash = ?"
    until = time.time() + days * 86400
    db.executemany(query, [(until, org, digest) for digest in digests])


def digests_of(files: Mapping[str, File]) -> list[str]:
    return [digest for file in files.values() for digest in file.pieces]


def missing(camp: Camp, db: Connection, org: str, files: Mapping[str, File]) -> list[str]:
    query = "SELECT 1 FROM pieces WHERE org = ? AND hash = ? AND size = ?"
    wanted = dict.fromkeys(each for file in files.values() for each in file.sized_pieces())
    return [
        digest
        for digest, size in wanted
        if not db.execute(query, (org, digest, size)).fetchone()
        or not path_of(camp, org, digest).is_file()
    ]


def content_of(camp: Camp, org: str, file: File) -> Iterator[bytes]:
    for digest in file.pieces:
        path = path_of(camp, org, digest)
        if not path.is_file() or digest_of(piece := path.read_bytes()) != digest:
            # So that the next submission sends it again.
            path.unlink(missing_ok=True)
            message = "A piece of the job's files was lost or damaged at the camp."
            raise CarlError("carl.managed.piece_lost", message, "Submit it again.")
        yield piece


def forget_old(camp: Camp) -> None:
    """Only while no job is waiting or running, so none loses its files."""
    with camp.transaction() as db:
        if db.execute("SELECT 1 FROM jobs WHERE status IN ('queued', 'running')").fetchone():
            return
        query = "DELETE FROM pieces WHERE kept_until < ? RETURNING org, hash"
        for org, digest in db.execute(query, (time.time(),)).fetchall():
            path_of(camp, org, digest).unlink(missing_ok=True)
