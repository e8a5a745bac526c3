"""Telling a value under a Hugging Face token's name from data that only speaks of tokens."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

_HUB = r"(?:hf|hugging[ _-]?face)"
_WORD = r"(?:token|api[ _-]?key)"
_NAME = (
    rf"(?:{_HUB}[ _.-]?(?:hub[ _.-]?)?(?:(?:api|access|auth|read|write)[ _-]?)?{_WORD}"
    r"|hub_token|use_auth_token)"
)
_QUALIFIED = rf"{_HUB}[_.-]?(?:[a-z0-9]{{1,20}}[_.-]){{0,2}}{_WORD}(?!s\b|s_|i[sz])[\w-]{{0,40}}"
"""Such as HF_TOKEN_WRITE and HF_PROD_TOKEN."""
_EXACT_KEY, _QUALIFIED_KEY = (re.compile(rf"(?s)(?:.*[ _.-])?{it}") for it in (_NAME, _QUALIFIED))
_DESCRIBES = re.compile(
    r"(?:token|key|[_.-])(?:ids?|count|len|length|limit|type|index|offsets?|text|str|label|name"
    r"|path|file|url|env|var|classification|bos|eos|pad|unk|sep|cls|mask|special|next|first|last)"
    r"(?![a-z])"
)
"""With one of these in its name, a value is about a token, or is a tokenizer's kind of token."""
_SECTION = re.compile(rf"(?s)(?:.*[ _.-])?{_HUB}(?:[ _.-]?hub)?")
_WITHIN = ("hub", "api", "auth", "login", "credentials", "secrets", "env", "config", "settings")
_LABELS = ("name", "key", "variable", "var", "env", "id", "provider", "service")
_VALUES = ("value", "val", "secret", "default")
_STAND_IN = re.compile(
    rf"[$<{{].*|(?:your|insert|paste|replace)[_-].*|.*[_-]here|(?:hf_)?[x*.]+|placeholder|{_NAME}"
)
_OPAQUE = re.compile(r"(?!\d+$)\w[\w+/=.-]{7,}", re.ASCII)

_OPENS = r"""\\*["']?(?::\s{0,8}\{?|\]\[?)\s{0,16}\\*["']?"""
_SET = (
    rf"(?P<name>{_NAME}|{_QUALIFIED}|hugging[ _-]?face{_OPENS}{_WORD})"
    r"""\\*["']?\]?\s{0,8}(?P<sign>:\s?str\s?=|[:=])\s{0,8}"""
)
_QUOTED = re.compile(rf"""{_SET}\\*["'](?P<value>[^\s"'\\]{{1,200}})""")
_BARE = re.compile(rf"{_SET}(?P<value>[\w-]{{8,}})(?![\w.(\[-])(?P<more> [a-z])?")


def in_text(text: str, *, is_code: bool) -> bool:
    """In code, a bare word after the name is a variable."""
    lowered = text.lower()
    if "token" not in lowered and "key" not in lowered:
        return False
    for pattern in (_QUOTED,) if is_code else (_QUOTED, _BARE):
        for found in pattern.finditer(lowered):
            is_sentence = found.groupdict().get("more") and found["sign"] == ":"
            if is_sentence and found["value"].isalpha():
                continue
            # In a section, the name is spread over two keys.
            if _is_token(re.sub(_OPENS, "_", found["name"]), found["value"]):
                return True
    return False


def section_of(key: Any, outer: str) -> str:
    """The key's own name if it is the Hub's, or the Hub's section that it carries on."""
    name = _plain(key)
    return name if _SECTION.fullmatch(name) else outer if name in _WITHIN else ""


def in_mapping(part: Mapping[Any, Any], section: str) -> str | None:
    """The name that a token is under. `section` is what `section_of` gave for the key above."""
    named = [(_plain(key), each) for key, each in part.items()]
    labels = [_plain(each) for key, each in named if key in _LABELS and isinstance(each, str)]
    sections = [it for it in (section, *labels) if _SECTION.fullmatch(it)]
    for key, each in named:
        if each and each is not True and _EXACT_KEY.fullmatch(key):
            return key
        names = [key, *(f"{it}.{key}" for it in sections), *(labels if key in _VALUES else ())]
        if name := next((it for it in names if _is_token(it, each)), None):
            return name
    return None


def in_list(part: Sequence[Any]) -> str | None:
    """A name and its value as a pair, or a flag and its value among a command's arguments."""
    for name, each in pairwise(part):
        if isinstance(name, str) and (len(part) == 2 or name.startswith("--")):
            # Two variables' names are no pair.
            is_value = isinstance(each, str) and _OPAQUE.fullmatch(each) and not each.isupper()
            if is_value and _is_token(_plain(name), each):
                return name
    return None


def _plain(name: Any) -> str:
    return str(name).strip().lower()


def _is_token(name: str, value: Any) -> bool:
    if not isinstance(value, str) or not ("token" in name or "key" in name):
        return False
    if not value.strip() or _STAND_IN.fullmatch(value.lower()):
        return False
    # {"hf": {"token": "the"}} is as likely to be a tokenizer's output.
    if _EXACT_KEY.fullmatch(name) and name != "hf.token":
        return " " not in value.strip()
    found = _QUALIFIED_KEY.fullmatch(name) and not _DESCRIBES.search(name, name.find("h"))
    return bool(found and _OPAQUE.fullmatch(value))
