"""Looking again and again, until the training ends."""

import math
import time
from collections.abc import Callable
from typing import Any

from carl.evals.observing.sources import Source
from carl.runtime.operation import Context, Event
from carl_core.errors import InputError, Interrupted

POLL_SECONDS = 0.25
PATIENCE = 8
"""Looks in a row that may fail, since a trainer writes its state in place."""
SHOWN = ("loss", "reward", "entropy", "phi")
Picture = dict[str, Any]


def follow(
    context: Context,
    find: Callable[[], Source],
    look: Callable[[Source], Picture],
    timeout: float | None,
) -> Picture:
    """After Ctrl-C it gives the last picture, marked as interrupted."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    source = find()
    stamp = _stamp(source)
    seen, failures, took = look(source), 0, 0.0
    said: set[tuple[str, int]] = set()
    try:
        if _goes_on(seen):
            _tell(context, seen, said)
        while _goes_on(seen) and time.monotonic() < deadline:
            # A long log is read whole each time, so it is read less often.
            _wait(context, min(deadline, time.monotonic() + max(POLL_SECONDS, 4 * took)))
            began = time.monotonic()
            try:
                # `last` stays the run that it was, while a trainer's folder gains checkpoints.
                source = source if source.run else find()
                if (now := _stamp(source)) == stamp:
                    continue
                before, seen, stamp, failures = seen, look(source), now, 0
            except (InputError, FileNotFoundError):
                if (failures := failures + 1) == PATIENCE:
                    raise
                continue
            took = time.monotonic() - began
            if seen["stages"] != before["stages"]:
                _tell(context, seen, said)
    except Interrupted:
        return seen | {"interrupted": True}
    return seen


def _stamp(source: Source) -> object:
    # A run that is killed changes no file.
    return source.run and source.run.read()["status"], source.stamp()


def _goes_on(seen: Picture) -> bool:
    return seen["status"] in (None, "running")


def _wait(context: Context, until: float) -> None:
    while (left := until - time.monotonic()) > 0:
        context.poll()
        time.sleep(min(POLL_SECONDS, left))


def _tell(context: Context, seen: Picture, said: set[tuple[str, int]]) -> None:
    curves = seen["stages"][-1]["curves"] if seen["stages"] else {}
    latest = {name: curves[name]["last"] for name in SHOWN if name in curves}
    values = "".join(f"  {name} {it:z.3f}" for name, it in latest.items() if it is not None)
    context.emit(Event("activity", f"step {seen['step']}{values}", {"observed": seen}))
    for finding in seen["findings"]:
        key = finding["code"], finding["stage_index"]
        if finding["level"] == "problem" and key not in said:
            said.add(key)
            context.emit(Event("warning", finding["message"], {"code": finding["code"]}))
