"""Parquet and Arrow. A record's line is its number, from 1."""

import math
from collections.abc import Iterator
from datetime import date, time
from decimal import Decimal
from typing import Any, BinaryIO

from carl.data.marks import NOT_TEXT
from carl.data.readers.records import MAX_ROW_BYTES, Reading, Record, Records, too_long, unreadable
from carl.data.rows import Drop
from carl.data.values import WrittenFloat, fault_in
from carl.runtime.extras import require_extra

_BATCH_ROWS = 256
_BEYOND_PYTHON = b"\xff"
"""For a value such as a date in the year 0. Like other bytes that aren't text, it can't be used."""


def read(raw: BinaryIO, reading: Reading, *, parquet: bool) -> Records:
    require_extra("data")
    import pyarrow

    try:
        batches = _parquet(raw) if parquet else _arrow(raw)
        rows = (row for batch in batches for row in _rows(batch, reading))
        for line, row in enumerate(rows, 1):
            yield _record(line, row, reading)
    except (pyarrow.ArrowException, OSError, ValueError, KeyError) as error:
        raise unreadable(
            f"Can't read {reading.name} as {'Parquet' if parquet else 'Arrow'}: {error}",
            "Copy or download it again.",
        ) from error


def _parquet(raw: BinaryIO) -> Iterator[Any]:
    import pyarrow.parquet

    # Unbuffered, a whole row group would be read at once, and it may be the whole file.
    file = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
    yield from file.iter_batches(_BATCH_ROWS, use_threads=False)


def _arrow(raw: BinaryIO) -> Iterator[Any]:
    """`datasets` writes Arrow's stream format, and most others its file format."""
    import pyarrow.ipc

    is_file = raw.read(6) == b"ARROW1"
    raw.seek(0)
    options = pyarrow.ipc.IpcReadOptions(use_threads=False)
    if is_file:
        file = pyarrow.ipc.open_file(raw, options=options)
        batches = map(file.get_batch, range(file.num_record_batches))
    else:
        batches = pyarrow.ipc.open_stream(raw, options=options)
    for batch in batches:
        # pyarrow trusts the offsets in a file, and a damaged one would crash the process.
        batch.validate()
        for column in batch.columns:
            column.validate(full=not pyarrow.types.is_primitive(column.type))
        yield from (batch.slice(at, _BATCH_ROWS) for at in range(0, len(batch), _BATCH_ROWS))


def _rows(batch: Any, reading: Reading) -> Iterator[dict[str, Any]]:
    names = batch.schema.names
    for name in filter(reading.needs, names):
        if names.count(name) > 1:
            raise unreadable(f"{reading.name}: two columns are named '{name}'.", "Rename one.")
    for values in zip(*map(_values, batch.columns), strict=True):
        yield dict(zip(names, values, strict=True))


def _values(column: Any) -> list[Any]:
    if column.type == "float32":
        # By way of its digits, or 0.1 would come out as 0.10000000149.
        column = column.cast("string").cast("float64")
    try:
        return list(column.to_pylist(maps_as_pydicts="strict"))
    except (OverflowError, ValueError):
        if len(column) == 1:
            return [_BEYOND_PYTHON]
        return [value for at in range(len(column)) for value in _values(column.slice(at, 1))]


def _record(line: int, row: dict[str, Any], reading: Reading) -> Record | Drop:
    value = {}
    for name, stored in row.items():
        # This is how `datasets` stores a picture or a sound, whatever the column is called.
        if isinstance(stored, dict) and stored.keys() == {"bytes", "path"} and any(stored.values()):
            return Drop(line, NOT_TEXT)
        try:
            value[name] = _plain(stored)
        except UnicodeDecodeError:
            if reading.needs(name):
                return Drop(line, NOT_TEXT)
            value[name] = None
    if _size(value) > MAX_ROW_BYTES:
        raise too_long(reading.name, line)
    return Drop(line, fault) if (fault := fault_in(value)) else Record(line, value)


def _plain(value: Any, listed: bool = False) -> Any:
    """As JSON would hold it."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        # Messages share one schema, so each has a null for every key that only the others use.
        kept = {key: item for key, item in value.items() if item is not None or not listed}
        return {str(key): _plain(item, listed) for key, item in kept.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, True) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    if isinstance(value, Decimal):
        return WrittenFloat(f"{value:f}")
    if isinstance(value, bytes):
        return value.decode()
    return value.isoformat() if isinstance(value, date | time) else str(value)


def _size(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1
