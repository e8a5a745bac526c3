"""Files as people and their programs save them, through `carl data convert`."""

import gzip
import io
import json
import re
import zipfile
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from carl.data.readers import json_scanner, read_records
from carl.data.readers.cells import UnknownFormat, shown
from carl.data.sources import is_remote, locate
from tests.hub import hub_fixture
from tests.tiny import sorting_rows

hub = hub_fixture

CLEAN = [("None", "007"), ("Café; or not?", "1.50"), ("NA", "2031-04-05")]
OBJECTS = [{"question": question, "answer": answer} for question, answer in CLEAN]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)
BODY = "".join(f"{question},{answer}\n" for question, answer in CLEAN)
CSV = "question,answer\n" + BODY
SEMICOLONS = 'question;answer\nNone;007\n"Café; or not?";1.50\nNA;2031-04-05\n'
HEADER = ("question", "answer")


def workbook(*, edit=lambda book: None, **sheets):
    book, saved = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    edit(book)
    book.save(saved)
    return saved.getvalue()


def with_xml(book, pattern, replacement):
    changed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(book)) as old, zipfile.ZipFile(changed, "w") as new:
        for name in old.namelist():
            new.writestr(name, re.sub(pattern, replacement, old.read(name)))
    return changed.getvalue()


def parquet(rows, schema=None):
    saved = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, schema), saved)
    return saved.getvalue()


def arrow(rows):
    table, saved = pyarrow.Table.from_pylist(rows), io.BytesIO()
    with pyarrow.ipc.new_stream(saved, table.schema) as writer:
        writer.write_table(table)
    return saved.getvalue()


def save(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def one(question):
    return json.dumps({"question": question, "answer": "a"}) + "\n"


@pytest.fixture
def said(carl):
    """The contents of each converted row's messages, or each document."""

    def said(source, *flags):
        done = carl("data", "convert", source, *flags, "--json")
        assert done.code == 0, done.out
        return [r.get("text") or tuple(m["content"] for m in r["messages"]) for r in done.json]

    return said


@pytest.fixture
def refusal(carl):
    def refusal(source, *flags):
        done = carl("data", "convert", source, *flags, "--json")
        assert done.code == 2, done.out
        return f"{done.error['message']} {done.error['hint']}"

    return refusal


SAVED = {
    "bom.csv": "\ufeff" + CSV,
    "utf16.csv": CSV.encode("utf-16"),
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": SEMICOLONS,
    "declared.csv": "sep=;\r\n" + SEMICOLONS,
    "tabs.csv": CSV.replace(",", "\t"),
    "commas.tsv": CSV,
    "unicode-text.txt": CSV.replace(",", "\t").encode("utf-16"),
    "blank-rows.csv": "\n,\n" + CSV.replace("\n", "\n,\n\n"),
    "title.csv": "Quiz results, March\n\n" + SEMICOLONS,
    "title-like-a-column.csv": "Question\n" + CSV,
    "export-details.csv": "Query,last 30 days\nExported,2031-04-05\n" + CSV,
    "spaced-header.csv": " Question ,ANSWER\n" + BODY,
    "pandas-index.csv": ",question,answer\n" + re.sub("(?m)^(?=.)", "0,", BODY),
    "joined.csv": CSV.replace("NA,", "\ufeffquestion,answer\nNA,"),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "packed.gz": gzip.compress(LINES.encode()),
    "lines.json": LINES,
    "lines.txt": LINES,
    "lines-with-commas.jsonl": LINES.replace("\n", ",\n"),
    "array.jsonl": json.dumps(OBJECTS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "tags": ["a"], "data": OBJECTS}),
    "jq.json": "".join(json.dumps(row, indent=2) + "\n" for row in OBJECTS),
    "sheet.xlsx": workbook(Rows=[HEADER, *CLEAN]),
    "renamed.csv": workbook(Rows=[HEADER, *CLEAN]),
    "titled.xlsx": workbook(Notes=[["Read me"]], Rows=[["Quiz"], [], HEADER, *CLEAN], Empty=[]),
    "wrong-size.xlsx": with_xml(workbook(Rows=[HEADER, *CLEAN]), b"A1:B4", b"A1:B2"),
    "rows.parquet": parquet(OBJECTS),
    "rows.arrow": arrow(OBJECTS),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_gives_the_clean_files_rows(said, name):
    save({name: SAVED[name]})
    assert said(name) == CLEAN


def test_named_columns_find_the_header_under_a_title(said):
    save({"a.csv": "Report,March\nmessage,queue\n" + BODY})
    assert said("a.csv", "--columns", "prompt=message,answer=queue") == CLEAN


def test_a_cell_that_looks_like_a_heading_is_still_a_cell(said, refusal):
    save({"a.csv": "message,kind\nWhy?,question\nBecause.,answer\n"})
    assert "It has: message, kind" in refusal("a.csv")
    assert len(said("a.csv", "--columns", "prompt=message,answer=kind")) == 2


REFUSED = {
    "windows.csv": (CSV.encode("cp1252"), "line 3: the byte 0xe9"),
    "windows.json": (f"[\n{LINES.splitlines()[1]}]".encode("cp1252"), "line 2: the byte 0xe9"),
    "no-bom.csv": (CSV.encode("utf-16-le"), "zero bytes"),
    "no-header.csv": (BODY, "needs a header"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-12], "cut short"),
    "cut.json": (json.dumps(OBJECTS, indent=1)[:-2], "line 13: Expecting ',' or ']'"),
    "fenced.json": (f"```json\n{json.dumps(OBJECTS, indent=1)}\n```", "opens with '```json'"),
    "by-column.json": ('{"question": {"0": "a"}, "answer": {"0": "b"}}', 'orient="records"'),
    "splits.json": (json.dumps({"train": OBJECTS, "test": OBJECTS}), "train, test"),
    "long-item.json": ('[{"question": "' + "x" * (17 << 20) + '"}]', "16 MiB"),
    "cut.parquet": (parquet(OBJECTS)[:-9], "as Parquet"),
    "pointer.jsonl": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "cut.xlsx": (workbook(Rows=[HEADER])[:900], "as an xlsx"),
    "locked.xlsx": (b"\xd0\xcf\x11\xe0" + bytes(60), "password"),
    "two.xlsx": (workbook(A=[HEADER, *CLEAN], B=[HEADER, *CLEAN]), "two.xlsx#A"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_cant_be_trusted_names_the_cause(refusal, name):
    save({name: REFUSED[name][0]})
    assert REFUSED[name][1] in refusal(name)


def test_mixed_json_values_and_numbers_keep_their_spelling(carl, said):
    answers = ["4", '"3/4"', '"2031-04-05"', "1.50", "1e3", '{"price": 2.50}']
    save({"a.jsonl": "".join(f'{{"prompt": "Q", "input": NaN, "answer": {a}}}\n' for a in answers)})
    assert said("a.jsonl") == [("Q", answer.strip('"')) for answer in answers]
    call = '{"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"x": 1.50}}]}'
    save({"b.jsonl": f'[{{"role": "user", "content": "Q"}}, {call}]\n'})
    assert '"arguments": {"x": 1.50}' in carl("data", "convert", "b.jsonl").out


@pytest.mark.parametrize("indent", [None, 1])
def test_an_array_reads_alike_wherever_its_chunks_end(scratch, monkeypatch, indent):
    values = [None, True, -12.5e-7, 10**40, 'a "b" \\ ]},\n' * 9, "é😀" * 9, [[], {"k": [False]}]]
    text = json.dumps([{"row": value} for value in values], indent=indent)
    save({"a.json": text})
    starts = [at for at, line in enumerate(text.split("\n"), 1) if line == " {"] or [1] * 7
    for chunk in range(1, 200):
        monkeypatch.setattr(json_scanner, "_CHUNK", chunk)
        records = read_records(str(scratch / "a.json"))
        assert [(r.line, r.value["row"]) for r in records] == list(zip(starts, values, strict=True))


@pytest.mark.parametrize(
    ("text", "documents"),
    [
        ("One\nTwo\n\n", ["One", "Two"]),
        ("One\r\nand more\r\n\r\n \r\n  Two\r\n", ["One\nand more", "  Two"]),
        ("[1] A note\n{Braces} too\n", ["[1] A note", "{Braces} too"]),
    ],
)
def test_plain_text_is_paragraphs_or_else_lines(said, text, documents):
    save({"a.txt": text})
    assert said("a.txt") == documents


@pytest.mark.parametrize(
    ("value", "code", "seen"),
    [
        (7, "000", "007"),
        (1.5, "0.00", "1.50"),
        (2.675, "0.00", "2.68"),
        (0.1 + 0.2, "General", "0.3"),
        (42.0, "General", "42"),
        (-1234567.5, "#,##0.00", "-1,234,567.50"),
        (0.125, "0.0%", "12.5%"),
        (18, '"$"#,##0.00', "$18.00"),
        (-18, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\)', "$(18.00)"),
        (5, "#,##0.00\\ [$€-407]", "5.00 €"),
        (21340001, "00000\\-0000", "02134-0001"),
        (True, "General", "TRUE"),
        (datetime(2031, 4, 5), "mm-dd-yy", "2031-04-05"),
        (datetime(2031, 4, 5, 13, 7), "dd/mm/yyyy h:mm AM/PM", "05/04/2031 1:07 PM"),
        (date(2031, 4, 5), "[$-409]d\\ mmm\\ yy;@", "5 Apr 31"),
        (time(0, 3, 9), "mm:ss", "03:09"),
        (timedelta(hours=26, minutes=5), "[h]:mm", "26:05"),
    ],
)
def test_cells_are_what_their_owner_sees(value, code, seen):
    assert shown(value, code) == seen


@pytest.mark.parametrize("code", ["# ?/?", "0.00E+00", "#,##0,", "[<10]0.0;0"])
def test_a_format_that_isnt_understood_isnt_guessed(code):
    with pytest.raises(UnknownFormat):
        shown(0.75, code)


def test_a_workbooks_formats_formulas_errors_and_merged_cells(carl, said):
    def edit(book):
        book["Rows"]["B2"].number_format = "000"
        book["Rows"]["B3"].number_format = "yyyy-mm-dd"
        book["Rows"].merge_cells("B7:B8")

    rows = [("Code", 7, "=1/0"), ("Day", date(2031, 4, 5)), ("Saved", "=2+2"), ("Unsaved", "=3+3")]
    rows += [("Broken", "#N/A"), ("Upper", "both"), ("Lower", None), ("Two_x000D_\nlines", 1)]
    book = workbook(Rows=[(*HEADER, "spare"), *rows], edit=edit)
    save({"a.xlsx": with_xml(book, rb"<f>2\+2</f><v ?(/>|></v>)", b"<f>2+2</f><v>4</v>")})
    assert dict(said("a.xlsx")) == {
        "Code": "007",
        "Day": "2031-04-05",
        "Saved": "4",
        "Upper": "both",
        "Lower": "both",
        "Two\nlines": "1",
    }
    unsaved, broken = carl("data", "check", "a.xlsx", "--json").json["dropped"]
    assert (unsaved["line"], broken["line"]) == (5, 6)
    assert "formula" in unsaved["reason"]
    assert "#N/A" in broken["reason"]


def test_sheets_are_named(carl, said, refusal):
    save({"a.xlsx": workbook(Jan=[HEADER, CLEAN[0]], Feb=[HEADER, CLEAN[1], (None, "x")])})
    assert said("a.xlsx#jan") == CLEAN[:1]
    assert said("a.xlsx#*") == CLEAN[:2]
    assert "Jan, Feb" in refusal("a.xlsx#Mar")
    dropped = carl("data", "check", "a.xlsx#*", "--json").json["dropped"]
    assert dropped == [{"line": 3, "file": "Feb", "reason": "no prompt"}]


def test_parquet_types_and_the_nulls_that_its_schema_adds(carl, said):
    for kind, value, text in [
        (pyarrow.float32(), 0.1, "0.1"),
        (pyarrow.decimal128(5, 2), Decimal("1.50"), "1.50"),
        (pyarrow.date32(), date(2031, 4, 5), "2031-04-05"),
        (pyarrow.binary(), "é".encode(), "é"),
    ]:
        schema = pyarrow.schema({"question": pyarrow.string(), "answer": kind})
        save({"a.parquet": parquet([{"question": "Q", "answer": value}], schema)})
        assert said("a.parquet") == [("Q", text)]
    turns = [{"role": "user", "content": "Q", "name": "Al"}, {"role": "assistant", "content": "A"}]
    picture = {"bytes": b"\x89PNG", "path": None}
    save({"b.parquet": parquet([{"messages": turns, "figure": it} for it in (None, picture)])})
    assert carl("data", "convert", "b.parquet", "--json").json == [{"messages": turns}]


def test_a_folder_is_its_files_in_order_and_a_drop_names_the_file(carl, said):
    save({"d/b/2.jsonl": one("second") + "{\n", "d/a.csv": "Prompt,Response\nfirst,a\n"})
    save({"d/README.md": "About", "d/.old/x.jsonl": one("hidden"), "d/notes.txt": "To do"})
    assert said("d") == [("first", "a"), ("second", "a")]
    report = carl("data", "check", "d", "--json").json
    assert report["dropped"] == [{"line": 2, "file": "b/2.jsonl", "reason": "not valid JSON"}]
    assert "notes.txt" in report["notes"][0]


def test_a_folder_of_text_files_has_a_document_in_each(said):
    save({"d/test-results.txt": "One\n\nand more\n", "d/z.md": "Two"})
    assert said("d") == ["One\n\nand more", "Two"]


def test_a_folders_splits_are_never_run_together(said, refusal):
    save({f"d/{name}.jsonl": one(name) for name in ("train-1", "train-2", "val", "quiz_test")})
    assert said("d") == [("train-1", "a"), ("train-2", "a")]
    assert said("d#test") == [("quiz_test", "a")]
    assert said("d#dev") == [("val", "a")]
    assert "It has: test, train, validation" in refusal("d#other")


@pytest.mark.parametrize(
    ("reference", "remote"),
    [
        ("org/rows", True),
        ("org/rows:main@refs/convert/parquet#test", True),
        ("hf://datasets/here/rows.json", True),
        ("https://huggingface.co/datasets/org/rows", True),
        ("org/rows.jsonl", False),
        ("here/rwos", False),
        ("./org/rows", False),
        ("a/b/c", False),
        ("rows", False),
        ("here#test", False),
    ],
)
def test_a_mistyped_file_is_not_taken_for_a_hub_dataset(scratch, reference, remote):
    (scratch / "here").mkdir()
    (scratch / "elsewhere/org/rows").mkdir(parents=True)
    source = locate(reference, scratch)
    assert is_remote(source) == remote
    assert locate(source, scratch / "elsewhere") == source


CARD = """---
license: mit
configs:
- config_name: main
  data_files:
  - split: train
    path: main/train-*
  - split: test
    path: main/test-*
- config_name: socratic
  data_files: socratic/*.csv
---
# Rows
"""


def test_a_hub_dataset_by_config_split_and_revision(hub, said, refusal):
    files = {
        "README.md": CARD,
        "main/train-00000-of-00001.parquet": parquet(OBJECTS[:2]),
        "main/test-00000-of-00001.parquet": parquet(OBJECTS[2:]),
        "socratic/all.csv": CSV,
    }
    first = hub.seed("org/rows", files, kind="dataset").sha
    assert said("org/rows") == CLEAN[:2]
    assert not [path for _, path in hub.requests if "test-0" in path or "all.csv" in path]
    assert said("org/rows#test") == CLEAN[2:]
    hub.seed("org/rows", {"socratic/all.csv": "question,answer\nnew,a\n"}, kind="dataset")
    assert said("org/rows:socratic") == [("new", "a")]
    assert said(f"org/rows:socratic@{first}") == CLEAN
    assert "It has: main, socratic" in refusal("org/rows:other")
    assert "It has: train, test" in refusal("org/rows#dev")
    assert "no revision 'v9'" in refusal("org/rows@v9")
    assert "no Hub dataset" in refusal("org/rwos")


def test_a_hub_dataset_is_known_by_its_rows_files_and_works_offline(hub, said, monkeypatch):
    from huggingface_hub import constants

    from carl.data.dataset import RowStream

    def identity_after(files):
        hub.seed("org/rows", files, kind="dataset")
        return RowStream(locate("org/rows", Path.cwd()), {}).sha256()

    first = identity_after({"train.jsonl": one("old"), "test.jsonl": one("held")})
    assert identity_after({"README.md": "Now with a card"}) == first
    assert identity_after({"train.jsonl": LINES}) != first
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert said("org/rows") == CLEAN
    assert hub.requests == []


def test_training_takes_a_hub_dataset_and_keeps_overlap_out_of_the_gate(hub, carl, tiny_model):
    rows = sorting_rows(40)
    asked = next(iter(rows[0]))
    leaked = rows[0] | {asked: rows[0][asked].upper() + " "}
    files = {"train.parquet": parquet(rows[:30]), "test.parquet": parquet([leaked, *rows[30:]])}
    hub.seed("org/rows", files, kind="dataset")
    settings = ["--set", "data.eval=org/rows#test", "--set", "training.steps=1"]
    run = carl("train", "--model", tiny_model(), "--data", "org/rows", *settings, "--json")
    assert run.json["gate"]["n"] == 10
    assert "also in the training data (line 1)" in str(run.json["warnings"])
