"""How a copy differs from what was copied."""

import difflib
import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from carl.agent.code.store import Copy
from carl.agent.code.survey import is_never_copied
from carl.agent.files.decoding import NOT_TEXT, SAMPLE, encoding_of, masked
from carl.handles.data.safe_files import open_regular
from carl.handles.processes.walking import entries
from carl.runtime.operation import Context, Use
from carl_core.errors import InputError
from carl_core.hashing import hash_value
from carl_core.redaction import MASK

CONTEXT_LINES = 3
_LINE = re.compile(r"[^\n]*\n|[^\n]+")


@dataclass(frozen=True)
class Changes:
    digests: dict[str, str]
    """Of all the copy's files, as they are now."""
    kinds: dict[str, str]
    """`added`, `edited` or `deleted`, for those that differ."""

    @property
    def digest(self) -> str:
        return digest_of_all(self.digests)


def digest_of_all(digests: dict[str, str]) -> str:
    return hash_value(digests)[:16]


def digest_of(path: Path) -> str | None:
    """None for whatever is not an ordinary file that can be read without following a link."""
    try:
        with open_regular(path) as file:
            digest = hashlib.sha256()
            while block := file.read(1 << 20):
                digest.update(block)
            return digest.hexdigest()
    except InputError:
        return None


def content(path: Path) -> bytes:
    with open_regular(path) as file:
        return file.read()


def of(copy: Copy) -> Changes:
    """From the files themselves, since the person may edit them too."""
    found = entries(copy.files, lambda folder: not is_never_copied(folder.name))
    names = (entry.path.removeprefix(f"{copy.files}/") for entry in found if entry.is_file())
    own = (name for name in sorted(names) if not (is_never_copied(name) or copy.lends(name)))
    now = {name: digest for name in own if (digest := digest_of(copy.files / name))}
    then = copy.originals
    kinds = {
        name: "deleted" if name not in now else "edited" if name in then else "added"
        for name in sorted({*then, *now})
        if then.get(name) != now.get(name)
    }
    return Changes(now, kinds)


def is_withheld(context: Context, copy: Copy, name: str) -> bool:
    """The policy may have changed since the copy was made, or be stricter for a delegate."""
    return bool(context.excludes and context.excludes(Use("read", Path(copy.project, name))))


def unified(copy: Copy, kinds: dict[str, str]) -> tuple[str, list[str]]:
    """A diff as git writes it, with secrets masked, and notes on what it doesn't show."""
    parts, notes = [], []
    for name, kind in kinds.items():
        old = "" if kind == "added" else _text(copy.base / name)
        new = "" if kind == "deleted" else _text(copy.files / name)
        parts += [f"diff --git {_quoted(f'a/{name}')} {_quoted(f'b/{name}')}\n"]
        if kind != "edited":
            runs = ((copy.files if kind == "added" else copy.base) / name).stat().st_mode & 0o100
            verb = "new" if kind == "added" else "deleted"
            parts += [f"{verb} file mode {100755 if runs else 100644}\n"]
        before = "/dev/null" if kind == "added" else _quoted(f"a/{name}")
        after = "/dev/null" if kind == "deleted" else _quoted(f"b/{name}")
        if old is None or new is None:
            parts += [f"Binary files {before} and {after} differ\n"]
            continue
        lines = [*_hunks(masked(old), masked(new))]
        parts += [f"--- {before}\n", f"+++ {after}\n", *lines] if lines else []
        hidden = any(line[0] == "+" and MASK in line for line in lines)
        if hidden or (old != new and not lines):
            notes.append(f"Part of the change to {name} looks like a secret, and is masked.")
    return "".join(parts), notes


def _quoted(name: str) -> str:
    """As git reads it, and so that no name can pass for a line of the diff."""
    if name.isprintable() and not {*name} & {*'"\\'}:
        return name
    escaped = re.sub(rb'[^ -~]|["\\]', lambda it: b"\\%03o" % it[0][0], os.fsencode(name))
    return f'"{escaped.decode()}"'


def _text(path: Path) -> str | None:
    data = content(path)
    try:
        encoding = encoding_of(data[:SAMPLE], path.name)
    except InputError as error:
        if error.code != NOT_TEXT:
            raise
        return None
    return data.decode(encoding.name, "replace")


def _hunks(old: str, new: str) -> Iterator[str]:
    lines = difflib.unified_diff(_LINE.findall(old), _LINE.findall(new), n=CONTEXT_LINES)
    for line in [*lines][2:]:
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"
