"""A tracker's process. In a run's folder, it copies the history until stdin says the end."""

import json
import os
import sys
from pathlib import Path
from select import select
from typing import Any

from carl.runtime.runs import HISTORY, VALIDATIONS
from carl.train.trackers.sinks import SINKS, Sink
from carl_core import redaction
from carl_core.files import locked, read_lines

POLL_SECONDS = 0.5


def copy(sink: Sink, folder: Path) -> None:
    offsets = {HISTORY: 0, VALIDATIONS: 0}
    waiting: list[dict[str, Any]] = []
    step, ending = 0, None

    def fresh(name: str) -> list[dict[str, Any]]:
        lines, offsets[name] = read_lines(folder / name, offsets[name])
        return lines

    while ending is None:
        if select([sys.stdin], [], [], POLL_SECONDS)[0]:
            # With nothing said, the training was killed.
            ending = json.loads(sys.stdin.readline() or '{"held_out": {}, "failed": true}')
        rows = [(line["step"], _numbers(line, "train/")) for line in fresh(HISTORY)]
        step = rows[-1][0] if rows else step
        # W&B takes steps only in order, so a score waits for the step that it follows.
        waiting += fresh(VALIDATIONS)
        rows += [(it["step"], {"eval/score": it["score"]}) for it in waiting if it["step"] <= step]
        waiting = [each for each in waiting if each["step"] > step]
        for at, values in sorted(rows, key=lambda row: row[0]):
            sink.log(at, values)
        sink.flush()
    if held_out := _numbers(ending["held_out"], "held_out/"):
        sink.log(step, held_out)
    sink.close(failed=ending["failed"])


def _numbers(line: dict[str, Any], prefix: str) -> dict[str, float]:
    found: dict[str, float] = {}
    for key, value in line.items():
        if isinstance(value, dict):
            found |= _numbers(value, f"{prefix}{key}/")
        elif isinstance(value, int | float) and key != "step":
            found[prefix + key] = value
    return found


def main(name: str, about: str) -> int:
    redaction.remember_environment()
    # What the library prints is not for the training to read.
    with os.fdopen(os.dup(1), "w") as parent:
        os.dup2(2, 1)
        try:
            (own := Path.cwd() / name).mkdir(exist_ok=True)
            # The process of a run that was killed may still be catching up.
            with locked(own):
                copy(SINKS[name](own, **json.loads(about)), Path.cwd())
        except Exception as error:  # noqa: BLE001 - the training shows it as a warning
            parent.write(redaction.excerpt(f"{type(error).__name__}: {error}", 1000))
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
