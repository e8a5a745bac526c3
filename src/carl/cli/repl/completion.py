"""Completion of commands, flags, choices, run and session ids, and paths."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document

from carl.cli import outline
from carl.cli.completing import offers
from carl.cli.completing.offers import Next, Offer
from carl.cli.repl.jobs import as_person
from carl.cli.repl.lines import COMMANDS, OWN
from carl.cli.terminal import safe
from carl.cli.words import operation_in
from carl.runtime import gate
from carl.runtime.index import GROUPS
from carl_core.errors import CarlError

MOST_PATHS = 200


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
        found = _next(before, word) if line.startswith("/") else Next()
        named = [Offer(found.flag + each.word, each.about) for each in found.named]
        if not word:
            # So that Tab gives the id of an only run, and no menu opens after every space.
            named = [each for each in named if each.word != "last" and each.word[0] != "-"]
        if complete_event.completion_requested:
            named += self._looked_up(before, word, found)
        for text, about in named:
            if text.startswith(word) and text == safe(text):
                whole = text + " " * (not text.endswith(("/", "=")))
                yield Completion(whole, -len(word), display=text, display_meta=safe(about))

    def _looked_up(self, before: list[str], word: str, found: Next) -> Iterator[Offer]:
        name, start = _operation(before) or "", word.removeprefix(found.flag)
        try:
            if "last" in found.takes and (name.startswith("session.") or before[-1] == "--session"):
                listed = gate.run("session.list", {}, as_person(self._cwd))
                yield from (Offer(each["id"][:8], each["title"]) for each in listed)
            elif "runs" in found.takes:
                yield from (Offer(found.flag + run, it) for run, it in offers.runs(self._cwd))
                if "paths" in found.takes:
                    yield from self._paths(word)
            elif not any(each.word.startswith(start) for each in found.named):
                yield from self._paths(word)
        except (CarlError, OSError):
            # Half a path often names nothing. Running the line will say what is wrong.
            return

    def _paths(self, word: str) -> Iterator[Offer]:
        typed = re.match(r"""(--[\w-]+=|[\w.]+=|["'!])?(.*/|)(.*)""", word)
        assert typed
        folder, start = (re.sub(r"\\(.)", r"\1", part) for part in typed.group(2, 3))
        with os.scandir(self._cwd / os.path.expanduser(folder)) as entries:  # noqa: PTH111
            names = sorted(
                it.name + "/" * it.is_dir() for it in entries if it.name.startswith(start)
            )
        for name in [each for each in names if start or not each.startswith(".")][:MOST_PATHS]:
            yield Offer(word[: typed.start(3)] + re.sub(r"""([\s"'\\])""", r"\\\1", name))


def _operation(words: list[str]) -> str | None:
    return operation_in([words[0][1:], *words[1:]]) if words and words[0][:1] == "/" else None


def _in_step(before: list[str], word: str) -> tuple[list[str], str]:
    """The words of a flow's last step. All of the steps may be in one pair of quotes."""
    *before, word = (re.sub(r"""^["'](?=/|$)""", "", each) for each in [*before, word])
    start = max(at for at, each in enumerate(before) if each[:1] == "/" and each[1:] in COMMANDS)
    begins = word.startswith("/") or not (start or word)
    return [] if begins else before[start:], word


def _next(before: list[str], word: str) -> Next:
    if not before:
        return Next([Offer(f"/{it}", OWN.get(it) or outline.summary(it)) for it in COMMANDS])
    if (group := ".".join(before)[1:]) in GROUPS:
        return offers.subcommands(group, lasting=True)
    if name := "flow" if before[0] == "/flow" else _operation(before):
        return offers.within(name, before[name.count(".") + 1 :], word)
    return offers.within("chat", before[1:], word) if before == ["/model", "--provider"] else Next()
