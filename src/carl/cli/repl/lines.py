"""What a typed line is: a command, a shell command, or something said to the agent."""

import re
from collections.abc import Iterable
from os.path import lexists

from carl.cli.router import VERBS
from carl.runtime.index import OPERATIONS

OWN = {
    "help": "List the commands and keys.",
    "sticky": "Leave a note in the queue, even during a turn.",
    "new": "Start a new session.",
    "compact": "Summarise this session, to free its context.",
    "cost": "Show what this session has cost.",
    "model": "Show or change the chat model.",
    "exit": "Leave. So does Ctrl-D.",
}
COMMANDS = [*OWN, *(verb for verb in VERBS if verb != "chat")]
ALIASES = {"quit": "exit", "clear": "new", "resume": "session resume", "?": "help"}
# These are quick, and don't touch the turn, so they needn't wait for it.
_AT_ONCE = re.compile(
    r"(queue|help|status|allowance|run[ .]+(list|show|stop)|approval[ .]+list"
    r"|heartbeat[ .]+(status|start|stop)|file[ .]+(read|list|search))(?![\w-])"
)
_URGENT = re.compile(r"(sticky|run +stop)\b")


def command_in(line: str) -> str | None:
    """The line without its slash, if it is a command. `/tmp/x is empty` is not."""
    if (pasted := re.match(r"carl +([a-z]+)", line)) and pasted[1] in COMMANDS:
        return line[pasted.start(1) :]
    if not (found := re.match(r"/([\w.?-]*)(?=\s|$)", line)):
        return None
    word, rest = found[1] or "help", line[found.end() :]
    if word in COMMANDS or word in OPERATIONS or word in ALIASES:
        return ALIASES.get(word, word).replace(".", " ") + rest
    return None if lexists(f"/{word}") or "." in word else word + rest


def next_aside(waiting: Iterable[str]) -> str | None:
    """The line to run beside slow work. Only what is urgent passes lines that were sent first."""
    for at, line in enumerate(waiting):
        command = command_in(line) or ""
        if _URGENT.match(command) or (not at and (line[0] == "!" or _AT_ONCE.match(command))):
            return line
    return None
