"""Who is put to the suite: CARL's agent with some model, or an outside command."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from carl.agent.conditions import FEATURES
from carl.llm import choosing
from carl.runtime.operation import Context
from carl_core.errors import InputError, nearest
from carl_core.redaction import mask


@dataclass(frozen=True)
class Contestant:
    name: str
    choice: choosing.Choice | None = None
    without: str | None = None
    whole: str | None = None
    """With `without`: the name of the same agent with all of its prompt."""
    argv: tuple[str, ...] = ()
    secrets: dict[str, str] = field(default_factory=dict)
    texts: Mapping[str, str] = field(default_factory=dict)
    """By key: prompts and skills in place of the built-in ones."""


def invalid(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)


def entered(
    context: Context,
    models: Sequence[str],
    commands: Sequence[str],
    without: Sequence[str],
    secrets: Sequence[str],
) -> list[Contestant]:
    """With none named, the chat model of the settings."""
    for name in without:
        if name not in FEATURES:
            close = nearest(name, FEATURES)
            hint = f"Did you mean {close}? " * bool(close) + f"Choose from {', '.join(FEATURES)}."
            raise invalid(f"The prompt has no feature '{name}'.", hint)
    if without and commands and not models:
        raise invalid(
            "--without is about CARL's own prompt, and a command has none.", "Add --model."
        )
    if secrets and not commands:
        raise invalid("--secret is for a --command.", "A model's key is found as it is for chat.")
    choices = [choosing.named(context, each, "--model") for each in models]
    choices = choices if models or commands else [choosing.require(context)]
    found = [each for choice in choices for each in _variants(choice, without)]
    found += [_command(context.cwd, each, secrets) for each in commands]
    names = [each.name for each in found]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise invalid(f"{twice} is given twice.", "To try each task again, pass --epochs 2.")
    return found


def _variants(choice: choosing.Choice, without: Sequence[str]) -> Iterator[Contestant]:
    whole = Contestant(":".join(filter(None, [choice.provider, choice.model])), choice)
    yield whole
    for name in dict.fromkeys(without):
        yield replace(whole, name=f"{whole.name} without {name}", without=name, whole=whole.name)


def _command(cwd: Path, given: str, secrets: Sequence[str]) -> Contestant:
    try:
        words = shlex.split(given)
    except ValueError as error:
        raise invalid(
            f"--command can't be split into words: {error}.", "Mend its quotes."
        ) from error
    if not words:
        raise invalid("--command is empty.", "Try --command 'python my_agent.py'.")
    if not all("=" in each for each in secrets):
        raise invalid(
            "A --secret has no `=`.", "Write VAR=NAME, with a name from `carl secret list`."
        )
    pairs = dict(each.split("=", 1) for each in secrets)
    argv = tuple(_anchored(cwd, word) for word in words)
    return Contestant(mask(" ".join(given.split())), argv=argv, secrets=pairs)


def _anchored(cwd: Path, word: str) -> str:
    """It starts in the task's project, and `agent.py` means the one here."""
    looks_like_a_file = ("/" in word or "." in word) and len(word.encode(errors="replace")) < 255
    return (
        str(cwd / word)
        if looks_like_a_file and "\0" not in word and (cwd / word).is_file()
        else word
    )
