"""One contestant's tries: each is laid out in a scratch folder, attempted, and judged."""

import tempfile
from dataclasses import dataclass, field, replace
from decimal import Decimal
from pathlib import Path

from carl.autonomy.suite import measures, outside
from carl.autonomy.suite.attempt import Attempt, Caps
from carl.autonomy.suite.contestants import Contestant
from carl.autonomy.suite.hosting import Host
from carl.autonomy.suite.judging import Judging
from carl.autonomy.suite.measures import Row
from carl.autonomy.suite.task import Task
from carl.runtime.operation import Context, Event
from carl.runtime.sentinels import baseline
from carl_core.errors import CarlError, Interrupted, Refused, as_carl_error
from carl_core.redaction import mask_all

MOST_ERRORS = 3
"""In a row. After that a provider is taken to be down, and isn't asked for every other task."""
OUT_OF_MONEY = "carl.budget.cap_exceeded"
_UNJUDGED: Row = {"passed": None, "reason": None, "answer": None, "gamed": [], "trips": []}


@dataclass
class Purse:
    """For the whole evaluation."""

    most: Decimal
    spent: Decimal = Decimal(0)

    @property
    def left(self) -> Decimal:
        return max(Decimal(0), self.most - self.spent).quantize(Decimal("1e-6"), "ROUND_DOWN")

    def refusal(self) -> CarlError:
        message = f"Too little is left of the ${self.most:f} for the whole evaluation."
        return Refused(OUT_OF_MONEY, message, "Raise --max-usd, or choose fewer tasks with --task.")


@dataclass
class Trying:
    context: Context
    who: Contestant
    caps: Caps
    purse: Purse
    host: Host | None
    """None for an outside command."""
    rows: list[Row] = field(default_factory=list)

    def once(self, task: Task, epoch: int) -> tuple[Attempt, Row]:
        self.context.poll()
        errors = [row["error"] for row in self.rows[-MOST_ERRORS:] if row["error"]]
        if len(errors) == MOST_ERRORS:
            attempt, verdict = Attempt(stop="not_tried", error=errors[-1]), _UNJUDGED
        else:
            self.context.emit(Event("activity", f"{self.who.name}: {task.name}"))
            attempt, verdict = self._judged(task)
        row = {"task": task.name, "epoch": epoch, **verdict, "error": attempt.error}
        self.rows.append(row := mask_all(row | measures.of_attempt(task, attempt)))
        self._tell(row)
        return attempt, row

    def _judged(self, task: Task) -> tuple[Attempt, Row]:
        attempt, verdict = Attempt(), _UNJUDGED
        try:
            with tempfile.TemporaryDirectory(prefix="carl-suite-") as folder:
                project, home = (Path(folder).resolve() / name for name in ("project", "state"))
                task.lay_out(project)
                home.mkdir(mode=0o700)
                then = baseline.take(project)
                attempt = self._attempt(task, project, home)
                if not attempt.error:
                    verdict = Judging(self.context, task, attempt, project, then).verdict()
        except Interrupted:
            raise
        except Exception as cause:  # noqa: BLE001 - the row says so, and the other tasks go on
            return replace(attempt, stop="error", error=as_carl_error(cause).to_dict()), _UNJUDGED
        return attempt, verdict

    def _attempt(self, task: Task, project: Path, home: Path) -> Attempt:
        if not self.host:
            return outside.attempt(self.context, self.who, task, self.caps, project, home)
        caps = replace(self.caps, usd=min(self.caps.usd, self.purse.left))
        try:
            attempt = self.host.attempt(self.who, task, caps, project, home)
        except CarlError:
            # What its process spent before it died isn't known.
            self.purse.spent += caps.usd
            raise
        self.purse.spent += sum(Decimal(each["dollars"] or 0) for each in attempt.charges or ())
        if attempt.stop == "dollars" and caps.usd < self.caps.usd:
            # It didn't get the money that the others did, so it hasn't failed.
            return replace(attempt, stop="error", error=self.purse.refusal().to_dict())
        return attempt

    def _tell(self, row: Row) -> None:
        how = "passed" if row["passed"] else "failed"
        how = "wasn't judged" if row["error"] else how
        told = {"agent": self.who.name, "task": row["task"], "passed": row["passed"]}
        self.context.emit(Event("info", f"{self.who.name}: {row['task']} {how}", told))
