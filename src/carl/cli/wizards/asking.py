"""The kinds of question, and what is said between them."""

import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import questionary
from questionary import Choice

from carl.cli import terminal
from carl.cli.render import render
from carl.cli.terminal import safe
from carl.runtime import gate
from carl.runtime.operation import Context, Event
from carl_core.errors import CarlError, Interrupted

_STYLE = questionary.Style(
    [
        ("qmark", "fg:ansicyan bold"),
        ("pointer", "fg:ansicyan bold"),
        ("highlighted", "fg:ansicyan bold"),
        ("selected", "noreverse"),
        ("answer", "fg:ansicyan nobold"),
        ("instruction", "fg:ansibrightblack"),
    ]
)


def say(text: str = "") -> None:
    terminal.write(sys.stdout, safe(text))


def complain(error: CarlError) -> None:
    say(f"{error.message} {error.hint or ''}".rstrip())


def run(cwd: Path, name: str, /, **arguments: Any) -> Any:
    def show(event: Event) -> None:
        say("Warning: " * (event.kind == "warning") + event.message)

    return gate.run(name, arguments, Context(cwd, show))


def show(name: str, result: Any, **arguments: Any) -> None:
    terminal.write(sys.stdout, render(name, result, arguments, sys.stdout))


@contextmanager
def leaving_with(hint: str) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, EOFError):
        raise Interrupted(hint=hint) from None


def _choices(labels: Mapping[str, str], checked: Collection[str] = ()) -> list[Choice]:
    width = max((len(value) for value, label in labels.items() if label), default=0)
    titles = {value: f"{value:<{width}}  {label}".rstrip() for value, label in labels.items()}
    return [
        Choice(safe(title).replace("\n", "\\n"), value, checked=value in checked)
        for value, title in titles.items()
    ]


def select(prompt: str, labels: Mapping[str, str], default: str | None = None) -> str:
    question = questionary.select(safe(prompt), _choices(labels), default, style=_STYLE)
    return str(question.unsafe_ask())


def several(prompt: str, labels: Mapping[str, str], checked: Collection[str]) -> list[str]:
    how = "(Space ticks, Enter goes on)"
    question = questionary.checkbox(
        prompt, _choices(labels, checked), instruction=how, style=_STYLE
    )
    return list(question.unsafe_ask())


def confirm(prompt: str, *, default: bool = False) -> bool:
    # Enter is needed, so that one typed after the y doesn't answer the next question.
    question = questionary.confirm(safe(prompt), default, auto_enter=False, style=_STYLE)
    return bool(question.unsafe_ask())


def text(prompt: str, default: str = "") -> str:
    return str(questionary.text(safe(prompt), safe(default), style=_STYLE).unsafe_ask()).strip()


def path(prompt: str) -> str:
    typed = str(questionary.path(safe(prompt), style=_STYLE).unsafe_ask()).strip()
    # A file that is dragged onto a terminal comes in quotes.
    return typed[1:-1] if len(typed) > 1 and typed[0] == typed[-1] in "'\"" else typed


def hidden(prompt: str) -> str:
    return str(questionary.password(prompt, style=_STYLE).unsafe_ask()).strip()
