"""A search from its profile to its config."""

import math
import os
import shlex
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from carl.engine.hardware import release_memory
from carl.research.optimizing import knobs, quality, reasons
from carl.research.optimizing.knobs import Asked, Change, Values
from carl.research.optimizing.profiling import profile_of
from carl.research.optimizing.record import FILE, Attempt, Profile, Record, Trained
from carl.research.optimizing.start import with_values
from carl.research.optimizing.timing import Race, Unworkable, blaming_the_change
from carl.research.optimizing.writing import write_config
from carl.research.running import alone, resumed_by
from carl.research.tuning.trials import MOST_KILLS
from carl.runtime.operation import Event
from carl.runtime.project import runs_folder
from carl.runtime.runs import RECORD, Run
from carl.train.trainer import CHECKPOINT
from carl_core.errors import CarlError, Interrupted
from carl_core.files import remove_partial_writes, write_text
from carl_core.hashing import hash_value

OUT_OF_MEMORY, KILLED = "carl.train.out_of_memory", "carl.optimize.killed"
_WORTH_RELEASING = 0.1
"""Seconds in a step. A smaller model's memory isn't worth the time that collecting it takes."""


class _OutOfTime(Interrupted):
    """To a run it is a stop like any other, so the run saves."""


class Search:
    def __init__(self, race: Race, asked: Asked, minutes: float | None) -> None:
        self._race, self._start, self._asked = race, race.start, asked
        self._context = race.start.runner.context
        self._id = self._start.id([*asked.items()], race.rounds, float(race.min_speedup))
        self._folder = runs_folder(self._context.cwd).parent / "optimizations" / self._id
        self._deadline = time.monotonic() + 60 * minutes if minutes else None
        self._record = Record()
        self._kept: dict[str, Any] = {}
        self._tried: list[dict[str, Any]] = []
        self._too_large: int | None = None
        self._out_of_time = False

    def outline(self) -> dict[str, Any]:
        self._record.profile = profile_of(self._start)
        for change in self._changes():
            self._note(change, Attempt(decision="not_tried", reason="This is a dry run."))
        return self._result("dry_run", None)

    def run(self, source: Path | None, *, fresh: bool) -> dict[str, Any]:
        self._folder.mkdir(parents=True, exist_ok=True)
        if not (ignore := self._folder.with_name(".gitignore")).exists():
            write_text(ignore, "*\n")
        again = "the same command" + ", without --fresh" * fresh
        with alone(self._folder, f"optimization {self._id}"), resumed_by(again):
            self._open(fresh=fresh)
            for change in self._changes():
                self._note(change, Attempt() if change.pointless else self._settle(change))
            file = self._write(source) if self._kept else None
        unfinished = any(each["decision"] == "not_tried" for each in self._tried)
        return self._result("out_of_time" if unfinished else "completed", file)

    def _open(self, *, fresh: bool) -> None:
        remove_partial_writes(self._folder)
        call_id = self._context.call_id
        # The same call, made again after a crash, has started afresh already.
        mark = self._folder / f"call-{hash_value(call_id)[:16]}"
        if fresh and not (call_id and mark.exists()):
            for run in self._folder.glob("run-*"):
                shutil.rmtree(run)
            (self._folder / FILE).unlink(missing_ok=True)
            if call_id:
                write_text(mark, "")
        self._record = Record.read(self._folder)
        if self._record.profile:
            self._say(f"Optimization {self._id} goes on from what it has measured before.")
            return
        self._record.profile = profile_of(self._start)
        self._save()

    @property
    def _profile(self) -> Profile:
        assert self._record.profile
        return self._record.profile

    @property
    def _now(self) -> Values:
        return knobs.in_effect(self._start.given, self._profile) | self._kept

    def _changes(self) -> Iterator[Change]:
        """A key's values are chosen only when its turn comes, from what has been kept by then."""
        for key, given in self._asked.items():
            yield from knobs.changes(key, given, self._now, self._profile, self._too_large)

    def _settle(self, change: Change) -> Attempt:
        attempt = self._record.attempts.setdefault(change.name, Attempt())
        if not (attempt.decision or self._out_of_time):
            try:
                self._try(change, attempt)
            except Unworkable as fault:
                attempt.decision, attempt.code = "unavailable", fault.code
                attempt.reason = fault.message
            except _OutOfTime:
                self._out_of_time = True
            # Or the next change would still be loaded, compiled and warmed up.
            self._out_of_time |= self._is_late
            self._save()
        if not attempt.decision:
            return Attempt(decision="not_tried", reason="The time ran out first.")
        self._say(f"{change.name}: {attempt.decision.replace('_', ' ')}. {attempt.reason}")
        if attempt.decision == "kept":
            self._kept |= change.values
        if change.key == knobs.BUDGET and attempt.code in (OUT_OF_MEMORY, KILLED):
            self._too_large = change.values[knobs.BUDGET]
        return attempt

    def _try(self, change: Change, attempt: Attempt) -> None:
        start, race, values = self._start, self._race, self._kept | dict(change.values)
        self._time(change, attempt)
        attempt.speed = race.speed(attempt.timing)
        fast = reasons.of_speed(attempt.speed, race.min_speedup, start.whole.total_steps)
        if not attempt.speed["faster"]:
            attempt.decision, attempt.reason = "not_faster", fast
            return
        # Always against the start, or each kept change could use up a margin of its own.
        baseline, run = self._trained({}), self._run_of(values)
        step = run.read()["step"] if (run.path / RECORD).exists() else 0
        with self._counting_kills(attempt, race.rounds + step), blaming_the_change():
            candidate = self._trained(values)
        attempt.quality = quality.compared(start.judged, baseline, candidate)
        attempt.decision, good = reasons.of_quality(attempt.quality, start.more_dev_rows)
        attempt.reason = f"{fast} {good}"

    def _time(self, change: Change, attempt: Attempt) -> None:
        timing, whole = attempt.timing, self._start.whole
        if self._race.is_over(timing):
            return

        def done() -> None:
            self._save()
            self._doing(f"Timing {change.name}: round {len(timing.rounds)}/{self._race.rounds}")
            self._check_time()

        self._doing(f"Timing {change.name}: warming up")
        self._release()
        before, after = (with_values(whole, {**self._now, **it}) for it in ({}, change.values))
        with self._counting_kills(attempt, len(timing.rounds)):
            self._race.run(before, after, timing, done)

    def _run_of(self, values: Values) -> Run:
        return Run(self._folder / f"run-{hash_value(values)[:8] if values else 'start'}")

    def _trained(self, values: Values) -> Trained:
        run, runner = self._run_of(values), self._start.runner
        if run.id not in self._record.trained:
            what = " ".join(knobs.assignments(values)) or "the starting config"
            self._say(f"Training with {what}, to compare on the dev rows.")
            self._release()
            plan = with_values(self._start.judged, values)
            runner.finish_apart(plan, run, self._watch)
            if failure := run.read()["failure"]:
                (run.path / CHECKPOINT).unlink(missing_ok=True)
                hint = "Check that `carl train` works with this config."
                raise CarlError(failure["code"], f"Training failed: {failure['message']}", hint)
            self._doing(f"Scoring {what} on {self._start.dev_rows} dev rows")
            self._record.trained[run.id] = quality.assess(run, plan, runner)
            self._save()
        for weights in filter(Path.is_dir, (run.path / "adapter", run.path / "model")):
            shutil.rmtree(weights)
        return self._record.trained[run.id]

    @contextmanager
    def _counting_kills(self, attempt: Attempt, place: int) -> Iterator[None]:
        """Or resuming would never get past a change that is too big for the machine."""
        attempt.killed_at += [place] * attempt.at_work
        if attempt.killed_at.count(place) >= MOST_KILLS:
            why = f"The process was killed {MOST_KILLS} times at one step, perhaps for its memory."
            raise Unworkable(KILLED, why)
        attempt.at_work = True
        self._save()
        try:
            yield
        finally:
            attempt.at_work = False
            self._save()

    def _watch(self, event: Event) -> None:
        if event.kind == "step":
            self._check_time()

    @property
    def _is_late(self) -> bool:
        return self._deadline is not None and time.monotonic() > self._deadline

    def _check_time(self) -> None:
        if self._is_late:
            raise _OutOfTime

    def _release(self) -> None:
        if max(stage.step_seconds for stage in self._profile.stages) > _WORTH_RELEASING:
            release_memory()

    def _save(self) -> None:
        self._record.write(self._folder)

    def _note(self, change: Change, attempt: Attempt) -> None:
        if change.pointless:
            attempt = Attempt(decision="skipped", reason=change.pointless)
        told = attempt.model_dump(include={"decision", "reason", "code", "speed", "quality"})
        self._tried.append({"change": change.name} | told)

    @property
    def _speedup(self) -> float:
        kept = (each["speed"]["speedup"] for each in self._tried if each["decision"] == "kept")
        return float(math.prod(kept))

    def _write(self, source: Path | None) -> Path:
        heading = f"By `carl optimize`, which kept {' '.join(knobs.assignments(self._kept))}."
        config = knobs.changed(self._start.given, self._kept)
        return write_config(config, source, heading, self._context)

    def _result(self, status: str, file: Path | None) -> dict[str, Any]:
        shown = file and os.path.relpath(file, self._context.cwd)
        return {
            "status": status,
            "kept": knobs.assignments(self._kept),
            "speedup": self._speedup,
            "config": file and str(file),
            "command": shown and shlex.join(["carl", "train", "--config", shown]),
            "tried": self._tried,
            "profile": self._profile.model_dump(),
            "dev_rows": self._start.dev_rows,
            "optimize_id": self._id,
            "optimize_dir": None if status == "dry_run" else str(self._folder),
            "warnings": [
                *self._start.whole.warnings,
                *reasons.blind_spots(self._profile),
                *reasons.doubts(self._tried),
            ],
        }

    def _say(self, message: str) -> None:
        self._context.emit(Event("info", message))

    def _doing(self, message: str) -> None:
        self._context.emit(Event("activity", message))
