"""Values as they were written: JSON whose numbers keep their spelling, and cells as text."""

import ast
import json
import re
import warnings
from json.encoder import encode_basestring
from typing import Any

MAX_DEPTH = 64
TOO_DEEP = f"nested past the limit of {MAX_DEPTH} levels"
_SURROGATE = re.compile("[\ud800-\udfff]")


class WrittenFloat(float):
    """A JSON number that remembers its spelling, so that an answer of 1.50 stays 1.50."""

    spelling: str

    def __new__(cls, spelling: str) -> "WrittenFloat":
        number = super().__new__(cls, spelling)
        number.spelling = str(spelling)
        return number

    def __str__(self) -> str:
        return self.spelling


class Repeated(dict[str, Any]):
    """An object that gave a key two values."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    whole = dict(pairs)
    agrees = len(whole) == len(pairs) or all(whole[key] == value for key, value in pairs)
    return whole if agrees else Repeated(whole)


DECODER = json.JSONDecoder(
    parse_float=WrittenFloat,
    # NaN is how pandas spells an empty cell.
    parse_constant=lambda word: None if word == "NaN" else word,
    object_pairs_hook=_object,
)


def to_written_json(value: Any) -> str:
    """One line of JSON, with each number spelt as it was read."""
    if isinstance(value, str):
        return encode_basestring(value)
    if isinstance(value, dict):
        pairs = [f"{encode_basestring(str(k))}: {to_written_json(v)}" for k, v in value.items()]
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(to_written_json, value))}]"
    return str(value) if isinstance(value, WrittenFloat) else json.dumps(value)


def fault_in(value: Any) -> str | None:
    """Why a decoded value can't be used, if it can't."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        nests = False
        for item in level:
            if isinstance(item, str):
                if not item.isascii() and _SURROGATE.search(item):
                    return "half of a Unicode surrogate pair"
            elif isinstance(item, Repeated):
                return "a key that is given twice"
            elif isinstance(item, dict):
                below += item
                below += item.values()
                nests = True
            elif isinstance(item, list):
                below += item
                nests = True
        if not nests:
            return None
        level = below
    return TOO_DEEP


def name_key(name: str) -> str:
    """Names of columns are compared by this."""
    return name.strip().casefold()


def as_text(value: Any) -> str | None:
    """None for a blank. An object is its JSON."""
    if value is None:
        return None
    if not isinstance(value, str):
        return to_written_json(value) if isinstance(value, dict | list | bool) else str(value)
    return value.replace("\r\n", "\n") if value and not value.isspace() else None


def unpacked(value: Any) -> Any:
    """The list or object that a string spells, or else the value itself.

    Tables hold nested values as JSON or, when pandas wrote them, as Python.
    """
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        inner = DECODER.decode(value)
    except (ValueError, RecursionError):
        try:
            with warnings.catch_warnings(action="ignore"):
                # An array of objects is written by NumPy with line breaks in place of commas.
                python = re.sub(r"\}\r?\n +\{", "}, {", value.strip())
                inner = DECODER.decode(json.dumps(ast.literal_eval(python)))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return value
    return value if fault_in(inner) else inner
