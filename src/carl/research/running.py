"""Many runs: in a row in this process, or side by side on a cluster."""

import gc
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from carl.research import spreading, withholding
from carl.research.spreading import Spread, Watch, Work
from carl.runtime import locking
from carl.runtime.journal import Journal
from carl.runtime.operation import Context, Event
from carl.runtime.runs import BASELINE, RECORD, RESUMABLE, Run
from carl.train import launch
from carl.train.config import config_of
from carl.train.needs import plan_uses
from carl.train.plan import Plan
from carl.train.schema import Config
from carl_core.errors import CarlError, InputError, Interrupted, Refused, as_carl_error
from carl_core.files import atomic_path
from carl_core.hashing import hash_value

UNTENDED = "untended"
_WORTH_COLLECTING = 1_000_000
"""Parameters. With torch loaded, a collection takes longer than a smaller model's whole run."""
NO_FAULT_OF_THE_USER = (
    *("carl.io.", "carl.extra.", "carl.compute."),
    *("carl.backend.unavailable", "carl.backend.broken"),
)
_OF_THE_MACHINE = (
    *(*NO_FAULT_OF_THE_USER, "carl.device.", "carl.model.", "carl.adapter.unavailable"),
    *("carl.data.changed", "carl.data.unreadable"),
)


@dataclass
class Runner:
    context: Context
    device: str
    spread: Spread | None = None
    """Where `training` and `resuming` work. `train` and `resume` always do so here."""
    _baselines: dict[str, Path] = field(default_factory=dict)
    _warned: set[str] = field(default_factory=set)

    def plan(self, config: Config, *, tested: bool = True) -> Plan:
        """What only steers isn't `tested`: its test rows stay held out, and are never scored."""
        for use in plan_uses(config, self.context):
            self.context.require(use)
        if self.spread:
            self._admit(config)
        plan = launch.plan_for(config, self.context)
        if not tested:
            plan.exams = {name: exam for name, exam in plan.exams.items() if name == "dev"}
        return plan

    def fit_to_leave(self, untested: Plan, folder: Path) -> Plan:
        """For a cluster, the rows that it needs are put in files of their own, in `folder`."""
        if not self.spread:
            return untested
        return withholding.without_test_rows(untested, folder, self.context)

    def side_by_side(self, next_work: Callable[[], Work[None] | None]) -> None:
        """It asks whenever there is room, and returns once nothing is given or under way."""
        if self.spread:
            self.spread.side_by_side(next_work)
            return
        while work := next_work():
            self.context.poll()
            for _ in work:
                pass

    def training(
        self,
        plan: Plan,
        label: str,
        apart: Path | None = None,
        began: Callable[[Run], None] = lambda run: None,
        watch: Watch = lambda event: None,
        **fields: Any,
    ) -> Work[Run]:
        """As `train`. The weights of a run that is `apart` don't come back from a cluster."""
        if not (spread := self.spread):
            return self.train(plan, apart, began, watch, **fields)

        def create(context: Context) -> Journal:
            journal = launch.create(plan, context, apart, target=spread.target, **fields)
            with journal.recording_failure():
                began(journal.run)
            return journal

        run = yield from spread.train(plan, label, watch, create, weights=not apart)
        assert run
        return run

    def resuming(
        self, run: Run, label: str, apart: Plan | None = None, watch: Watch = lambda event: None
    ) -> Work[bool]:
        """As `resume`. A job that is still out is taken up, and not started again."""
        self.require_within_reach(run)
        if not (spread := self.spread):
            return self.resume(run, watch=watch, plan=apart)
        if not (_may_resume(run) and (plan := apart or self._plan_of(run))):
            return False

        def reopen(context: Context) -> Journal | None:
            with self._or_anew():
                return launch.reopen(run, plan, context, target=spread.target)
            return None

        return bool((yield from spread.train(plan, label, watch, reopen, weights=not apart)))

    def require_within_reach(self, run: Run) -> None:
        """Or the same run would be trained twice, and its job would be left behind."""
        if not (run.path / RECORD).exists() or (record := run.read())["status"] != UNTENDED:
            return
        address = record["compute"]["address"]
        if not self.spread or self.spread.target.address != address:
            raise InputError(
                "carl.run.running",
                f"Run {run.id} still has a job on {address}.",
                f"Go on with --compute {address}. If that cluster is gone, delete {run.path}.",
            )

    def train(
        self,
        plan: Plan,
        apart: Path | None = None,
        began: Callable[[Run], None] = lambda run: None,
        watch: Callable[[Event], None] = lambda event: None,
        **fields: Any,
    ) -> Run:
        """A failure is left in the run's record. Only an interruption is raised."""
        self._admit(plan.config)
        with self._briefly(watch):
            journal = launch.create(plan, self.context, apart, **fields)
            with journal.recording_failure():
                began(journal.run)
            return self._carry_out(plan, journal)

    def resume(
        self,
        run: Run,
        *,
        watch: Callable[[Event], None] = lambda event: None,
        plan: Plan | None = None,
    ) -> bool:
        """Whether it could be. If not, its place is for a new run. Its config makes the `plan`."""
        with self._briefly(watch):
            if not (_may_resume(run) and (plan := plan or self._plan_of(run))):
                return False
            self._admit(plan.config)
            journal = None
            with self._or_anew():
                journal = launch.reopen(run, plan, self.context)
            if journal:
                self._carry_out(plan, journal)
        return bool(journal)

    def _plan_of(self, run: Run) -> Plan | None:
        with self._or_anew():
            return self.plan(config_of(run))
        return None

    @contextmanager
    def _or_anew(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if error.code == "carl.run.running":
                raise
            self.context.warn_of(CarlError(error.code, error.message, "It starts again."))

    def _admit(self, config: Config) -> None:
        target = self.spread.target if self.spread else None
        for use in spreading.uses(config, target, self.context):
            self.context.require(use)

    def finishing_apart(
        self, plan: Plan, run: Run, label: str, watch: Watch = lambda event: None
    ) -> Work[None]:
        """An unregistered run of this plan: begun, resumed, or left alone if it is complete."""
        begun = (run.path / RECORD).exists()
        if begun and run.read()["status"] == "completed":
            return
        if not (begun and (yield from self.resuming(run, label, plan, watch))):
            if run.path.exists():
                shutil.rmtree(run.path)
            yield from self.training(plan, label, run.path, watch=watch)

    def finish_apart(self, plan: Plan, run: Run, watch: Watch) -> None:
        self.side_by_side(partial(next, iter([self.finishing_apart(plan, run, "", watch)]), None))

    def _carry_out(self, plan: Plan, journal: Journal) -> Run:
        run, start = journal.run, _starting_point(plan, journal.run)
        if (known := self._baselines.get(start)) and not (run.path / BASELINE).exists():
            with atomic_path(run.path / BASELINE) as copy:
                shutil.copyfile(known, copy)
        try:
            launch.in_foreground(plan, journal, self.device)
        except (Interrupted, Refused):
            raise
        except CarlError:
            if run.read()["status"] != "failed":
                raise
        # The model holds cycles, and the next one needs its memory.
        if (run.surface()["engine"] or {}).get("parameters", 0) > _WORTH_COLLECTING:
            gc.collect()
        if (run.path / BASELINE).exists():
            self._baselines[start] = run.path / BASELINE
        return run

    @contextmanager
    def _briefly(self, watch: Callable[[Event], None]) -> Iterator[None]:
        """Each run would say the same few lines. Its own log still has them."""
        emit = self.context.emit

        def pass_on(event: Event) -> None:
            watch(event)
            if event.kind != "info" and event.message not in self._warned:
                emit(event)
            if event.kind == "warning":
                self._warned.add(event.message)

        self.context.emit = pass_on
        try:
            yield
        finally:
            self.context.emit = emit


def _may_resume(run: Run) -> bool:
    record = run.read()
    return record["status"] in (*RESUMABLE, "running") and not launch.is_hopeless(record)


def _starting_point(plan: Plan, run: Run) -> str:
    """All that decides the untrained model's scores. A new adapter changes nothing."""
    config, surface = plan.config.model_dump(mode="json"), run.surface()
    model = config["model"] | {"lora": bool(config["model"]["lora"])}
    prompt = [config["preprocessing"][key] for key in ("system_prompt", "chat_template")]
    rows = [row.id for row in plan.exams["test"].rows] if "test" in plan.exams else None
    # The file too, since the user's scorer may read columns that a row's id leaves out.
    file = surface["data"].get("test", {}).get("sha256")
    hashes = [surface.get(part) for part in ("code", "model_files", "model_settings")]
    # A backend may score the model itself.
    return hash_value([model, prompt, config["eval"], rows, file, hashes, plan.backend.name])


def raise_if_not_its_fault(failure: Mapping[str, Any]) -> None:
    """A full disk or a missing device says nothing of a config, and would fail the next one too."""
    if failure["code"].startswith(_OF_THE_MACHINE):
        kind = CarlError if failure["code"].startswith(NO_FAULT_OF_THE_USER) else InputError
        # Without the advice to resume that one run.
        hint = (failure["hint"] or "").partition("To continue the run")[0].strip()
        raise kind(failure["code"], failure["message"], hint)


def alone(folder: Path, what: str) -> AbstractContextManager[None]:
    message, hint = f"Another process is running {what}.", "Wait for it, or stop it."
    return locking.alone(folder, CarlError("carl.research.busy", message, hint))


@contextmanager
def resumed_by(command: str) -> Iterator[None]:
    """A run's own advice would be to resume that one run."""
    try:
        yield
    except (Interrupted, KeyboardInterrupt) as cause:
        error = as_carl_error(cause)
        error.message, error.hint = "Interrupted.", f"Go on with {command}."
        if error is cause:
            raise
        raise error from cause
