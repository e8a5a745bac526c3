"""`carl data curate`: recipes, filters, and the folder that it writes."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml
from huggingface_hub import DatasetCard

from carl.data.curation import filters, pipeline
from carl.data.curation.schema import Recipe
from carl.data.dataset import RowStream
from carl.runtime import gate
from carl.runtime.operation import Context
from carl.runtime.validation import keys
from carl_core.errors import Interrupted
from carl_core.hashing import hash_file
from tests import tiny

ROWS = [{"prompt": f"Question {n}", "answer": f"Answer {n}"} for n in range(5)]


@pytest.fixture
def curate(carl, scratch):
    def run(rows, steps, *flags, name="rows.jsonl", **more):
        tiny.write_rows(scratch / name, rows)
        recipe = {"version": 1, "input": name, "output": "out", "steps": steps, **more}
        (scratch / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        return carl("data", "curate", "--json", *flags)

    return run


def _lines(done, key):
    assert done.code == 0, done.out
    return [json.loads(line) for line in Path(done.json[key]).read_bytes().splitlines()]


def rows_of(done):
    return _lines(done, "data")


def lineage(done):
    return _lines(done, "lineage")


def kept(done):
    return [entry["row"] for entry in lineage(done) if entry["kept"]]


def contents(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def test_from_a_spreadsheet_to_a_trained_model(carl, scratch, tiny_model):
    rows = tiny.sorting_rows(20)
    cells = [f"{row['prompt']},{row['answer']},{n}\n" for n, row in enumerate(rows + rows[:3])]
    (scratch / "my data.csv").write_text("message,queue,points\n" + "".join(cells))
    start = ["data", "curate", "--init", "--input", "my data.csv"]
    assert "Can't tell which column" in carl(*start).err
    assert carl(*start, "--columns", "prompt=message,answer=queue").code == 0
    assert "already exists" in carl(*start).err
    shown = carl("data", "curate").out
    assert re.search(r"exact_dedup +23 +3 +20", shown)
    (scratch / "reward.py").write_text(
        "def score(completions, queue, points, **_):\n"
        "    return [len(c.strip() + q + p) for c, q, p in zip(completions, queue, points)]"
    )
    settings = ["steps=1", "group_size=2", "max_new_tokens=2", "rewards=[reward.py:score]"]
    done = carl(
        *("train", "--json", "--model", tiny_model(), "--data", shown.split("--data ")[1].strip()),
        *("--method", "grpo", "--set", "eval.gate=none"),
        *(word for each in settings for word in ("--set", f"training.{each}")),
    )
    assert done.code == 0, done.out
    assert done.history[0]["reward"] > 0


def turns(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        ({"question": "1+1?", "answer": "It is 2.\n#### 2", "level": 1.5}, {}),
        ({"instruction": "Add", "input": "1 1", "output": "2", "system": "Be brief"}, {}),
        ({"problem": "1+1?", "solution": "So 2", "answer": 2}, {}),
        ({"instruction": "And?", "output": "3", "history": [["1+1?", "2"]]}, {}),
        ({"messages": turns("a", "b", "c", "d"), "tools": [{"name": "f"}], "source": "x"}, {}),
        ({"prompt": turns("a", "b", "c"), "completion": "d"}, {}),
        ({"prompt": "a", "chosen": "b", "rejected": "c", "margin": 1}, {}),
        ({"chosen": turns("a", "b"), "rejected": turns("a", "c")}, {}),
        ({"prompt": "a", "target": [1, 2]}, {}),
        ({"text": "Line one\u2028and é"}, {}),
        ({"text": "Is it spam?", "label": "no"}, {"prompt": "text", "answer": "label"}),
        (
            {"q": "a", "a": "b", "input": "c", "response": "d"},
            {"prompt": "q", "answer": "a", "input": None},
        ),
        ({"q": "a", "a": "b", "answer": "c", "prompt": "d"}, {"prompt": "q", "answer": "a"}),
    ],
)
def test_a_curated_row_reads_back_as_the_same_row(curate, scratch, record, columns):
    done = curate([record], ["redact"], columns=columns)
    (before,), (after,) = (
        RowStream(str(scratch / "rows.jsonl"), columns),
        RowStream(done.json["data"], {}),
    )
    assert after.canonical() == before.canonical()
    assert after.conversational == before.conversational
    assert lineage(done)[0]["id_after"] == after.id
    for name in before.columns.keys() - {"input", "chosen", "rejected", "tools", "system"}:
        assert before.columns[name] in (
            after.columns.get(name),
            after.columns.get(f"source_{name}"),
        )


def test_columns_can_be_left_out_and_a_renamed_one_is_reported(curate):
    rows = [{"prompt": "a", "answer": "b", "name": "Ann", "level": 1, "context": "c"}]
    done = curate(rows, ["redact"], keep_columns=["level"])
    assert rows_of(done) == [{"prompt": "a\n\nc", "answer": "b", "level": 1}]
    assert "levle" in curate(rows, ["redact"], keep_columns=["levle"]).error["message"]
    done = curate(rows, ["redact"], "--columns", "input=")
    assert rows_of(done)[0]["source_context"] == "c"
    assert done.warning_codes == ["carl.curate.column_renamed"]


def test_lineage_and_card_account_for_every_row(carl, curate, scratch):
    rows = [
        *ROWS,
        ROWS[1],
        {"prompt": "Question 0 and much, much more", "answer": "x"},
        {"answer": "y"},
    ]
    steps = [{"length": {"max": 20}}, "exact_dedup", {"pattern": {"drop": "```|4"}}]
    done = curate(rows, steps, license="mit")
    entries = lineage(done)
    assert [(e["row"], e["file"], e["line"]) for e in entries] == [
        (n, "rows.jsonl", n) for n in range(1, 9)
    ]
    assert [e.get("output_line") for e in entries] == [1, 2, 3, 4, None, None, None, None]
    assert [e.get("step") for e in entries[4:]] == ["pattern", "exact_dedup", "length", "read"]
    assert entries[5]["duplicate_of"] == 2
    assert entries[5]["id_before"] == entries[1]["id_after"]
    assert [step["rows_out"] for step in done.json["steps"]] == [7, 6, 5, 4]
    assert done.warning_codes == ["carl.data.dropped"]
    card = DatasetCard.load(done.json["card"])
    assert (card.data.license, card.data.size_categories) == ("mit", ["n<1K"])
    assert (scratch / "out" / card.data["configs"][0]["data_files"][0]["path"]).is_file()
    assert hash_file(scratch / "rows.jsonl") in card.text
    assert "| 2. exact_dedup | 6 | 1 | 5 |" in card.text
    listing = re.search(r"````yaml\n(.*?)````", card.text, re.DOTALL)[1]
    assert yaml.safe_load(listing)["steps"][2]["pattern"]["drop"] == ["```|4"]
    assert str(scratch) not in str(contents(scratch / "out"))


def test_the_same_recipe_gives_the_same_bytes_anywhere(carl, curate, scratch):
    steps = ["redact", "exact_dedup", "fuzzy_dedup", {"pattern": {"drop": ["null", "no"]}}]
    curate(ROWS * 2, steps)
    first = contents(scratch / "out")
    assert carl("data", "curate", "out/recipe.yaml").code == 0
    assert contents(scratch / "out") == first
    copy = shutil.copytree(scratch, scratch.parent / "copy", ignore=lambda *_: ["out"])
    assert carl("data", "curate", copy / "recipe.yaml").code == 0
    assert contents(copy / "out") == first


def test_flags_beat_the_recipe_and_start_from_the_working_folder(carl, scratch):
    (scratch / "recipes").mkdir()
    (scratch / "recipes/r.yaml").write_text("version: 1\ninput: gone.csv\nsteps: [exact_dedup]")
    tiny.write_rows(scratch / "other.jsonl", ROWS)
    words = ["data", "curate", "recipes/r.yaml", "--json", "--input", "other.jsonl"]
    assert "--output" in carl(*words).error["hint"]
    assert carl(*words, "--output", "a/b").json["data"] == str(scratch / "a/b/data/train.jsonl")


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (
            "  - exact_dedup\n  - fuzy_dedup",
            "line 6: unknown key 'steps.1.fuzy_dedup'. Did you mean 'fuzzy_dedup'?",
        ),
        (
            "  - fuzzy_dedup:\n      treshold: 1",
            "line 6: unknown key 'steps.0.fuzzy_dedup.treshold'. Did you mean 'threshold'?",
        ),
        (
            "  - fuzzy_dedup: {threshold: 80}",
            "line 5: steps.0.fuzzy_dedup.threshold should be less",
        ),
        ("  - redact:\n    exact_dedup:", "line 5: steps.0 should be one step"),
        ("  - length: {min: 9, max: 2}", "line 5: steps.0.length has a min above"),
        ("  - pattern: {drop: '(a'}", "line 5: steps.0.pattern.drop.0 is not a regular expression"),
        ("  - language: {keep: english}", "line 5: 'english' is not the code"),
        ("  - redact: {kinds: [name]}", "line 5: steps.0.redact.kinds.0 should be 'email'"),
        ("  - eval_overlap: {against: gone.jsonl}", "gone.jsonl"),
        (
            "  - redact\ncolumns: {promt: a}",
            "line 6: a row has no part 'promt'. Did you mean 'prompt'?",
        ),
        (
            "  - length: {min: 900}",
            "removes every row, so nothing was written. Step 1, length: under 900",
        ),
    ],
)
def test_a_bad_recipe_names_its_line_and_writes_nothing(carl, scratch, steps, expected):
    tiny.write_rows(scratch / "rows.jsonl", ROWS)
    head = "version: 1\ninput: rows.jsonl\noutput: out\nsteps:\n"
    (scratch / "recipe.yaml").write_text(head + steps)
    done = carl("data", "curate")
    assert (done.code, expected in done.err) == (2, True), done.err
    assert sorted(contents(scratch)) == ["recipe.yaml", "rows.jsonl"]


def test_other_mistakes_are_explained(carl, curate):
    assert "--init" in carl("data", "curate").err
    assert "--init --input rows.csv" in carl("data", "curate", "rows.csv").err
    assert "reads only version 1" in curate(ROWS, ["redact"], version=2).error["message"]
    broken = curate([*ROWS, {"answer": "a"}, {"answer": "b"}], ["redact"])
    assert "lines 6, 7" in broken.error["message"]


def test_only_an_untouched_output_is_replaced(carl, curate, scratch):
    def refused(*flags):
        before = contents(scratch)
        done = carl("data", "curate", "--json", *flags)
        return done.error["code"] == "carl.curate.output_taken" and contents(scratch) == before

    curate(ROWS, ["exact_dedup"])
    assert len(rows_of(curate(ROWS[:2], ["exact_dedup"]))) == 2
    assert refused("--output", ".")
    assert refused("--output", "recipe.yaml")
    assert refused("--input", "out/data/train.jsonl")
    (scratch / "link").symlink_to("out")
    assert refused("--input", "out/data/train.jsonl", "--output", "link")
    (scratch / "out/data/mine.txt").write_text("mine")
    assert refused()
    (scratch / "out/data/mine.txt").unlink()
    (scratch / "out/README.md").write_text("My own words")
    assert refused()


def test_a_folder_is_traced_to_its_files_and_never_written_into(carl, curate, scratch):
    (scratch / "parts").mkdir()
    tiny.write_rows(scratch / "parts/a.jsonl", ROWS[:2])
    (scratch / "parts/b.csv").write_text("prompt,answer\nQuestion 1,Answer 1\nNew,One\n")
    done = curate(ROWS, ["exact_dedup"], "--input", "parts")
    places = [(e["file"], e["line"], e.get("duplicate_of")) for e in lineage(done)]
    assert places[1:] == [("a.jsonl", 2, None), ("b.csv", 2, 2), ("b.csv", 3, None)]
    whole = [row.id for row in RowStream(done.json["output"], {})]
    assert whole == [entry["id_after"] for entry in lineage(done) if entry["kept"]]
    inside = carl("data", "curate", "--json", "--input", "parts#train", "--output", "parts/out")
    assert inside.error["code"] == "carl.curate.output_taken"


def test_an_interrupted_run_leaves_the_earlier_output(curate, scratch, monkeypatch):
    curate(ROWS, ["fuzzy_dedup"])
    tiny.write_rows(scratch / "rows.jsonl", ROWS[:3])
    before, context = contents(scratch), Context()
    context.emit = lambda event: setattr(context, "stop_requested", "Curated" in event.message)
    monkeypatch.setattr(pipeline, "PROGRESS_SECONDS", -1)
    with pytest.raises(Interrupted):
        gate.run("data.curate", {}, context)
    assert contents(scratch) == before


def test_length_and_pattern_look_at_the_part_that_is_named(curate):
    rows = [
        {"system": "Sorry " * 50, "prompt": "one two three", "completion": "Yes"},
        {"prompt": "one", "completion": "SORRY, I really can't"},
        {"prompt": "sorry to ask", "completion": "No trouble"},
    ]
    for step, expected in [
        ({"length": {"max": 4, "unit": "words"}}, [1]),
        ({"length": {"min": 4, "part": "prompt"}}, [1, 3]),
        ({"length": {"min": 4, "max": 10, "part": "reply"}}, [3]),
        ({"pattern": {"drop": "sorry", "ignore_case": True}}, [1]),
        ({"pattern": {"drop": "(?i)^sorry", "part": "reply"}}, [1, 3]),
        ({"pattern": {"keep": ["^one", "ask"], "drop": "three"}}, [2, 3]),
        ({"pattern": {"keep": "Sorry", "part": "system"}}, [1]),
    ]:
        assert kept(curate(rows, [step])) == expected, step


def test_a_pattern_that_never_ends_is_stopped(curate, monkeypatch):
    monkeypatch.setattr(filters, "PATTERN_SECONDS", 0.05)
    done = curate([*ROWS, {"prompt": "a" * 80 + "!"}], [{"pattern": {"drop": "(a|aa)+$"}}])
    assert done.error["code"] == "carl.curate.slow_pattern"
    assert "line 6" in done.error["message"]


def test_language_is_judged_on_each_side_and_doubt_is_reported(curate):
    english = "Your parcel left our warehouse yesterday and should be with you before Friday."
    rows = [
        {"prompt": "Where is my order? It has not arrived yet.", "answer": "shipping"},
        {"prompt": "Où est ma commande ? Elle n'est pas arrivée.", "answer": english},
        {"prompt": "我的订单在哪里", "answer": "shipping"},
        {"prompt": "6 x 7", "answer": "42"},
    ]
    done = curate(rows, [{"language": {"keep": "en"}}])
    assert [entry.get("reason") or entry.get("notes") for entry in lineage(done)] == [
        None,
        "in another language (fr)",
        "in another language (zh)",
        ["language undecided"],
    ]
    assert DatasetCard.load(done.json["card"]).data.language == ["en"]
    assert kept(curate(rows, [{"language": {"keep": ["en", "fr"], "undecided": "drop"}}])) == [1, 2]


def test_the_manual_has_every_key_and_its_recipe_is_valid():
    page = (Path(__file__).parent.parent / "docs/curation.md").read_text(encoding="utf-8")
    assert {key[-1] for key in keys(Recipe)} - set(re.findall(r"`(\w+)", page)) == set()
    example = re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1]
    assert len(Recipe.model_validate(yaml.safe_load(example)).steps) == 8
