"""What a connection leaves on disk, so that another process can finish it after a kill."""

import json
import shutil
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

from carl.agent.trajectories import keeping
from carl.autonomy import notes
from carl.handles.browser import pages
from carl.handles.table import ANYONE
from carl.runtime import gate, registry
from carl.runtime.access import allowances, approvals
from carl.runtime.database import transaction
from carl.runtime.operation import Context
from carl.runtime.project import user_state
from carl_core.errors import CarlError, InputError, as_carl_error, too_new
from carl_core.files import locked, write_json
from carl_core.steps import Chain

FORMAT = 1
RECORD, LOAN = "connection.json", "loan.json"


def _root() -> Path:
    """Beside the folders of added servers, one of which may have any name."""
    return user_state() / "mcp" / "connections"


@dataclass
class Trace:
    """Its folder is locked for as long as the connection lasts."""

    session: str
    identity: str
    actor: str
    project: str
    began: float | None = None
    """Of the stretch of calls that is still open."""

    @property
    def folder(self) -> Path:
        return _root() / self.session

    def save(self) -> None:
        write_json(self.folder / RECORD, {"format": FORMAT, **asdict(self)})

    def keep_calls(self, server: Context) -> None:
        if self.began is not None:
            chain, project = Chain(self.session, self.actor), Path(self.project)
            keeping.close_calls(
                server, chain, source="mcp", project=project, began=self.began, stop="done"
            )

    def finish(self, server: Context) -> None:
        """Revoking the identity would stop a run or a note, so that waits until they have ended."""
        if self.began is not None:
            self.keep_calls(server)
            self.began = None
            self.save()
        # Each is a whole browser, which mustn't wait for a run.
        for page in pages.VAULT.handles(ANYONE):
            if page.owner == self.identity and page.state(time.time()) == "live":
                pages.VAULT.revoke(page.ref, ANYONE)
        if self._has_work(server):
            return
        gate.run("identity.revoke", {"identity": self.identity}, Context(server.cwd, tokens=()))
        allowances.revoke([each.id for each in allowances.granted(self.session)])
        for each in approvals.requests():
            if each["session"] == self.session and each["status"] in ("pending", "approved"):
                approvals.withdraw(each["id"])
        shutil.rmtree(self.folder)

    def _has_work(self, server: Context) -> bool:
        unfinished = """status IN ('queued', 'processing', 'waiting')
            AND json_extract(record, '$.identity') = ?"""
        with transaction() as db:
            if notes.select(db, unfinished, self.identity):
                return True
        runs = registry.known_runs(Path(self.project), everywhere=False)
        return any(
            each.get("session") == self.session and each["status"] == "running"
            for each in registry.newest_first(runs, server.warn_of)
        )


@dataclass
class Loan:
    """`--allow-minutes`, as one allowance for all of a token's connections.

    Its folder is locked for as long as the server runs.
    """

    allowance: str
    sessions: list[str]

    @property
    def folder(self) -> Path:
        return _root() / self.allowance

    def save(self) -> None:
        write_json(self.folder / LOAN, {"format": FORMAT, **asdict(self)})

    def finish(self, server: Context) -> None:
        """A run that has outlived its connection still draws on it."""
        if not any((_root() / each).exists() for each in self.sessions):
            allowances.revoke([self.allowance])
            shutil.rmtree(self.folder)


def finish_abandoned(server: Context) -> None:
    for record in [*_root().glob(f"*/{RECORD}"), *_root().glob(f"*/{LOAN}")]:
        with ExitStack() as held:
            try:
                held.enter_context(locked(record.parent, wait=False))
                _read(record).finish(server)
            except (BlockingIOError, FileNotFoundError):
                # It is open, or another server has just finished it.
                continue
            except (CarlError, OSError) as cause:
                server.warn_of(as_carl_error(cause))


def _read(record: Path) -> Trace | Loan:
    try:
        stored = json.loads(record.read_text(encoding="utf-8"))
        if (version := stored.pop("format")) > FORMAT:
            raise too_new("A connection's record", version, FORMAT)
        return Loan(**stored) if record.name == LOAN else Trace(**stored)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        hint = "Delete its folder, and end its agent with `carl identity revoke`."
        raise InputError("carl.mcp.damaged", f"{record} can't be read: {error}.", hint) from error
