"""What the words after `carl` ask for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from carl.runtime.index import OPERATIONS
from carl_core.errors import InputError, nearest

VERBS = sorted({name.partition(".")[0] for name in OPERATIONS})
ASK_WORDS = ("-p", "--print", "ask")


@dataclass(frozen=True)
class Route:
    kind: Literal["command", "version", "repl", "ask"]
    words: Sequence[str]


def split_global_flags(words: Sequence[str]) -> tuple[list[str], set[str]]:
    """`--json` and `--debug` may stand anywhere, and must work even if the rest can't be parsed."""
    end = words.index("--") if "--" in words else len(words)
    flags = {"--json", "--debug"}.intersection(words[:end])
    return [*(word for word in words[:end] if word not in flags), *words[end:]], flags


def route(words: Sequence[str]) -> Route:
    if not words:
        return Route("repl", ())
    first = words[0]
    if first in ASK_WORDS:
        return Route("ask", words[1:])
    if first == "--version":
        return Route("version", ())
    if first == "help":
        return Route("command", [*words[1:], "--help"])
    if first in VERBS or first.startswith("-"):
        return Route("command", words)
    if len(first.split()) == 1 and (verb := nearest(first.lower(), VERBS, cutoff=0.65)):
        raise InputError(
            "carl.usage.unknown_command",
            f"There is no command '{first}'. Did you mean '{verb}'?",
            f"Try `carl {verb} --help`.",
        )
    return Route("repl", words)
