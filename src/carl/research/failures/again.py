"""How to train a run again with one thing changed."""

import math
import os
import shlex
from pathlib import Path
from typing import Any

from carl.runtime.runs import CONFIG, Run
from carl_core.errors import InputError

ENOUGH_DEV_ROWS = 50
LARGEST_DEV_FRACTION = 0.3


def training(run: Run, settings: list[str], cwd: Path) -> dict[str, Any]:
    """From the run's own config, since carl.yaml lacks whatever its flags gave it."""
    config = shown(run.path / CONFIG, cwd)
    settings = settings + ["hypothesis=null"] * bool(run.config().get("hypothesis"))
    words = ["carl", "train", "--config", config]
    words += [word for each in settings for word in ("--set", each)]
    return {"config": config, "settings": settings, "command": shlex.join(words)}


def shown(path: Path, cwd: Path) -> str:
    inside = path.is_relative_to(cwd.resolve())
    return os.path.relpath(path, cwd.resolve()) if inside else str(path)


def no_dev_rows(run: Run, cwd: Path) -> InputError:
    rows, usual = run.surface()["data"]["train"]["rows"], run.config()["data"]["dev_fraction"]
    fraction = max(usual, min(LARGEST_DEV_FRACTION, math.ceil(100 * ENOUGH_DEV_ROWS / rows) / 100))
    # Only a run that validates holds dev rows out. This one does as each stage begins and ends.
    every = f"training.eval_every={run.read()['total_steps']}"
    again = training(run, [every, f"data.dev_fraction={fraction:g}"], cwd)
    error = InputError(
        "carl.failures.no_dev_rows",
        f"Run {run.id} held out no dev rows. Its training rows would flatter it, and its test rows "
        "are kept for the verdict.",
        f"Train it again with some held out: `{again['command']}`. Or give rows that it has never "
        f"seen: `carl eval failures {run.id} --data FILE`.",
    )
    error.context = again
    return error
