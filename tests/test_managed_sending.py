"""What goes to a camp and what doesn't, and what a member is told when something isn't here."""

import json
import shutil
from pathlib import Path

import pytest

from carl.runtime import gate
from carl.train.managed import packing, screening
from carl_core.errors import CarlError
from tests.camping import camp as camp
from tests.test_managed import BRIEF, REWARD, ROWS, sent_by_hand, stored, submit
from tests.test_managed import ada as ada
from tests.test_managed import idle as idle

slow = pytest.mark.slow
SECRET = "mysecretvalue99"
HELD = [
    {"huggingface": {"token": SECRET}},
    {"HuggingFace": {"auth": [{"api_key": "abc"}]}},
    {"hf": {"token": SECRET}},
    {"provider": "huggingface", "token": SECRET},
    {"HF_TOKEN_WRITE": SECRET},
    {"hfTokenWrite": SECRET},
    {"HF_PROD_TOKEN": SECRET},
    [{"name": "HF_TOKEN", "value": SECRET}],
    {"Key": "HF_TOKEN_2", "Value": SECRET},
    ["HF_TOKEN", SECRET],
    ["train", "--hf-token", SECRET],
    json.dumps({"name": "HF_TOKEN", "value": SECRET}),
    f"export HF_TOKEN_WRITE={SECRET}",
    f"huggingface:\n  token: {SECRET}",
    f"HF_TOKEN: {SECRET} is mine",
]
ORDINARY = [
    {"token": SECRET, "tokens": ["set", "HF_TOKEN", "environment"]},
    {"hf_token_count": 12, "hf_token_type": "punctuation", "hf_tokenizer": "bert-base-cased"},
    {"hf": {"token": "the"}, "huggingface": {"eos_token": "endoftext", "pad_token": "[PAD]"}},
    {"name": "HF_TOKEN", "description": "authenticates", "value": "${{ secrets.HF_TOKEN }}"},
    {"name": "HF_TOKEN", "value": "Your access token"},
    {"HF_TOKEN_PATH": "secrets/token", "use_auth_token": True},
    ["HF_TOKEN", "HF_ENDPOINT"],
    "How do I log in? Run export HF_TOKEN=your_token_here",
    "HF_TOKEN: environment variable that holds your token. Set HF_TOKEN before training.",
    "login(hf_token=hf_token)",
]


def refused(kind, path):
    parcel = packing.Parcel()
    parcel.add(kind, str(path))
    try:
        screening.refuse_token({}, parcel, lambda: None)
    except CarlError as error:
        assert error.code == "carl.managed.holds_token" and SECRET not in error.message
        return True
    return False


def model_folder(path, files):
    path.mkdir(exist_ok=True)
    for name, content in ({"model.safetensors": b"w"} | files).items():
        (path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def test_a_token_is_found_however_it_is_named_and_ordinary_rows_pass(tmp_path):
    for meta in HELD + ORDINARY:
        (tmp_path / "r.jsonl").write_text(json.dumps({"prompt": "a", "meta": meta}))
        assert refused("data", tmp_path / "r.jsonl") == (meta in HELD), meta


def test_a_models_text_and_metadata_and_a_rewards_strings_are_screened(tmp_path):
    header = json.dumps({"__metadata__": {"hf_token": SECRET}}).encode()
    held = {
        "merges.txt": f"HF_TOKEN={SECRET}\n",
        "config.json": json.dumps({"env": [{"name": "HF_TOKEN", "value": SECRET}]}),
        "model.safetensors": len(header).to_bytes(8, "little") + header,
    }
    for name, content in held.items():
        assert refused("model", model_folder(tmp_path / name, {name: content})), name
    usual = {
        "vocab.json": json.dumps({"hf_token": 50001, "token": 7}),
        "tokenizer_config.json": json.dumps({"eos_token": "endoftext", "use_auth_token": True}),
    }
    assert not refused("model", model_folder(tmp_path / "usual", usual))
    for line, holds in [
        (f"os.system('HF_TOKEN={SECRET} x')", True),
        ("hf_token = variable", False),
    ]:
        (tmp_path / "r.py").write_text(line)
        assert refused("code", tmp_path / "r.py") == holds


@slow
@pytest.mark.parametrize("name", ["r.parquet", "r.arrow"])
def test_a_tables_metadata_is_screened(tmp_path, name):
    import pyarrow as pa
    from pyarrow import ipc, parquet

    def holds(of_file=None, of_column=None):
        schema = pa.schema([pa.field("token", pa.string(), metadata=of_column)], of_file)
        opened = parquet.ParquetWriter if name == "r.parquet" else ipc.new_stream
        with opened(tmp_path / name, schema) as writer:
            writer.write_table(pa.table({"token": ["something"]}, schema))
        return refused("data", tmp_path / name)

    assert holds({"hf_token": SECRET}) and holds(of_column={"hf_token": SECRET})
    assert holds({"huggingface": json.dumps({"token": SECRET})})
    features = {"info": {"features": {"token": {"dtype": "string", "_type": "Value"}}}}
    assert not holds({"huggingface": json.dumps(features)})


def test_of_shards_only_those_in_the_index_go(tmp_path):
    index = json.dumps({"weight_map": {"a": "part-1.safetensors", "b": "../x.safetensors"}})
    files = {"model.safetensors.index.json": index, "part-1.safetensors": "w"}
    parcel = packing.Parcel()
    parcel.add("model", str(model_folder(tmp_path / "m", files | {"other.safetensors": "w"})))
    assert {it.name for it in parcel.paths.values()} == {*files, "model.safetensors"}
    with pytest.raises(CarlError, match="damaged"):
        parcel.add("model", str(model_folder(tmp_path / "m", dict.fromkeys(files, "[]"))))


@slow
def test_only_a_models_own_files_go_and_the_dry_run_names_each(
    idle, ada, project, carl, scratch, tiny_model
):
    model = Path(shutil.copytree(tiny_model(), scratch / "model"))
    own = [str(it) for it in model.iterdir()]
    strays = ("credentials.json", "notes.txt", "mail.jinja", "other.model", "emb.safetensors")
    for name in strays:
        (model / name).write_text(json.dumps(SECRET))
    project(model={"base": "./model"})
    shown = "".join(carl("train", "--managed", "--dry-run").out.split())
    assert all(it in shown for it in own) and not any(it in shown for it in strays)
    submit()
    assert not any(SECRET.encode() in it.read_bytes() for it in stored(ada))


@slow
def test_half_a_character_is_bad_input_anywhere(idle, ada, carl, project):
    half, http = "\ud800", ada.http(ada.member("bob"))
    good = json.loads(sent_by_hand(http, ROWS).request.content)
    file = good["files"]["0/rows.csv"]
    blocks = [
        {"eval": {"scorer": half}},
        {"training": {"rewards": [half]}},
        {"preprocessing": {"system_prompt": half}},
        {"name": half},
        {half: 1},
    ]
    changes = [{"config": good["config"] | it} for it in blocks]
    changes += [{half: 1}, {"price": half}, {"format": half}, {"files": {half: file}}]
    changes += [{"files": {"0/rows.csv": file | it}} for it in ({"pieces": [half]}, {half: half})]
    headers = {"Idempotency-Key": "other", "Content-Type": "application/json"}
    for change in changes:
        for path in ("/api/jobs", "/api/jobs/check"):
            answer = http.post(path, content=json.dumps(good | change), headers=headers)
            assert answer.status_code == 400, ascii(change)
    for block in blocks[:3]:
        project(**block)
        assert carl("train", "--managed", "--json").code == 2, ascii(block)


@slow
def test_run_commands_point_to_the_camps_jobs(idle, camp, project, carl):
    assert "camp" not in carl("run", "stop", "abc", "--json").error["hint"]
    camp.login(credits=25)
    job = submit()
    for command in (("stop", job), ("logs", job), ("stop", "last")):
        assert "carl camp job" in carl("run", *command, "--json").error["hint"]


@slow
def test_a_teammates_run_says_that_its_scorer_is_missing(ada, project, carl, scratch, monkeypatch):
    (scratch / "mine.py").write_text(REWARD)
    ada.admin("grant", org="acme", entitlement="python_rewards")
    project(training=BRIEF, eval={"scorer": "mine.py:score"})
    gate.call("train", managed=True)
    (elsewhere := scratch.parent / "bob" / ".carl").mkdir(parents=True)
    monkeypatch.chdir(elsewhere.parent)
    ada.login("bob")
    id = gate.call("camp.job.download")["run_id"]
    error = carl("eval", "run", id, "--json").error
    assert "mine.py isn't here" in error["message"] and "--scorer" in error["hint"]
    assert carl("eval", "run", id, "--scorer", f"{scratch}/mine.py:score").code == 0
    place = Path(error["hint"].partition("put it at ")[2].partition(". Or")[0])
    place.write_text(REWARD)
    assert carl("eval", "run", id).code == 0
