"""The live display of a run: progress, time left, curves and a sample completion."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from carl.cli.narration import Narrator
from carl.cli.views.observing import Observed
from carl.cli.views.parts import text
from carl.runtime.operation import Context, Event
from carl_core.curves import span_means

BARS = "▁▂▃▄▅▆▇█"
ASCII_BARS = "_.-~=+*#"
COLOURS = {
    "loss": "yellow",
    "reward": "green",
    "phi": "cyan",
    "margin": "green",
    "accuracy": "cyan",
}
LABEL_WIDTH = 8
STOPPING = "Stopping. Ctrl-C again doesn't wait."


def sparkline(values: Sequence[float], width: int, bars: str = BARS) -> str:
    """The whole series in at most `width` characters, from its lowest point to its highest."""
    points = span_means(values, width)
    low, span = min(points), max(points) - min(points)
    return "".join(
        bars[round((point - low) / span * (len(bars) - 1)) if span > 1e-6 else len(bars) // 2]
        for point in points
    )


class Dashboard:
    def __init__(self, context: Context, activity: str = "Starting") -> None:
        self._context = context
        self._spinner = Spinner("line")
        self._activity = activity
        self._step: dict[str, Any] | None = None
        self._observed: dict[str, Any] | None = None
        self._curves: dict[str, list[float]] = defaultdict(list)

    def take(self, event: Event) -> None:
        if event.kind == "activity":
            self._observed = event.data.get("observed")
            self._activity = (
                "Watching. Ctrl-C leaves it running." if self._observed else event.message
            )
            return
        if event.kind == "tool_result":
            self._step, self._observed, self._curves = None, None, defaultdict(list)
            return
        last, now = self._step, event.data
        if last and (last["stage"] != now["stage"] or last["step"] >= now["step"]):
            self._curves = defaultdict(list)
        ctrl_c = "leaves it running" if "watching" in event.data else "saves and stops"
        self._step, self._activity = event.data, f"Training. Ctrl-C {ctrl_c}."
        for name, value in event.data["metrics"].items():
            # GRPO's loss hovers near zero whether or not it is learning.
            if name != "loss" or "reward" not in event.data["metrics"]:
                self._curves[name] = [*self._curves[name], value]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if observed := self._observed:
            yield Observed(observed, live=True)
        if step := self._step:
            yield Text()
            yield self._table(step, options)
        stopping = "Saving, then stopping. Ctrl-C again quits without saving."
        stopping = stopping if step and "watching" not in step else STOPPING
        self._spinner.text = text(stopping if self._context.stop_requested else self._activity)
        yield self._spinner

    def _table(self, step: dict[str, Any], options: ConsoleOptions) -> Table:
        width = max(8, min(60, options.max_width - 40))
        table = Table.grid(padding=(0, 1))
        table.add_column(style="dim", width=LABEL_WIDTH)
        table.add_column(no_wrap=True, max_width=max(1, options.max_width - LABEL_WIDTH - 1))
        progress = Table.grid(padding=(0, 1))
        progress.add_row(
            ProgressBar(step["total"], step["step"], width),
            f"{step['step']}/{step['total']}, {timedelta(seconds=step['seconds_left'])} left",
        )
        table.add_row(step["stage"].upper(), progress)
        # The display is drawn from another thread, hence the copy.
        for name, values in list(self._curves.items()):
            if values:
                curve = sparkline(values, width, ASCII_BARS if options.ascii_only else BARS)
                now = f" {values[-1]:.3f} ({min(values):.2f} to {max(values):.2f})"
                table.add_row(name, Text.assemble((curve.ljust(width), COLOURS[name]), now))
        if sample := step["sample"]:
            reward = "none" if sample["reward"] is None else f"{sample['reward']:.2f}"
            table.add_row("prompt", _one_line(sample["prompt"]))
            table.add_row(
                "sample", text(f"(reward {reward}) ", "dim") + _one_line(sample["completion"])
            )
        return table


def _one_line(value: str) -> Text:
    return text(" ".join(value.split()))


@contextmanager
def live_display(context: Context) -> Iterator[None]:
    console, dashboard = Console(stderr=True, highlight=False), Dashboard(context)
    narrator = Narrator()

    def show(event: Event) -> None:
        if event.kind in ("step", "activity", "tool_result"):
            dashboard.take(event)
        if event.kind not in ("step", "activity") and (line := narrator.line(event)):
            console.print(text(line, "yellow" if event.kind == "warning" else ""))

    context.emit = show
    with Live(dashboard, console=console, refresh_per_second=4, transient=True):
        yield
