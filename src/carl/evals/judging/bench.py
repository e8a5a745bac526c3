"""Putting questions to every judge at once. No judge sees another's reply."""

from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import replace
from queue import SimpleQueue

from carl.evals.judging import cache
from carl.evals.judging.juror import Juror, Word
from carl.evals.judging.purse import Cost, Purse
from carl.evals.judging.questions import Question
from carl.evals.judging.settings import Judge
from carl.llm.types import Charge
from carl.runtime.operation import Context, Event

PROGRESS_STEPS = 4


class Bench:
    def __init__(self, settings: Judge, context: Context) -> None:
        self._context, self._purse = context, Purse.of(settings, context)
        self._tally = self._purse.new_tally()
        self.jurors = [
            Juror(each, settings, context, self._purse, self._charge) for each in settings.models
        ]
        self._events: SimpleQueue[Event] = SimpleQueue()
        self._told: set[object] = set()
        # The judges' threads are stopped through this, and speak through the caller's thread.
        self._theirs = replace(context, emit=self._events.put)

    def ask(self, asked: Sequence[Question]) -> dict[str, dict[Question, Word]]:
        """By judge. A question that comes twice is paid for once."""
        keys = {(juror, it): juror.key(it) for it in asked for juror in self.jurors}
        known = cache.recall(keys.values())
        words = {pair: Word(*known[key]) for pair, key in keys.items() if key in known}
        self._tally.cached += len(words)
        words |= self._hear([pair for pair in keys if pair not in words])
        return {juror.name: {it: words[juror, it] for it in asked} for juror in self.jurors}

    def _hear(self, due: list[tuple[Juror, Question]]) -> dict[tuple[Juror, Question], Word]:
        self._theirs.stop_requested = False
        with ExitStack() as stack:
            pools = {it: stack.enter_context(ThreadPoolExecutor(it.seats)) for it in self.jurors}
            for juror in self.jurors:
                juror.begin()
            calls = {
                (juror, question): pools[juror].submit(juror.ask, question, self._theirs)
                for juror, question in due
            }
            try:
                self._wait([*calls.values()])
            except BaseException as error:
                for pool in pools.values():
                    pool.shutdown(wait=False, cancel_futures=True)
                # At the cap, the calls under way are paid for, so their verdicts are worth having.
                self._theirs.stop_requested = getattr(error, "exit_code", None) != 3
                raise
        return {pair: call.result() for pair, call in calls.items()}

    def _wait(self, calls: list[Future[Word]]) -> None:
        waiting, shown = {*calls}, 0
        while waiting:
            self._context.poll()
            done, waiting = wait(waiting, 0.1, FIRST_EXCEPTION)
            self._pass_on_events()
            for call in done:
                call.result()
            heard = len(calls) - len(waiting)
            if waiting and (step := PROGRESS_STEPS * heard // len(calls)) > shown:
                shown = step
                self._context.emit(Event("activity", f"Asking the judges: {heard}/{len(calls)}"))

    def _pass_on_events(self) -> None:
        while not self._events.empty():
            event = self._events.get()
            # Every call to a busy provider would say the same.
            said = event.data.get("code", event.message)
            if (said := (said, event.data.get("judge"))) not in self._told:
                self._told.add(said)
                self._context.emit(event)

    def _charge(self, name: str, charge: Charge) -> None:
        self._tally.charges.append((name, charge))

    def cost(self) -> Cost:
        return self._tally.cost()

    def take_cost(self) -> Cost:
        """And count afresh, since one plan may be trained as several runs."""
        taken, self._tally = self._tally, self._purse.new_tally()
        return taken.cost()
