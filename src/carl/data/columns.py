"""Which column holds which part of a row."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from carl.data.marks import writer
from carl.data.messages import is_conversation
from carl.data.rows import MODEL_WRITTEN
from carl.data.values import name_key, unpacked
from carl_core.errors import InputError, nearest
from carl_core.redaction import excerpt

Given = Mapping[str, str | None]
"""Columns that the user named, by part. None says that the file has no such part."""

# For each part of a row, the column names that are taken for it, best first.
PARTS = {
    "messages": ("messages", "conversations", "conversation", "contents", "dialog", "chat"),
    "prompt": ("prompt", "question", "instruction", "problem", "query", "input"),
    "input": ("input", "context"),
    "completion": ("completion", "response", "output", "reply", "solution"),
    "answer": ("answer",),
    "chosen": ("chosen", "chosen_response", "preferred_output"),
    "rejected": ("rejected", "rejected_response", "non_preferred_output"),
    "system": ("system", "system_prompt", "systeminstruction"),
    "tools": ("tools", "functions"),
    "text": ("text",),
}
USUAL_NAMES = frozenset(name for names in PARTS.values() for name in names)
# Beside anything else, such as labels, a `text` column is more likely a prompt than a document.
_ABOUT_A_DOCUMENT = {
    *("text", "id", "url", "title", "source", "meta", "metadata", "timestamp", "date"),
    *("language", "language_score", "dump", "file_path", "token_count"),
}


def parse_columns(flag: str | None) -> dict[str, str | None]:
    """`--columns prompt=a,answer=b`. An empty column says that the file has no such part."""
    given: dict[str, str | None] = {}
    for pair in flag.split(",") if flag is not None else []:
        part, equals, column = (piece.strip() for piece in pair.partition("="))
        if not equals:
            raise _usage(
                f"--columns {flag} is not a list of PART=COLUMN.",
                "Try --columns prompt=message,answer=queue.",
            )
        if part in given:
            raise _usage(f"--columns gives '{part}' twice.", "Keep one of them.")
        if part not in PARTS:
            close = nearest(part, PARTS)
            guess = f"{column}={part}" if column in PARTS and not close else close
            raise _usage(
                f"--columns {flag}: '{part}' is not a part of a row.",
                f"Did you mean '{guess}'? " * bool(guess) + f"The parts are: {', '.join(PARTS)}.",
            )
        given[part] = column or None
    return given


@contextmanager
def held_out_columns(setting: str) -> Iterator[None]:
    """Around the reading of held-out rows, whose columns may not be those of the training rows."""
    try:
        yield
    except InputError as error:
        if error.code == "carl.data.columns":
            error.hint = f"{error.hint} For this file alone, name them with {setting}."
        raise


def _usage(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)


def match_columns(example: Mapping[str, Any], given: Given, file: str) -> dict[str, str]:
    """Map parts to columns, going by a value from each, or say why that can't be done."""
    names = list(example)
    listed = ", ".join(excerpt(name, 60) for name in names[:30]) + ", ..." * (len(names) > 30)
    for part, name in given.items():
        if name is not None and name_key(name) not in map(name_key, names):
            close = nearest(name, names)
            raise InputError(
                "carl.data.columns",
                f"{file} has no column '{name}'. It has: {listed}.",
                f"Did you mean '{close}'?" if close else f"Correct the column given for {part}.",
            )
    columns = assign(example, given)
    if "chosen" in columns and "rejected" not in columns:
        raise InputError(
            "carl.data.columns",
            f"{file} has chosen replies, but which column has the rejected ones? It has: {listed}.",
            "Name it with --columns rejected=COLUMN, or give the chosen ones as completion=COLUMN.",
        )
    if not columns.keys() & {"messages", "prompt", "chosen", "text"}:
        spare = [name for name in names if name_key(name) not in ("id", "answer")]
        # Of the first two, the longer is more likely the prompt, as in `label,text`.
        likely = sorted(spare[:2], key=lambda name: -len(str(example[name] or "")))
        first, second, *_ = [*(excerpt(name, 60) for name in likely), "COLUMN", "COLUMN"]
        raise InputError(
            "carl.data.columns",
            f"Can't tell which column of {file} is the prompt. It has: {listed}.",
            f"Name the columns, such as --columns prompt={first},answer={second}, or text=COLUMN "
            "for plain documents. A table needs a header.",
        )
    return columns


def assign(
    example: Mapping[str, Any], given: Given, usual: Mapping[str, str] | None = None
) -> dict[str, str]:
    """The columns that the user named, those of the file's `usual` rows, then well-known names."""
    named = {name_key(name): name for name in example}
    settled = {**(usual or {}), **{part: name for part, name in given.items() if name}}
    columns = {part: named[key] for part in settled if (key := name_key(settled[part])) in named}
    free = {key: name for key, name in named.items() if name not in columns.values()}
    for part, keys in PARTS.items():
        # Naming the answer's column is not a request to train on another that looks like a reply.
        if part in given or part in columns or (part == "completion" and given.get("answer")):
            continue
        if found := next((k for k in keys if k in free and _fits(k, example[free[k]])), None):
            columns[part] = free.pop(found)

    own = named.keys() - {MODEL_WRITTEN} if writer(example) else named.keys()
    only_text = "text" in columns and own <= _ABOUT_A_DOCUMENT
    if given.get("text") or (only_text and (usual is None or len(own) == 1 or "text" in usual)):
        return {"text": columns["text"]} if "text" in columns else {}
    idle = {"text"}
    if given.get("prompt"):
        idle.add("messages")
    elif "messages" in columns:
        idle |= {"prompt", "input"}
    asked_for_pairs = given.get("chosen") or given.get("rejected")
    asked_for_replies = given.get("completion") or not columns.keys() >= {"chosen", "rejected"}
    if asked_for_replies and not asked_for_pairs:
        idle |= {"chosen", "rejected"}
    return {part: name for part, name in columns.items() if part not in idle}


def _fits(key: str, value: Any) -> bool:
    """These names are everyday words too, so the value has to bear them out."""
    if key in PARTS["messages"][1:]:
        return is_conversation(unpacked(value))
    if key == "functions":
        tools = unpacked(value)
        return isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)
    return True
