"""What the words after `carl` ask for."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from carl.runtime.index import GROUPS, OPERATIONS
from carl_core.errors import InputError, nearest

_COMMANDS = [name for name, entry in OPERATIONS.items() if entry.command]
VERBS = sorted({"chat", "flow", *(name.partition(".")[0] for name in _COMMANDS)})
PRINT, CONTINUE, HELP = ("-p", "--print"), ("-c", "--continue"), ("-h", "--help")
CHAT_FLAGS = ("--provider", "--model", "--max-budget-usd", "--allow-minutes", "--session")
# Near enough to a verb to be taken for a slip, which they aren't.
SMALL_TALK = ("hello", "helo", "thanks", "what", "start", "continue", "explain", "explore")


class Route(NamedTuple):
    kind: Literal["command", "version", "repl", "flow"]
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
    if first == "--version" or [*words] == ["version"]:
        return Route("version", ())
    if first == "help" and (len(words) == 1 or words[1] in VERBS):
        return Route("command", [*words[1:], "--help"])
    if [*words] == ["help", "--all"]:
        return Route("command", ["--help", "--all"])
    if first == "help" and len(words) == 2:
        _refuse_slip(words[1:])
    if first == "flow":
        return Route("flow", words[1:])
    if first in ("ask", "chat"):
        return _conversation(words[1:], once=first == "ask")
    if first in VERBS or first in HELP:
        return Route("command", words)
    if not first.startswith("-") and not {*PRINT} & {*words}:
        _refuse_slip(words)
    return _conversation(words, once=False)


def _conversation(words: Sequence[str], *, once: bool) -> Route:
    """Flags may stand anywhere, and the other words are the prompt, quoted or not."""
    flags: list[str] = []
    prompt: list[str] = []
    rest = iter(words)
    for word in rest:
        if word == "--":
            prompt += rest
        elif word in PRINT:
            once = True
        elif word in (*CONTINUE, "-cp", "-pc"):
            once |= word not in CONTINUE
            flags += ["--session", "last"]
        elif not _is_flag(word):
            prompt.append(word)
        elif word in HELP or "=" in word or (value := next(rest, None)) is None:
            flags.append(word)
        else:
            flags += [word, value]
    said = ["--", " ".join(prompt)] if prompt else []
    if said and flags and flags[-1] in CHAT_FLAGS:
        # Without its value. The parser says so, if it can't take `--` for one.
        said = []
    return Route("command" if once else "repl", ["ask" if once else "chat", *flags, *said])


def _is_flag(word: str) -> bool:
    return len(word) > 1 and word.startswith("-") and " " not in word.partition("=")[0]


def _refuse_slip(words: Sequence[str]) -> None:
    first, *rest = words
    plain = first.lower()
    if not plain.replace(".", "").isalnum() or plain in SMALL_TALK:
        return
    if not (verb := nearest(plain, OPERATIONS if "." in plain else [*VERBS, "help"], cutoff=0.7)):
        return
    flags = {word.partition("=")[0] for word in rest if _is_flag(word)} - {*CHAT_FLAGS, *CONTINUE}
    # `carl runs list` and `carl trian --dry-run` are commands. `carl trim my data` is a sentence.
    if not rest or flags or (verb in GROUPS and f"{verb}.{rest[0]}" in OPERATIONS):
        verb = verb.replace(".", " ")
        raise InputError(
            "carl.usage.unknown_command",
            f"There is no command '{first}'. Did you mean '{verb}'?",
            f"Try `carl {verb} --help`. `carl chat {first}` says it to the agent.",
        )
