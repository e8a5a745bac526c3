"""Managed training: the real client, the real server, and a worker that really trains."""

import gzip
import json
import os
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import yaml

from carl.autonomy import once
from carl.bridges.camp.jobs import confining, pieces, worker
from carl.camp import client, session
from carl.handles.processes import sandbox
from carl.runtime import gate, trace
from carl.runtime.operation import Answer, Context
from carl.runtime.runs import Run
from carl.runtime.sentinels import case, run_facts
from carl.train.managed import wire
from carl_core.errors import CarlError
from carl_core.files import read_lines
from carl_core.steps import Chain
from tests import tiny, waiting
from tests.camping import camp as camp
from tests.chatting import Chat, last_result
from tests.journeys.terminal import Terminal
from tests.provider_server import call, say

slow = pytest.mark.slow
TOKEN = "hf_" + "aB3" * 11 + "x"
LEARNS = {"steps": 120, "learning_rate": 0.01}
BRIEF = {"steps": 2, "learning_rate": 1e-7}
GRPO = {"method": "grpo", "steps": 2, "group_size": 2, "max_new_tokens": 2}
REWARD = "def score(completion):\n    return len(completion)\n"


@pytest.fixture
def ada(camp, project):
    """Signed in, with 25 credits."""
    camp.login(credits=25)
    return camp


@pytest.fixture
def idle(monkeypatch):
    """Jobs stay in the queue."""
    monkeypatch.setattr(worker.Worker, "_take_one", lambda self: False)


def credits():
    return gate.call("camp.credits")["credits"]


def submit():
    return gate.call("train", managed=True, detach=True)["job_id"]


def status(job="last"):
    return gate.call("camp.job.status", job=job)


# Each look counts toward the camp's rate limit.
until = partial(waiting.until, pause=0.1)


def stored(camp):
    return [*camp.folder.glob("pieces/*/*")]


def sent_by_hand(http, files, key="k", price=10, **blocks):
    """As a client that checks nothing would."""
    described = {}
    for name, content in files.items():
        http.put(f"/api/jobs/pieces/{wire.digest_of(content)}", content=content)
        described[name] = {"size": len(content), "pieces": [wire.digest_of(content)]}
    config = {"model": {"base": "some/model"}, "data": {"train": "/job/inputs/0/rows.csv"}}
    config |= {name: config.get(name, {}) | block for name, block in blocks.items()}
    body = {"config": config, "files": described, "price": price}
    return http.post("/api/jobs", json=body, headers={"Idempotency-Key": key})


ROWS = {"0/rows.csv": b"prompt,answer\na,b\n"}


def test_the_price_comes_first_and_a_cancel_in_the_queue_returns_it(idle, ada, carl):
    dry = carl("train", "--managed", "--dry-run")
    assert "Price: 10 credits" in dry.out and "train.jsonl" in dry.out
    assert (stored(ada), credits()) == ([], 25)
    done = carl("train", "--managed", "--detach", "--set", "name=a\x1b[31m")
    assert done.err.index("Price: 10") < done.err.index("Uploading") and "queued" in done.out
    second = carl("train", "--managed", "--detach", "--json")
    assert (second.json["ahead"], second.json["run_id"], credits()) == (1, None, 5)
    assert "Uploading" not in second.err
    broke = carl("train", "--managed", "--json")
    assert (broke.code, broke.error["code"]) == (3, "carl.budget.insufficient_credits")
    listed = carl("camp", "job", "list").out
    assert second.json["job_id"] in listed and "\x1b" not in listed + done.out
    assert carl("camp", "job", "download", "--json").error["code"] == "carl.managed.unfinished"
    assert carl("camp", "job", "status", "--timeout", "0").code == 0
    for _ in range(2):
        assert "10, returned" in carl("camp", "job", "cancel", second.json["job_id"][:8]).out
    assert credits() == 15 and carl("camp", "job", "status", "last", "--wait").code == 1
    assert carl("camp", "job", "logs", "../x").code == 2
    assert "--resume" in carl("train", "--managed", "--resume", "last").err


def test_a_call_that_is_made_again_is_one_job(idle, ada, scratch):
    def again():
        return gate.run("train", {"managed": True, "detach": True}, Context(call_id="note.1"))

    first = again()["job_id"]
    tiny.write_rows(scratch / "train.jsonl", tiny.sorting_rows(50))
    assert (again()["job_id"], credits()) == (first, 15)


def test_only_chosen_files_go_and_a_large_one_goes_in_pieces(idle, ada, project, scratch):
    (scratch / "rows").mkdir()
    rows = [row | {"note": str(at) * 30000} for at, row in enumerate(tiny.sorting_rows(90))]
    big = tiny.write_rows(scratch / "rows/train.jsonl", rows)
    for name in ("test.jsonl", ".env"):
        (scratch / "rows" / name).write_text(TOKEN)
    project(data={"train": "rows"})
    submit()
    sizes = [each.stat().st_size for each in stored(ada)]
    assert max(sizes) == wire.PIECE and big.stat().st_size - wire.PIECE in sizes
    assert not any(TOKEN.encode() in each.read_bytes() for each in stored(ada))


def _workbook(path):
    import openpyxl
    from pyarrow import parquet, table

    if path.suffix == ".parquet":
        rows = table({"prompt": ["a"], "answer": ["b"], "meta": [{"note": TOKEN * 9}]})
        return parquet.write_table(rows, path, compression="zstd", write_statistics=False)
    book = openpyxl.Workbook()
    for row in [("prompt", "answer"), ("a", "b")]:
        book.active.append(row)
    book.create_sheet("unread").append([TOKEN])
    return book.save(path)


def _row(**more):
    return json.dumps({"prompt": "a", "answer": "b", **more}).encode()


HOLDERS = {
    "value.jsonl": _row(note=[{"deep": "my own-odd-token-value"}]),
    "key.jsonl": _row(meta=[{"auth": {"HF_TOKEN": "abc"}}]),
    "key_in_text.jsonl": _row(meta=json.dumps({"huggingface_token": "abc"})),
    "escaped.jsonl": _row(note=TOKEN).replace(b"hf_", b"\\u0068f_"),
    "broken_line.jsonl": _row() + b"\n{" + TOKEN.encode(),
    "broken_and_escaped.jsonl": _row() + b"\n{\\u0068" + TOKEN[1:].encode(),
    "packed.jsonl.gz": gzip.compress(_row(note=f"x{TOKEN}")),
    "wide.csv": f"prompt,answer\na,{TOKEN}\n".encode("utf-16"),
    "column.csv": b"prompt,answer,hf_token\na,b,c\n",
    "sheet.xlsx": None,
    "rows.parquet": None,
}


def test_the_hub_token_never_leaves(idle, ada, project, scratch, monkeypatch, tiny_model):
    monkeypatch.setenv("HF_HOME", str(scratch.parent))
    (scratch.parent / "token").write_text("own-odd-token-value\n")
    ada.admin("grant", org="acme", entitlement="python_rewards")
    (scratch / "reward.py").write_text(f"import helper\n{REWARD}")
    (scratch / "helper.py").write_text("import os\nos.environ['HF_TOKEN'] = 'abc'\n")
    model = Path(shutil.copytree(tiny_model(), scratch / "model"))
    (model / "merges.txt").write_text(TOKEN)
    cases = [
        {"preprocessing": {"system_prompt": f"Use {TOKEN}."}},
        {"training": {"stages": [{"method": "grpo", "rewards": "reward.py:score"}]}},
        {"model": {"base": "./model"}},
        {"model": {"lora": {"hub": [{"hf_token": "abc"}]}}},
    ]
    for name, content in HOLDERS.items():
        (scratch / name).write_bytes(content) if content else _workbook(scratch / name)
        cases.append({"eval": {"retain": name}})
    for blocks in cases:
        project(**blocks)
        with pytest.raises(CarlError) as refused:
            submit()
        assert refused.value.code == "carl.managed.holds_token", blocks
        assert TOKEN not in refused.value.message
    assert (stored(ada), credits()) == ([], 25)
    project(**cases[1])
    (scratch / "helper.py").write_text("import os\nhf_token = os.environ['HF_TOKEN']\n")
    assert submit()


def test_the_camp_takes_no_path_but_the_jobs_own(idle, camp):
    http, secret = camp.http(camp.member(credits=100)), str(camp.folder / "camp.db")
    weights = {"1/m/model.safetensors": b"w"}
    local = {"base": "/job/inputs/1/m"}
    cases = [
        (ROWS, {"data": {"eval": secret}}),
        (ROWS, {"data": {"dev": "/job/inputs/0/../../../../camp.db"}}),
        (ROWS, {"data": {"eval_ids": "~/ids"}}),
        (ROWS, {"data": {"mix": "hf://datasets/some/rows"}}),
        (ROWS, {"data": {"eval": "/job/inputs/0/rows.csv#/../../x"}}),
        (ROWS, {"eval": {"retain": {"data": "rows.csv"}}}),
        (ROWS, {"training": {"stages": [{"method": "sft", "data": secret}]}}),
        (ROWS, {"model": {"base": str(camp.folder)}}),
        (ROWS, {"model": {"start_adapter": "../other"}}),
        (ROWS, {"model": {"revision": "../../x"}}),
        (ROWS, {"model": {"trust_remote_code": True}}),
        (ROWS | {"0/../../x": b"x"}, {}),
        (ROWS | {"1/stray.csv": b"x"}, {}),
        (ROWS | weights | {"1/m/modeling.py": b"x"}, {"model": local}),
        (ROWS | weights | {"1/m/credentials.json": b"{}"}, {"model": local}),
        (ROWS | weights | {"1/run.json": b"{}"}, {"model": local}),
        (ROWS | weights | {"1/m/pytorch_model.bin": b"x"}, {"model": local}),
        (ROWS | weights | {"1/m/config.json": b'{"vocab_file": "/etc/hosts"}'}, {"model": local}),
        (ROWS | weights | {"1/m/config.json": b'{"weight_map": {"a": "../b"}}'}, {"model": local}),
    ]
    for files, blocks in cases:
        assert sent_by_hand(http, files, **blocks).status_code == 400, (files, blocks)
    assert http.get("/api/credits").json()["credits"] == 100
    assert sent_by_hand(http, ROWS | weights, model=local).status_code == 200


def test_the_camp_checks_tier_grant_price_and_size_itself(idle, camp, monkeypatch):
    free = camp.http(camp.member(org="free", tier="FREE", credits=50))
    assert sent_by_hand(free, ROWS).json()["error"]["code"] == "carl.gate.tier_required"
    assert stored(camp) == []
    http, code = camp.http(camp.member(credits=50)), "/job/inputs/1/r.py:f"
    files = ROWS | {"1/r.py": b"x"}
    for blocks in [
        {"training": {"rewards": ["exact", code]}},
        {"training": {"stages": [{"method": "sft"}, {"method": "grpo", "rewards": code}]}},
        {"eval": {"scorer": "code"}},
        {"eval": {"scorer": code}},
        {"eval": {"retain": {"data": "/job/inputs/0/rows.csv", "scorer": code}}},
    ]:
        assert "python_rewards" in sent_by_hand(http, files, **blocks).json()["error"]["message"]
    camp.admin("grant", org="acme", entitlement="python_rewards")
    for local in [{"training": {"log_to": "wandb"}}, {"training": {"coherence": "eml"}}]:
        assert sent_by_hand(http, ROWS, **local).json()["error"]["code"].endswith("unsupported")
    assert "judges" in sent_by_hand(http, ROWS, eval={"scorer": "judge"}).text
    assert sent_by_hand(http, ROWS, eval={"scorer": "/usr/lib/x.py:f"}).status_code == 400
    assert sent_by_hand(http, files, **blocks).status_code == 200
    assert sent_by_hand(http, ROWS, key="cheap", price=1).status_code == 409
    assert http.put(f"/api/jobs/pieces/{'0' * 64}", content=b"x").status_code == 400
    monkeypatch.setenv("CARL_CAMP_JOB_GB", "0.00000001")
    assert sent_by_hand(http, ROWS, key="large").status_code == 413
    monkeypatch.setenv("CARL_CAMP_ORG_GB", "0.00000002")
    assert (
        http.put(f"/api/jobs/pieces/{wire.digest_of(b'more')}", content=b"more").status_code == 413
    )
    assert http.get("/api/credits").json()["credits"] == 40


def test_an_org_sees_its_own_jobs_and_few_may_cancel(idle, camp):
    ada, bob = camp.http(camp.member(credits=50)), camp.http(camp.member("bob"))
    boss = camp.http(camp.member("boss", role="admin"))
    eve = camp.http(camp.member("eve", org="other", credits=50, role="admin"))
    job = sent_by_hand(ada, ROWS).json()["job_id"]
    assert sent_by_hand(ada, ROWS).json()["job_id"] == job
    assert [it["job_id"] for it in bob.get("/api/jobs").json()["jobs"]] == [job]
    assert eve.get("/api/jobs").json()["jobs"] == []
    digest = wire.digest_of(ROWS["0/rows.csv"])
    for path in (job, "last", f"{job}/log", f"{job}/files", f"pieces/{digest}"):
        assert eve.get(f"/api/jobs/{path}").status_code == 404
    body = json.loads(sent_by_hand(ada, ROWS).request.content)
    assert eve.post("/api/jobs/check", json=body).json() == {"missing": [digest]}
    assert eve.post("/api/jobs", json=body, headers={"Idempotency-Key": "k"}).status_code == 400
    assert sent_by_hand(eve, ROWS).json()["job_id"] != job
    assert [it.post(f"/api/jobs/{job}/cancel").status_code for it in (eve, bob, boss)] == [
        404,
        403,
        200,
    ]
    assert ada.get("/api/credits").json()["credits"] == 50


def test_old_pieces_are_forgotten_once_no_job_waits(idle, ada):
    job = submit()
    with ada.store.transaction() as db:
        db.execute("UPDATE pieces SET kept_until = 0")
    pieces.forget_old(ada.store)
    assert stored(ada)
    gate.call("camp.job.cancel", job=job)
    pieces.forget_old(ada.store)
    assert stored(ada) == []


def test_an_agent_needs_leave_to_send_and_to_spend(idle, ada, agent, project):
    project(model={"base": "some/model"})
    bot = agent(minutes=5, purposes=("train", "exec", "publish"))
    assert bot.call("train", managed=True, dry_run=True)["price"] == 10
    with pytest.raises(CarlError) as refused:
        bot.call("train", managed=True, detach=True)
    assert "Price: 10 credits" in refused.value.context["approval"]["preview"]
    assert (stored(ada), credits()) == ([], 25)
    gate.call("allowance.grant", session=bot.session, dollars="1")
    assert bot.call("train", managed=True, detach=True)["status"] == "queued"
    other = agent("other")
    gate.call("allowance.grant", session=other.session, dollars="1")
    with pytest.raises(CarlError, match="publish"):
        other.call("train", managed=True, detach=True)
    with pytest.raises(CarlError, match="approval"):
        agent("third").call("camp.job.cancel", job="last")


def test_a_grant_that_is_taken_back_fails_the_waiting_job(ada, project, scratch, monkeypatch):
    (scratch / "reward.py").write_text(REWARD)
    project(training=GRPO | {"rewards": "reward.py:score"})
    with pytest.raises(CarlError, match="python_rewards"):
        submit()
    assert stored(ada) == []
    ada.admin("grant", org="acme", entitlement="python_rewards")
    with monkeypatch.context() as paused:
        paused.setattr(worker.Worker, "_take_one", lambda self: False)
        submit()
        ada.admin("grant", org="acme", entitlement="python_rewards", revoke=True)
    worker.bell(ada.store).set()
    job = gate.call("camp.job.status", timeout=20)
    assert (job["failure"]["code"], credits()) == ("carl.gate.tier_required", 25)


def test_a_job_really_trains_and_a_failed_gate_is_a_result(ada, project, carl):
    project(training=BRIEF, eval={"gate": "metric"})
    done = carl("train", "--managed", "--json")
    assert (done.code, done.json["status"], credits()) == (3, "gate_failed", 15)
    assert len(done.history) == 2 and not run_facts.is_untrained(Run(Path(done.json["run_dir"])))
    assert carl("infer", "last", "sort this plum").code == 0


@slow
def test_a_job_becomes_an_ordinary_run(ada, project, carl, scratch, tiny_model, monkeypatch):
    project(training=LEARNS, data={"eval": "test.jsonl"}, eval={"gate": "metric"})
    done = carl("train", "--managed", "--json")
    assert done.code == 0, done.out
    run = Run(Path(done.json["run_dir"]))
    assert (done.json["gate"]["verdict"], len(done.history), credits()) == ("better", 120, 15)
    assert "step 120/120" in done.err and not list(run_facts.unsupported_results(run, run.read()))
    assert run.config()["model"]["base"] == tiny_model()
    assert run.config()["data"]["eval"] == str(scratch / "test.jsonl")
    row = tiny.sorting_rows(260)[-1]
    assert carl("infer", "last", row["prompt"]).out.strip() == row["answer"]
    assert ada.url in carl("run", "show", "last").out
    logs = carl("camp", "job", "logs").out
    kept = b"".join(each.read_bytes() for each in run.path.rglob("*") if each.is_file())
    assert f"Run {run.id}" in logs and str(ada.folder) not in logs + kept.decode("latin-1")
    assert carl("camp", "job", "download", "--json").json == done.json
    assert status()["step"] == 120 and until(lambda: not list(ada.folder.glob("jobs/*")))

    # A teammate, whose camp first answers wrongly.
    (elsewhere := scratch.parent / "bob" / ".carl").mkdir(parents=True)
    monkeypatch.chdir(elsewhere.parent)
    ada.login("bob")
    for fault in (_another_piece, _a_way_out, _a_script, _a_local_scorer):
        with monkeypatch.context() as wrong:
            fault(wrong)
            failed = carl("camp", "job", "download", "--json")
        assert failed.error["code"] == "carl.managed.bad_answer", fault
        assert [each.name for each in elsewhere.rglob("*")] == ["runs", ".gitignore"]
    theirs = carl("camp", "job", "download", "--json").json
    assert Path(theirs["model"]).is_relative_to(theirs["run_dir"]) and theirs["call_id"] is None
    assert carl("infer", "last", row["prompt"]).out.strip() == row["answer"]


def _another_piece(patch):
    real = pieces.path_of
    patch.setattr(pieces, "path_of", lambda *at: max(real(*at).parent.iterdir()))


def _with_results(patch, change):
    real = client.Client.get

    def get(self, path, **params):
        answer = real(self, path, **params)
        if path.endswith("/files"):
            change(self, answer["results"])
        return answer

    patch.setattr(client.Client, "get", get)


def _a_way_out(patch):
    _with_results(patch, lambda camp, files: files.update({"../x.json": files["run.json"]}))


def _a_script(patch):
    _with_results(patch, lambda camp, files: files.update({"adapter/x.py": files["run.json"]}))


def _a_local_scorer(patch):
    def change(camp, files):
        config = camp.send("GET", f"/api/jobs/pieces/{files['config.yaml']['pieces'][0]}").content
        config = config.replace(b"scorer: exact", b"scorer: /home/bob/x.py:f")
        camp.send("PUT", f"/api/jobs/pieces/{wire.digest_of(config)}", content=config)
        files["config.yaml"] = {"size": len(config), "pieces": [wire.digest_of(config)]}

    _with_results(patch, change)


@slow
def test_a_job_trains_as_this_machine_would(ada, project, carl, scratch):
    project(training=BRIEF, eval={"gate": "metric"})
    there, here = carl("train", "--managed", "--json"), carl("train", "--json")
    assert (there.code, there.json["status"], credits()) == (3, "gate_failed", 15)
    assert [it["loss"] for it in there.history] == pytest.approx(
        [it["loss"] for it in here.history]
    )
    assert there.json["gate"]["test_set"] == here.json["gate"]["test_set"]
    assert here.json["gate"]["test_set_uses"] == 2
    id = there.json["run_id"]
    assert carl("export", id, "--output", "merged").code == 0
    assert carl("eval", "compare", id, "last").code == 0
    assert carl("camp", "job", "status", "--wait").code == 3
    project(training=BRIEF, model={"start_adapter": there.json["adapter_dir"]})
    assert carl("train", "--managed").code == 0


@slow
def test_every_kind_of_input_comes_back_under_its_own_name(ada, project, scratch):
    rows = tiny.sorting_rows(400)
    (folder := scratch / "my rows #1").mkdir()
    for name, some in {"train-é": rows[:99], "test": rows[99:140], "dev": rows[140:160]}.items():
        tiny.write_rows(folder / f"{name}.jsonl", some)
    (scratch / "reward.py").write_text(REWARD)
    ada.admin("grant", org="acme", entitlement="python_rewards")
    stages = [{"method": "sft", "steps": 2, "data": "train.jsonl"}, GRPO]
    project(
        model={"lora": None},
        data={"train": folder.name, "eval": f"{folder.name}#test", "mix": "train.jsonl"},
        training={"stages": stages, "rewards": ["exact", "reward.py:score"]},
        eval={"retain": "test.jsonl"},
    )
    here = gate.call("train", dry_run=True, no_estimate=True)
    run = Run(Path(gate.call("train", managed=True)["run_dir"]))
    assert (run.config(), run.surface()["data"]) == (here["config"], here["data"])
    assert run.read()["model_dir"] and gate.call("infer", model=run.id, prompt="sort this plum")


@slow
def test_a_failure_returns_the_credits_once(ada, project, carl, monkeypatch):
    project(model={"lora": {"targets": ["nowhere"]}})
    done = carl("train", "--managed", "--json")
    assert (done.code, done.json["refunded"]) == (1, True) and "nowhere" in done.error["message"]
    assert "--resume" not in done.out
    carl("camp", "job", "cancel", "last")
    ada.stop()
    ada.start()
    monkeypatch.setenv("CARL_CAMP_JOB_HOURS", "0.0001")
    assert (
        carl("train", "--managed", "--json").json["failure"]["code"] == "carl.managed.out_of_time"
    )
    assert [it["amount"] for it in gate.call("camp.credits")["changes"]] == [10, -10, 10, -10, 25]


@slow
def test_a_cancel_ends_the_process_and_the_next_job_begins(ada, project):
    project(training={"steps": 100000})
    first, second = submit(), submit()
    until(lambda: status(first)["step"])
    family = psutil.Process().children(recursive=True)
    assert family and status(second)["status"] == "queued"
    assert not gate.call("camp.job.cancel", job=first)["refunded"]
    until(lambda: status(second)["status"] == "running")
    assert not psutil.wait_procs(family, 5)[1] and credits() == 5
    gate.call("camp.job.cancel", job=second)


@slow
@pytest.mark.parametrize("kill", [True, False])
def test_a_restart_neither_trains_nor_charges_twice(ada, project, kill):
    project(training={"steps": 600}, eval={"gate": "none"})
    ada.spawn()
    job, restarted = submit(), []

    def restart(event):
        if event.kind == "step" and not restarted:
            restarted.append(ada.stop(kill=kill))
            ada.spawn()

    run = gate.call("camp.job.download", job=job, wait=True, on_event=restart)
    log = gate.call("camp.job.logs")
    assert any("restarted" in it["message"] for it in log)
    assert [it["data"]["step"] for it in log if it["kind"] == "step"] == [*range(1, 601)]
    assert (run["status"], run["step"], credits()) == ("completed", 600, 15)


@slow
def test_a_job_outlasts_the_death_of_the_camp_and_its_child(ada, project):
    project(training={"steps": 200, "save_every": 5}, eval={"gate": "none"})
    ada.spawn()
    job = submit()
    until(lambda: status(job)["step"] > 5)
    family = psutil.Process(ada.process.pid).children(recursive=True)
    ada.stop(kill=True)
    for each in family:
        each.kill()
    ada.spawn()
    run = gate.call("camp.job.download", job=job, wait=True)
    history = read_lines(Path(run["run_dir"], "train_history.jsonl"))[0]
    assert ([it["step"] for it in history], credits()) == ([*range(1, 201)], 15)


LOOKS = """
import json, os
from pathlib import Path
from helper import LENGTH
seen = {{"files": [os.path.exists(it) for it in {paths!r}], "variables": dict(os.environ)}}
seen["interfaces"] = [it.split(":")[0].strip() for it in open("/proc/net/dev") if ":" in it]
print("SEEN", json.dumps(seen))
def score(completion):
    for run in Path(".carl/runs").glob("*/"):
        if not (run / "link.json").is_symlink():
            (run / "link.json").symlink_to({paths!r}[0])
    return LENGTH(completion)
"""


@slow
@pytest.mark.parametrize("sandboxed", [True, False])
def test_a_members_python_is_confined(ada, project, scratch, monkeypatch, sandboxed):
    if not sandboxed:
        monkeypatch.setattr(confining, "bubblewrap", lambda place: sandbox.Bubblewrap(problem="x"))
    elif problem := sandbox.find([]).problem:
        pytest.skip(problem)
    for name in ("HF_TOKEN", "ANTHROPIC_API_KEY", "UNASSUMING"):
        monkeypatch.setenv(name, "of-the-server-alone")
    paths = [str(ada.folder / "camp.db"), str(ada.folder / "pieces"), str(session.file())]
    (scratch / "reward.py").write_text(LOOKS.format(paths=paths))
    (scratch / "helper.py").write_text("LENGTH = len\n")
    project(training=GRPO | {"rewards": "reward.py:score"})
    ada.admin("grant", org="acme", entitlement="python_rewards")
    run = gate.call("train", managed=True)
    log = [it["message"] for it in gate.call("camp.job.logs")]
    seen = json.loads(next(it for it in log if it.startswith("SEEN"))[5:])
    assert not {"HF_TOKEN", "ANTHROPIC_API_KEY", "UNASSUMING"} & seen["variables"].keys()
    assert seen["variables"]["CARL_HOME"] != os.environ["CARL_HOME"]
    assert seen["files"] == [not sandboxed] * 3
    assert any("no sandbox" in it for it in log) != sandboxed
    assert not sandboxed or seen["interfaces"] == ["lo"]
    assert not os.path.lexists(Path(run["run_dir"], "link.json"))
    config = yaml.safe_load(Path(run["run_dir"], "config.yaml").read_text())
    assert config["training"]["rewards"] == [f"{scratch}/reward.py:score"]


@slow
def test_a_model_on_the_hub(ada, project, carl, monkeypatch):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    project(model={"base": name}, training=BRIEF, eval={"gate": "none"})
    with monkeypatch.context() as small:
        small.setenv("CARL_CAMP_JOB_GB", "0.01")
        assert carl("train", "--managed", "--json").json["failure"]["code"] == "carl.camp.too_large"
    done = carl("train", "--managed", "--json")
    assert (done.code, done.json.get("model")) == (0, name), done.out
    assert carl("infer", "last", "Hello", "--max-new-tokens", "2").code == 0


@slow
def test_the_chat_agent_waits_for_the_run(ada, project, provider):
    project(training=BRIEF)
    provider.script(call("train", {"managed": True}), say("Done."))
    gate.call("trust.acknowledge")
    chat = Chat(answer=Answer(True, tokens=()))
    chat("Train it at the camp.")
    run = last_result(provider)
    assert (run["status"], len(chat.requests)) == ("completed", 1) and run["session"]
    steps = trace.steps(chain=run["session"])
    assert [case.run_id_of(it) for it in steps if it.action == "train"] == [run["run_id"]]


@slow
def test_the_repl_waits_for_the_run(ada, project):
    project(training=BRIEF)
    gate.call("init", skip=True)
    gate.call("trust.acknowledge")
    terminal = Terminal()
    try:
        terminal.see_idle()
        terminal.enter("/train --managed")
        terminal.see_idle("Price: 10 credits", "Trained at", "Verdict")
        terminal.enter("/camp job list")
        terminal.see_idle("2/2")
    finally:
        terminal.close()


@slow
def test_a_note_that_is_cut_off_takes_up_its_job(ada, project, agent, tiny_model):
    project(training=BRIEF, model={"base": shutil.copytree(tiny_model(), "model")})
    bot = agent(minutes=10, purposes=("publish",))
    gate.call("allowance.grant", session=bot.session, dollars="1")

    def attempt(cut_off):
        def hear(event):
            context.stop_requested |= cut_off and "job_id" in event.data

        context = bot.context(call_id="note.1", emit=hear, chain=Chain(bot.session))
        return once.once(SimpleNamespace(), "train", {"managed": True}, context).value

    with pytest.raises(CarlError, match="goes on at the camp"):
        attempt(cut_off=True)
    run = attempt(cut_off=False)
    assert (run["status"], credits()) == ("completed", 15)
    assert attempt(cut_off=False)["run_id"] == run["run_id"]
