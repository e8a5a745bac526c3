"""`carl observe`: the curves, and under them what they mean."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rich.console import Console, ConsoleOptions
from rich.text import Text

from carl.cli import plots
from carl.cli.views.parts import Arguments, Parts, View, line, text, word

COLOURS = {"loss": "yellow", "reward": "green", "entropy": "magenta", "phi": "cyan"}
HELD_OUT = {"loss": "eval_loss", "reward": "eval_score"}
LEVELS = {"problem": "bold red", "ok": "bold green", "note": "bold"}
KINDS = {"trainer_state": "Trainer state", "jsonl": "Log", "trackio": "Trackio project"}
WIDTH, ROWS = 80, 4
Result = dict[str, Any]


@dataclass(frozen=True)
class Observed:
    """It is laid out only when the width and the encoding are known."""

    seen: Result
    live: bool = False
    """Only the stage in hand, and no taller than the screen."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        seen, width = self.seen, max(30, min(WIDTH, options.max_width))
        yield _heading(seen)
        stages = [*enumerate(seen["stages"], 1)]
        for number, stage in stages[-1:] if self.live else stages:
            if len(stages) > 1:
                yield from [text("")] * (not self.live)
                yield line(f"Stage {number}: {stage['name'] or ''}".removesuffix(": "), "bold")
            rows = max(2, min(ROWS, (options.size.height - 7) // 4 - 1)) if self.live else ROWS
            yield from _stage(stage, (width - plots.LABEL - 1, rows), options.ascii_only)
        if self.live:
            names = dict.fromkeys(_name(each) for each in seen["findings"])
            yield text(f"So far: {', '.join(names)}")
            return
        for finding in seen["findings"]:
            yield from _block(_name(finding), LEVELS[finding["level"]], finding["message"], width)
        yield from _diagnosis(seen["diagnosis"], width)
        if seen["notes"]:
            yield from _block("On the log", "dim", " ".join(seen["notes"]), width)


def _heading(seen: Result) -> Text:
    source = seen["source"]
    title = f"{KINDS.get(source['kind'])} {source['name']}"
    heading = line(f"Run {seen['run_id']} ({source['name']})" if seen["run_id"] else title)
    heading += text(
        f", step {seen['step']}" + f" of {seen['total_steps']}" * bool(seen["total_steps"])
    )
    if seen["status"]:
        heading += text(", ") + word(seen["status"])
    if seen["verdict"]:
        heading += text("; held-out: ") + word(seen["verdict"])
    return heading


def _stage(stage: Result, size: tuple[int, int], ascii_only: bool) -> Iterator[Text]:
    curves = stage["curves"]
    ends = [step for curve in curves.values() for step in curve["steps"]]
    steps = min([stage["first_step"], *ends]), max([stage["last_step"], *ends])
    for name, colour in COLOURS.items():
        own, held_out = curves.get(name), curves.get(HELD_OUT.get(name))
        if not own and not held_out:
            continue
        title = text(name if own else "score" if name == "reward" else name, f"bold {colour}")
        title += text(f"  {_summary(own)}" if own else "")
        if held_out and held_out["count"]:
            title += text(f"  o held-out, last {plots.number(held_out['last'])}")
        yield title
        joined, marks = _points(own), _points(held_out)
        if joined or marks:
            yield from plots.plot([joined], marks, steps, size, colour, ascii_only=ascii_only)
    if any(name in curves for name in (*COLOURS, *HELD_OUT.values())):
        yield from plots.axis(steps, size[0], ascii_only=ascii_only)


def _points(curve: Result | None) -> list[tuple[float, float]]:
    return [*zip(curve["steps"], curve["values"], strict=True)] if curve else []


def _summary(curve: Result) -> str:
    parts = [f"last {plots.number(curve['last'])}"] if curve["count"] else []
    if curve["count"] > len(curve["values"]):
        parts.append(f"{curve['count']:,} values as {len(curve['values'])} means")
    parts += [f"{curve['not_finite']} NaN or infinite"] * bool(curve["not_finite"])
    return ", ".join(parts)


def _name(finding: Result) -> str:
    name: str = finding["code"].rpartition(".")[2].replace("_", " ")
    return name.capitalize().replace("Grpo", "GRPO")


def _block(title: str, style: str, body: str, width: int) -> Iterator[Text]:
    """Indented, so that a model's words can't pass for a finding."""
    yield from (text(""), line(title, style))
    for paragraph in text(body).plain.splitlines():
        wrapped = textwrap.wrap(paragraph, width - 3, break_on_hyphens=False)
        yield from (text(f"  {each}") for each in wrapped or [""])


def _diagnosis(found: Result | None, width: int) -> Iterator[Text]:
    if not found:
        return
    if error := found["error"]:
        body = f"{error['message']} {error['hint'] or ''}"
        yield from _block("No reading by a model", "bold yellow", body, width)
        return
    dollars = found["cost"]["cost_usd"]
    cost = "cost unknown" if dollars is None else f"${float(dollars):.4f}"
    yield from _block(
        f"A reading by {found['model']} (unchecked; {cost})", "bold", found["text"], width
    )


def _observed(seen: Result, arguments: Arguments) -> Parts:
    yield Observed(seen)


VIEWS: dict[str, View] = {"observe": _observed}
