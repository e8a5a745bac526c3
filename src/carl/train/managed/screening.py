"""The user's Hugging Face token never goes to a camp: not by value, by key name or by pattern."""

import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Literal

from carl.data import readers
from carl.data.readers.streams import open_bytes
from carl.runtime.yaml_file import read_yaml
from carl.train.config import Override
from carl.train.managed import metadata, token_names
from carl.train.managed.packing import Parcel
from carl.train.managed.references import Kind
from carl_core import redaction
from carl_core.errors import Refused

VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HUGGINGFACE_HUB_TOKEN", "HUGGINGFACE_TOKEN")
_Form = Literal["text", "code", "weights"]
CHUNK, OVERLAP = 4 << 20, 16 << 10
_ESCAPE = re.compile(r"\\u00([2-7][0-9a-fA-F])")
_PATTERN = re.compile(r"hf_(?:[A-Za-z0-9]{30}|(?<![A-Za-z0-9]hf_)(?:oauth_)?[A-Za-z0-9]{20})")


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
        waiting = [(value, "")]
        while waiting:
            (part, section), name = waiting.pop(), None
            if isinstance(part, Mapping):
                name = token_names.in_mapping(part, section)
                for key, each in part.items():
                    waiting += [(key, ""), (each, token_names.section_of(key, section))]
            elif isinstance(part, list | tuple):
                name = token_names.in_list(part)
                waiting += ((each, section) for each in part)
            elif isinstance(part, str | bytes):
                text = part if isinstance(part, str) else part.decode("latin-1")
                self._text(text, place, "text")
                if text.lstrip().startswith(("{", "[")):
                    waiting.append((metadata.parsed(text), section))
            if name:
                # The name may hold the token itself, which a message mustn't repeat.
                self._text(name, place, "weights")
                raise _refusal(place, f"under the key '{redaction.excerpt(name, 60)}'")

    def file(self, path: Path, kind: Kind, name: str) -> None:
        is_weights = kind == "model" and name.endswith(".safetensors")
        form: _Form = "weights" if is_weights else "code" if kind == "code" else "text"
        with open_bytes(path, name) as raw:
            is_packed = kind == "data" and raw.read(4) == b"PK\x03\x04"
            raw.seek(0)
            self._stream(raw, str(path), form)
            if is_packed:
                self._archive(raw, str(path))
            raw.seek(0)
            for each in metadata.of(raw, kind, name):
                self.value(each, str(path))

    def _archive(self, raw: IO[bytes], place: str) -> None:
        """All of a workbook is sent, with the sheets that aren't read."""
        try:
            with zipfile.ZipFile(raw) as archive:
                for member in archive.infolist():
                    with archive.open(member) as inner:
                        self._stream(inner, place, "text")
        except (zipfile.BadZipFile, zlib.error, RuntimeError) as error:
            raise readers.unreadable(f"{place} is damaged: {error}.", "Save it again.") from error

    def _stream(self, raw: IO[bytes], place: str, form: _Form) -> None:
        text = ""
        while chunk := raw.read(CHUNK):
            self._poll()
            # Without its NULs, UTF-16 reads as ASCII. Weights are full of them, and are no text.
            chunk = chunk if form == "weights" else chunk.replace(b"\0", b"")
            self._text(text := text[-OVERLAP:] + chunk.decode("latin-1"), place, form)

    def _text(self, text: str, place: str, form: _Form) -> None:
        if form != "weights":
            # A line that isn't JSON is never a row, but it is sent, with its escapes.
            text = _ESCAPE.sub(lambda it: chr(int(it[1], 16)), text)
        if any(token in text for token in self._tokens):
            raise _refusal(place, "the one that you are signed in with")
        if _PATTERN.search(text):
            raise _refusal(place, "text of the form hf_...")
        if form != "weights" and token_names.in_text(text, is_code=form == "code"):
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
