"""What other programs' writers write is read back the same, and nothing makes a reader crash."""

import codecs
import csv
import gzip
import io
import json
import struct
from contextlib import suppress
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from carl.data.columns import USUAL_NAMES
from carl.data.dataset import RowStream
from carl.data.readers import Record, json_scanner, read_records
from carl.data.rows import Row
from carl.data.sources import SUFFIXES
from carl.data.values import to_written_json
from carl_core.errors import InputError
from tests.properties import examples

AWKWARD = [*"\"',;|\t\n #{}[]\\", "\r\n", '""', "007", "1.50", "None", "NaN", "é", "😀", "\u2028"]
cells = st.lists(st.sampled_from(AWKWARD) | st.text("abXY09", max_size=3), max_size=4).map("".join)
ENCODINGS = {
    "utf-8": b"",
    "UTF-8": codecs.BOM_UTF8,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
}


@st.composite
def tables(draw, cells=cells):
    others = st.lists(st.sampled_from(["answer", "id", "größe", "a b"]), unique=True)
    header = draw(st.permutations(["question", *draw(others)]))
    # A row with nothing in it is rightly passed over.
    row = st.fixed_dictionaries(
        dict.fromkeys(header, cells) | {"question": cells.map("{}?".format)}
    )
    return [
        {name: it[name] for name in header} for it in draw(st.lists(row, min_size=1, max_size=5))
    ]


def as_delimited(draw, rows):
    mark, end = draw(st.sampled_from(",;\t|")), draw(st.sampled_from(["\n", "\r\n"]))
    quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    # One column shows no delimiter, so there a file has to name any but its usual one.
    usual = {",": ".csv", "\t": ".tsv"}.get(mark)
    alone = len(rows[0]) == 1
    suffix = usual if alone and usual else draw(st.sampled_from([".csv", ".tsv"]))
    out = io.StringIO()
    out.write(f"sep={mark}{end}" * ((alone and not usual) or draw(st.booleans())))
    out.write(draw(st.sampled_from(["", end, f"Export of May{end}{end}"])))
    writer = csv.writer(out, delimiter=mark, quoting=quoting, lineterminator=end)
    writer.writerow(rows[0])
    for row in rows:
        out.write(end * draw(st.integers(0, 1)))
        writer.writerow(row.values())
    return suffix, encoded(draw, out.getvalue(), end)


def as_json(draw, rows):
    indent, end = draw(st.sampled_from([None, 2])), draw(st.sampled_from(["\n", "\r\n"]))
    values = draw(st.sampled_from([rows, [rows], [{"version": 1, "data": rows}]]))
    escaped = draw(st.booleans())
    text = "".join(json.dumps(it, indent=indent, ensure_ascii=escaped) + "\n" for it in values)
    suffix = draw(st.sampled_from([".json", ".jsonl", ".ndjson", ".txt"]))
    return suffix, encoded(draw, text.replace("\n", end), end)


def encoded(draw, text, end):
    encoding = draw(st.sampled_from([*ENCODINGS]))
    return ENCODINGS[encoding] + (text.removesuffix(end) + end * draw(st.booleans())).encode(
        encoding
    )


def as_columns(draw, rows):
    table, out = pyarrow.Table.from_pylist(rows), io.BytesIO()
    if draw(st.booleans()):
        compression = draw(st.sampled_from(["none", "snappy"]))
        pyarrow.parquet.write_table(table, out, row_group_size=2, compression=compression)
        return ".parquet", out.getvalue()
    with draw(st.sampled_from([pyarrow.ipc.new_stream, pyarrow.ipc.new_file]))(
        out, table.schema
    ) as file:
        file.write_table(table, 2)
    return ".arrow", out.getvalue()


def as_workbook(draw, rows):
    book, out = openpyxl.Workbook(), io.BytesIO()
    for row in [*draw(st.sampled_from([[], [["Export of May"], []]])), [*rows[0]]]:
        book.active.append(row)
    for row in rows:
        # As Excel writes it, since XML would turn it into a line feed.
        book.active.append([cell.replace("\r", "_x000D_") for cell in row.values()])
    book.save(out)
    return ".xlsx", out.getvalue()


def saved(suffix, content, packed=False):
    path = Path(f"rows{suffix}{'.gz' * packed}").absolute()
    path.write_bytes(gzip.compress(content) if packed else content)
    return str(path)


WRITERS = {as_delimited: 60, as_json: 40, as_columns: 20, as_workbook: 8}


@pytest.mark.parametrize("write", WRITERS)
def test_any_table_reads_back_the_same(write, monkeypatch):
    @examples(WRITERS[write])
    @given(tables(), st.booleans(), st.integers(1, 50), st.data())
    def holds(rows, packed, chunk, data):
        monkeypatch.setattr(json_scanner, "_CHUNK", chunk)
        read = [*read_records(saved(*write(data.draw, rows), packed))]
        assert [each.value if isinstance(each, Record) else each for each in read] == rows

    holds()


@pytest.mark.parametrize("write", WRITERS)
def test_a_damaged_file_gives_rows_or_an_error_that_says_so(write):
    junk = st.binary(max_size=4) | st.sampled_from([b'"', b'"x', b"\n", b"\xff\xff\xff\x7f"])
    splices = st.tuples(st.integers(1, 10**4), st.sampled_from([0, 1, 1, 4, 10**6]), junk)

    @examples(WRITERS[write])
    @given(tables(), st.lists(splices, min_size=1, max_size=3), st.data())
    def holds(rows, splices, data):
        suffix, content = write(data.draw, rows)
        content = bytearray(gzip.compress(content, mtime=0) if splices[0][1] == 4 else content)
        for back, length, new in splices:
            at = -back % (len(content) + 1)
            # Where nothing moves, a binary format's offsets still lead to the damage.
            content[at : at + length * (len(new) if length == 1 else 1)] = new
        with suppress(InputError):
            [*RowStream(saved(suffix, content), {})]

    holds()


@examples(60)
@given(
    st.sampled_from([*SUFFIXES]),
    st.lists(
        st.binary(max_size=3)
        | st.sampled_from([*AWKWARD, '"text":', "text", "sep=", "PAR1", "PK\3\4", "ARROW1"]).map(
            str.encode
        )
        | st.sampled_from([*ENCODINGS.values(), b"\x1f\x8b"])
    ).map(b"".join),
)
def test_any_bytes_give_rows_or_an_error_that_says_so(suffix, content):
    with suppress(InputError):
        [*RowStream(saved(suffix, content), {})]


@examples(40)
@given(
    st.sampled_from(
        ["int64", "date32", "timestamp[s]", "timestamp[ns]", "duration[s]", "time32[s]"]
    ),
    st.integers(-(2**31), 2**31 - 1),
    st.sampled_from([1, 2**31]),
)
def test_a_column_that_no_row_needs_cannot_spoil_the_file(kind, number, scale):
    wide = pyarrow.type_for_alias(kind).bit_width == 64
    column = pyarrow.array([number * scale if wide else number], "int64" if wide else "int32")
    table = pyarrow.table({"question": ["Why?"], "when": column.view(kind)})
    with pyarrow.ipc.new_stream(out := io.BytesIO(), table.schema) as file:
        file.write_table(table)
    (record,) = read_records(saved(".arrow", out.getvalue()))
    assert record.value["question"] == "Why?"


def test_an_arrow_file_with_a_wild_offset_or_a_column_twice_is_refused():
    def content(*names):
        table = pyarrow.table([["abc", "defg"]] * len(names), names=[*names])
        with pyarrow.ipc.new_stream(out := io.BytesIO(), table.schema) as file:
            file.write_table(table)
        return out.getvalue()

    wild = content("text").replace(struct.pack("<3i", 0, 3, 7), struct.pack("<3i", 0, 2**30, 7))
    for damaged, cause in ((wild, "as Arrow"), (content("text", "text"), "two columns")):
        with pytest.raises(InputError, match=cause):
            [*read_records(saved(".arrow", damaged))]


WORDS = [
    "Why?",
    "So.",
    "",
    " ",
    "#### 18",
    "Human: Hi\n\nAssistant: Ho",
    "Human:",
    "[]",
    '{"a": 1}',
]
scalars = st.sampled_from(
    [*WORDS, None, True, 0, 1.5, "text", "tool_use", "thinking", "tool_result"]
)
KEYS = [
    "role",
    "content",
    "from",
    "value",
    "text",
    "type",
    "parts",
    "name",
    "arguments",
    "function",
]
KEYS += ["tool_calls", "function_call", "weight", "thinking", "reasoning_content", "messages"]
anything = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3)
    ),
    max_leaves=4,
)
calls = st.fixed_dictionaries({"name": st.just("f")}, optional={"arguments": anything})
THINKING = {"type": "thinking", "thinking": "Hm."}
parts = st.sampled_from(
    [
        {"type": "text", "text": "a\nb"},
        THINKING,
        {"type": "tool_use", "name": "f", "input": {}},
        {"type": "tool_result", "content": "4"},
    ]
)


def turns(*roles):
    said = st.sampled_from(WORDS[:2]) | st.lists(parts, max_size=2) | calls | anything
    extras = st.dictionaries(st.sampled_from(KEYS[1:]), anything | calls, max_size=1)
    keys = st.sampled_from([("role", "content"), ("from", "value")])
    made = st.tuples(keys, st.sampled_from(roles), said, extras)
    return made.map(lambda it: it[3] | dict(zip(it[0], it[1:3], strict=True)))


talks = st.builds(
    lambda first, rest: [first, *rest],
    turns("user", "human"),
    st.lists(turns("assistant", "gpt", "user", "system", "tool", "function_call"), max_size=3),
)
plain = st.sampled_from(["Why?", "So.", "No."])
values = plain | talks | talks.map(json.dumps) | turns("assistant") | anything
SHAPES = [
    ["messages"],
    ["prompt", "completion"],
    ["prompt", "chosen", "rejected"],
    ["chosen", "rejected"],
]
NAMES = sorted({*USUAL_NAMES, "history", "label", "weight", "image", "model_written"})


@st.composite
def records(draw):
    names = [*draw(st.sampled_from(SHAPES)), *draw(st.lists(st.sampled_from(NAMES), max_size=2))]
    # Mostly what belongs there, or few would get far enough to be rows.
    usual = {"messages": talks, "prompt": plain | talks}
    fitting = {name: draw(usual.get(name, st.just(name) | turns("assistant"))) for name in names}
    return fitting | draw(st.dictionaries(st.sampled_from(names), values, max_size=1))


def rows_of(lines):
    return [
        it
        for it in RowStream(saved(".jsonl", "\n".join(lines).encode()), {})
        if isinstance(it, Row)
    ]


@examples(40)
@given(st.lists(records(), min_size=1, max_size=2))
@example([{"messages": [{"role": "user", "content": [THINKING], "reasoning_content": None}]}])
@example([{"prompt": "Why?", "chosen": "So.", "rejected": "[No.]"}])
def test_any_record_is_dropped_or_is_a_row_that_converts_to_itself(records):
    try:
        rows = rows_of(map(json.dumps, records))
    except InputError:
        return
    for row in rows:
        assert row.seen_prompt_keys and row.id
        if row.answer and row.reply is None and not row.chosen:
            # Its completion ended with no reply. Read again, the answer is taken for one.
            continue
        again = rows_of([to_written_json(row.canonical())])
        assert [each.canonical() for each in again] == [row.canonical()]
