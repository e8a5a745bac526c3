"""The next version of an eval set: its rows as they were written, with a review's answers."""

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from carl.data.dataset import RowStream, load_dataset
from carl.data.messages import is_conversation, to_turns
from carl.data.readers import Files, Record
from carl.data.rows import BadRow
from carl.data.values import unpacked
from carl.evals.judging import marks
from carl.evals.judging.dockets import Answer, Docket, Item, Origin
from carl_core.errors import InputError
from carl_core.files import write_lines, write_text
from carl_core.hashing import hash_file

Columns = Mapping[str, str | None]
IDS = ".ids.txt"


def number_of(docket: Docket) -> int:
    return docket.origin.version + len(docket.versions) + 1


def usual_path(docket: Docket, cwd: Path) -> Path:
    """Beside the old one, if that is a file of this folder's."""
    source = Path(docket.origin.source)
    beside = source.is_file() and source.is_relative_to(cwd.resolve())
    stem = re.sub(r"\.v\d+(-\d+)?$", "", source.stem) + ".test" * docket.origin.is_split
    start = (source.parent if beside else cwd) / f"{stem}.v{number_of(docket)}"
    names = (Path(f"{start}{f'-{n}' * (n > 1)}.jsonl") for n in count(1))
    return next(name for name in names if not name.exists())


def write(docket: Docket, path: Path, poll: Callable[[], None]) -> dict[str, Any]:
    """With all of the docket's answers, so that a later sitting keeps an earlier one's."""
    origin, answered = docket.origin, dict[str, list[tuple[Item, Answer]]]()
    for item in docket.items:
        if answer := docket.answers.get(item.id):
            answered.setdefault(item.row, []).append((item, answer))
    rows, columns = _rows(origin)
    kept, untouched = [], set()
    for key, record in rows:
        poll()
        own = answered.get(key, [])
        if any(answer.ruling == "drop" for _, answer in own):
            continue
        references = [answer.reference for _, answer in own if answer.reference]
        corrected = _corrected(record, columns, references[-1]) if references else {}
        kept.append(record.value | corrected | {marks.COLUMN: _mark(docket, record, own).stored()})
        untouched |= set() if corrected else {key}
    if not kept:
        raise InputError("carl.review.invalid", "That would drop every row.", "Keep some.")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_lines(path, kept)
    made = {"path": str(path), "version": number_of(docket), "rows": len(kept), "ids": None}
    made |= {"sha256": hash_file(path), "descends_from": origin.root}
    if origin.ids is None:
        return made | {"test_set": made["sha256"]}
    try:
        return made | _read_back(origin, path, untouched, poll)
    except BaseException:
        path.unlink()
        raise


def has_changed(origin: Origin) -> bool:
    """So that a person learns it before answering, and not after."""
    try:
        _rows(origin)
    except InputError:
        return True
    return False


def _rows(origin: Origin) -> tuple[list[tuple[str, Record]], Columns]:
    return _completions(origin) if origin.ids is None else _dataset(origin)


def _corrected(record: Record, columns: Columns, text: str) -> dict[str, Any]:
    """The cell that holds the row's reference, with `text` in its place."""
    own = columns.get("answer") or columns.get("completion")
    column = own or columns.get("messages") or ""
    turns = unpacked(record.value.get(column))
    if is_conversation(turns) and to_turns(turns)[-1]["role"] == "assistant":
        key = "content" if "content" in turns[-1] else "value"
        return {column: [*turns[:-1], turns[-1] | {key: text}]}
    return {own or "answer": text}


def _mark(docket: Docket, record: Record, own: list[tuple[Item, Answer]]) -> marks.Mark:
    earlier = marks.read(record.value.get(marks.COLUMN), record.line)
    rulings = earlier.rulings if earlier else []
    for item, answer in own:
        if answer.ruling:
            about = {"completion": item.completion, "rubric": docket.rubric_hash}
            rulings = [it for it in rulings if not marks.is_about(it, **about)]
            rulings.append(about | {"ruling": answer.ruling, "by": answer.by})
    return marks.Mark(number_of(docket), docket.origin.root, rulings)


def _completions(origin: Origin) -> tuple[list[tuple[str, Record]], Columns]:
    files = Files(origin.source)
    if files.sha256() != origin.sha256:
        raise _changed(origin)
    places = [(str(at), each) for at, each in enumerate(files) if isinstance(each, Record)]
    return places, {"answer": origin.columns.get("answer")}


def _dataset(origin: Origin) -> tuple[list[tuple[str, Record]], Columns]:
    stream, wanted = RowStream(origin.source, origin.columns), {*(origin.ids or ())}
    found = [(id, record) for id, record in _identified(stream) if id in wanted]
    if wanted - {id for id, _ in found}:
        raise _changed(origin)
    return found, stream.columns


def _identified(stream: RowStream) -> Iterator[tuple[str, Record]]:
    for record in stream.files:
        if isinstance(record, Record):
            try:
                yield stream.shape.row(record).id, record
            except BadRow:
                # It was dropped when the set was read, too.
                yield "", record


def _read_back(
    origin: Origin, path: Path, untouched: set[str], poll: Callable[[], None]
) -> dict[str, Any]:
    dataset = load_dataset(str(path), origin.columns, poll).without_duplicates()
    ids = [row.id for row in dataset.rows]
    if not untouched <= {*ids}:
        raise InputError(
            "carl.review.invalid",
            f"With these answers, other rows of {origin.source} would be read differently.",
            "Name its columns with data.columns or --columns, and score it again.",
        )
    listed = path.with_suffix(IDS) if origin.is_split else None
    if listed:
        write_text(listed, "".join(f"{id}\n" for id in ids))
    return {"test_set": marks.identify(dataset)["test_set"], "ids": listed and str(listed)}


def _changed(origin: Origin) -> InputError:
    return InputError(
        "carl.data.changed",
        f"{origin.source} no longer holds the rows that were judged.",
        "Put it back as it was, or score it again and review that.",
    )
