"""A screen: a short run that is never registered, and never sees the test rows."""

import math
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from carl.research import facts, instability
from carl.research.running import Runner, raise_if_not_its_fault
from carl.research.sweeps.matrix import document
from carl.research.sweeps.schema import Row
from carl.runtime.markdown import plain, table
from carl.runtime.project import runs_folder
from carl.runtime.runs import HISTORY
from carl.train.schema import Config
from carl_core.files import read_lines

SHARE, LEAST_STEPS, MOST_STEPS = 0.25, 2, 20

Screen = dict[str, Any]


def screen(runner: Runner, config: Config, root: Path) -> Screen:
    plan = runner.plan(config, tested=False)
    for stage in plan.stages:
        whole = plan.steps(stage)
        stage.steps = min(whole, MOST_STEPS, max(LEAST_STEPS, math.ceil(SHARE * whole)))
        # Or the screen could end before it reaches the learning rate that it is meant to try.
        stage.warmup = min(stage.warmup / whole, 0.5) if stage.warmup >= 1 else stage.warmup
        stage.epochs = None
    # Weights can be too large for the system's temporary folder.
    (beside := runs_folder(runner.context.cwd).parent).mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix="screen-", dir=beside) as folder:
        run = runner.train(plan, apart=Path(folder, "screen"))
        failure, history = run.read()["failure"], read_lines(run.path / HISTORY)[0]
        if failure:
            raise_if_not_its_fault(failure)
        return {
            "steps": len(history),
            "failure": failure and facts.told(failure["message"], root),
            "instability": instability.measure(run),
            "curves": _curves(history),
        }


def _curves(history: list[dict[str, Any]]) -> dict[str, tuple[float, float]]:
    """Each stage's first value, and the mean of its last third."""
    values: dict[str, list[float]] = {}
    for line in history:
        # GRPO's loss hovers near zero whether or not it is learning.
        name = "reward" if line["stage"] == "grpo" else "loss"
        if line.get(name) is not None:
            values.setdefault(f"{line['stage'].upper()} {name}", []).append(line[name])
    return {name: (it[0], fmean(it[-math.ceil(len(it) / 3) :])) for name, it in values.items()}


def lines(anchor: Screen, own: Screen) -> list[list[str]]:
    both = (anchor, own)

    def curve(found: Screen, name: str) -> str:
        ends = found["curves"].get(name)
        return f"{ends[0]:.3f} to {ends[1]:.3f}" if ends else "-"

    return [
        ["Steps", *(str(each["steps"]) for each in both)],
        *(
            [name, *(curve(each, name) for each in both)]
            for name in anchor["curves"] | own["curves"]
        ),
        ["Stability", *(each["instability"]["level"] for each in both)],
    ]


def card(row: Row, anchor: Screen, own: Screen) -> str:
    signs = instability.in_words(own["instability"])
    return document(
        f"# Screen of row {row.label}",
        "One short run of each, on the training rows. It shows whether the change trains at all, "
        "and not whether it helps.",
        table(["", "Anchor", "This row"], lines(anchor, own)),
        signs and f"In this row's run, {plain(signs)}.",
        own["failure"] and f"It failed: {plain(own['failure'])}",
    )
