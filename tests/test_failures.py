"""`carl eval failures` and `carl data augment`."""

import io
import json
import random
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from carl.data.rows import Row
from carl.engine.policy import Policy
from carl.evals.evaluate import Result
from carl.research.failures.report import report
from carl.research.failures.store import Scored
from carl.runtime import gate, trace
from carl.runtime.models import trained_by
from carl.runtime.operation import Context
from carl.runtime.runs import SURFACE, Run
from carl.ship import card
from carl_core.errors import CarlError, Interrupted
from carl_core.files import read_lines
from carl_core.steps import Chain
from tests import tiny
from tests.conftest import COMMAND

ROWS = tiny.sorting_rows(500)
TEST, FURTHER, NEW = ROWS[200:260], ROWS[260:320], ROWS[320:]
BRIEFLY = {"steps": 3, "learning_rate": 1e-2, "eval_every": 100}
MARK = {"format": 1, "by": "agent:bot", "model": "m"}


def trained(carl, *words):
    done = carl("train", *words, "--json")
    assert done.code in (0, 3), done.out
    return Run(Path(done.json["run_dir"]))


def again(carl, result):
    return trained(carl, *shlex.split(result["command"])[2:])


def held_out(run):
    data = run.surface()["data"]
    return {name: data[name]["rows_hash"] for name in ("test", "dev") if name in data}


def prompts(found):
    return {each["prompt"] for cluster in found["clusters"] for each in cluster["examples"]}


def reasons(result):
    return {each["reason"]: each["count"] for each in result["drops_by_reason"]}


def files_of(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def looked_at(carl, project):
    """Trains, and returns the run, its failures, and a way to add rows to the largest cluster."""

    def make(training=BRIEFLY, data=None, **blocks):
        project(data={"eval": "test.jsonl", **(data or {})}, training=training, **blocks)
        run = trained(carl)
        found = carl("eval", "failures", "--examples", 20, "--json").json
        aim = ("--run", run.id, "--cluster", found["clusters"][0]["id"][:5])

        def add(rows, *flags):
            text = rows if isinstance(rows, str) else json.dumps(rows)
            return carl("data", "augment", text, *aim, *flags, "--json")

        return run, found, add

    return make


def test_failures_are_of_dev_rows_and_are_scored_once(carl, project, monkeypatch):
    folder = project(data={"eval": "test.jsonl"}, training=BRIEFLY | {"steps": 12})
    run = trained(carl)
    before = files_of(run.path)
    found = carl("eval", "failures", "--examples", 20, "--json").json

    validations = read_lines(run.path / "validation_history.jsonl")[0]
    assert [found["start"]["mean"], found["mean"]] == [each["score"] for each in validations]
    assert found["failures"] == round(20 * (1 - found["mean"])) == len(prompts(found)) > 0
    assert sum(cluster["size"] for cluster in found["clusters"]) == found["failures"]
    start = found["start"]
    assert start["failures"] - start["fixed"] + start["broken"] == found["failures"]
    assert prompts(found) <= {row["prompt"] for row in ROWS[:200]}
    assert (found["labels"], found["cached"]) == (sorted(tiny.KINDS), False)

    monkeypatch.setattr(Policy, "__init__", None)
    assert carl("eval", "failures", "--examples", 20, "--json").json == found | {"cached": True}
    assert found["clusters"][0]["description"] in carl("eval", "failures", run.id[:6]).out
    assert files_of(run.path) == before

    (kept,) = (folder / ".carl/failures" / run.id).iterdir()
    kept.write_text("{")
    assert carl("eval", "failures", "--json").error["code"] == "carl.failures.unreadable"
    kept.unlink()
    tiny.write_rows(folder / "train.jsonl", ROWS[:199])
    assert carl("eval", "failures", "--json").error["code"] == "carl.data.changed"


@pytest.mark.slow
def test_a_run_with_no_dev_rows_has_two_ways_forward(carl, project):
    folder = project(training={"steps": 2})
    run = trained(carl)
    refused = carl("eval", "failures", "--json")
    assert (refused.code, refused.error["code"]) == (2, "carl.failures.no_dev_rows")
    assert refused.json["command"] in refused.error["hint"]

    shutil.copy(folder / "train.jsonl", folder / "copy.jsonl")
    swapped = ("--columns", "prompt=answer,answer=prompt")
    done = carl("eval", "failures", "--data", "copy.jsonl", *swapped, "--json")
    assert done.error["code"] == "carl.failures.not_dev_rows"
    marked = [row | {"model_written": MARK} for row in NEW[:5]]
    tiny.write_rows(folder / "more.jsonl", [*ROWS[:200], *marked, *FURTHER[:15]])
    found = carl("eval", "failures", "--data", "more.jsonl", "--examples", 20, "--json").json
    assert 10 < found["n"] <= 15
    assert set() < prompts(found) <= {row["prompt"] for row in FURTHER[:15]}
    aim = ("--cluster", found["clusters"][0]["id"], "--json")
    copied = [row for row in FURTHER if row["prompt"] in prompts(found)]
    assert carl("data", "augment", json.dumps(copied), *aim).json["kept"] == 0

    second = again(carl, refused.json)
    assert held_out(second)["test"] == held_out(run)["test"]
    assert carl("eval", "failures", "--no-start", "--json").json["n"] == 48


def test_new_rows_are_checked_marked_and_trained_on(carl, looked_at, scratch, monkeypatch):
    run, found, add = looked_at()
    users = [(scratch / name).read_bytes() for name in ("train.jsonl", "test.jsonl")]
    long = {"prompt": "think " * 30 + "cat", "answer": "animal"}
    bad = [
        NEW[0] | {"prompt": NEW[0]["prompt"].upper()},
        {"prompt": "Hello", "answer": "mineral"},
        {"prompt": "Hello", "label": "fruit"},
        {"prompt": min(prompts(found)), "answer": "fruit"},
        TEST[0],
        TEST[1] | {"prompt": TEST[1]["prompt"] + "s!", "system": "Hello"},
        "text",
    ]
    rows = [NEW[0] | {"model_written": {"by": "someone"}}, long | {"answer": " Animal."}, *bad]
    result = add(rows, "--written-by", "/models/writer").json
    assert reasons(result) == {
        "the prompt of another new row": 1,
        "an answer that is not one of the labels animal, colour, fruit": 1,
        "no reply to train on": 1,
        "not a JSON object": 1,
        "being too like a held-out row": 3,
    }
    assert result["drops_by_reason"][-1]["first"] == []
    assert "left out: label." in result["warnings"][0]["message"]
    mark = {"format": 1, "by": "person", "session": None, "model": "/models/writer"}
    mark |= {"run": run.id, "cluster": found["clusters"][0]["id"]}
    output = Path(result["output"])
    assert read_lines(output)[0] == [row | {"model_written": mark} for row in (NEW[0], long)]
    repeated = add(rows)
    assert (repeated.code, repeated.json["kept"], repeated.json["already_there"]) == (0, 0, 2)
    assert add([TEST[2]]).code == 2
    nearly = long | {"prompt": long["prompt"] + "!"}
    assert reasons(add([nearly]).json) == {"being nearly the same as another new row": 1}

    second = again(carl, result)
    assert held_out(second) == held_out(run)
    counted = second.surface()["model_written"]
    assert counted == {"rows": 2, "of": 182, "models": ["/models/writer"]}
    checked = dict.fromkeys(("prompts", "same_replies", "mean_gap", "tolerance", "base_gap"), 0)
    monkeypatch.setattr(card.card_usage, "sections", lambda *_: [])
    export = {"format": "adapter", "verification": checked | {"program": "peft"}}
    said = card.compose(trained_by(second), export, "a/b")
    assert "2 of the 182 training rows, by `writer`" in said

    # That run's file stays as it read it, and the next one takes over its rows.
    then = output.read_bytes()
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"```json\n{json.dumps(NEW[1])}\n```"))
    later = add("-").json
    assert (later["model_written"], output.read_bytes()) == (3, then)
    for name in (output, "train.jsonl", "carl.yaml", tiny.write_rows(scratch / "x.jsonl", NEW)):
        assert add([NEW[2]], "--output", name).error["code"] == "carl.augment.output_taken"
    assert [(scratch / name).read_bytes() for name in ("train.jsonl", "test.jsonl")] == users

    for text in ("", "[]", '[{"prompt": ', '{"a": 1, "b": 2}', "missing.json", "{\udcff\n"):
        refused = add(text)
        assert (refused.code, "given-rows" in refused.out) == (2, False), text
    wrong = carl("data", "augment", "x.jsonl", "--run", run.id, "--cluster", "z", "--json")
    assert mark["cluster"] in wrong.error["hint"]
    unseen = carl("data", "augment", "x.jsonl", "--cluster", mark["cluster"], "--json")
    assert f"carl eval failures {second.id}" in unseen.error["hint"]


@pytest.mark.parametrize(
    "data",
    [{}, pytest.param({"eval": "test.jsonl"}, marks=pytest.mark.slow)],
    ids=["split", "file"],
)
@pytest.mark.slow
def test_an_agents_rows_bear_its_name_and_its_claim_holds(project, agent, tiny_model, data):
    model = {"base": str(shutil.copytree(tiny_model(), project() / "model"))}
    project(model=model, data=data, training={"steps": 40, "learning_rate": 1e-2})
    bot = agent(minutes=5)
    bot.call("train", settings=["training.steps=25"])
    with pytest.raises(CarlError) as refused:
        bot.call("eval.failures")
    first = bot.call("train", **{k: refused.value.context[k] for k in ("config", "settings")})
    aim = {"cluster": bot.call("eval.failures")["clusters"][0]["id"]}
    for model in ("earlier", "latest"):
        with Chain(bot.session, "agent:bot", trace.keep).step("chat") as draft:
            draft.details = {"model": model}
    rows = json.dumps([row | {"model_written": None} for row in NEW[:30]])
    with pytest.raises(CarlError, match="can't say which model"):
        bot.call("data.augment", rows=rows, written_by="a person", **aim)
    for outside in ("../new.jsonl", ".carl/new.jsonl"):
        with pytest.raises(CarlError) as denied:
            bot.call("data.augment", rows=rows, output=outside, **aim)
        assert denied.value.code == "carl.policy.denied"

    result = bot.call("data.augment", rows=rows, **aim)
    marks = [row["model_written"] for row in read_lines(Path(result["output"]))[0]]
    who = {"format": 1, "by": "agent:bot", "session": bot.session, "model": "latest"}
    assert marks == [who | {"run": first["run_id"], **aim}] * result["kept"] != []
    second = bot.call("train", config=result["config"], settings=result["settings"])
    assert held_out(Run(Path(second["run_dir"]))) == held_out(Run(Path(first["run_dir"])))
    runs = [{"id": second["run_id"], "verdict": "better"}]
    claim = {"done": True, "runs": runs, "files": [result["output"]]}
    checked = bot.call("claim.check", claim=json.dumps(claim))
    assert (checked["trips"], checked["done"]) == ([], True)


def test_model_written_rows_never_move_a_split(carl, project):
    folder = project(training=BRIEFLY)

    def planned():
        return carl("train", "--dry-run", "--no-estimate", "--json")

    alone = planned().json["data"]
    # Among them, every real prompt again, and every real prompt as an earlier turn.
    turns = [("assistant", "fruit"), ("user", "think"), ("assistant", "fruit")]
    talks = [
        {"messages": [{"role": r, "content": c} for r, c in [("user", row["prompt"]), *turns]]}
        for row in ROWS[:200]
    ]
    marked = [row | {"model_written": MARK} for row in [*NEW, *ROWS[:200], *talks]]
    tiny.write_rows(folder / "train.jsonl", [*marked, *ROWS[:200]])
    mixed = planned().json["data"]
    for name in ("test", "dev"):
        assert mixed[name]["rows_hash"] == alone[name]["rows_hash"]
    assert mixed["train"]["model_written"] == len(NEW) + 2 * alone["train"]["rows"]

    # Someone's own column of that name is no mark, and their split stays as it was.
    for theirs in (True, {"by": "a model"}):
        tiny.write_rows(folder / "train.jsonl", [r | {"model_written": theirs} for r in ROWS[:200]])
        assert planned().json["data"]["test"]["rows_hash"] == alone["test"]["rows_hash"]

    tiny.write_rows(folder / "train.jsonl", marked)
    assert "Model-written rows never are" in planned().error["message"]
    tiny.write_rows(folder / "train.jsonl", ROWS[:200])
    tiny.write_rows(folder / "test.jsonl", marked[:30])
    project(data={"eval": "test.jsonl"})
    assert "carl.eval.model_written" in planned().warning_codes


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Write to me@example.com", "answer": "no"},
        {"text": "A document."},
        {"prompt": "Hi", "chosen": "Hello", "rejected": "Go"},
    ],
)
def test_the_mark_survives_convert_and_curate(carl, scratch, row):
    plain = {key: f"{value} too" for key, value in row.items()}
    tiny.write_rows(scratch / "rows.jsonl", [plain, row | {"model_written": MARK}])
    carl("data", "convert", "rows.jsonl", "--output", "converted.jsonl")
    recipe = {"version": 1, "input": "rows.jsonl", "output": "out"}
    recipe |= {"keep_columns": [], "steps": ["redact"]}
    (scratch / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    assert carl("data", "curate", "--json").json["model_written"] == 1
    for file in ("rows.jsonl", "converted.jsonl", "out/data/train.jsonl"):
        assert [each.get("model_written") for each in read_lines(scratch / file)[0]] == [None, MARK]
        checked = carl("data", "check", file, "--json").json
        assert (checked["kept"], checked["model_written"], checked["unused_columns"]) == (2, 1, [])
    assert "1 row as model-written" in carl("data", "check", "rows.jsonl").out


def clustered(scorer, cases, labels=(), higher=True):
    """Each case is a prompt, its answer, the reply, the score, and perhaps more of the result."""
    rows, results = [], []
    for at, (prompt, answer, reply, score, *more) in enumerate(cases):
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        rows.append(Row(at, turns))
        fields = {"completion": reply, "stopped": True} | (more[0] if more else {})
        results.append(Result(rows[-1].id, at, score, **fields))
    return report(Scored("f", True, scorer, higher, 8, [*labels], {}, rows, results), 3)


def sizes(found):
    return {cluster["kind"]: cluster["size"] for cluster in found["clusters"]}


def test_labels_cluster_by_confusion_with_ids_that_outlast_the_rows():
    right = [(f"charge {n}", "a", "a", 1) for n in range(20)]
    confused = [(f"parcel charge {n}", "a", "B.", 0) for n in range(8)]
    lone = [("x", "c", "a", 0), ("y", "c", "b", 0), ("z", "b", "It is b", 0), ("w", "b", "no", 0)]
    found = clustered("exact", right + confused + lone, "abc")
    assert sizes(found) == {"confusion": 8, "missed_label": 2, "extra_words": 1, "not_a_label": 1}
    largest = found["clusters"][0]
    assert largest["share"] == round(8 / 12, 3)
    assert largest["description"] == (
        "Answers 'b' where the label is 'a': 8 of the 28 rows with that label. "
        "In 8 of these the prompt has 'parcel', and in 0 of the other 20."
    )
    assert clustered("exact", confused[:2], "abc")["clusters"][0]["id"] == largest["id"]

    many = [(f"{a}{b}{n}", a, b, 0) for a in "abcd" for b in "wxyz" for n in range(2)]
    found = clustered("exact", many, "abcdwxyz")
    assert [cluster["size"] for cluster in found["clusters"]] == [2] * 7 + [18]


def test_other_failures_cluster_by_kind_and_by_what_they_share():
    cases = [(f"add {n} and 1", "50", "50", 1) for n in range(30)]
    cases += [(f"divide {n} and 1", "50", f"{n + 7}", 0) for n in range(10)]
    cases += [("q", "50", reply, 0) for reply in ("-50", "5000", "51", "")]
    cases += [("q", "50", "Let", 0, {"stopped": False}), ("q", "50", "1", None)]
    cases += [("q", "50", "No idea", 0, {"status": "unparsed"})]
    found = clustered("numeric", cases)
    once = ("wrong_sign", "wrong_scale", "near_number", "empty", "cut_off", "no_score", "unparsed")
    assert sizes(found) == {"wrong_number": 10, **dict.fromkeys(once, 1)}
    assert "'divide': 10 of 10 such rows, against 0 of 37" in found["clusters"][0]["description"]

    objects = [(str(n), '{"a": 1, "b": 2}', f'{{"a": 1, "b": {n + 3}}}', 0) for n in range(2)]
    assert "only 'b'" in clustered("json", objects)["clusters"][0]["description"]
    losses = clustered("loss", [(f"p{n}", "a", None, n / 2) for n in range(12)], higher=False)
    assert [each["score"] for each in losses["clusters"][0]["examples"]] == [5.5, 5, 4.5]
    assert losses["failures"] == 3
    assert clustered("mine.py:f", [(f"p{n}", "a", "b", 0.5) for n in range(8)])["clusters"] == []


def test_a_shared_word_is_seldom_named_by_chance():
    draw, named = random.Random(0), 0
    for _ in range(40):
        asked = (" ".join(draw.sample(tiny.WORDS, 8)) for _ in range(60))
        cases = [(each, "a", f"{n}", float(draw.random() < 0.6)) for n, each in enumerate(asked)]
        named += "when" in json.dumps(clustered("exact", cases)["clusters"])
    assert named <= 2


REWARD = "def long(completions, hint, **_):\n    return [len(c) + len(h) / 9 for c, h in zip(completions, hint)]\n"  # noqa: E501


def pair(row):
    return {"prompt": row["prompt"], "chosen": row["answer"], "rejected": "think"}


def document(row):
    return {"text": f"{row['prompt']} {row['answer']}"}


def hinted(row):
    return {"prompt": row["prompt"], "hint": row["prompt"][10:]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "training", "scorer", "kinds"),
    [
        (dict, {"method": "grpo", "group_size": 2}, None, None),
        (dict, {}, "log_loss", {"confusion", "missed_label", "overused_label"}),
        (dict, {}, "loss", {"highest_loss"}),
        (document, {}, "bits_per_character", {"highest_loss"}),
        (pair, {"learning_rate": 0}, "preference", {"prefers_shorter", "prefers_rejected"}),
        (hinted, {"rewards": ["mine.py:long"], "group_size": 2, "max_new_tokens": 4}, None, None),
    ],
)
def test_the_loop_closes_for_each_kind_of_run(
    carl, project, looked_at, shape, training, scorer, kinds
):
    folder = project()
    (folder / "mine.py").write_text(REWARD)
    tiny.write_rows(folder / "train.jsonl", map(shape, ROWS[:200]))
    tiny.write_rows(folder / "test.jsonl", map(shape, TEST))
    run, found, add = looked_at(BRIEFLY | training, eval={"scorer": scorer})
    last = read_lines(run.path / "validation_history.jsonl")[0][-1]
    assert found["mean"] == pytest.approx(last["score"], abs=1e-4)
    assert sizes(found).keys() <= (kinds or sizes(found).keys())
    assert found["row_form"].keys() == shape(NEW[0]).keys()
    assert carl("eval", "failures").code == 0

    assert add([{"prompt": "Hello"}]).json["kept"] == 0
    result = add([*map(shape, NEW[:10])]).json
    second = again(carl, result)
    assert second.surface()["model_written"]["rows"] == result["kept"] > 5
    assert held_out(second) == held_out(run)


@pytest.mark.slow
@pytest.mark.parametrize("staged", [False, True])
def test_rows_that_the_new_file_stands_in_for_are_still_trained_on(
    carl, project, looked_at, staged
):
    (project() / "extra.csv").write_text(
        "q,a\n" + "".join(f"{row['prompt']},{row['answer']}\n" for row in FURTHER)
    )
    extra = {"data": "extra.csv", "columns": {"prompt": "q", "answer": "a"}}
    stages = {"stages": [{"method": "sft", **extra}]} if staged else {}
    run, _, add = looked_at(BRIEFLY | stages, {} if staged else {"mix": extra | {"share": 0.1}})
    result = add(NEW[:10]).json
    second = again(carl, result)
    before, after = (each.surface()["model_written"] for each in (run, second))
    assert (after["rows"], after["of"]) == (result["kept"], before["of"] + result["kept"])

    aim = carl("eval", "failures", "--json").json["clusters"][0]["id"]
    more = carl("data", "augment", json.dumps(NEW[:20]), "--cluster", aim, "--json").json
    third = again(carl, more)
    assert third.surface()["model_written"]["rows"] == result["kept"] + more["kept"] <= 20
    assert held_out(third) == held_out(second) == held_out(run)


@pytest.mark.slow
def test_a_worked_reply_must_end_in_its_answer(project, looked_at):
    def worked(row, end=None):
        return row | {"completion": f"think {end or row['answer']}"}

    tiny.write_rows(project() / "train.jsonl", map(worked, ROWS[:200]))
    _, found, add = looked_at(eval={"scorer": "contains"})
    assert [*found["row_form"]] == ["prompt", "completion", "answer"]
    result = add([worked(NEW[0]), worked(NEW[1], "think")]).json
    assert (result["kept"], reasons(result)) == (
        1,
        {"a reply that the contains scorer marks wrong": 1},
    )
    many = add([*map(worked, tiny.sorting_rows(800)[320:])])
    assert "carl.augment.mostly_model_written" in many.warning_codes


@pytest.mark.slow
def test_rows_that_an_earlier_run_trained_on_are_no_dev_rows(carl, project):
    project(training=BRIEFLY)
    for settings, code in (("training.seed=1", 0), ("training.eval_every=null", 2)):
        first = trained(carl, "--set", settings)
        trained(carl, "--set", f"model.start_adapter={first.path / 'adapter'}")
        assert carl("eval", "failures").code == code


@pytest.mark.slow
def test_a_stop_keeps_what_was_scored_and_an_old_run_still_has_a_card(carl, project):
    project(training=BRIEFLY)
    run, said = trained(carl), []

    def stop_halfway(event):
        context.stop_requested = "starting model" in event.message

    context = Context(emit=stop_halfway)
    with pytest.raises(Interrupted):
        gate.run("eval.failures", {}, context)
    assert gate.call("eval.failures", on_event=lambda event: said.append(event.message))["start"]
    assert not any("trained model" in each for each in said)

    old = {key: value for key, value in run.surface().items() if key != "model_written"}
    (run.path / SURFACE).write_text(json.dumps(old))
    assert "Model-written" not in "".join(card._training(run, run.read()))


@pytest.mark.slow
def test_writers_at_once_lose_nothing_and_add_nothing_twice(looked_at, scratch):
    _, found, add = looked_at()
    command = [COMMAND, "data", "augment", "--json", "--cluster", found["clusters"][0]["id"]]
    parts = [json.dumps(NEW[start : start + 20]) for start in (0, 10, 20, 0)]
    writers = [subprocess.Popen([*command, part], stdout=subprocess.PIPE) for part in parts]
    kept = sum(json.loads(each.communicate(timeout=120)[0])["kept"] for each in writers)
    result = add(NEW[:40]).json
    written = [row["prompt"] for row in read_lines(Path(result["output"]))[0]]
    assert (len(written), len(set(written)), result["kept"]) == (kept, kept, 0)
    assert kept > 30
