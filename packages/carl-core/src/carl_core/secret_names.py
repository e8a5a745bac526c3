"""Values that are known to be secrets only by their names, as on a command line."""

import re
from collections.abc import Iterator

_SECRET_NAME = re.compile(
    r"(?i)(?:passw(?:or)?d|passphrase|(?:^|[_-])(?:token|secret|credentials?|authorization|cookie"
    r"|(?:api|access|private|secret|signing)[_-]?key))$"
)
_SECRET_VARIABLE = re.compile(r"(?:_KEY|_PWD|_PASS|SSHPASS|^--pass)$")
_NO_SECRET = re.compile(r"(?i)^--no-|(?:^|[_-])(?:[be]os|pad|unk|sep|cls|mask|stop|max)[_-]token$")
_NO_VALUE = re.compile(r"(?i)true|false|none|null|--.*")
_EXPANDED = re.compile(r"\$[A-Z_]+$|\$[({]|^`")
"""Left in the record, which must show what a shell was told to run."""
_REFERENCE = re.compile(r"[A-Za-z_]\w*=[A-Za-z_][\w.-]*")
_USER_FLAGS = ("-u", "-U", "--user", "--proxy-user")
_HEADER_FLAGS = ("-H", "--header")

_NAME = r"[\w.-]{1,80}+"
_JOINED = re.compile(rf"(?s)({_NAME})=(.+)|(-u)(.+)")
_NAMED = re.compile(rf"(?<![\w.-])(?:({_NAME})=|(?=-)({_NAME}) +)")
_WORD = re.compile(r"""'([^'\n]{1,4096})'|"([^"\n]{1,4096})"|([^\s'";&|]{1,4096})""")
_ENTRY = re.compile(
    rf"""(?m)(?:^[ \t-]{{0,64}}+|['"{{,] ?)({_NAME})\\?['"]? ?: ?"""
    r"""(?:\\?"([^"\n]{6,4096}?)\\?"|'([^'\n]{6,4096})'"""
    r"""|([^\s'",{}\[]{6,4096}+)(?=[ \t]{0,64}+(?:$|[\r'",}#])))"""
)
"""Of JSON or YAML. In prose a name has words before it, or its value has more after."""


def is_secret_name(name: str) -> bool:
    """Whether a variable or a key of this name holds a secret."""
    return bool(_SECRET_NAME.search(name))


def start_in_word(word: str, before: str) -> int | None:
    """Where a secret starts in one word of a command, given the word before. It runs to the end."""
    # After `sh -c` comes a whole line, of which only one word is the secret.
    if re.fullmatch("-[a-z]{0,3}c", before):
        return None
    if before.startswith("-") and (at := _start_in_value(before, word)) is not None:
        return at
    if found := _JOINED.fullmatch(word):
        name, value = filter(None, found.groups())
        if (at := _start_in_value(name, value)) is not None:
            return len(word) - len(value) + at
    return None


def spans_in_line(text: str) -> Iterator[tuple[int, int]]:
    """The same, in text that hasn't been split into words."""
    done = 0
    for found in _NAMED.finditer(text):
        name = found[1] or found[2]
        if found.end() > done and _may_name_one(name) and (word := _WORD.match(text, found.end())):
            begins, ends = word.span(word.lastindex or 0)
            if (at := _start_in_value(name, text[begins:ends])) is not None:
                yield begins + at, ends
            done = ends
    yield from _spans_in_entries(text)


def _spans_in_entries(text: str) -> Iterator[tuple[int, int]]:
    at = 0
    while found := _ENTRY.search(text, at):
        value = found.lastindex or 0
        if _start_in_value(found[1], found[value]) == 0:
            yield found.span(value)
        # A value may itself be JSON, in a string.
        at = found.end(1)


def is_reference(flag: str, value: str) -> bool:
    """CARL's own `--secret VAR=NAME`."""
    return flag == "--secret" and bool(_REFERENCE.fullmatch(value))


def _may_name_one(name: str) -> bool:
    if len(name) > 80 or "=" in name or _NO_SECRET.search(name):
        return False
    known = name in _USER_FLAGS or name in _HEADER_FLAGS
    return known or is_secret_name(name.rpartition(".")[2]) or bool(_SECRET_VARIABLE.search(name))


def _start_in_value(name: str, value: str) -> int | None:
    if not _may_name_one(name) or is_reference(name, value):
        return None
    lead = ""
    if name in _USER_FLAGS:
        # Not Docker's 1000:1000, nor a URL.
        if not (found := re.match(r"(?!\d+:\d+$)[^\s:/]*:(?!//)", value)):
            return None
        lead = found[0]
    elif name in _HEADER_FLAGS:
        if not (found := re.match(r"([\w-]+): *", value)) or not is_secret_name(found[1]):
            return None
        lead = found[0]
    rest = value[len(lead) :]
    return len(lead) if rest and not (_NO_VALUE.fullmatch(rest) or _EXPANDED.search(rest)) else None
