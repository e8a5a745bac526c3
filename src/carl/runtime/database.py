"""The one SQLite database, which several processes use at once."""

import sqlite3
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path

from carl.runtime.project import user_state
from carl.runtime.tables import (
    cards,
    deployments,
    forwarding,
    genome,
    governor,
    payments,
    peers,
    recalls,
    traffic,
    trajectories,
)
from carl_core.errors import CarlError

BUSY_SECONDS = 30
Migrations = Sequence[Sequence[str]]
_IF_DAMAGED = (
    "If it is damaged, move it aside. Runs are indexed again and the ledger stays; "
    "identities, allowances, consent and the policy must be set again."
)

# Append only. A database's user_version is the number of these that it has had.
MIGRATIONS = (
    (
        "CREATE TABLE runs (run_id TEXT PRIMARY KEY, run_dir TEXT NOT NULL)",
        """CREATE TABLE test_set_uses (
            test_set TEXT NOT NULL, run_id TEXT NOT NULL, PRIMARY KEY (test_set, run_id)
        )""",
    ),
    (
        """CREATE TABLE steps (
            number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, chain TEXT NOT NULL,
            actor TEXT NOT NULL, action TEXT NOT NULL, outcome TEXT NOT NULL, parent TEXT,
            step TEXT NOT NULL
        )""",
        "CREATE INDEX steps_by_chain ON steps (chain, number)",
        "CREATE INDEX steps_by_parent ON steps (parent) WHERE parent IS NOT NULL",
        """CREATE INDEX steps_with_r ON steps (number)
            WHERE json_extract(step, '$.coherence.kuramoto_r') IS NOT NULL""",
        """CREATE TABLE observations (
            session TEXT NOT NULL, step TEXT NOT NULL, facts TEXT NOT NULL,
            PRIMARY KEY (session, step)
        )""",
        "CREATE TABLE requirements (session TEXT PRIMARY KEY, required TEXT NOT NULL)",
        """CREATE TABLE baselines (
            session TEXT NOT NULL, project TEXT NOT NULL, baseline BLOB NOT NULL,
            PRIMARY KEY (session, project)
        )""",
        "CREATE TABLE unfinished (id TEXT PRIMARY KEY, process TEXT NOT NULL, step TEXT NOT NULL)",
        "CREATE TABLE consent (flag TEXT PRIMARY KEY, given INTEGER NOT NULL)",
        "CREATE TABLE policy (only INTEGER PRIMARY KEY CHECK (only = 1), sha256 TEXT NOT NULL)",
        """CREATE TABLE identities (
            id TEXT PRIMARY KEY, claims TEXT NOT NULL, revoked INTEGER NOT NULL DEFAULT 0
        )""",
        """CREATE TABLE allowances (
            id TEXT PRIMARY KEY, session TEXT NOT NULL, effects TEXT NOT NULL,
            seconds REAL NOT NULL, seconds_used REAL NOT NULL DEFAULT 0,
            microdollars INTEGER NOT NULL, microdollars_used INTEGER NOT NULL DEFAULT 0,
            revoked INTEGER NOT NULL DEFAULT 0
        )""",
        """CREATE TABLE approvals (
            id TEXT PRIMARY KEY, digest TEXT NOT NULL, status TEXT NOT NULL, expires REAL NOT NULL,
            request TEXT NOT NULL, decided_by TEXT, comment TEXT
        )""",
        "CREATE INDEX approvals_by_digest ON approvals (digest)",
        """CREATE TABLE handles (
            ref TEXT PRIMARY KEY, kind TEXT NOT NULL, owner TEXT NOT NULL, expires REAL,
            revoked INTEGER NOT NULL DEFAULT 0, record TEXT NOT NULL
        )""",
    ),
    (
        "CREATE TABLE trust (folder TEXT PRIMARY KEY, digest TEXT NOT NULL, time REAL NOT NULL)",
        """CREATE TABLE memories (
            id TEXT PRIMARY KEY, scope TEXT NOT NULL, owner TEXT NOT NULL, record TEXT NOT NULL
        )""",
        "CREATE INDEX memories_by_owner ON memories (scope, owner)",
        "CREATE TABLE sources (id TEXT PRIMARY KEY, project TEXT NOT NULL, record TEXT NOT NULL)",
        """CREATE TABLE passages (
            source TEXT NOT NULL, number INTEGER NOT NULL, place TEXT NOT NULL, text TEXT NOT NULL,
            PRIMARY KEY (source, number)
        )""",
        """CREATE TABLE notes (
            number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE,
            project TEXT NOT NULL, status TEXT NOT NULL, priority INTEGER NOT NULL,
            record TEXT NOT NULL
        )""",
        "CREATE INDEX notes_in_order ON notes (project, status, priority DESC, number)",
    ),
    (
        "ALTER TABLE notes ADD COLUMN updated REAL NOT NULL DEFAULT 0",
        "ALTER TABLE notes ADD COLUMN due REAL NOT NULL DEFAULT 0",
        "ALTER TABLE notes ADD COLUMN lease TEXT",
        "ALTER TABLE notes ADD COLUMN wakes_on TEXT",
        "ALTER TABLE notes ADD COLUMN seconds REAL NOT NULL DEFAULT 0",
        "CREATE INDEX notes_by_age ON notes (project, number)",
        "CREATE INDEX notes_by_change ON notes (project, updated)",
        "CREATE INDEX notes_asleep ON notes (project, wakes_on, due) WHERE wakes_on IS NOT NULL",
        """CREATE TABLE heartbeats (
            id TEXT PRIMARY KEY, project TEXT NOT NULL, process TEXT NOT NULL,
            started REAL NOT NULL, beat REAL, until_empty INTEGER NOT NULL,
            stopped REAL, ended INTEGER NOT NULL DEFAULT 0
        )""",
    ),
    payments.STATEMENTS,
    forwarding.STATEMENTS,
    tuple(it for part in (genome, recalls, traffic, governor, peers) for it in part.STATEMENTS),
    (*trajectories.STATEMENTS, *deployments.STATEMENTS),
    cards.STATEMENTS,
)


def transaction() -> AbstractContextManager[sqlite3.Connection]:
    """Holds the write lock, so what is read inside stays true until the end."""
    return transaction_in(_path(), MIGRATIONS, _IF_DAMAGED)


def _path() -> Path:
    return user_state() / "carl.db"


class Connection:
    """It stays open, for what is done at each request. One thread at a time.

    Unlike `transaction`, it reads without the write lock, and doesn't wait for the disk:
    a power cut can lose its newest writes, but can't damage the database.
    """

    def __init__(self) -> None:
        self._path = _path()
        # The transaction makes the file and its tables.
        with transaction():
            self._db = sqlite3.connect(self._path, timeout=BUSY_SECONDS, check_same_thread=False)
        weakref.finalize(self, self._db.close)
        with self.used() as db:
            db.execute("PRAGMA synchronous = NORMAL")

    @contextmanager
    def used(self) -> Iterator[sqlite3.Connection]:
        with _explained(self._path, _IF_DAMAGED), self._db:
            yield self._db


@contextmanager
def transaction_in(path: Path, migrations: Migrations, hint: str) -> Iterator[sqlite3.Connection]:
    """A camp has a database of its own."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        path.touch(mode=0o600)
    with (
        _explained(path, hint),
        closing(sqlite3.connect(path, timeout=BUSY_SECONDS, isolation_level=None)) as db,
    ):
        _use_wal(db)
        db.execute("BEGIN IMMEDIATE")
        _migrate(db, path, migrations)
        yield db
        db.execute("COMMIT")


@contextmanager
def _explained(path: Path, hint: str) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise CarlError("carl.database.unusable", f"Can't use {path}: {error}.", hint) from error


def _use_wal(db: sqlite3.Connection) -> None:
    # Switching a new database to WAL ignores the busy timeout, so racing processes must retry.
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _migrate(db: sqlite3.Connection, path: Path, migrations: Migrations) -> None:
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > len(migrations):
        raise CarlError(
            "carl.format.too_new",
            f"The database has format {version}, and this CARL knows up to {len(migrations)}.",
            "Upgrade CARL, or point CARL_HOME at another folder.",
        )
    if version == 1:
        # From format 2 it holds steps, with the user's prompts and paths.
        path.chmod(0o600)
    for number, statements in enumerate(migrations[version:], version + 1):
        for statement in statements:
            db.execute(statement)
        db.execute(f"PRAGMA user_version = {number}")
