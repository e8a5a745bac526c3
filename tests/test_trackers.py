"""training.log_to. The slow tests read the values back with each real library."""

import gzip
import json
import os
import shutil
import struct
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from carl.runtime import extras
from carl.runtime.operation import Context
from carl.runtime.runs import Run
from carl.train.config import load_config
from carl.train.needs import plan_uses
from carl.train.trackers import places
from carl_core.errors import InputError
from carl_core.files import locked

ALL = ["trackio", "tensorboard", "wandb"]
KEY = "0123456789abcdef" * 2 + "01234567"
REWARD = """
import os, signal
def reward(completions, trainer_state, **given):
    if os.environ.get("KILL") and trainer_state.global_step == 5:
        os.kill(os.getpid(), signal.SIGKILL)
    return [len(str(each)) % 3 for each in completions]
"""
GRPO = {"method": "grpo", "steps": 8, "batch_size": 2, "group_size": 2, "max_new_tokens": 3}
GRPO |= {"rewards": ["reward.py:reward"], "save_every": 3, "eval_every": 4}


@pytest.fixture(autouse=True)
def confined(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "TRACKIO_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TRACKIO_DIR", str(tmp_path / "trackio"))
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path / "wandb"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


def test_a_missing_extra_is_said_before_the_model_is_looked_for(carl, project, monkeypatch):
    monkeypatch.setitem(extras.EXTRAS, "wandb", ("no_such_module",))
    project(model={"base": "./absent"}, training={"log_to": "wandb"})
    error = carl("train", "--json").error
    assert error["code"] == "carl.extra.missing" and "[wandb]" in error["hint"]


def test_the_gate_hears_of_the_host_that_the_tracker_gets(project, scratch, monkeypatch):
    project(training={"log_to": ALL})
    config, context = load_config(scratch / "carl.yaml", [], scratch), Context(scratch)

    def hosts():
        return [(it.host, it.private) for it in plan_uses(config, context) if it.host]

    def environment(name):
        return places.environment(name, Run(scratch), context)

    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("TRACKIO_SPACE_ID", "someone/space")
    monkeypatch.setenv("HF_TOKEN", "hf_" + "a" * 34)
    assert hosts() == [] and "WANDB_API_KEY" not in environment("wandb")
    assert not {"TRACKIO_SPACE_ID", "HF_TOKEN", "WANDB_API_KEY"} & {*environment("trackio")}
    monkeypatch.delenv("WANDB_MODE")
    assert hosts() == [("api.wandb.ai", False)]
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    assert hosts() == [("127.0.0.1", True)]
    assert environment("wandb")["WANDB_BASE_URL"] == "http://127.0.0.1:9"

    (scratch / "wandb").mkdir()
    (scratch / "wandb/settings").write_text("[default]\nmode = offline\nbase_url = http://a.test")
    assert hosts() == []
    monkeypatch.delenv("WANDB_BASE_URL")
    with pytest.raises(InputError, match="names another W&B server"):
        hosts()


def test_a_tracker_that_fails_warns_once_and_training_ends_well(
    carl, project, tmp_path, monkeypatch
):
    (library := tmp_path / "library").mkdir()
    (library / "trackio.py").write_text(
        "class Run:\n"
        "    def log(self, values, step):\n"
        "        if step > 1: raise OSError('the disk is full')\n"
        "def init(*given, **named): return Run()\n"
    )
    monkeypatch.setitem(extras.EXTRAS, "trackio", ())
    monkeypatch.setenv("PYTHONPATH", str(library))
    project(training={"steps": 4, "log_to": ["trackio"]}, eval={"gate": "none"})
    run = carl("train", "--json")
    assert (run.code, run.json["status"], len(run.history)) == (0, "completed", 4)
    assert run.warning_codes.count("carl.tracker.trackio_failed") == 1
    assert run.err.count("the disk is full") == 1


def killed_and_resumed(carl, project, scratch, log_to):
    (scratch / "reward.py").write_text(REWARD)
    project(training=GRPO | {"log_to": log_to}, preprocessing={"system_prompt": "think big"})
    command = [sys.executable, "-m", "carl", "train"]
    killed = subprocess.run(command, env=os.environ | {"KILL": "1"}, capture_output=True)
    assert killed.returncode == -9, killed.stderr
    # Whoever holds a tracker's folder is still copying the five steps.
    for name in log_to:
        (folder := next(scratch.glob(".carl/runs/*/")) / name).mkdir(exist_ok=True)
        with locked(folder):
            pass
    run = carl("train", "--resume", "last", "--json")
    assert run.json["status"] in ("completed", "gate_failed"), run.out
    assert not [code for code in run.warning_codes if "tracker" in code], run.json["warnings"]
    assert [line["step"] for line in run.history] == [*range(1, 9)]
    return run


def offline_history(folder):
    """W&B's transaction log is a LevelDB log of its own protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    [file] = folder.glob("wandb/offline-run-*/*.wandb")
    data, at, whole = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) in range(1, 7):
            at += left
        _, size, kind = struct.unpack_from("<IHB", data, at)
        whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            record, whole = Record.FromString(whole), b""
            if items := record.history.item:
                yield {it.key or it.nested_key[0]: json.loads(it.value_json) for it in items}


@pytest.mark.slow
def test_each_library_reads_back_every_step_once_after_a_kill(carl, project, scratch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = killed_and_resumed(carl, project, scratch, ALL)
    folder, steps = Path(run.json["run_dir"]), [*range(1, 9)]
    phis = pytest.approx([line["phi"] for line in run.history])

    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [each.step for each in events.Scalars("train/phi")] == steps
    assert [each.value for each in events.Scalars("train/phi")] == phis
    assert [each.step for each in events.Scalars("eval/score")] == [0, 4, 8]
    assert events.Scalars("held_out/gain")[0].value == pytest.approx(run.json["gate"]["gain"])

    code = "import json, sys, trackio\n"
    code += "print(json.dumps(trackio.SQLiteStorage.get_logs('train', sys.argv[1])))"
    quiet = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    read = subprocess.check_output([sys.executable, "-c", code, run.json["run_id"]], env=quiet)
    logs = [each for each in json.loads(read) if "train/phi" in each]
    assert [each["step"] for each in logs] == steps
    assert [each["train/phi"] for each in logs] == phis
    curves = carl("observe", "trackio:train", "--json").json["stages"][0]["curves"]
    assert curves["phi"]["values"] == pytest.approx([it["phi"] for it in run.history], rel=1e-5)

    logs = [each for each in offline_history(folder) if "train/phi" in each]
    assert [each["_step"] for each in logs] == steps
    assert [each["train/phi"] for each in logs] == phis


@pytest.mark.slow
def test_an_agents_trackio_store_stays_in_its_run(project, agent, tmp_path, tiny_model, scratch):
    shutil.copytree(tiny_model(), scratch / "model")
    project(model={"base": "./model"}, training={"steps": 3, "log_to": "trackio"})
    bot = agent(minutes=5)
    store = Path(bot.call("train")["run_dir"]) / "trackio"
    assert bot.call("observe", source=store)["step"] == 3
    assert not (tmp_path / "trackio").exists()


class WandbStandIn(BaseHTTPRequestHandler):
    """As much of W&B's server as a run that logs numbers needs."""

    def log_message(self, *given):
        pass

    def do_PUT(self):
        self.server.received.append(self.rfile.read(int(self.headers["content-length"] or 0)))
        self.answer({})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"] or 0))
        body = gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body
        self.server.received.append(body)
        asked, rows = json.loads(body), self.server.rows
        if "file_stream" in self.path:
            if history := asked.get("files", {}).get("wandb-history.jsonl"):
                rows[history["offset"] :] = history["content"]
            return self.answer({})
        owner = {"id": "1", "name": "train", "entity": {"id": "1", "name": "us"}}
        bucket = {"id": "1", "name": asked["variables"].get("name"), "project": owner}
        bucket |= {"config": "{}", "summaryMetrics": "{}", "historyLineCount": len(rows)}
        bucket |= {"historyTail": json.dumps(rows[-1:]), "eventsTail": "[]"}
        bucket |= {"wandbConfig": '{"t": 1}', "eventsLineCount": 0, "logLineCount": 0}
        data = {
            "viewer": {"id": "1", "entity": "us", "username": "us", "flags": "{}"},
            "serverInfo": {"features": []},
            "upsertBucket": {"bucket": bucket, "inserted": not rows},
            "model": owner | {"bucket": bucket if rows else None},
            "createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []},
        }
        return self.answer({"data": data})

    def answer(self, value):
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body := json.dumps(value).encode())))
        self.end_headers()
        self.wfile.write(body)


@pytest.mark.slow
def test_a_wandb_server_gets_each_step_once_and_no_text(carl, project, scratch, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), WandbStandIn) as server:
        server.rows, server.received = [], []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        monkeypatch.setenv("WANDB_MODE", "online")
        run = killed_and_resumed(carl, project, scratch, ["wandb"])
        monkeypatch.delenv("WANDB_API_KEY")
        monkeypatch.setenv("NETRC", str(scratch / "no-netrc"))
        keyless = carl("train", "--set", "training.steps=1", "--json")
        server.shutdown()
    [said] = [it for it in keyless.json["warnings"] if it["code"] == "carl.tracker.wandb_failed"]
    assert "login" in said["message"] and len(keyless.history) == 1
    logs = [each for each in map(json.loads, server.rows) if "train/phi" in each]
    assert [each["_step"] for each in logs] == [*range(1, 9)]
    assert [each["train/phi"] for each in logs] == pytest.approx([it["phi"] for it in run.history])
    sent = b"".join(server.received).decode(errors="replace")
    assert [it for it in ("think big", "sort this", str(scratch.parent)) if it in sent] == []
    stored = (file for file in Path(run.json["run_dir"]).rglob("*") if file.is_file())
    assert [file for file in stored if KEY.encode() in file.read_bytes()] == []
