"""Where rows come from. A source is an absolute path, or the name of a Hub dataset.

Either may end in `#PART`, which names a split of a folder or a dataset, or a workbook's sheet.
"""

import os.path
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from carl.runtime import uses
from carl.runtime.operation import Use
from carl_core.errors import InputError
from carl_core.paths import real

HUB = "hf://datasets/"
SUFFIXES = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".xlsx": "workbook",
    ".xlsm": "workbook",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".txt": "text",
    ".md": "text",
}
_OTHER_FILES = (".gz", ".zip", ".zst", ".bz2", ".xz", ".xls", ".ods", ".pdf", ".yaml", ".xml")
_HUB_PREFIX = re.compile(r"hf://(datasets/)?|https://(huggingface\.co|hf\.co)/datasets/")
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/?(?::([^@#]+))?(?:@([^:#]+))?(?:#(.+))?", re.ASCII)


class HubName(NamedTuple):
    """`OWNER/NAME[:CONFIG][@REVISION][#SPLIT]`."""

    repo: str
    config: str | None
    revision: str | None
    split: str | None

    @classmethod
    def of(cls, source: str) -> "HubName":
        if not (found := _HUB_NAME.fullmatch(source.removeprefix(HUB))):
            raise InputError(
                "carl.data.unreadable",
                f"'{source}' is not the name of a Hub dataset.",
                "Write OWNER/NAME[:CONFIG][@REVISION][#SPLIT], such as openai/gsm8k:main#test.",
            )
        return cls(*found.groups())


def locate(reference: str, folder: Path) -> str:
    """The source that a user means, with a relative path taken from `folder`."""
    if prefix := _HUB_PREFIX.match(reference):
        return HUB + reference[prefix.end() :]
    if not reference:
        raise InputError("carl.data.unreadable", "The data's path is empty.", "Give a file.")
    if re.match(r"\w\w+://", reference):
        raise InputError(
            "carl.data.unreadable",
            f"{reference} is an address, and CARL fetches only Hub datasets.",
            "Download the file, and give its path.",
        )
    path, selector = split_selector(str(folder / Path(reference).expanduser()))
    if not os.path.lexists(path) and (named := _HUB_NAME.fullmatch(reference)):
        repo = named[1].lower()
        is_file = kind_of(repo) or repo.endswith(_OTHER_FILES) or reference.endswith("/")
        if not is_file and not (folder / reference.partition("/")[0]).is_dir():
            return HUB + reference
    return str(real(path)) + (f"#{selector}" if selector else "")


def split_selector(source: str) -> tuple[Path, str | None]:
    """A name that really has a # in it is taken whole."""
    marks = [] if os.path.lexists(source) else [m.start() for m in re.finditer("#", source)]
    for at in reversed(marks):
        if source[at - 1 : at] != "/" and "/" not in source[at:] and os.path.lexists(source[:at]):
            return Path(source[:at]), source[at + 1 :] or None
    return Path(source), None


def kind_of(name: str) -> str | None:
    return SUFFIXES.get(Path(name.lower().removesuffix(".gz")).suffix)


def is_remote(source: str) -> bool:
    return not Path(source).is_absolute()


def reading(*sources: str | None) -> Iterator[Use]:
    """What it takes to read these, as `locate` gives them."""
    for source in filter(None, sources):
        yield from uses.reading(source if is_remote(source) else split_selector(source)[0])


def short_name(source: str) -> str:
    """For messages."""
    return source.removeprefix(HUB) if is_remote(source) else Path(source).name
