"""`file.py:function` as a scorer, in TRL's reward signature or one row at a time."""

import inspect
import math
import sys
import traceback
from collections.abc import Callable, Sequence
from copy import deepcopy
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from carl.evals.calling import call_with
from carl.evals.environments.calculator import Calculator
from carl.evals.environments.environment import METHODS, Environment
from carl.evals.scorers import CALCULATOR, Attempt, BuiltIn, Score, Scorer
from carl.runtime.access.pins import read_code
from carl.runtime.runs import RECORD
from carl_core.errors import InputError, Refused, nearest
from carl_core.hashing import hash_value


def split_reference(name: str) -> tuple[Path, str] | None:
    """The file and the function, if `name` is of the form file.py:function."""
    file, _, function = name.rpartition(":")
    return (Path(file), function) if file.endswith(".py") and function else None


def load_scorer(name: str, pattern: str | None = None) -> Scorer:
    reference = split_reference(name)
    if not reference:
        is_calculator = name == CALCULATOR
        return Environment(name, Calculator) if is_calculator else BuiltIn.named(name, pattern)
    file, attribute = reference
    module = _run_file(file, name := f"{file.name}:{attribute}")
    if not callable(found := getattr(module, attribute, None)):
        close = nearest(attribute, (k for k, v in vars(module).items() if callable(v)))
        raise InputError(
            "carl.scorer.invalid",
            f"{file} has no function '{attribute}'.",
            f"Did you mean '{close}'?" if close else "Write it as file.py:function.",
        )
    is_environment = isinstance(found, type) and any(hasattr(found, each) for each in METHODS)
    return Environment(name, found) if is_environment else UserScorer(name, found)


def describe_failure(error: Exception, scorer: str) -> str:
    """The exception, and the last line of the user's file that it passed through."""
    file = scorer.rpartition(":")[0]
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename.endswith(file)]
    place = f" ({Path(file).name}, line {frames[-1].lineno})" if file and frames else ""
    return f"{type(error).__name__}: {error}{place}"


class UserScorer:
    best = None

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self._function = name, function
        self._parameters = inspect.signature(function).parameters
        self.logged: dict[str, float] = {}
        """What the function passed to `log_metric` in its last call."""

    def __call__(self, attempts: Sequence[Attempt], step: int = 0) -> list[Score]:
        if "completion" in self._parameters and "completions" not in self._parameters:
            return [score for a in attempts for score in self._guarded(self._call_one, [a], step)]
        return self._guarded(self._call_batch, attempts, step)

    def _guarded(
        self,
        call: Callable[[Sequence[Attempt], int], Any],
        attempts: Sequence[Attempt],
        step: int,
    ) -> list[Score]:
        try:
            returned = call(attempts, step)
            if isinstance(returned, str | dict) or not hasattr(returned, "__iter__"):
                raise TypeError(f"it returned a {type(returned).__name__}, not a list of numbers")
            values = [math.nan if value is None else float(value) for value in returned]
            if len(values) != len(attempts):
                raise ValueError(
                    f"it returned {len(values)} scores for {len(attempts)} completions"
                )
        except SystemExit as leaving:
            return [Score(None, "error", RuntimeError(f"it called exit({leaving.code})"))] * len(
                attempts
            )
        except Exception as error:  # noqa: BLE001 - the user's code; every caller reports the error
            return [Score(None, "error", error)] * len(attempts)
        return [Score(v) if math.isfinite(v) else Score(None, "missing") for v in values]

    def _call_one(self, attempts: Sequence[Attempt], step: int) -> list[Any]:
        (attempt,) = attempts
        row = attempt.row
        given = {"prompt": row.prompt[-1]["content"], "completion": attempt.text}
        return [call_with(self._function, {"answer": row.gold, **row.columns, **given})]

    def _call_batch(self, attempts: Sequence[Attempt], step: int) -> Any:
        rows = [attempt.row for attempt in attempts]
        names = dict.fromkeys(name for row in rows for name in row.columns)
        self.logged = {}
        return call_with(
            self._function,
            {
                "answer": [row.gold for row in rows],
                **{name: [row.columns.get(name) for row in rows] for name in names},
                "prompts": [
                    deepcopy(row.prompt) if row.conversational else row.prompt[-1]["content"]
                    for row in rows
                ],
                "completions": [
                    [{"role": "assistant", "content": a.text}] if a.row.conversational else a.text
                    for a in attempts
                ],
                "completion_ids": [list(attempt.tokens) for attempt in attempts],
                "trainer_state": SimpleNamespace(global_step=step),
                "log_metric": lambda name, value: self.logged.update({str(name): float(value)}),
                "log_extra": lambda column, values: None,
            },
        )


def _missing(file: Path, scorer: str) -> InputError:
    # A run that was trained at a camp has its files in RUN/inputs/NUMBER.
    inputs = file.parent.parent
    if inputs.name == "inputs" and (inputs.parent / RECORD).exists():
        return InputError(
            "carl.scorer.invalid",
            f"Run {inputs.parent.name} uses {scorer}, and {file.name} isn't here: "
            "a job's Python isn't downloaded with its run.",
            f"Ask whoever sent the job for it, and put it at {file}. Or give `carl eval run` "
            f"your own copy, with --scorer {scorer}, or another scorer, such as --scorer exact.",
        )
    hint = "Check the path. In a config file, it is relative to that file."
    return InputError("carl.scorer.invalid", f"Can't load {file}: there is no such file.", hint)


def _run_file(file: Path, scorer: str) -> ModuleType:
    """Once for each version of the file, so that its functions share their module's state."""
    try:
        source = read_code(file)
        name = f"carl_user_{hash_value([str(file), source.hex()])[:12]}"
        if name not in sys.modules:
            module = sys.modules[name] = ModuleType(name)
            module.__file__ = str(file)
            # As for a script, the files beside it can be imported.
            sys.path.append(str(file.parent))
            try:
                exec(compile(source, file, "exec"), vars(module))
            except BaseException:
                del sys.modules[name]
                raise
    except Refused:
        raise
    except Exception as error:
        if isinstance(error, FileNotFoundError) and not file.exists():
            raise _missing(file, scorer) from error
        raise InputError(
            "carl.scorer.invalid",
            f"Can't load {file}: {describe_failure(error, scorer)}",
            "Mend the file. In a config file, its path is relative to that file.",
        ) from error
    return sys.modules[name]
