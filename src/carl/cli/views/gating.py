"""`carl eval gate`."""

from dataclasses import dataclass
from typing import Any

from rich.console import Console, ConsoleOptions, RenderResult

from carl.cli import wording
from carl.cli.views.parts import Arguments, Parts, View, field, line, text, word


@dataclass(frozen=True)
class _Gated:
    """Markdown for a pipe, which only the console can tell from a terminal."""

    result: dict[str, Any]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield from _fields(self.result) if console.file.isatty() else _markdown(self.result)


def _markdown(result: dict[str, Any]) -> Parts:
    yield text(result["markdown"].rstrip())


def _fields(result: dict[str, Any]) -> Parts:
    for label, name in zip(("baseline", "candidate"), result["names"], strict=True):
        yield field(
            label.capitalize(), text(wording.score(result, label), "bold"), "  ", line(name)
        )
    yield field(
        "Rows", f"{result['n']}: {result['improved']} improved, {result['worsened']} worsened"
    )
    lower = "; lower is better" * (not result["higher_is_better"])
    yield field("Gain", wording.gain(result) + lower)
    yield field("Verdict", word(result["verdict"]))
    outcome = text(result["headline"], "bold green" if result["passed"] else "bold red")
    yield field("Gate", outcome, f" (--require {result['require']})")
    for label, key in (("", "reasons"), ("Note", "notes"), ("Wrote", "written")):
        for each in result[key]:
            yield field(label, line(each))


def _gated(result: dict[str, Any], arguments: Arguments) -> Parts:
    yield from _markdown(result) if arguments.get("markdown") else [_Gated(result)]


VIEWS: dict[str, View] = {"eval.gate": _gated}
