"""What any thread may put above the prompt. Only the main thread writes to the terminal."""

import io
import os
import re
import shutil
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from prompt_toolkit.utils import get_cwidth

from carl.cli import terminal
from carl.cli.router import VERBS
from carl_core.errors import CarlError
from carl_core.redaction import mask

if TYPE_CHECKING:
    from rich.console import RenderableType

T = TypeVar("T")
STYLES = {"bold": "1", "dim": "2", "red": "31", "green": "32", "yellow": "33", "cyan": "36"}
_COMMAND = re.compile(rf"`carl (?=(?:{'|'.join(VERBS)})\b)(?!chat)")


def styled(text: str, style: str = "") -> str:
    """Safe to write. It needs no rich, which would delay the first prompt."""
    shown = terminal.safe(text)
    if not style or (os.environ.get("NO_COLOR") and style not in ("bold", "dim")):
        return shown
    return f"\x1b[{STYLES[style]}m{shown}\x1b[0m"


def echo(line: str) -> str:
    return "\n" + styled("> ", "cyan") + styled(line.replace("\n", "\n  "), "bold")


def called(line: str) -> str:
    return styled("● ", "cyan") + styled(line)


def plain(ansi: str) -> str:
    return re.sub(r"\x1b\[[\d;]*m", "", ansi)


def with_slashes(advice: str) -> str:
    return _COMMAND.sub("`/", advice)


class Screen:
    def __init__(self) -> None:
        self.stdout = sys.stdout
        self.starts_heartbeats = True
        self.wake: Callable[[], None] = lambda: None
        self.errands: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self.watched: dict[object, str] = {}
        """The run that each display is waiting for."""
        self._unwritten: deque[str] = deque()

    @property
    def size(self) -> os.terminal_size:
        return shutil.get_terminal_size()

    def write(self, ansi: str) -> None:
        """Whole lines, which are safe already."""
        self._unwritten.append(ansi + "\n")
        self.wake()

    def take(self) -> str:
        return "".join(self._unwritten.popleft() for _ in range(len(self._unwritten)))

    def say(self, text: str, style: str = "") -> None:
        self.write(styled(text, style))

    def tell(self, prose: str, style: str = "") -> None:
        self.write(self.wrapped(styled(prose, style)))

    def wrapped(self, ansi: str, indent: int = 0) -> str:
        """Broken only at spaces, and not within backticks, so a path or a command can be copied."""
        width, rows = self.size.columns, []
        for line in ansi.split("\n"):
            row, used = "", 0
            for gap, word in re.findall(r"( *)((?:`[^`]*`|[^ ])+)", line):
                cells = get_cwidth(plain(word))
                if used > indent and cells and used + len(gap) + cells > width:
                    rows.append(row)
                    row, used, gap = "", 0, " " * indent
                row, used = row + gap + word, used + len(gap) + cells
            rows.append(row)
        return "\n".join(rows)

    def fault(self, error: CarlError) -> None:
        message = styled(mask(error.message), "red") + styled(f" [{error.code}]", "dim")
        self.write(self.wrapped(message))
        if error.hint:
            # A hint that is no sentence is a command to copy.
            (self.tell if error.hint.endswith(".") else self.say)(with_slashes(mask(error.hint)))

    def warn(self, message: str) -> None:
        self.tell(with_slashes(f"Warning: {message}"), "yellow")

    def drawn(self, part: "RenderableType") -> str:
        from rich.console import Console

        width, height = self.size
        console = Console(file=self.stdout, width=width, height=height, highlight=False)
        with console.capture() as captured:
            console.print(part)
        # Padding would turn into blank lines when the window is made narrower.
        return re.sub(r" +((?:\x1b\[0m)?)$", r"\1", captured.get().removesuffix("\n"), flags=re.M)

    def view(self, name: str, result: Any, arguments: dict[str, Any]) -> str:
        from carl.cli.render import render

        return render(name, result, arguments, self.stdout)

    def borrow(self, errand: Callable[[], T]) -> T:
        """From a job: put the prompt away, and run this in the main thread with the terminal."""
        outcome: Future[T] = Future()
        self.errands.append((errand, outcome))
        self.wake()
        return outcome.result()


class Lines(io.TextIOBase):
    """A stream for what a library or a user's scorer prints, or with `trusted`, a view."""

    encoding = "utf-8"

    def __init__(self, screen: Screen, *, trusted: bool = False) -> None:
        self._screen, self._trusted = screen, trusted
        self.unfinished = ""

    def isatty(self) -> bool:
        return self._trusted

    def writable(self) -> bool:
        return True

    def write(self, text: str) -> int:
        text = text if self._trusted else re.sub(r"\x1b\[[\d;]*[mAK]", "", text)
        *lines, rest = (self.unfinished + text).replace("\r\n", "\n").split("\n")
        # A progress bar draws over itself.
        self.unfinished = rest.rpartition("\r")[2]
        for line in (each.rpartition("\r")[2] for each in lines):
            self._screen.write(self._screen.wrapped(line) if self._trusted else styled(mask(line)))
        self._screen.wake()
        return len(text)
