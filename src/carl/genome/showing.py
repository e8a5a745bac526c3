"""Artifacts as results."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from carl.genome import outcomes, places, store
from carl.genome.artifact import Artifact
from carl.genome.library import Library


def _iso(seconds: float | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).isoformat()


def summaries(artifacts: Sequence[Artifact]) -> list[dict[str, Any]]:
    ids = [each.id for each in artifacts]
    where, tallies = places.of(ids), outcomes.tallies(ids)
    return [
        {key: getattr(each, key) for key in ("id", "name", "kind", "description", "state")}
        | {key: getattr(each, key) for key in ("owner", "pinned", "successor", "previous")}
        | {"place": where[each.id], "bytes": each.size, "provenance": each.record()["provenance"]}
        | {"created_at": _iso(each.created), "used_at": _iso(each.used)}
        | {"outcomes": {"n": tally.n, "mean": tally.mean}}
        for each in artifacts
        for tally in [tallies.get(each.id, outcomes.Tally())]
    ]


def whole(library: Library, artifact: Artifact) -> dict[str, Any]:
    with library.catalogue() as rows:
        moves = [move | {"time": _iso(move["time"])} for move in rows.moves(artifact.id)]
    on_disk = store.where(artifact.id) == "disk"
    return summaries([artifact])[0] | {
        "path": str(store.folder_of(artifact.id)) if on_disk else None,
        "files": artifact.files,
        "details": artifact.details,
        "moves": moves,
    }


def lineage(library: Library, artifact: Artifact) -> dict[str, Any]:
    """Flat, since two parts of a blend may share ancestors. Nearest relatives come first."""
    with library.catalogue() as rows:
        known = {each.id: each for each in rows.select()}
    parents = {id: _parents(each) for id, each in known.items()}
    children: dict[str, list[str]] = {}
    for id in reversed(known):
        for parent in parents[id]:
            children.setdefault(parent, []).append(id)

    def relatives(links: dict[str, list[str]]) -> list[dict[str, Any]]:
        depths, found = {artifact.id: 0}, []
        for id in (waiting := [artifact.id]):
            each = known.get(id)
            if not each or not library.can_see(each):
                found.append(
                    {"id": id, "depth": depths[id], "why_not": "private" if each else "elsewhere"}
                )
                continue
            found.append(summaries([each])[0] | {"depth": depths[id], "why_not": None})
            for other in links.get(id, ()):
                if other not in depths:
                    depths[other] = depths[id] + 1
                    waiting.append(other)
        return found[1:]

    descendants = [each for each in relatives(children) if not each["why_not"]]
    return summaries([artifact])[0] | {"ancestors": relatives(parents), "descendants": descendants}


def _parents(artifact: Artifact) -> list[str]:
    told = artifact.provenance
    return [*dict.fromkeys(filter(None, (*told.artifacts, told.supersedes)))]
