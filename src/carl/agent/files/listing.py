"""A list of files that one crowded folder can't fill."""

from collections import Counter
from pathlib import Path
from typing import Any

from carl.agent.files.confinement import shown
from carl.agent.files.globs import Glob
from carl.agent.files.walking import Found, Walk, some
from carl.runtime.operation import Context

MOST_FILES = 150


def listed(context: Context, root: Path, glob: Glob) -> dict[str, Any]:
    walk, seen = Walk(context, root, glob), Counter[Path]()
    ranked: list[tuple[int, Found]] = []
    for each in walk:
        seen[each.path.parent] += 1
        # Each folder's first ten, shallow folders first, and then each one's next ten.
        ranked.append((seen[each.path.parent] // (50 if each.path.parent == root else 10), each))
    found = [each for _, each in sorted(ranked, key=lambda each: each[0])]
    kept, notes = sorted(found[:MOST_FILES]), walk.left_out.notes()
    if rest := Counter(each.path.parent for each in found[MOST_FILES:]):
        folders = [f"{shown(context, folder)}/ ({count:,})" for folder, count in rest.most_common()]
        notes.append(
            f"These are {len(kept)} of {len(found):,} files. The rest are in {some(folders)}. "
            "Give a path or a glob."
        )
    if not walk.complete:
        notes.append("There are too many files to look through them all. Give a narrower path.")
    return {
        "files": [{"path": shown(context, each.path), "size": each.size} for each in kept],
        "complete": walk.complete and not rest,
        "notes": notes,
    }
