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


def read(raw: BinaryIO, reading: Reading, *, parquet: bool) -> Records:
    require_extra("data")
    import pyarrow

    try:
        batches = _batches(raw, parquet)
        rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
        for line, row in enumerate(rows, 1):
            yield _record(line, row, reading)
    except (pyarrow.ArrowException, OSError, ValueError, KeyError) as error:
        raise unreadable(
            f"Can't read {reading.name} as {'Parquet' if parquet else 'Arrow'}: {error}",
            "Copy or download it again.",
        ) from error


def _batches(raw: BinaryIO, parquet: bool) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    if parquet:
        # Unbuffered, a whole row group would be read at once, and it may be the whole file.
        file = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        batches = file.iter_batches(_BATCH_ROWS, use_threads=False)
    else:
        batches = pyarrow.ipc.open_stream(raw)
    for batch in batches:
        for at, column in enumerate(batch.columns):
            if column.type == pyarrow.float32():
                # By way of its digits, or 0.1 would come out as 0.10000000149.
                wider = column.cast("string").cast("float64")
                batch = batch.set_column(at, batch.schema.names[at], wider)
        yield batch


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
