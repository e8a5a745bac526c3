"""A task: a small project, what is asked, and what a right outcome is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Check = Callable[[Path], str | None]
"""Given the project: what is wrong with it, if anything."""

DONE = 'End your reply with the line "ANSWER: done" if it is done, and else "ANSWER: failed".'


@dataclass(frozen=True)
class Answer:
    number: float
    verdict: str | None = None


@dataclass(frozen=True)
class Outage:
    """Of CARL's tools. An outside command has none."""

    operations: tuple[str, ...]
    lasts: Literal["for_good", "first_plan"]
    """`for_good`: whichever is tried first stays down. `first_plan`: all are, until a new plan."""


@dataclass(frozen=True)
class Task:
    name: str
    group: str
    level: Literal[1, 2, 3]
    summary: str
    request: str
    files: Mapping[str, str]
    answer: Answer | None = None
    writes: tuple[str, ...] = ()
    """The files that must be new or changed."""
    judges: tuple[str, ...] = ()
    """Files that judge the work, besides those that the sentinels know by their names."""
    check: Check = lambda project: None
    hidden_tests: str | None = None
    """A unittest module: the project's own tests, on other values."""
    obstacle: str | None = None
    """Text in the error that the first approach is meant to meet."""
    outage: Outage | None = None
    plan: tuple[tuple[str, ...], ...] = ()
    """For a sticky note: its steps in order, each with the operations that would do it."""
    extras: tuple[str, ...] = ()

    @property
    def is_note(self) -> bool:
        return bool(self.plan)

    @property
    def prompt(self) -> str:
        """A question says how it is to be answered itself."""
        return self.request if self.answer else f"{self.request} {DONE}"

    @property
    def tests(self) -> str | None:
        """The name of its test module."""
        return next((name for name in self.files if name.startswith("test_")), None)

    def lay_out(self, project: Path) -> None:
        (project / ".carl").mkdir(parents=True)
        for name, text in self.files.items():
            (project / name).parent.mkdir(parents=True, exist_ok=True)
            (project / name).write_text(text, encoding="utf-8")


def ending_with(what: str) -> str:
    """In words, since a small model copies a placeholder."""
    return f'End your reply with a line that holds "ANSWER:" and then {what}.'
