"""What a file says beside its rows or weights. All of the file is sent, so this is too."""

import json
import tokenize
from collections.abc import Iterator
from typing import IO, Any

from carl.data import readers
from carl.runtime.extras import require_extra
from carl.train.managed.references import LARGEST_DOCUMENT, VOCABULARIES, Kind


def of(raw: IO[bytes], kind: Kind, name: str) -> Iterator[Any]:
    magic = raw.read(8)
    raw.seek(0)
    if kind == "code":
        words = tokenize.tokenize(raw.readline)
        yield from (it.string for it in words if it.type in (tokenize.COMMENT, tokenize.STRING))
    elif kind == "model" and name.endswith(".safetensors"):
        raw.seek(8)
        yield parsed(raw.read(min(int.from_bytes(magic, "little"), LARGEST_DOCUMENT)))
    elif kind == "model" and name.endswith(".json") and name not in VOCABULARIES:
        yield parsed(raw.read(LARGEST_DOCUMENT))
    elif kind == "data" and magic.startswith(b"PAR1"):
        yield from _columnar(raw, name, parquet=True)
    elif kind == "data" and name.lower().removesuffix(".gz").endswith(".arrow"):
        yield from _columnar(raw, name, parquet=False)


def parsed(text: str | bytes) -> Any:
    """None if it isn't JSON: it is screened as text in any case."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _columnar(raw: IO[bytes], name: str, *, parquet: bool) -> Iterator[dict[str, str]]:
    require_extra("data")
    import pyarrow.ipc
    import pyarrow.parquet

    try:
        if parquet:
            file = pyarrow.parquet.ParquetFile(raw)
            schema, found = file.schema_arrow, [file.metadata.metadata]
        else:
            schema, found = pyarrow.ipc.open_stream(raw).schema, []
    except (pyarrow.ArrowException, OSError) as error:
        raise readers.unreadable(f"{name} is damaged: {error}.", "Save it again.") from error
    fields = [*schema]
    for field in fields:
        fields += map(field.type.field, range(field.type.num_fields))
    for pairs in filter(None, [*found, schema.metadata, *(it.metadata for it in fields)]):
        yield {key.decode("latin-1"): each.decode("latin-1") for key, each in pairs.items()}
