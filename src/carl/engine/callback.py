"""Our coherence metrics, for a trainer of transformers or TRL."""

import inspect
import warnings
from statistics import fmean
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_callback import CallbackHandler

from carl.engine.tapping import Measured, Tap
from carl_core.errors import InputError

MEANS = ("phi", "multiscale", "cloud", "discontinuity", "kuramoto_r")


class CoherenceCallback(TrainerCallback):  # type: ignore[misc]
    """Adds phi and the other coherence metrics to every training log: `callbacks=[...]`.

    It reads the trained tokens of the trainer's own forward passes, and changes nothing in them.
    `max_sequences` caps how many are measured in each optimiser step.
    """

    def __init__(self, max_sequences: int | None = None) -> None:
        if max_sequences is not None and (type(max_sequences) is not int or max_sequences < 1):
            message = f"max_sequences must be a whole number above 0, not {max_sequences!r}."
            raise InputError("carl.usage.invalid", message, "Leave it out to measure them all.")
        self._most = max_sequences
        self._tap: Tap | None = None
        self._measured: list[Measured] = []
        self._steps = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self.on_train_end(args, state, control)
        self._go_first()
        self._tap = Tap(given["model"], _warn)

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._tap:
            self._tap.open(self._most)

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        # Between steps the model has no hooks of ours, so none is saved or copied with it.
        if self._tap:
            self._measured += self._tap.close()
            self._steps += 1

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        logs = given["logs"]
        if "loss" not in logs or not self._measured:
            return
        # What the trainer logs itself, such as TRL's entropy, stays as it is.
        ours = {key: value for key, value in self._summary().items() if key not in logs}
        self._measured, self._steps = [], 0
        logs.update(ours)
        # The trainer has already put a copy of the logs in its history.
        state.log_history[-1].update(ours)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._tap:
            self._tap.close()
        self._tap, self._measured, self._steps = None, [], 0

    def _summary(self) -> dict[str, float]:
        """Under the names in our own train_history.jsonl."""
        traces = [each.trace for each in self._measured]
        tokens = [each.tokens for each in self._measured]
        return {
            **{name: fmean(getattr(trace, name) for trace in traces) for name in MEANS},
            "coherence": fmean(trace.composite() for trace in traces),
            "crystallizations": sum(trace.crystallizations for trace in traces) / self._steps,
            "meltings": sum(trace.meltings for trace in traces) / self._steps,
            "entropy": fmean([each.entropy for each in self._measured], tokens),
        }

    def _go_first(self) -> None:
        """A trainer calls its reporters before the user's callbacks, too early to see our values.

        It hands a callback neither itself nor its list of them, so that is found in the caller.
        """
        frame = inspect.currentframe()
        while frame and not isinstance(frame.f_locals.get("self"), CallbackHandler):
            frame = frame.f_back
        if not frame:
            _warn("Reporters that are called before this callback won't get its values.")
            return
        handler = frame.f_locals["self"]
        # A new list, since the old one is being gone through.
        handler.callbacks = sorted(handler.callbacks, key=lambda each: each is not self)


def _warn(message: str) -> None:
    warnings.warn(f"CoherenceCallback: {message}", RuntimeWarning, stacklevel=2)
