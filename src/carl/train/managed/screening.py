"""The user's Hugging Face token never goes to a camp: not by value, by key name or by pattern."""

import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from carl.data import readers
from carl.data.readers.streams import open_bytes
from carl.runtime.yaml_file import read_yaml
from carl.train.config import Override
from carl.train.managed.packing import Parcel
from carl.train.managed.references import Kind
from carl_core import redaction
from carl_core.errors import Refused

VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HUGGINGFACE_HUB_TOKEN", "HUGGINGFACE_TOKEN")
CHUNK, OVERLAP = 4 << 20, 16 << 10
_PATTERN = re.compile(r"hf_(?:[A-Za-z0-9]{30}|(?<![A-Za-z0-9]hf_)(?:oauth_)?[A-Za-z0-9]{20})")
_NAME = (
    r"(?:(?:hf|hugging[ _-]?face)[ _.-]?(?:hub[ _.-]?)?(?:(?:api|access|auth|read|write)[ _-]?)?"
    r"(?:token|api[ _-]?key)|hub_token|use_auth_token)"
)
_KEY = re.compile(rf"(?:.*[ _.-])?{_NAME}", re.DOTALL)
_SET = rf"""{_NAME}\\*["']?\]?\s{{0,8}}(?::\s?str\s?=|[:=])\s{{0,8}}"""
_QUOTED = re.compile(rf"""{_SET}\\*["'][^\s"'\\$<{{]""")
"""In code, a bare word after the name is a variable. `$X`, `<x>` and `{x}` stand for a token."""
_BARE = re.compile(rf"{_SET}[\w-]{{8,}}(?![\w.(\[])")


def refuse_token_as_written(file: Path | None, overrides: Sequence[Override]) -> None:
    """Before the config is checked, or a key such as hf_token would be taken for a misspelling."""
    given = [read_yaml(file).value if file else None, *({it[0]: it[1]} for it in overrides)]
    _Screen(lambda: None).value(given, "The config")


def refuse_token(config: Mapping[str, Any], parcel: Parcel, poll: Callable[[], None]) -> None:
    screen = _Screen(poll)
    screen.value(config, "The config")
    screen.value([*parcel.paths], "A file's name")
    for source in sorted(parcel.sources):
        # As rows too: escapes, UTF-16 and Parquet's packing hide text from a look at the bytes.
        for record in readers.Files(source):
            poll()
            if isinstance(record, readers.Record):
                screen.value(record.value, f"Line {record.line} of {record.file or source}")
    for name, path in parcel.paths.items():
        screen.file(path, parcel.kinds[name], name.rpartition("/")[2])


class _Screen:
    def __init__(self, poll: Callable[[], None]) -> None:
        self._poll = poll
        self._tokens = {each for each in _own_tokens() if len(each) >= redaction.SHORTEST}
        for token in self._tokens:
            redaction.remember(token)

    def value(self, value: Any, place: str) -> None:
        waiting = [value]
        while waiting:
            if isinstance(part := waiting.pop(), Mapping):
                for key, each in part.items():
                    if each and each is not True and _KEY.fullmatch(str(key).strip().lower()):
                        raise _refusal(place, f"under the key '{redaction.excerpt(str(key), 60)}'")
                waiting += [*part, *part.values()]
            elif isinstance(part, list | tuple):
                waiting += part
            elif isinstance(part, str | bytes):
                text = part if isinstance(part, str) else part.decode("latin-1")
                self._text(text, place, (_QUOTED, _BARE))

    def file(self, path: Path, kind: Kind, name: str) -> None:
        names = () if name.endswith(".safetensors") else (_QUOTED,)
        with open_bytes(path, name) as raw:
            is_packed = kind == "data" and raw.read(4) == b"PK\x03\x04"
            raw.seek(0)
            self._stream(raw, str(path), names)
            if is_packed:
                self._archive(raw, str(path))

    def _archive(self, raw: IO[bytes], place: str) -> None:
        """All of a workbook is sent, with the sheets that aren't read."""
        try:
            with zipfile.ZipFile(raw) as archive:
                for member in archive.infolist():
                    with archive.open(member) as inner:
                        self._stream(inner, place, (_QUOTED,))
        except (zipfile.BadZipFile, zlib.error, RuntimeError) as error:
            raise readers.unreadable(f"{place} is damaged: {error}.", "Save it again.") from error

    def _stream(self, raw: IO[bytes], place: str, names: tuple[re.Pattern[str], ...]) -> None:
        text = ""
        while chunk := raw.read(CHUNK):
            self._poll()
            # Without its NULs, UTF-16 reads as ASCII. Weights are full of them, and are no text.
            text = text[-OVERLAP:] + (chunk.replace(b"\0", b"") if names else chunk).decode(
                "latin-1"
            )
            self._text(text, place, names)

    def _text(self, text: str, place: str, names: tuple[re.Pattern[str], ...]) -> None:
        if any(token in text for token in self._tokens):
            raise _refusal(place, "the one that you are signed in with")
        if _PATTERN.search(text):
            raise _refusal(place, "text of the form hf_...")
        lowered = text.lower() if names else ""
        if any(word in lowered for word in ("token", "key")):
            for pattern in names:
                if pattern.search(lowered):
                    raise _refusal(place, "a value under a name such as hf_token")


def _own_tokens() -> Iterator[str]:
    """Wherever the Hub's library looks, which need not be installed here."""
    variables = os.environ
    yield from (variables.get(name, "").strip() for name in VARIABLES)
    home = (
        variables.get("HF_HOME") or f"{variables.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    )
    file = Path(variables.get("HF_TOKEN_PATH") or f"{home}/token").expanduser()
    if file.is_file():
        yield file.read_text(encoding="utf-8", errors="replace").strip()
    if (stored := file.with_name("stored_tokens")).is_file():
        text = stored.read_text(encoding="utf-8", errors="replace")
        yield from re.findall(r"(?m)^\w*token\s*=\s*(\S+)", text)


def _refusal(place: str, how: str) -> Refused:
    return Refused(
        "carl.managed.holds_token",
        f"{redaction.mask(place)} holds a Hugging Face token: {how}. Nothing was sent.",
        "Take it out. A camp needs none: give a gated or private model as a folder.",
    )
