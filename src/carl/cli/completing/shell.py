"""`carl --complete LINE`, which the scripts in workspace/shells call at each Tab.

LINE is the command as typed, up to the cursor. The answer is a line for each offer: the word, less
any `--flag=`, then a tab and what it is. A line `:paths` asks the shell to complete paths too.
"""

import shlex
import sys
from contextlib import suppress
from pathlib import Path

from carl.cli import outline, terminal
from carl.cli.completing import offers
from carl.cli.completing.offers import Next, Offer
from carl.cli.router import CONTINUE, PRINT, VERBS
from carl.runtime.index import GROUPS, OPERATIONS
from carl.runtime.principal import inherited_tokens

_CURSOR = "\0"
_FIRST_FLAGS = [
    Offer("--print", "Print one answer, and don't open the REPL."),
    Offer("--continue", "Go on with the last session."),
    Offer("--version", "Show CARL's version."),
]


def answer(line: str) -> int:
    *before, word = _words(line)
    found = _next([each for each in before[1:] if each not in ("--json", "--debug")], word)
    offered = [*found.named]
    # An agent learns of runs through the gate.
    if "runs" in found.takes and not inherited_tokens():
        offered += offers.runs(Path.cwd())
    start = word.removeprefix(found.flag)
    lines = [":paths"] if "paths" in found.takes else []
    for each in offered:
        # A folder of runs may be a stranger's, and bash puts a word on the line unquoted.
        if each.word.startswith(start) and each.word == shlex.quote(each.word):
            lines.append(f"{each.word}\t{terminal.safe(' '.join(each.about.split()))}".rstrip())
    if lines:
        terminal.write(sys.stdout, "\n".join(lines))
    return 0


def _words(line: str) -> list[str]:
    """The last is the one being typed, which may be empty or in open quotes."""
    for closing in ("", '"'):
        with suppress(ValueError):
            words = shlex.split(line + _CURSOR + closing)
            break
    else:
        words = shlex.split(f"{line}{_CURSOR}'")
    return [*words[:-1], words[-1].removesuffix(_CURSOR).removesuffix("\\")]


def _next(before: list[str], word: str) -> Next:
    for_help = before[:1] == ["help"]
    if not (words := before[for_help:]) and not word.startswith("-"):
        verbs = dict.fromkeys([*outline.FIRST, *VERBS])
        return Next([Offer(verb, outline.summary(verb)) for verb in verbs])
    if not words or words[0] not in VERBS or words[0] in ("ask", "chat"):
        return Next() if for_help else _conversation(words, word)
    if (group := ".".join(words)) in GROUPS:
        return offers.subcommands(group, lasting=False)
    for length in () if for_help else (1, 2, 3):
        name = ".".join(words[:length])
        if name in outline.DOORS or (name in OPERATIONS and OPERATIONS[name].command):
            return offers.within(name, words[length:], word)
    return Next()


def _conversation(words: list[str], word: str) -> Next:
    """A prompt has flags, and otherwise may name a file."""
    once = words[:1] == ["ask"] or bool({*PRINT} & {*words})
    rest = [each for each in words if each not in (*PRINT, *CONTINUE)]
    # The prompt may be any number of words, so each counts as past the last argument.
    found = offers.within("ask" if once else "chat", ["prompt", *rest], word)
    if not words and not found.flag:
        return Next([*_FIRST_FLAGS, *found.named])
    return found if found.named or found.takes else Next(takes=["paths"])
