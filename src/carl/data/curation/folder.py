"""The output folder. It takes the place only of an earlier one that nobody has touched."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from carl.data.sources import is_remote, split_selector
from carl_core.errors import InputError
from carl_core.files import atomic_path, write_json
from carl_core.hashing import hash_file
from carl_core.paths import real

ROWS = "data/train.jsonl"
CARD = "README.md"
RECIPE = "recipe.yaml"
LINEAGE = "lineage.jsonl"
MANIFEST = ".curation.json"
FORMAT = 1
_LITTER = (".DS_Store", "Thumbs.db")


def check_output(output: Path, sources: Iterable[str], cwd: Path) -> None:
    for source in (split_selector(each)[0] for each in sources if not is_remote(each)):
        if source.is_relative_to(output):
            raise _refusal(f"Writing {output} would replace {source}, which the recipe reads.")
        if output.is_relative_to(source):
            raise _refusal(f"{output} is inside {source}, so it would be read as part of it.")
    if real(cwd).is_relative_to(output):
        raise _refusal(f"{output} holds the working folder, so it can't be replaced.")
    _check_replaceable(output)


def _check_replaceable(output: Path) -> None:
    if not output.exists():
        return
    if not output.is_dir():
        raise _refusal(f"{output} is a file, and the output is a folder.")
    written = _written_in(output)
    for file in output.rglob("*"):
        name = file.relative_to(output).as_posix()
        if file.name in _LITTER or (written and name in (MANIFEST, Path(ROWS).parent.name)):
            continue
        if name not in written:
            raise _refusal(f"{output} holds {name}, which `carl data curate` didn't write.")
        if not file.is_file() or hash_file(file) != written[name]:
            raise _refusal(f"{file} has been edited since `carl data curate` wrote it.")


def _written_in(output: Path) -> dict[str, str]:
    if not (output / MANIFEST).is_file():
        return {}
    try:
        return dict(json.loads((output / MANIFEST).read_bytes())["files"])
    except (ValueError, KeyError, TypeError) as error:
        raise _refusal(f"{output / MANIFEST} is damaged: {error!r}.") from error


def _refusal(message: str) -> InputError:
    return InputError(
        "carl.curate.output_taken", message, "Nothing was changed. Give another --output."
    )


@contextmanager
def writing(output: Path) -> Iterator[Path]:
    output.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(output) as scratch:
        (scratch / ROWS).parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        # Files may have been put there while the recipe ran.
        _check_replaceable(output)


def write_manifest(folder: Path, summary: dict[str, Any]) -> None:
    files = {name: hash_file(folder / name) for name in (ROWS, CARD, RECIPE, LINEAGE)}
    write_json(folder / MANIFEST, {"version": FORMAT, "files": files, **summary})
