"""The kinds of question, and what is said between them."""

import shutil
import sys
import textwrap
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
# What stays on the screen is the answer alone, without its description.
_LIST: dict[str, Any] = {"style": _STYLE, "erase_when_done": True}


def say(text: str) -> None:
    for line in safe(text).split("\n"):
        terminal.write(sys.stdout, _wrapped(line, _width()))


def _width() -> int:
    return max(40, shutil.get_terminal_size().columns)


def _wrapped(line: str, width: int, indent: int = 0) -> str:
    room = max(20, width - indent)
    lines = textwrap.wrap(line, room, break_long_words=False, break_on_hyphens=False)
    return ("\n" + " " * indent).join(lines)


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

    def title(value: str) -> str:
        name = safe(value).replace("\n", "\\n")
        return f"{name:<{width}}  {_wrapped(labels[value], _width() - 1, width + 7)}".rstrip()

    return [Choice(title(value), value, checked=value in checked) for value in labels]


def select(prompt: str, labels: Mapping[str, str], default: str | None = None) -> str:
    question = questionary.select(safe(prompt), _choices(labels), default, **_LIST)
    say(f"? {prompt} {(answer := str(question.unsafe_ask()))}")
    return answer


def several(prompt: str, labels: Mapping[str, str], checked: Collection[str]) -> list[str]:
    how = "(Space ticks, Enter goes on)"
    question = questionary.checkbox(prompt, _choices(labels, checked), instruction=how, **_LIST)
    say(f"? {prompt} {', '.join(answer := list(question.unsafe_ask())) or 'none'}")
    return answer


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
