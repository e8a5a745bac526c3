"""Writes the references, or with --check says whether they are as the source would have them."""

import argparse
import gc
import json
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from scripts.references import codes, commands, configuration, errors, keys, released, source
from scripts.references.markdown import Unfit, below_marker

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ("src", "packages/carl-core/src")


def writers(root: Path) -> dict[str, Callable[[str], str]]:
    """For each file, what makes its right text of its present one."""
    found = codes.find(source.Source(source.read(root / each for each in SOURCES)))
    listed = errors.catalogue(root)
    pages: dict[str, Callable[[], Iterable[str]]] = {
        "docs/commands.md": commands.blocks,
        "docs/configuration.md": configuration.blocks,
        "docs/errors.md": partial(errors.blocks, found, listed),
    }
    offered = commands.names() | configuration.names() | errors.names(found, listed)
    return {
        **{name: partial(below_marker, blocks=blocks()) for name, blocks in pages.items()},
        "docs/carl.schema.json": lambda _: json.dumps(keys.json_schema(), indent=1) + "\n",
        released.FILE: partial(released.extended, offered=offered),
    }


def refresh(root: Path, writing: dict[str, Callable[[str], str]], *, check: bool) -> list[str]:
    """The faults. A file that has none is written, whatever the others have."""
    faults: list[str] = []
    for name, write in writing.items():
        present = (root / name).read_text(encoding="utf-8") if (root / name).exists() else ""
        try:
            text = write(present)
        except Unfit as unfit:
            faults += [f"{name}: {fault}" for fault in unfit.args]
            continue
        if text != present and check:
            faults.append(f"{name} is stale. Run `make docs`.")
        elif text != present:
            (root / name).write_text(text, encoding="utf-8", newline="\n")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; fail if one is stale")
    check = parser.parse_args().check
    # Looking for garbage among the syntax trees would take a third of the time.
    gc.disable()
    sys.exit("\n".join(refresh(ROOT, writers(ROOT), check=check)) or None)


if __name__ == "__main__":
    main()
