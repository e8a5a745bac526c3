"""A person's answers to a docket, from flags or from a file."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, get_args

from carl.data.readers import Record, read_records
from carl.data.values import as_text, name_key
from carl.evals.judging.dockets import Answer, Docket, Ruling
from carl_core.errors import InputError
from carl_core.redaction import excerpt

FLAGS = {"passes": "pass", "fails": "fail", "ties": "tie", "drops": "drop"}
_FORM = 'Give a row for each answer, like {"id": "r3fa2c1d", "ruling": "pass"}.'


class _Given(NamedTuple):
    where: str
    id: str
    part: str
    """`ruling` or `reference`."""
    value: str


def any_in(arguments: Mapping[str, Any]) -> bool:
    return any(arguments[name] for name in (*FLAGS, "corrections", "answers"))


def gathered(
    arguments: Mapping[str, Any], source: str | None, docket: Docket, by: str
) -> dict[str, Answer]:
    """By item. If one is at fault, none is taken."""
    parts: dict[str, dict[str, Any]] = {}
    rows, references = {it.id: it.row for it in docket.items}, dict[str, str]()
    for given in [*_of_flags(arguments), *(_of_file(source, docket) if source else ())]:
        own = parts.setdefault(id := _item(given, docket), {})
        if (
            given.part == "reference"
            and references.setdefault(rows[id], given.value) != given.value
        ):
            message = f"{given.where}: the row of {given.id} has two different corrections."
            raise _invalid(message, "Keep one.")
        if own.setdefault(given.part, given.value) != given.value:
            raise _invalid(f"{given.where}: {given.id} has two different answers.", "Keep one.")
    if not parts:
        raise _invalid(f"{source} holds no answers.", _FORM)
    return {id: Answer(**own, by=by) for id, own in parts.items()}


def _of_flags(arguments: Mapping[str, Any]) -> Iterator[_Given]:
    for name, ruling in FLAGS.items():
        for id in (each for ids in arguments[name] for each in ids.split(",")):
            yield _Given(f"--{ruling}", id.strip(), "ruling", ruling)
    for assignment in arguments["corrections"]:
        id, _, text = assignment.partition("=")
        if not text.strip():
            raise _invalid(f"--correct {id} gives no answer.", "Write --correct ID=TEXT.")
        yield _Given("--correct", id.strip(), "reference", text.strip())


def _of_file(source: str, docket: Docket) -> Iterator[_Given]:
    """It may be the listing itself, with a column added. Rows left blank stay open."""
    references = {item.id: (item.reference or "").strip() for item in docket.items}
    for record in read_records(source):
        where = f"{source}, line {record.line}"
        if not isinstance(record, Record):
            raise _invalid(f"{where}: {record.reason}.", _FORM)
        cells = {name_key(key): (as_text(it) or "").strip() for key, it in record.value.items()}
        if not (id := cells.get("id")):
            raise _invalid(f"{where} has no `id`.", _FORM)
        if ruling := cells.get("ruling", "").lower():
            if ruling not in get_args(Ruling):
                message = f"{where}: the ruling {excerpt(ruling, 40)!r} is not understood."
                raise _invalid(message, f"Write {', '.join(get_args(Ruling))}, or nothing.")
            yield _Given(where, id, "ruling", ruling)
        if (text := cells.get("correction")) and text != references.get(id):
            yield _Given(where, id, "reference", text)


def _item(given: _Given, docket: Docket) -> str:
    ids = [it.id for it in docket.items if given.id and it.id.startswith(given.id.lower())]
    if len(ids) != 1:
        count = "more than one" if ids else "no"
        raise _invalid(
            f"{given.where}: {count} row of this review has an id that starts with "
            f"{excerpt(given.id, 40)!r}.",
            f"`carl eval review {docket.id} --list` shows the ids.",
        )
    return ids[0]


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.review.invalid", message, hint)
