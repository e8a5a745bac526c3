"""Checking a chain against its key, its own head, and a head that was kept elsewhere."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from carl.runtime.keys import key_file, signing_key
from carl.runtime.ledger import layout, lines
from carl.runtime.ledger.given import Kept, beside
from carl.runtime.ledger.lines import EMPTY, Head
from carl.runtime.ledger.walk import MOST_FAULTS, Fault, Walk

WARNINGS = {
    "own_key": "No --key was given, so the signatures show only that the chain agrees with "
    "itself. Anyone could have made them.",
    "no_head": "There was no head to check against, so a cut-off tail would not show. Pass --head.",
    "torn": "An append was cut short and left part of a line, which the next append removes.",
    "newer_head": "If the head was taken after this copy was made, pass one from before.",
    "later_file": "This may be one file of a rotated chain. Pass its folder, or an export.",
}


@dataclass(frozen=True)
class Source:
    """A chain, and what came with it."""

    lines: Iterable[bytes]
    head: bytes | None
    """Empty if it should be there and isn't. None if the chain never had one."""
    fragment: bytes = b""
    """An unfinished last line, where a killed writer could have left one."""


def source_of(taken: layout.Snapshot) -> Source:
    return Source(taken.oldest_first(), taken.head or b"", taken.fragment)


def own_key() -> str | None:
    """The public key of this machine's ledger. None is made."""
    if key_file("ledger").exists():
        return lines.key_text(signing_key("ledger"))
    first = _first_key()
    return first if first and lines.is_key(first) else None


def _first_key() -> str | None:
    stored = layout.read_small(layout.public_key_file())
    return None if stored is None else stored.decode(errors="replace").strip()


def verify_own(key: str | None = None, kept: Kept | None = None) -> dict[str, Any]:
    # Looked for first: once it is there, so is a head, even while the first append is under way.
    begun = layout.public_key_file().exists()
    with layout.snapshot(layout.folder()) as taken:
        source = source_of(taken)
        if not (begun or taken.head or taken.current or taken.older):
            source = Source((), None)
        if key:
            return check(source, key, kept, "given")
        first, key, doubt = _first_key(), own_key(), None
        if source.head is not None and key is None:
            doubt = Fault(1, "key_missing")
        elif first not in (None, key):
            doubt = Fault(1, "key_changed")
        return check(source, key, kept, "this_machine", doubt)


def verify_copy(path: Path, key: str | None = None, kept: Kept | None = None) -> dict[str, Any]:
    """An export, or a copy of a ledger's folder. Nothing of this machine's own ledger is used."""
    trust = "given" if key else "itself"
    if path.is_dir():
        with layout.snapshot(path) as taken:
            return check(source_of(taken), key, kept, trust)
    with path.open("rb") as file:
        head = layout.read_small(beside(path, "head"))
        result = check(Source(layout.forwards(file, layout.size_of(file)), head), key, kept, trust)
    if head is None and (result["first_bad"], result["reason"]) == (1, "missing"):
        result["warnings"].append(_warning("later_file"))
    return result


def check(
    source: Source, key: str | None, kept: Kept | None, trust: str, doubt: Fault | None = None
) -> dict[str, Any]:
    rest = iter(source.lines)
    first = next(rest, b"")
    key = key or lines.signer_of(first) or lines.signer_of(source.head or b"")
    own = lines.head_of(source.head or b"", key)
    # With no key anywhere there is no block either, and any key will say so.
    walk = Walk(key or "0" * 64, [head for head in (own, kept and kept.head) if head])
    walk.over(chain([first] if first else [], rest))
    torn = bool(source.fragment) and lines.is_torn(source.fragment, walk.end)
    if source.fragment and not torn:
        walk.over([source.fragment])

    found = [*filter(None, [doubt]), *walk.faults]
    if len(walk.faults) < MOST_FAULTS:
        found += _of_own_head(source.head, own, walk)
    of_kept = list(_of_kept_head(kept, walk)) if kept and len(walk.faults) < MOST_FAULTS else []
    notes = {
        "own_key": trust == "itself",
        "no_head": trust != "this_machine" and source.head is None and not kept,
        "torn": torn and not found,
        "newer_head": trust != "this_machine"
        and not found
        and any(fault.reason == "cut" for fault in of_kept),
    }
    faults = _in_order(found + of_kept)
    worst: dict[str, Any] = faults[0] if faults else {}
    return {
        "ok": not faults,
        "blocks": walk.count,
        "first_bad": worst.get("block"),
        "reason": worst.get("reason"),
        "message": worst.get("message"),
        "faults": faults,
        "key": key,
        "key_from": trust,
        "head": None if faults else str(walk.end),
        "kept_head_found": None if kept is None else not of_kept and _holds(walk, kept),
        "warnings": [_warning(name) for name, applies in notes.items() if applies],
    }


def _of_own_head(line: bytes | None, head: Head | None, walk: Walk) -> Iterator[Fault]:
    if line is None:
        return
    if head is None:
        yield Fault(walk.highest + 1, "head_forged" if line else "head_missing")
        return
    yield from _of_head(head, walk)
    # A kill can leave the head one block behind, and never more.
    if walk.end.hash and walk.end.blocks > head.blocks + 1:
        yield Fault(walk.highest + 1, "head_stale")


def _of_kept_head(kept: Kept, walk: Walk) -> Iterator[Fault]:
    if kept.forged:
        yield Fault(walk.highest + 1, "head_forged")
    elif kept.head.blocks >= 0:
        yield from _of_head(kept.head, walk)
    elif not _holds(walk, kept):
        yield Fault(walk.highest + 1, "head_not_found")


def _of_head(head: Head, walk: Walk) -> Iterator[Fault]:
    if head.blocks > walk.highest:
        yield Fault(walk.highest + 1, "cut")
    # If no signed block had its number, the walk has already said why.
    elif head not in walk.seen and any(each.blocks == head.blocks for each in walk.seen):
        yield Fault(max(1, head.blocks), "rewritten")


def _holds(walk: Walk, kept: Kept) -> bool:
    return kept.head.hash in {EMPTY.hash, *(each.hash for each in walk.seen)}


def _in_order(faults: list[Fault]) -> list[dict[str, Any]]:
    """One for each place: the first that was found there."""
    places = {fault.block: fault for fault in reversed(faults)}
    return [places[block].to_dict() for block in sorted(places)]


def _warning(name: str) -> dict[str, str]:
    return {"code": f"carl.ledger.{name}", "message": WARNINGS[name]}
