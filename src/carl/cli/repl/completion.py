"""Completion of commands, flags, choices, run and session ids, and paths."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document

from carl.cli import outline
from carl.cli.repl.jobs import as_person
from carl.cli.repl.lines import COMMANDS, OWN
from carl.cli.terminal import safe
from carl.cli.words import operation_in, sorted_out
from carl.runtime import gate
from carl.runtime.index import GROUPS, OPERATIONS
from carl_core.errors import CarlError

Offer = tuple[str, str]
"""The word, and what it is."""
TAKE_RUNS = ("run.", "eval.run", "eval.compare", "infer", "export", "push")
MOST_PATHS = 200
_CHOICE = r"[a-z][a-z0-9_]*(?=[,;.](?: |$)| or |$)"
_CHOICES = re.compile(rf"(?:^|: |[Oo]ne of |also )({_CHOICE}(?:(?:, | or ){_CHOICE})+)")


class Completions(Completer):
    """While typing, only commands, flags and choices. What needs the disk waits for Tab."""

    def __init__(self, cwd: Path) -> None:
        self._cwd = cwd

    def get_completions(
        self, document: Document, complete_event: CompleteEvent
    ) -> Iterable[Completion]:
        line = document.current_line_before_cursor[-2000:]
        *before, word = re.split(r"(?<!\\)\s+", line)
        if before[:1] == ["/flow"]:
            before, word = _in_step(before, word)
        named = [*_named(before, word)] if line.startswith("/") else []
        offers = [each for each in named if each[0].startswith(word)]
        if complete_event.completion_requested and not offers:
            offers = [*self._looked_up(before, word)]
        for text, about in offers:
            if text.startswith(word) and text == safe(text):
                whole = text + " " * (not text.endswith("/"))
                yield Completion(whole, -len(word), display=text, display_meta=safe(about))

    def _looked_up(self, before: list[str], word: str) -> Iterator[Offer]:
        name = _operation(before) or ""
        try:
            if name.startswith("session.") or before[-1:] == ["--session"]:
                found = gate.run("session.list", {}, as_person(self._cwd))
                yield from ((each["id"][:8], each["title"]) for each in found)
                return
            if name.startswith(TAKE_RUNS) or before[-1:] in (["--resume"], ["--run"]):
                yield from self._runs()
            if not name.startswith("run."):
                yield from self._paths(word)
        except (CarlError, OSError):
            # Half a path often names nothing. Running the line will say what is wrong.
            return

    def _runs(self) -> Iterator[Offer]:
        from carl.runtime import registry

        known = registry.known_runs(self._cwd, everywhere=False)
        for run in registry.newest_first(known, lambda damage: None):
            yield run["run_id"], f"{run['name']}, {run['status']}"

    def _paths(self, word: str) -> Iterator[Offer]:
        typed = re.match(r"""(--[\w-]+=|[\w.]+=|["'!])?(.*/|)(.*)""", word)
        assert typed
        folder, start = (re.sub(r"\\(.)", r"\1", part) for part in typed.group(2, 3))
        with os.scandir(self._cwd / os.path.expanduser(folder)) as entries:  # noqa: PTH111
            names = sorted(
                it.name + "/" * it.is_dir() for it in entries if it.name.startswith(start)
            )
        for name in [each for each in names if start or not each.startswith(".")][:MOST_PATHS]:
            yield word[: typed.start(3)] + re.sub(r"""([\s"'\\])""", r"\\\1", name), ""


def _operation(words: list[str]) -> str | None:
    return operation_in([words[0][1:], *words[1:]]) if words and words[0][:1] == "/" else None


def _in_step(before: list[str], word: str) -> tuple[list[str], str]:
    """The words of a flow's last step. All of the steps may be in one pair of quotes."""
    *before, word = (re.sub(r"""^["'](?=/|$)""", "", each) for each in [*before, word])
    start = max(at for at, each in enumerate(before) if each[:1] == "/" and each[1:] in COMMANDS)
    begins = word.startswith("/") or not (start or word)
    return [] if begins else before[start:], word


def _named(before: list[str], word: str) -> Iterator[Offer]:
    if not before:
        yield from ((f"/{verb}", OWN.get(verb) or outline.summary(verb)) for verb in COMMANDS)
    elif (group := ".".join(before)[1:]) in GROUPS:
        inside = (name for name in [*OPERATIONS, *GROUPS] if name.rpartition(".")[0] == group)
        yield from ((name.rpartition(".")[2], outline.summary(name)) for name in inside)
    elif (name := "flow" if before[0] == "/flow" else _operation(before)) and _is_flag(word):
        flags = (each for each in outline.parameters(name) if not each.about.positional)
        yield from ((outline.flag(each), each.about.help) for each in flags)
        yield from (("--json", "Show the result as JSON."), ("--help", "Show what it takes."))
    elif name:
        yield from _values(name, before, word)
    elif before == ["/model", "--provider"]:
        yield from _values("status", before, word)


def _is_flag(word: str) -> bool:
    return word.startswith("-") and "=" not in word


def _values(name: str, before: list[str], word: str) -> Iterator[Offer]:
    """The choices that a parameter's help lists."""
    flag, equals, _ = word.partition("=") if word.startswith("--") else (before[-1], "", "")
    parameters = outline.parameters(name)
    found = [it for it in parameters if outline.flag(it) == flag and it.type is not bool]
    given = len(sorted_out(name, before)[1])
    for parameter in found or [it for it in parameters if it.about.positional][given : given + 1]:
        for listed in _CHOICES.findall(re.sub(r" \(.*?\)", "", parameter.about.help)):
            yield from (
                ((flag + "=") * bool(equals) + it, "") for it in re.split(", | or ", listed)
            )
