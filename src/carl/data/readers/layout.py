"""Which of the files in a folder or a Hub dataset hold the rows. Splits are never run together."""

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from carl.data.readers.records import Note, unreadable
from carl.data.sources import SUFFIXES, kind_of
from carl.runtime.yaml_file import parse_yaml

CARD = "README.md"
Splits = dict[str, list[str]]

_SIDECAR = re.compile(
    r"(readme|license|licence|changelog|notice)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json"
    r"|lineage\.jsonl",
    re.IGNORECASE,
)
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation|held[-_]?out|holdout",
}
_SHARD = re.compile(r"(?:^|/)(?!data-)([\w.]+)-\d{5}-of-\d{5}[^/]*$")


def in_folder(folder: Path, split: str | None, note: Note) -> dict[str, Path]:
    def refuse(error: OSError) -> None:
        raise unreadable(
            f"Can't read {error.filename}: {error.strerror}.", "Check its permissions."
        )

    names = []
    for parent, folders, files in os.walk(folder, onerror=refuse):
        folders[:] = filter(_is_visible, folders)
        # A link to a folder isn't followed, and is listed so that this can be said.
        links = [name for name in folders if Path(parent, name).is_symlink()]
        names += [Path(parent, name).relative_to(folder).as_posix() for name in files + links]
    chosen = choose(str(folder), names, folder / CARD, None, split, note)
    return {name: folder / name for name in chosen}


def choose(
    source: str, names: Iterable[str], card: Path, config: str | None, split: str | None, note: Note
) -> list[str]:
    visible = sorted(filter(_is_visible, names))
    data = [name for name in visible if kind_of(name)]
    if configs := _configs(card):
        splits = _declared(_pick_config(source, configs, config, note), data)
    else:
        data = [name for name in data if not config or name.startswith(f"{config}/")]
        # Beside tables, text files are notes about them.
        data = [name for name in data if kind_of(name) != "text"] or data
        splits = _by_name(data)
        if data and not config and (others := sorted({*visible} - {*data})):
            note(f"These files of {source} aren't read: {_some(others)}.")
    if not any(splits.values()):
        raise unreadable(
            f"{source} has no data files{f' for {config}' * bool(config)}. "
            f"It has: {_some(visible) or 'nothing'}.",
            f"CARL reads files that end in {', '.join(SUFFIXES)}. It runs no loading scripts.",
        )
    if split == "*":
        return sorted({name for files in splits.values() for name in files})
    wanted = split or ("train" if len(splits) > 1 else next(iter(splits)))
    if not (files := splits.get(wanted) or splits.get(_split_called(wanted) or "")):
        raise unreadable(
            f"{source} has no split '{wanted}'. It has: {', '.join(splits)}.",
            f"Name one, as in '{source}#{next(iter(splits))}'.",
        )
    if len(splits) > 1 and not split:
        others = [name for name in splits if name != wanted]
        skipped = _some([name for other in others for name in splits[other]])
        note(
            f"Only the train split of {source} is read. It also has: #{', #'.join(others)}. "
            f"Add #* to read those too ({skipped})."
        )
    return files


def _is_visible(name: str) -> bool:
    parts = name.split("/")
    hidden = any(part.startswith((".", "__", "~$")) for part in parts)
    return not hidden and not _SIDECAR.fullmatch(parts[-1])


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)


def _split_called(word: str) -> str | None:
    return next((s for s, words in _SPLIT_WORDS.items() if re.fullmatch(words, word.lower())), None)


def _split_of(name: str) -> str | None:
    if shard := _SHARD.search(name):
        return shard[1]
    for part in reversed(name.split("/")):
        # An essay called "test-results.txt" belongs to no split.
        pieces = r"held[-_]?out|[a-z]+" if kind_of(name) != "text" else r"^[^.]+"
        found = {_split_called(word) for word in re.findall(pieces, part.lower())} - {None}
        if len(found) == 1:
            return found.pop()
    return None


def _by_name(names: list[str]) -> Splits:
    found = {name: _split_of(name) for name in names}
    rest = "other" if "train" in found.values() else "train"
    splits: Splits = {}
    for name, split in found.items():
        splits.setdefault(split or rest, []).append(name)
    return splits


def _configs(card: Path) -> list[dict[str, Any]]:
    """From the front matter of a dataset card, where the Hub keeps them."""
    text = card.read_text("utf-8-sig", "replace") if card.is_file() else ""
    matter = re.match(r"\s*---\n(.*?\n)---", text, re.DOTALL)
    block = matter and re.search(r"^configs:.*\n(?:[-\s#].*\n|\n)*", matter[1], re.MULTILINE)
    configs = parse_yaml(block[0], CARD).value["configs"] if block else None
    return [each for each in configs if isinstance(each, dict)] if isinstance(configs, list) else []


def _pick_config(
    source: str, configs: list[dict[str, Any]], wanted: str | None, note: Note
) -> dict[str, Any]:
    named = {str(each.get("config_name", "default")): each for each in configs}
    marked = [name for name in named if str(named[name].get("default")).lower() == "true"]
    usual = [*marked, "default", "main", *(named if len(named) == 1 else ())]
    name = wanted or next((name for name in usual if name in named), None)
    if name is None or name not in named:
        lacks = f"has no config '{name}'" if name else "has no default config"
        local = Path(source).is_absolute()
        raise unreadable(
            f"{source} {lacks}. It has: {', '.join(named)}.",
            "Give its folder." if local else f"Name one, as in '{source}:{next(iter(named))}'.",
        )
    if not wanted and len(named) > 1:
        others = [other for other in named if other != name]
        note(f"The config '{name}' of {source} is read. It also has: {_some(others)}.")
    return named[name]


def _declared(config: dict[str, Any], names: list[str]) -> Splits:
    folder = PurePosixPath(str(config.get("data_dir") or ""))

    def matching(patterns: Any) -> list[str]:
        full = [str(folder / str(each)) for each in _listed(patterns)]
        return [name for name in names if any(_matches(name, pattern) for pattern in full)]

    files = config.get("data_files")
    if files is None:
        return _by_name(matching("**"))
    if isinstance(files, dict):
        return {str(split): matching(patterns) for split, patterns in files.items()}
    if all(isinstance(each, dict) for each in _listed(files)):
        return {str(each.get("split")): matching(each.get("path")) for each in files}
    return {"train": matching(files)}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _matches(name: str, pattern: str) -> bool:
    if "**" in pattern:
        return fnmatchcase(name, pattern.replace("**/", "*"))
    return name.count("/") == pattern.count("/") and fnmatchcase(name, pattern)
