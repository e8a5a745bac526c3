"""A result as text, through its operation's view."""

from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

from carl.cli.views import curation, data, runs, scoring, shipping
from carl.cli.views.parts import Arguments

VIEWS = runs.VIEWS | data.VIEWS | curation.VIEWS | scoring.VIEWS | shipping.VIEWS


def render(name: str, result: Any, arguments: Arguments, stream: TextIO) -> str:
    # In a pipe, a table is never squeezed: an id that is cut short is of no use.
    console = Console(file=stream, width=None if stream.isatty() else 1000, highlight=False)
    with console.capture() as captured:
        for part in VIEWS[name](result, arguments):
            console.print(part, soft_wrap=isinstance(part, Text))
    return "\n".join(line.rstrip() for line in captured.get().splitlines())
