"""`--key` and `--head`: whatever `status` or `export` printed or wrote, as a value or a file."""

import json
import os
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

from carl.runtime.ledger import layout, lines
from carl.runtime.ledger.lines import Head
from carl_core.errors import InputError
from carl_core.paths import located

Kind = Literal["key", "head"]
_VALUE = re.compile(r"(?:([0-9]{1,18}):)?([0-9a-f]{64})", re.IGNORECASE)
_LOOKS = {"key": "64 hex digits", "head": "NUMBER:HASH"}


class Kept(NamedTuple):
    head: Head
    """Its number is -1 if only a hash was kept."""
    forged: bool = False
    """It came with a signature, which is wrong."""


def beside(export: Path, kind: Kind) -> Path:
    return export.with_name(f"{export.name}.{kind}")


def file_of(given: str | None, cwd: Path) -> Path | None:
    """None if it is the value itself."""
    if given is None or _VALUE.fullmatch(given.strip()) or given.lstrip().startswith("{"):
        return None
    return located(given, cwd)


def key(given: str, cwd: Path) -> str:
    found = _read(given, "key", cwd)
    value = found.get("key") if isinstance(found, dict) else found
    if not isinstance(value, str) or not lines.is_key(value.lower()):
        raise _unusable("key")
    return value.lower()


def head(given: str, cwd: Path) -> Kept:
    found = _read(given, "head", cwd)
    if isinstance(found, dict) and "signature" in found and "blocks" in found:
        # Spelt again as it was signed, in case it went through jq on its way.
        signed = lines.head_of(json.dumps(found, separators=(",", ":")).encode() + b"\n")
        return Kept(signed) if signed else Kept(Head(-1, ""), forged=True)
    value = found.get("head") if isinstance(found, dict) else found
    if not isinstance(value, str) or not (parts := _VALUE.fullmatch(value)):
        raise _unusable("head")
    return Kept(Head(int(parts[1] or -1), parts[2].lower()))


def _read(given: str, kind: Kind, cwd: Path) -> Any:
    text = given
    if path := file_of(given, cwd):
        if not os.path.isfile(path):  # noqa: PTH113 - `is_file` raises for too long a name
            raise _unusable(kind, "is neither that nor the name of a file")
        text = (layout.read_small(path) or b"").decode("utf-8-sig", errors="replace")
    text = text.strip()
    if not text.startswith(("{", '"')):
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _unusable(kind) from error


def _unusable(kind: Kind, problem: str = "holds none") -> InputError:
    # What was given is not repeated: it may be a private key, passed by mistake.
    return InputError(
        f"carl.ledger.bad_{kind}",
        f"--{kind} takes a {'public ' * (kind == 'key')}{kind} ({_LOOKS[kind]}), "
        f"and what was given {problem}.",
        f"Pass the {kind} that `carl ledger status` prints, or the .{kind} file of an export.",
    )
