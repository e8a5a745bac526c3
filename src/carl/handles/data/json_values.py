"""A handle's bytes as JSON, and a part of that by its pointer (RFC 6901)."""

import json
import math
import re
from itertools import islice
from typing import Any

from carl.handles.data import excerpts, masking
from carl.handles.data.content import LONGEST_READ, Content, opened, too_much
from carl.handles.data.deriving import derive
from carl.runtime.operation import Context
from carl_core.errors import CarlError, InputError
from carl_core.files import to_json
from carl_core.redaction import excerpt, mask, mask_all, spans

DEEPEST = 64


def read_json(
    context: Context, content: Content, start: int, end: int, pointer: str
) -> dict[str, Any]:
    start, end = min(start, content.size), min(end, content.size)
    if end - start > LONGEST_READ:
        raise too_much(
            f"That JSON has {end - start} bytes", "Give one value's range, or read text."
        )
    agent = context.principal.is_agent
    # Masked first, or a pointer could pick one field out of a secret that is itself JSON.
    if end - start == content.size and (wide := _wide_text(content)) is not None:
        data, masked = (mask(wide).encode(), len(spans(wide))) if agent else (wide.encode(), 0)
    elif agent:
        data, masked = masking.masked(content, start, end)
    else:
        data, masked = content.read(start, end), 0
    document = _parsed(context, data, masked)
    # And again, since the file may spell a secret with escapes.
    value = _at(mask_all(document) if agent else document, pointer)
    result = {"handle": content.handle.ref, "format": "json", "value": value, "masked": masked}
    if not agent or len(to_json(result)) <= excerpts.SHOWN_TO_A_MODEL:
        return result
    text = json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")
    rest = derive(context, content, [text], "json", f"{content.handle.label}#{pointer}")
    with opened(context, rest, "read") as whole:
        return excerpts.excerpt(context, whole, 0, min(whole.size, LONGEST_READ), "text")


def _wide_text(content: Content) -> str | None:
    """The whole, if it is in UTF-16 or UTF-32."""
    if (encoding := json.detect_encoding(content.read(0, 4))).startswith("utf-8"):
        return None
    try:
        return content.read(0, content.size).decode(encoding)
    except UnicodeError:
        return None


def _parsed(context: Context, data: bytes, masked: int) -> Any:
    not_finite: list[str] = []

    def number(spelt: str) -> float | str:
        if math.isfinite(value := float(spelt)):
            return value
        not_finite.append(spelt)
        return spelt

    try:
        document = json.loads(data.decode("utf-8-sig"), parse_float=number, parse_constant=number)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        fault = "it isn't UTF-8 or UTF-16" if isinstance(error, UnicodeError) else str(error)
        raise InputError(
            "carl.handle.not_json",
            f"That is not one JSON value{' once its secrets are masked' * bool(masked)}: {fault}.",
            "Read it as text. For JSON Lines, give one line's --start and --length.",
        ) from None
    level = [document]
    for _ in range(DEEPEST + 1):
        nested = (each for each in level if isinstance(each, dict | list))
        level = [x for each in nested for x in (each.values() if isinstance(each, dict) else each)]
    if level:
        raise _too_deep()
    if not_finite:
        context.warn_of(
            CarlError(
                "carl.handle.not_finite",
                f"Numbers that aren't finite, such as {excerpt(not_finite[0], 40)}, are given as "
                f"strings. There are {len(not_finite):,}.",
                "JSON has no other way to hold them.",
            )
        )
    return document


def _too_deep() -> InputError:
    return InputError(
        "carl.handle.too_deep", f"That JSON has more than {DEEPEST} levels.", "Read it as text."
    )


def _at(value: Any, pointer: str) -> Any:
    if pointer and not pointer.startswith("/"):
        raise InputError(
            "carl.usage.invalid", "A JSON pointer starts with a slash.", "Such as /rows/0/text."
        )
    for part in pointer.split("/")[1:]:
        key = part.replace("~1", "/").replace("~0", "~")
        is_index = re.fullmatch(r"0|[1-9][0-9]{0,17}", key)
        if isinstance(value, dict) and key in value:
            value = value[key]
        elif isinstance(value, list) and is_index and int(key) < len(value):
            value = value[int(key)]
        else:
            raise InputError(
                "carl.handle.no_such_key", f"'{key}' of {pointer} isn't there.", _choices(value)
            )
    return value


def _choices(value: Any) -> str:
    if isinstance(value, dict):
        keys = [excerpt(key, 60) for key in islice(value, 20)] + ["…"] * (len(value) > 20)
        return f"The keys there are: {', '.join(keys) or 'none'}."
    if isinstance(value, list):
        return f"It is a list of {len(value)}, counted from 0."
    return "The value before it has no parts."
