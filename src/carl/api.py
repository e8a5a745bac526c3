"""The Python API: four operations, with Python's values for arguments. Each passes the gate."""

import json
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from numbers import Real
from typing import Any

from carl.runtime.operation import Context, Event
from carl_core import coherence
from carl_core.errors import InputError, Interrupted
from carl_core.files import to_json

Result = dict[str, Any]
Name = str | os.PathLike[str]
Model = Name | Mapping[str, Any]
"""A run's id, a folder or a Hub id; or what `train` returned."""
Scores = Model | Iterable[float] | Mapping[Any, float]
Columns = str | Mapping[str, str | None]
OnEvent = Callable[[Event], None]


def train(
    config: Name | None = None,
    *,
    model: Name | None = None,
    data: Name | None = None,
    method: str | None = None,
    columns: Columns | None = None,
    settings: Mapping[str, Any] | Iterable[str] = (),
    on_event: OnEvent | None = None,
    **flags: Any,
) -> Result:
    """Train, and compare with the starting model on held-out rows, as `carl train` does.

        run = carl.train(model="my/model", data="rows.csv", settings={"training.steps": 20})

    `config` is by default carl.yaml. `model`, `data`, `method`, `columns` and `settings` override
    it, `on_event` gets the progress, and the command's other flags are keywords, as `resume=` is.
    The verdict is the result's `gate`. Ctrl-C saves the run, and raises KeyboardInterrupt.
    """
    given = {"config": config, "model": model, "data": data, "method": method}
    given |= {"columns": _columns(columns)}
    changes = [*_assignments(settings)] if isinstance(settings, Mapping) else settings
    return _call("train", on_event, **given, settings=changes, **flags)


def evaluate(
    model: Model,
    data: Name | None = None,
    *,
    scorer: str | None = None,
    columns: Columns | None = None,
    like: Model | None = None,
    on_event: OnEvent | None = None,
    **flags: Any,
) -> Result:
    """Score a model, by default on its run's test rows, as `carl eval run` does."""
    given = {"model": _named(model), "data": data, "scorer": scorer, "like": _named(like)}
    return _call("eval.run", on_event, **given, columns=_columns(columns), **flags)


def compare(
    baseline: Scores,
    candidate: Scores | None = None,
    *,
    min_gain: float = 0,
    lower_is_better: bool = False,
    on_event: OnEvent | None = None,
    **flags: Any,
) -> Result:
    """The gain, its 95% interval and a verdict, as `carl eval compare` gives them.

    Each side is a run, a file, a list of scores in row order, or a dict of them by row id.
    A run by itself is compared with the model that it started from.
    """
    sides = {"baseline": _side("baseline", baseline), "candidate": _side("candidate", candidate)}
    rules = {"min_gain": min_gain, "lower_is_better": lower_is_better}
    return _call("eval.compare", on_event, **sides, **rules, **flags)


def measure_coherence(
    model: Model, prompt: str, *, on_event: OnEvent | None = None, **flags: Any
) -> Result:
    """How sure the model is of its answer, token by token: `carl infer`, with every measure.

    Coherence is not correctness. A model that has collapsed is perfectly coherent.
    """
    answer = _call("infer", on_event, model=_named(model), prompt=prompt, **flags)
    phis, chances = ([each[key] for each in answer["tokens"]] for key in ("phi", "probability"))
    trace = coherence.trace(phis, chances)
    return answer | asdict(trace) | {"composite": trace.composite()}


def _call(name: str, on_event: OnEvent | None, /, **arguments: Any) -> Result:
    from carl.runtime import gate, index

    if not (on_event is None or callable(on_event)):
        raise _invalid("`on_event` must be a function.", "Try on_event=print.")
    context = Context(emit=on_event or _warn)
    with _saving_on_ctrl_c(context) if index.load(name).stops_safely else nullcontext():
        result: Result = gate.run(name, arguments, context)
    return result


@contextmanager
def _saving_on_ctrl_c(context: Context) -> Iterator[None]:
    """As the command does: the first asks the work to stop, and a second insists."""

    def request_stop(*_: object) -> None:
        context.stop_requested = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    is_main = threading.current_thread() is threading.main_thread()
    # A program that has a handler of its own keeps it.
    if is_ours := is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, request_stop)
    try:
        yield
    except Interrupted as error:
        if not (context.stop_requested or isinstance(error.__cause__, KeyboardInterrupt)):
            raise
        # No CarlError, or a loop that catches those would go on to its next run.
        raise KeyboardInterrupt(f"{error.message} {error.hint or ''}".strip()) from error
    finally:
        if is_ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)
    if context.stop_requested:
        raise KeyboardInterrupt("The work had ended already. `carl run list` has its run.")


def _warn(event: Event) -> None:
    """With nobody listening, a warning must still reach the user."""
    if event.kind == "warning":
        import logging

        logging.getLogger("carl").warning("%s", event.message)


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)


def _named(model: Model | None) -> Name | None:
    if not isinstance(model, Mapping):
        return model
    if not model.get("run_id"):
        raise _invalid("That result names no run.", "Give what `train` returned, with no dry run.")
    return str(model["run_id"])


def _columns(columns: Columns | None) -> str | None:
    if not isinstance(columns, Mapping):
        return columns
    if odd := next((name for name in columns.values() if "," in str(name)), None):
        hint = "Name it in the config, or with settings={'data.columns.PART': NAME}."
        raise _invalid(f"`columns` can't hold a name with a comma, as in '{odd}'.", hint)
    return ",".join(f"{part}={name or ''}" for part, name in columns.items()) or None


def _assignments(settings: Mapping[str, Any], within: str = "") -> Iterator[str]:
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            yield from _assignments(value, f"{within}{key}.")
        else:
            yield f"{within}{key}={json.dumps(value, default=_plain, ensure_ascii=False)}"


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    hint = "A run must be able to start again from its config, so name code as 'file.py:function'."
    raise _invalid(f"A setting can't be a {type(value).__name__}.", hint)


def _side(name: str, scores: Scores | None) -> Name | None:
    if scores is None or isinstance(scores, str | os.PathLike):
        return scores
    if isinstance(scores, Mapping) and "run_id" in scores:
        return _named(scores)
    # A set has no order by which to pair its rows.
    if not isinstance(scores, Iterable) or isinstance(scores, Set | bytes):
        hint = "Give a run, a file, or a score for each row."
        raise _invalid(f"The {name} can't be a {type(scores).__name__}.", hint)
    # A pandas Series has its rows' ids, as a dict does.
    rows = scores.items() if hasattr(scores, "items") else enumerate(scores)
    pairs = (f"{json.dumps(str(id))}:{to_json(_score(name, id, score))}" for id, score in rows)
    return f"{{{','.join(pairs)}}}"


def _score(name: str, id: object, score: Any) -> float | None:
    score = score.item() if getattr(score, "ndim", None) == 0 else score
    if score is not None and not isinstance(score, Real):
        message = f"Row {id} of the {name} is a {type(score).__name__}, and no score."
        raise _invalid(message, "Give one number for each row.")
    return None if score is None else float(score)
