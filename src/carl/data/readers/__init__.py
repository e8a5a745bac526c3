"""Sources as records, each with its line. Values stay as they were written."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from carl.data.readers import columnar, delimited, json_rows, layout, plain, workbook
from carl.data.readers.records import MAX_ROW_BYTES, Reading, Record, Records, unreadable
from carl.data.readers.streams import open_bytes, open_text
from carl.data.sources import SUFFIXES, HubName, is_remote, kind_of, short_name, split_selector
from carl.data.values import WrittenFloat, name_key
from carl_core.hashing import hash_file, hash_value

__all__ = ["MAX_ROW_BYTES", "Files", "Record", "WrittenFloat", "read_records", "unreadable"]


def read_records(source: str, named: Collection[str] = ()) -> Records:
    return iter(Files(source, named))


class Files:
    """The files behind a source, found once and read as often as needed."""

    def __init__(self, source: str, named: Collection[str] = ()) -> None:
        """`named` are columns that the user expects, which help to find a table's header."""
        self._named = frozenset(map(name_key, named))
        self._notes: dict[str, None] = {}
        self._single = False
        self._sheet: str | None = None
        self._whole_documents = False
        self.paths: dict[str, Path]
        """By their names inside the source."""
        if is_remote(source):
            from carl.data.readers.hub import download

            self.paths = download(HubName.of(source), self._note)
            return
        path, selector = split_selector(source)
        if path.is_dir():
            self.paths = layout.in_folder(path, selector, self._note)
            self._whole_documents = len(self.paths) > 1
            return
        _require_file(path, selector)
        self.paths, self._single, self._sheet = {short_name(source): path}, True, selector

    @property
    def notes(self) -> list[str]:
        """What was chosen or passed over, of the part that has been read so far."""
        return list(self._notes)

    def sha256(self) -> str:
        hashes = {name: _hash(path) for name, path in self.paths.items()}
        return hashes.popitem()[1] if self._single and not self._sheet else hash_value(hashes)

    def __iter__(self) -> Records:
        for name, path in self.paths.items():
            shown = str(path) if self._single else name
            reading = Reading(shown, self._named, self._note, self._sheet)
            records = _read(path, reading, self._whole_documents)
            yield from records if len(self.paths) == 1 else _inside(name, records)

    def _note(self, note: str) -> None:
        self._notes[note] = None


def _require_file(path: Path, selector: str | None) -> None:
    if not path.exists():
        raise unreadable(
            f"There is no file {path}.",
            "Paths in a config file are relative to that file. A Hub dataset is OWNER/NAME.",
        )
    if not path.is_file():
        raise unreadable(f"{path} is a pipe or a device.", "Save the rows in a file first.")
    if kind_of(path.name) is None and path.suffix.lower() != ".gz":
        raise unreadable(
            f"{path} is not a kind of file that CARL reads.",
            f"Give a file that ends in {', '.join(SUFFIXES)}, with or without .gz.",
        )
    if selector and kind_of(path.name) != "workbook":
        raise unreadable(f"{path} has no sheets or splits.", f"Leave out '#{selector}'.")


def _hash(path: Path) -> str:
    try:
        return hash_file(path)
    except OSError as error:
        raise unreadable(f"Can't read {path}: {error.strerror}.", "Check the path.") from error


def _inside(name: str, records: Records) -> Records:
    for record in records:
        file = f"{name}#{record.file}" if record.file else name
        yield (
            record._replace(file=file) if isinstance(record, Record) else replace(record, file=file)
        )


def _read(path: Path, reading: Reading, whole_documents: bool) -> Records:
    kind = kind_of(path.name) or "text"
    with open_bytes(path, reading.name) as raw:
        # A renamed file is read as what it is.
        magic = raw.read(4)
        raw.seek(0)
        if magic == b"\xd0\xcf\x11\xe0":
            raise unreadable(
                f"{reading.name} is an old .xls workbook, or one with a password.",
                "Save it as .xlsx, without a password.",
            )
        if kind == "workbook" or magic == b"PK\x03\x04":
            yield from workbook.read(raw, reading)
        elif kind in ("parquet", "arrow") or magic == b"PAR1":
            yield from columnar.read(raw, reading, parquet=kind != "arrow")
        else:
            file = open_text(raw, reading.name)
            kind = plain.true_kind(file, reading) if kind == "text" else kind
            if kind == "json":
                yield from json_rows.read(file, reading)
            elif kind == "text":
                yield from plain.read(file, reading, whole=whole_documents)
            else:
                yield from delimited.read(file, reading, "\t" if kind == "tsv" else ",")
