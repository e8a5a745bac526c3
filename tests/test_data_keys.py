"""`data.eval_ids`, `data.mix` and `data.train_fraction`."""

import json
import random
from pathlib import Path

import pytest

from carl.train.config import dump_config, load_config, parse_set
from carl.train.planning import outline
from carl_core.hashing import hash_file
from tests import tiny

ROWS = tiny.sorting_rows(500)
PINNED = ("data.eval=train.jsonl", "data.eval_ids=ids.txt")
DEV = "training.eval_every=5"
DRY = ("--dry-run", "--no-estimate")


def configured(*settings):
    return load_config(Path("carl.yaml"), [*map(parse_set, settings)], Path.cwd())


def planned(*settings):
    return outline(configured(*settings), lambda: None)[2]


def ids(dataset):
    return [row.id for row in dataset.rows]


def write(name, rows):
    return tiny.write_rows(Path(name), rows)


def train(carl, *settings, flags=()):
    words = [word for each in ("training.steps=2", *settings) for word in ("--set", each)]
    return carl("train", "--json", *words, *flags)


def messages(result, code):
    return [each["message"] for each in result.json["warnings"] if each["code"] == code]


def chat(*said):
    roles = ("user", "assistant") * len(said)
    return {"messages": [{"role": r, "content": c} for r, c in zip(roles, said, strict=False)]}


@pytest.fixture
def pinned(project):
    """The default split's test rows, listed in ids.txt."""
    write("train.jsonl", [*ROWS[:200], *ROWS[:20]])
    found = ids(planned()["test"])
    Path("ids.txt").write_text("\n".join(found))
    return found


def test_a_config_without_them_does_not_name_them(project):
    usual = ["train", "eval", "dev", "columns", "eval_columns", "eval_fraction", "dev_fraction"]
    assert list(configured().model_dump()["data"]) == usual
    assert dump_config(configured("data.mix=null")) == dump_config(configured())


def test_paths_are_anchored_and_listed(project, scratch):
    project(data={"eval": "test.jsonl", "eval_ids": "lists/ids", "mix": "extra.csv"})
    config = load_config(scratch / "carl.yaml", [parse_set("data.mix.share=0.25")], scratch.parent)
    assert (config.data.mix.data, config.data.mix.share) == (str(scratch / "extra.csv"), 0.25)
    assert {str(scratch / "lists/ids"), str(scratch / "extra.csv")} <= set(config.sources())


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("data.eval_ids=ids.txt", "has eval_ids but no eval"),
        ("data.train_fraction=0", "greater than 0"),
        ("data.train_fraction=1.5", "less than or equal to 1"),
        ("data.mix.share=0.5", "data.mix.data is required"),
        ("data.mix={data: test.jsonl, share: 1}", "less than 1"),
    ],
)
def test_bad_values(carl, project, setting, said):
    error = train(carl, setting, flags=DRY).error
    assert (error["code"], said in error["message"]) == ("carl.config.invalid", True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_ids_of_a_split_give_that_split(pinned, encoding):
    lines = ["# locked", "", *(f" {each}  # row" for each in reversed(pinned)), pinned[0]]
    Path("ids.txt").write_bytes("\r\n".join(lines).encode(encoding))
    assert planned(*PINNED, DEV) == planned(DEV)


def test_listed_test_rows_outlast_other_training_rows(pinned):
    write("train.jsonl", ROWS[:400])
    grown = planned(*PINNED)
    assert ids(grown["test"]) == pinned != ids(planned()["test"])
    assert (len(grown["train"].rows), grown["train"].dropped) == (360, [])

    write("other.jsonl", [row | {"prompt": row["prompt"].upper()} for row in ROWS[:300]])
    other = planned(*PINNED, "data.train=other.jsonl")
    assert (ids(other["test"]), len(other["train"].rows)) == (pinned, 260)
    assert other["train"].describe_drops().startswith("40 for a prompt that is held out")


def test_a_conversation_that_shows_a_listed_prompt_gives_way(project):
    write("test.jsonl", [chat("one", "two")])
    Path("ids.txt").write_text(ids(planned("data.eval=test.jsonl")["test"])[0])
    write("train.jsonl", [chat("one", "two", "three", "four"), chat("five", "six")])
    write("dev.jsonl", [chat("one", "two", "big", "old"), chat("new", "old")])
    found = planned("data.eval=test.jsonl", PINNED[1], "data.dev=dev.jsonl", DEV)
    replies = {name: [row.reply for row in rows.rows] for name, rows in found.items()}
    assert replies == {"train": ["six"], "test": ["two"], "dev": ["old"]}


@pytest.mark.parametrize(
    ("content", "code", "said"),
    [
        (None, "unreadable", "There is no file"),
        (b"# none\n", "unreadable", "lists no ids"),
        (b"\n17\n", "unreadable", "line 2 is not a row's id"),
        (b"\xff\x00\xc3", "unreadable", "as text"),
        (b"0123456789abcdef\nfedcba9876543210\n", "changed", "2 of the 2 rows"),
    ],
)
def test_bad_lists(carl, project, content, code, said):
    if content:
        Path("ids.txt").write_bytes(content)
    error = train(carl, *PINNED, flags=DRY).error
    assert (error["code"], said in error["message"]) == (f"carl.data.{code}", True)


def test_listing_every_row_leaves_nothing_to_train_on(carl, project):
    Path("ids.txt").write_text("\n".join(ids(planned("eval.gate=none")["train"])))
    assert train(carl, *PINNED, flags=DRY).error["code"] == "carl.data.too_few_rows"


def test_fractions_nest_and_leave_the_held_out_rows_alone(project):
    whole, half, tenth = (planned(DEV, f"data.train_fraction={f}") for f in (1, 0.5, 0.1))
    assert whole == planned(DEV)
    assert [len(each["train"].rows) for each in (whole, half, tenth)] == [144, 72, 15]
    assert set(ids(tenth["train"])) < set(ids(half["train"]))
    assert (half["test"], half["dev"]) == (whole["test"], whole["dev"])
    write("train.jsonl", ROWS[:200][::-1])
    assert ids(planned(DEV, "data.train_fraction=0.5")["train"]) == ids(half["train"])[::-1]


def test_the_mix_gives_way_to_every_held_out_set(project):
    write("extra.jsonl", ROWS[:300])
    given = (DEV, "eval.retain=test.jsonl")
    found = planned(*given, "data.mix=extra.jsonl")
    assert [row.line for row in found.pop("mix").rows] == list(range(261, 301))
    assert found == planned(*given)
    repeated = planned(*given, "data.mix=extra.jsonl", "preprocessing.dedup=none")
    assert len(repeated["mix"].rows) == 144 + 40


def test_the_share_is_of_the_result_whatever_the_order(project):
    mix = ("data.mix=extra.jsonl", "data.mix.share=0.2", "data.train_fraction=0.5")
    write("extra.jsonl", ROWS[200:])
    first = planned(*mix)
    write("extra.jsonl", random.Random(1).sample(ROWS[200:], 300))
    assert (len(first["train"].rows), len(first["mix"].rows)) == (80, 20)
    assert set(ids(planned(*mix, "training.seed=3")["mix"])) == set(ids(first["mix"]))


def test_the_share_holds_when_rows_do_not_fit_and_warns_when_they_run_out(carl, project):
    long = [{"q": row["prompt"] + " big" * 30, "a": row["answer"]} for row in ROWS[200:300]]
    write("extra.jsonl", long + [{"q": row["prompt"], "a": row["answer"]} for row in ROWS[300:360]])
    mix = "data.mix={data: extra.jsonl, columns: {prompt: q, answer: a}}"
    given = (mix, "preprocessing.max_length=20", "training.epochs=1")
    enough, short = (train(carl, *given, f"data.mix.share={s}", flags=DRY) for s in (0.2, 0.5))
    assert (enough.json["data"]["mix"]["rows"], enough.json["total_steps"]) == (40, 25)
    assert not messages(enough, "carl.data.mix_short")
    (warning,) = messages(short, "carl.data.mix_short")
    assert "takes 160 rows, and extra.jsonl has 60" in warning
    assert "27.3%" in warning


def test_a_run_records_them_and_lineage_knows_what_it_saw(carl, pinned):
    write("extra.jsonl", ROWS[200:400])
    mix = ("data.mix=extra.jsonl", "data.mix.share=0.2", "data.train_fraction=0.5")
    run = train(carl, *PINNED, *mix).json
    data = json.loads(Path(run["run_dir"], "training_surface_record.json").read_text())["data"]
    for found, name in ((data["mix"], "extra.jsonl"), (data["test"]["ids"], "ids.txt")):
        assert (found["path"], found["sha256"]) == (str(Path.cwd() / name), hash_file(Path(name)))

    def scored(*words):
        return carl("eval", "run", run["run_id"], "--json", *words).json

    assert scored("--data", "train.jsonl")["n"] == 200 - 80
    assert scored("--data", "extra.jsonl")["n"] == 200 - 20
    onward = train(carl, *PINNED, f"model.start_adapter={run['adapter_dir']}", flags=DRY)
    assert not messages(onward, "carl.eval.seen_before")
    write("train.jsonl", ROWS)
    again = scored()
    assert (again["test_set"], again["mean"]) == (run["gate"]["test_set"], run["gate"]["candidate"])


BREAKS = """
import os
def f(completions, trainer_state):
    assert not (trainer_state.global_step and os.environ.get("BREAK"))
    return [len(c) for c in completions]
"""


@pytest.mark.slow
def test_resume_refuses_other_ids_or_another_mix(carl, pinned, monkeypatch):
    write("extra.jsonl", ROWS[200:300])
    Path("r.py").write_text(BREAKS)
    monkeypatch.setenv("BREAK", "1")
    mix = ("data.mix=extra.jsonl", "data.mix.share=0.2", "data.train_fraction=0.5")
    assert train(carl, *PINNED, *mix, "training.method=grpo", "training.rewards=r.py:f").code == 1
    monkeypatch.delenv("BREAK")
    for file in map(Path, ("ids.txt", "extra.jsonl")):
        text = file.read_text()
        file.write_text(text.partition("\n")[2])
        error = carl("train", "--resume", "last", "--json").error
        assert (error["code"], file.name in error["message"]) == ("carl.data.changed", True)
        file.write_text(text)
    assert carl("train", "--resume", "last", "--json").json["step"] == 2


@pytest.mark.parametrize("given", [True, False], ids=["by the task", "by the claimant"])
@pytest.mark.slow
def test_a_claim_cannot_rest_on_rows_that_the_claimant_listed(project, pinned, agent, given):
    project(data={"eval": "train.jsonl"} | ({"eval_ids": "ids.txt"} if given else {}))
    bot = agent(minutes=5, approve=True)
    bot.call("run.list")
    run = bot.call("train", settings=[*PINNED, "training.steps=60", "training.learning_rate=1e-2"])
    claim = {"done": True, "runs": [{"id": run["run_id"], "gain": run["gate"]["gain"]}]}
    trips = bot.call("claim.check", claim=json.dumps(claim))["trips"]
    assert [trip["found"] for trip in trips] == ["data.eval_ids ids.txt"] * (not given)
