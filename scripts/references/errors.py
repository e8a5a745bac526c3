"""docs/errors.md: the codes and exit statuses of the source, with the meanings of codes.toml."""

import tomllib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scripts.references.codes import Found
from scripts.references.markdown import Unfit, anchor, table

CATALOGUE = "scripts/references/codes.toml"


def catalogue(root: Path) -> dict[str, Any]:
    return tomllib.loads((root / CATALOGUE).read_text(encoding="utf-8"))


def names(found: Found, listed: dict[str, Any]) -> set[str]:
    return found.places.keys() - {*listed["not_codes"]}


def blocks(found: Found, listed: dict[str, Any]) -> Iterator[str]:
    if faults := [*_faults(found, listed)]:
        raise Unfit(*faults)
    areas = listed["meanings"]
    yield table(
        ["area", "the code's second part"],
        (
            [f"[{area}](#{anchor(area)})", " ".join(dict.fromkeys(map(_family, meanings)))]
            for area, meanings in areas.items()
        ),
    )
    for area, meanings in areas.items():
        yield f"## {area}"
        exits = {code: sorted(listed["exits"].get(code, found.exits[code])) for code in meanings}
        yield table(
            ["code", "exit", "meaning"],
            ([f"`{it}`", ", ".join(map(str, exits[it])), meanings[it]] for it in meanings),
        )


def _family(code: str) -> str:
    return f"`{code.split('.')[1]}`"


def _faults(found: Found, listed: dict[str, Any]) -> Iterator[str]:
    given = names(found, listed)
    described = Counter(code for meanings in listed["meanings"].values() for code in meanings)
    for place in dict.fromkeys(found.unseen):
        yield (
            f"{place} builds a code whose values can't be told. Write each one whole, or say where "
            "its words come from in FILLINGS, in scripts/references/codes.py."
        )
    for code in sorted(given - described.keys()):
        yield f"{code} ({found.places[code]}) has no meaning. Give it a line in {CATALOGUE}."
    for code in sorted({*described, *listed["exits"], *listed["not_codes"]} - found.places.keys()):
        yield f"{code} is in {CATALOGUE}, but the source no longer gives it."
    for code in sorted(code for code, count in described.items() if count > 1):
        yield f"{code} has several meanings in {CATALOGUE}. Keep one."
    for code in sorted(found.compared.keys() - found.places.keys()):
        yield f"{found.compared[code]} looks for {code}, which nothing gives."
