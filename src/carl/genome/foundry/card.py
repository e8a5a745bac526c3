"""What a model card says of the licence and the base."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from carl.runtime import texts

FILE = "README.md"
LONGEST = 1 << 20
_FRONT = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)


class Card(NamedTuple):
    licence: str | None = None
    base: str | None = None
    fault: str | None = None
    """Why its header couldn't be read. Flags can still say what it would have."""


def read(folder: Path) -> Card:
    if not (file := folder / FILE).is_file():
        return Card()
    with file.open("rb") as opened:
        raw = opened.read(LONGEST)
    text = texts.decoded(raw, "replace")
    if not (found := _FRONT.match(re.sub("\r\n?", "\n", text))):
        return Card()
    try:
        header = yaml.load(found[1], yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        return Card(fault=" ".join(str(error).split())[:200])
    if not isinstance(header, dict):
        return Card()
    own = _words(header.get("license_name"))
    named = _words(header.get("license") or header.get("licence"))
    licences = [each for it in named for each in (own or [it] if it == "other" else [it])]
    bases = _words(header.get("base_model"))
    return Card(" AND ".join(licences) or None, bases[0] if len(bases) == 1 else None)


def _words(value: Any) -> list[str]:
    # TRL's cards say `licence: license`, and the Hub's form offers `unknown`.
    empty = ("", "~", "null", "none", "unknown", "license")
    listed = (
        each.strip()
        for each in (value if isinstance(value, list) else [value])
        if isinstance(each, str)
    )
    return [each for each in listed if each.casefold() not in empty and len(each) < 300]
