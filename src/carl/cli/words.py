"""A typed command as words: split as a shell would, but kind to sentences."""

import re
from collections.abc import Sequence

from carl.cli import outline
from carl.runtime import index
from carl_core.errors import InputError

SENTENCE_AFTER = {
    **dict.fromkeys(("ask", "commit", "hypothesize", "queue.add"), 0),
    **dict.fromkeys(("memory.remember", "memory.recall", "context.search"), 0),
    **dict.fromkeys(("infer", "queue.answer"), 1),
}
"""Operations whose last argument is a sentence, and how many arguments come before it."""
# The ' of "don't" is a letter, and neither opens a quotation nor closes one.
_PIECE = re.compile(
    r"""(?<=\w)'|'(?:[^']|(?<=\w)'(?=\w))*'|"(?:[^"\\]|\\.)*"|\\.|[^\s"'\\]+""", re.DOTALL
)
_WORD = re.compile(f"(?:{_PIECE.pattern})+", re.DOTALL)


def as_typed(text: str) -> list[str]:
    """The words, still in their quotes."""
    if stray := _WORD.sub("", text).strip():
        fault = "No escaped character." if stray[0] == "\\" else "No closing quotation."
        raise InputError("carl.usage.invalid", fault, f"Write \\{stray[0]} for the mark itself.")
    return _WORD.findall(text)


def split(text: str) -> list[str]:
    """Nothing is expanded."""
    return [_PIECE.sub(lambda piece: _unquoted(piece[0]), word) for word in as_typed(text)]


def _unquoted(piece: str) -> str:
    if piece[0] == '"':
        return re.sub(r'\\(["\\])', r"\1", piece[1:-1])
    if piece[0] == "'" and len(piece) > 1:
        return piece[1:-1]
    return piece.removeprefix("\\")


def operation_in(words: Sequence[str]) -> str | None:
    names = (".".join(words[:length]) for length in (1, 2, 3))
    return next((name for name in names if name in index.OPERATIONS), None)


def sorted_out(name: str, words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Of the words after the command: the flags with their values, and the others."""
    valued = {
        outline.flag(each)
        for each in outline.parameters(name)
        if not each.about.positional and each.type not in (bool, bool | None)
    }
    flags: list[str] = []
    others: list[str] = []
    rest = iter(words[name.count(".") + 1 :])
    for word in rest:
        if word == "--":
            others += rest
        elif word in valued and (value := next(rest, None)) is not None:
            flags += [word, value]
        else:
            (flags if re.fullmatch(r"-h|--[\w-]+(=.*)?", word, re.DOTALL) else others).append(word)
    return flags, others


def with_sentence_whole(words: Sequence[str]) -> list[str]:
    """So that `/commit keep it short` needs no quotes."""
    if (name := operation_in(words) or "") not in SENTENCE_AFTER:
        return [*words]
    flags, others = sorted_out(name, words)
    if len(others) <= (before := SENTENCE_AFTER[name]) + 1:
        return [*words]
    # The flags go last, so that one which lacks its value can't take the sentence for it.
    whole = [*others[:before], " ".join(others[before:])]
    rest = [*flags, "--", *whole] if whole[-1].startswith("-") else [*whole, *flags]
    return [*name.split("."), *rest]
