"""`carl data check` and `convert`, as commands."""

import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import COMMAND
from tests.tiny import write_rows


def numbered(count, **more):
    return [{"prompt": f"What is {n} x 7?", "answer": str(n * 7), **more} for n in range(count)]


@pytest.fixture
def messy(scratch):
    lines = [json.dumps(row) for row in numbered(20)]
    lines[0] = '{"prompt": "cut'
    lines[4] = json.dumps({"prompt": "Unanswered", "answer": ""})
    lines[7] = '{"prompt": "Q", "answer": "1", "answer": "2"}'
    lines[9] = lines[2]
    (scratch / "rows.jsonl").write_text("\n".join(lines))


def test_the_report_names_each_drop_and_duplicate(carl, messy):
    report = carl("data", "check", "rows.jsonl", "--json").json
    assert (report["shape"], report["rows"], report["kept"]) == ("question_answer", 20, 17)
    assert report["dropped"] == [
        {"line": 1, "reason": "not valid JSON"},
        {"line": 5, "reason": "no reply to train on"},
        {"line": 8, "reason": "a key that is given twice"},
    ]
    assert (report["duplicates"], report["first_duplicates"]) == (1, [{"line": 10, "same_as": 3}])
    assert report["refusal"] is None
    shown = carl("data", "check", "rows.jsonl").out
    assert "1 for not valid JSON, line 1" in shown
    assert "line 10 (as 3)" in shown


def test_convert_writes_the_kept_rows_and_warns_of_the_rest(carl, messy):
    done = carl("data", "convert", "rows.jsonl")
    assert (done.code, len(done.out.splitlines())) == (0, 17)
    assert "3 of the 20 rows of rows.jsonl: 1 for not valid JSON (line 1)" in done.err


def test_replies_under_an_unknown_name_are_not_left_out_in_silence(carl, scratch):
    (scratch / "rows.csv").write_text("prompt,target\nQ,A\n")
    assert "If one of target holds them" in carl("data", "convert", "rows.csv").err
    assert "--columns answer=COLUMN" in carl("data", "check", "rows.csv").out


def test_many_drops_are_reported_by_check_and_stop_training(carl, scratch):
    write_rows(scratch / "rows.jsonl", [*numbered(6), *[{"prompt": ""}] * 4])
    done = carl("data", "check", "rows.jsonl", "--json")
    assert (done.code, done.json["drops_by_reason"][0]["count"]) == (0, 4)
    assert "would refuse" in carl("data", "check", "rows.jsonl").out
    training = carl("train", "--model", "none", "--data", "rows.jsonl", "--json")
    assert (training.code, training.error) == (2, done.json["refusal"])


def test_overlap_goes_by_normalised_prompt(carl, scratch):
    write_rows(scratch / "rows.jsonl", numbered(9))
    (scratch / "held.csv").write_text("question,answer\nWhat is 60 x 7?,420\nwhat is 6 x 7? ,42\n")
    held = carl("data", "check", "rows.jsonl", "--eval", "held.csv", "--json").json["eval"]
    assert (held["rows"], held["overlap"], held["first_overlaps"]) == (2, 1, [{"line": 3}])
    assert "would refuse" in carl("data", "check", "rows.jsonl", "--eval", "rows.jsonl").out


def test_an_edited_file_is_read_afresh_even_at_the_same_size_and_time(carl, scratch):
    for answer in "12":
        write_rows(scratch / "rows.jsonl", numbered(1, answer=answer))
        os.utime(scratch / "rows.jsonl", (0, 0))
        assert carl("data", "convert", "rows.jsonl").json["answer"] == answer


def test_a_folders_hash_follows_its_files(scratch):
    from carl.data.dataset import RowStream

    (scratch / "d").mkdir()
    hashes = set()
    for name, count in (("a.jsonl", 1), ("b.jsonl", 1), ("b.jsonl", 2), ("b.jsonl", 2)):
        write_rows(scratch / "d" / name, numbered(count))
        hashes.add(RowStream(str(scratch / "d"), {}).sha256())
    assert len(hashes) == 3


def test_lengths_and_trained_tokens(carl, scratch, tiny_model):
    rows = [{"prompt": "red " * n, "answer": "colour"} for n in range(1, 101)]
    write_rows(scratch / "rows.jsonl", rows)
    words = ["data", "check", "rows.jsonl", "--model", tiny_model()]
    tokens = carl(*words, "--json").json["tokens"]
    least = tokens["samples"][0]["sequences"][0]["tokens"]
    above_least = {name: length - least for name, length in tokens["lengths"].items()}
    assert above_least == {"min": 0, "p50": 49, "p90": 89, "p99": 98, "max": 99}
    assert set(tokens["trained"].values()) == {2}
    assert carl(*words).out.replace("« ", "«").count("«colour <end>»") == 3

    cut = carl(*words, "--max-length", least + 4, "--json").json
    assert cut["dropped"][0] == {"line": 6, "reason": f"being over {least + 4} tokens"}
    assert (cut["kept"], cut["tokens"]["lengths"]) == (5, tokens["lengths"])
    assert cut["refusal"]["code"] == "carl.data.too_few_rows"
    prompted = carl(*words, "--system-prompt", "blue blue", "--json").json
    assert prompted["tokens"]["lengths"]["min"] >= least + 2


def test_both_sides_of_a_pair_are_shown(carl, scratch, tiny_model):
    write_rows(scratch / "p.jsonl", [{"prompt": "red", "chosen": "colour", "rejected": "animal"}])
    shown = carl("data", "check", "p.jsonl", "--model", tiny_model()).out.replace("« ", "«")
    assert (
        shown.index("«colour <end>»") < shown.index("1, rejected") < shown.index("«animal <end>»")
    )


def test_with_no_file_the_project_says_what_to_check(carl, project, scratch, monkeypatch):
    project(data={"eval": "test.jsonl"}, preprocessing={"max_length": 64})
    (scratch / "inner").mkdir()
    monkeypatch.chdir(scratch / "inner")
    report = carl("data", "check", "--json").json
    assert (report["rows"], report["eval"]["rows"], report["tokens"]["max_length"]) == (200, 60, 64)


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["check"], "No file was given"),
        (["check", "data/rwos.csv"], "There is no file"),
        (["check", "rows.jsonl", "--max-length", "9"], "--model"),
        (["check", "rows.jsonl", "--columns", "promt=a"], "Did you mean 'prompt'?"),
        (["convert", "rows.jsonl", "--columns", "prompt=promt"], "Did you mean 'prompt'?"),
        (["convert", "rows.jsonl", "--output", "rows.jsonl", "--force"], "being read"),
        (["convert", "rows.jsonl", "--output", "out.csv"], ".jsonl"),
    ],
)
def test_mistakes_name_their_fix(carl, messy, words, says):
    done = carl("data", *words)
    assert (done.code, done.out) == (2, "")
    assert says in done.err


def test_output_is_whole_or_absent_and_never_overwritten_unasked(carl, scratch):
    write_rows(scratch / "rows.jsonl", numbered(3))
    words = ["data", "convert", "rows.jsonl", "--output", "out/rows.jsonl.gz"]
    assert carl(*words, "--json").json["kept"] == 3
    written = Path(words[-1]).read_bytes()
    assert gzip.decompress(written).decode() == carl(*words[:3]).out
    assert "--force" in carl(*words).err

    write_rows(scratch / "rows.jsonl", numbered(3000))
    with (scratch / "rows.jsonl").open("ab") as file:
        file.write(b'{"prompt": "caf\xe9"}\n')
    assert (carl(*words, "--force").code, carl(*words[:3]).out) == (2, "")
    assert [file.read_bytes() for file in (scratch / "out").iterdir()] == [written]


def test_a_rows_text_stays_text(carl, scratch):
    hostile = "[bold]\x1b[2J\x9b\u2028"
    write_rows(scratch / "rows.jsonl", [{"prompt": hostile, "answer": "a", hostile: 1}])
    shown, converted = (carl("data", verb, "rows.jsonl") for verb in ("check", "convert"))
    assert "[bold]" in shown.out
    assert not {"\x1b", "\x9b"} & {*shown.out, *converted.out}
    assert json.loads(converted.out.splitlines()[0])["messages"][0]["content"] == hostile


@pytest.mark.parametrize("verb", ["check", "convert"])
def test_nothing_heavy_is_imported(messy, verb):
    command = [sys.executable, "-X", "importtime", "-m", "carl", "data", verb, "rows.jsonl"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "carl.data.rows" in imported
    assert not imported & {"torch", "pydantic", "pyarrow", "openpyxl", "huggingface_hub"}


# A child's peak includes its parent's size at the fork, so a small process stands between.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:])
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(peak * (1 if sys.platform == "darwin" else 1024), file=sys.stderr)
"""
MILLION = 1_000_000


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["distinct", "duplicates", "drops"])
def test_a_million_rows_are_checked_in_500_mb(scratch, kind):
    with (scratch / "rows.json").open("w") as file:
        for n in range(MILLION):
            prompt = {"distinct": f"Row {n}?", "duplicates": "Row?", "drops": ""}[kind]
            file.write(",["[not n] + json.dumps({"prompt": prompt, "answer": "word " * 120}) + "\n")
        file.write("]")
    write_rows(scratch / "held.jsonl", numbered(3))
    words = [COMMAND, "data", "check", "rows.json", "--eval", "held.jsonl", "--json"]
    done = subprocess.run([sys.executable, "-c", PEAK, *words], capture_output=True, text=True)
    (scratch / "rows.json").unlink()
    report = json.loads(done.stdout)
    assert (report["rows"], report["kept"]) == (MILLION, MILLION * (kind != "drops"))
    assert report["duplicates"] == (MILLION - 1) * (kind == "duplicates")
    assert int(done.stderr.split()[-1]) < 500e6
