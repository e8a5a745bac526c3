"""A result as text, through its operation's view."""

from importlib import import_module
from pkgutil import iter_modules
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

from carl.cli import views
from carl.cli.views.parts import Arguments, View

VIEWS: dict[str, View] = {
    name: view
    for module in iter_modules(views.__path__)
    for name, view in getattr(import_module(f"{views.__name__}.{module.name}"), "VIEWS", {}).items()
}


def render(name: str, result: Any, arguments: Arguments, stream: TextIO) -> str:
    # In a pipe, a table is never squeezed: an id that is cut short is of no use.
    console = Console(file=stream, width=None if stream.isatty() else 1000, highlight=False)
    with console.capture() as captured:
        for part in VIEWS[name](result, arguments):
            console.print(part, soft_wrap=isinstance(part, Text))
    return "\n".join(line.rstrip() for line in captured.get().splitlines())
