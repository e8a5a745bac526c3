"""The atropos backend, with atroposlib's real API server and a real environment."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers

from carl.engine.chat import Chat
from carl.runtime.runs import Run
from carl.train.backends.atropos import batches
from carl.train.backends.atropos.serving import Door
from carl_core.errors import CarlError, Interrupted
from carl_core.retry import Backoff
from tests import tiny
from tests.atropos_server import Server, meanwhile
from tests.waiting import until

slow = pytest.mark.slow
MANUAL = Path(__file__).parent.parent / "docs" / "backends" / "atropos.md"
NO_GATE = {"data": {"eval": None}, "eval": {"gate": "none"}}


def ids(text):
    return [tiny.VOCABULARY[word] for word in text.split()]


PROMPT = ids("<s> <user> sort this <end> <assistant>")


@pytest.fixture
def down():
    """A server that isn't running."""
    yield (server := Server())
    server.close()


@pytest.fixture
def server(down):
    down.start()
    return down


@pytest.fixture
def configure(project, down):
    def write(options=None, eval=None, data=None, model=None, **training):
        own = {"server": down.url, "port": down.model_port, "wait": 60} | (options or {})
        usual = {"method": "grpo", "steps": 2, "batch_size": 1, "group_size": 4}
        usual |= {"max_new_tokens": 2, "backend": "atropos", "backend_options": own}
        training = {key: it for key, it in (usual | training).items() if it is not None}
        data = {"eval": "test.jsonl"} | (data or {})
        return project(training=training, eval=eval or {}, data=data, model=model or {})

    return write


def runs(folder):
    return [Run(file.parent) for file in folder.glob(".carl/runs/*/run.json")]


def feed(server, steps):
    for _ in range(steps):
        server.send(server.draw(PROMPT))


def reached(folder, step):
    return until(lambda: [run for run in runs(folder) if run.read().get("step", 0) >= step])[0]


@pytest.mark.parametrize(
    ("blocks", "named"),
    [
        ({"method": "sft"}, "no GRPO stage"),
        ({"method": None, "stages": [{"method": "grpo"}] * 2}, "several GRPO stages"),
        ({"steps": None, "epochs": 1}, "training.steps"),
        ({"rewards": ["exact"]}, "training.rewards"),
        ({"coherence": "static"}, "training.coherence"),
        ({"processes": 2}, "training.processes"),
        ({"options": {"server": "127.0.0.1:8000"}}, "http(s) address"),
    ],
)
def test_what_atropos_cannot_do_is_refused(carl, configure, blocks, named):
    folder = configure(**blocks)
    refused = carl("train", "--dry-run", "--json")
    assert refused.code == 2
    assert named in f"{refused.error['message']} {refused.error['hint']}"
    assert not runs(folder)


def test_a_dry_run_needs_no_server_and_a_run_does(carl, configure, down):
    folder = configure(batch_size=3)
    shown = carl("train", "--dry-run", "--json")
    translated = shown.json["translated"]
    assert translated["register"] == {"batch_size": 12, "max_token_len": 512, "num_steps": 2}
    flags = translated["environment_flags"]
    assert f"--openai.base_url=http://127.0.0.1:{down.model_port}/v1" in flags.split()
    assert "carl.atropos.own_rows" in shown.warning_codes

    refused = carl("train", "--json").error
    assert refused["code"] == "carl.atropos.unreachable" and "run-api" in refused["hint"]
    with socket.create_server(("127.0.0.1", down.model_port)):
        assert carl("train", "--json").error["code"] == "carl.atropos.port_taken"
    (stranger := Door(int(down.url.rpartition(":")[2]))).open()
    with closing(stranger):
        assert carl("train", "--json").error["code"] == "carl.atropos.bad_answer"
    assert not runs(folder)


@pytest.fixture(scope="module")
def read(tiny_model):
    return partial(batches.read, chat=Chat(tiny_model()), vocabulary=36, scale=False)


def group(**changes):
    sent = {"tokens": [[1, 6, 7, 3], [1, 6, 8, 9]], "scores": [1.0, 0.0], "env_id": 5}
    return sent | {"masks": [[-100, -100, 7, 3], [-100, -100, 8, -100]]} | changes


def test_a_group_is_read_as_atropos_means_it(read):
    logprobs = [[1.0, 1.0, -0.5, -0.25], [-2.0]]
    (found,) = read([group(inference_logprobs=logprobs, advantages=[], images=[])])
    first, second = found.trajectories
    assert (first.prompt, first.example.targets, first.advantages) == ((1, 6), [2, 3], [0.5, 0.5])
    assert (second.example.tokens, second.advantages) == ((1, 6, 8), [-0.5])
    assert [it.completion.sampler_logprobs for it in (first, second)] == [[-0.5, -0.25], [-2.0]]
    assert [it.completion.stopped for it in (first, second)] == [True, False]

    own = {"advantages": [[0.0, 0.0, 2.0, 3.0], [4.0]]}
    (found,) = read([group(**own, overrides=[{}, {"set_advantage_to_zero": True}])])
    assert [it.advantages for it in found.trajectories] == [[2.0, 3.0], [0.0]]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"scores": [1.0]}, "1 scores for 2 sequences"),
        ({"scores": [1.0, None]}, "scores.1"),
        ({"masks": [[-100] * 4] * 2}, "every token is masked"),
        ({"masks": [[0, 0, 1, 1]] * 2}, "neither -100 nor its token"),
        ({"masks": [[-100, 7]] * 2}, "2 entries for 4 tokens"),
        ({"tokens": [[1, 6, 7, 3], [1, 6, 8, 50_000]]}, "token 50000"),
        ({"inference_logprobs": [[1.0] * 4] * 2}, "above 0"),
        ({"inference_logprobs": [[-1.0] * 3] * 2}, "3 inference_logprobs for 4 tokens"),
        ({"messages": [[{"role": "user", "content": "What is two and two?"}]] * 2}, "unlike"),
        ({"images": ["abc"]}, "images"),
    ],
)
def test_a_malformed_group_is_named(read, changes, named):
    with pytest.raises(CarlError) as refused:
        read([group(), group(**changes)])
    assert refused.value.code == "carl.atropos.bad_batch"
    assert refused.value.message.startswith("Group 2 of the batch, from environment 5,")
    assert named in refused.value.message


@slow
def test_nothing_is_sampled_for_an_environment_that_has_hung_up(down):
    (door := Door(down.model_port)).open()
    try:
        with socket.create_connection(("127.0.0.1", down.model_port)) as caller:
            caller.sendall(b"POST /generate HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}")
            door.waiting.put(request := door.waiting.get(timeout=60))
        until(request.reply.cancelled)
        assert door.take(0) is None
    finally:
        door.close()


@slow
def test_it_learns_from_the_manuals_environment_through_a_stop(carl, configure, server):
    training = {"steps": 60, "batch_size": 8, "group_size": 8, "learning_rate": 5e-3}
    folder = configure(**training, max_new_tokens=1, eval={"gate": "metric", "max_new_tokens": 1})
    (folder / "answers.py").write_text(
        re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.S)[1]
    )
    flags = carl("train", "--dry-run", "--json").json["translated"]["environment_flags"]
    offline = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"}
    with (folder.parent / "environment.log").open("wb") as log:
        command = [sys.executable, "answers.py", "serve", *shlex.split(flags)]
        environment = subprocess.Popen(command, env=os.environ | offline, stdout=log, stderr=log)
    try:
        with meanwhile(lambda: reached(folder, 2).request_stop()):
            stopped = carl("train", "--json")
        assert stopped.code == 130, stopped.out
        done = carl("train", "--resume", "last", "--json")
    finally:
        environment.kill()
        environment.wait()
    assert done.code == 0, done.out
    gate, history = done.json["gate"], done.history
    assert gate["passed"] and gate["baseline"] < 0.1 and gate["candidate"] > 0.25
    assert [line["step"] for line in history] == [*range(1, 61)]
    assert "carl.atropos.other_format" not in done.warning_codes
    assert 0 < gate["after"]["phi"] < 1 and history[-1]["phi"] is None
    run = done.json["run_id"]
    for words in (("run", "status"), ("run", "logs"), ("run", "report"), ("observe",)):
        assert (shown := carl(*words, run)).code == 0, (words, shown.err)


@slow
def test_an_old_batch_of_several_turns_gives_the_clipped_gradient(
    carl, configure, project, server, tiny_model
):
    project(training={"steps": 2, "learning_rate": 1e-2}, eval={"gate": "none"})
    start = carl("train", "--json").json["adapter_dir"]
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_model())
    model = peft.PeftModel.from_pretrained(base, start, is_trainable=True).eval()
    sent = {"tokens": [], "masks": [], "inference_logprobs": [], "scores": [1.0, 0.0, 0.25, 0.0]}
    trained, drift = torch.tensor([6, 7, 12, 13]), torch.tensor([0.5, -0.5, 0.1, -0.1])
    loss = gap = clipped = 0
    for word, score in zip(("fruit", "cat", "red", "old"), sent["scores"], strict=True):
        turns = f"{word} <end> <user> one <end> <assistant> {word} <end>"
        tokens = torch.tensor(PROMPT + ids(turns))
        now = model(tokens[None]).logits[0].div(0.7).log_softmax(-1)[trained - 1, tokens[trained]]
        then, gain = (now.detach() - drift).clamp(max=0), score - 1.25 / 4
        ratio = (now - then).exp()
        free, held = ratio * gain, ratio.clamp(0.8, 1.2) * gain
        loss -= torch.minimum(free, held).sum() / 16
        gap += (now - then).abs().sum().item() / 16
        clipped += (held < free).sum().item() / 16
        sent["tokens"].append(tokens.tolist())
        sent["masks"].append(
            [it if at in trained else -100 for at, it in enumerate(tokens.tolist())]
        )
        sent["inference_logprobs"].append(torch.ones(14).index_put([trained], then).tolist())
    loss.backward()
    norm = torch.cat([it.grad.flatten() for it in model.parameters() if it.requires_grad]).norm()

    configure(steps=1, temperature=0.7, model={"start_adapter": start}, **NO_GATE)
    with meanwhile(lambda: server.send(sent)):
        (line,) = carl("train", "--json").history
    wanted = {"loss": loss.item(), "grad_norm": norm.item(), "sampler_gap": gap, "clipped": clipped}
    assert {key: line[key] for key in wanted} == pytest.approx(wanted, rel=1e-3)
    assert line["reward"] == 1.25 / 4 and 0 < clipped < 1


@slow
def test_the_model_is_served_as_environments_ask_for_it(carl, configure, server):
    stages = [{"method": "sft", "steps": 25, "batch_size": 8, "learning_rate": 5e-3}]
    stages += [{"method": "grpo", "steps": 1, "kl": 0.1, "max_new_tokens": 4}]
    folder = configure(method=None, steps=None, stages=stages, eval={"max_new_tokens": 2})
    held_out = json.loads((folder / "test.jsonl").read_text().splitlines()[0])

    def ask():
        messages = [{"role": "user", "content": "sort this old six plum"}]
        chat = partial(server.ask_model, "/v1/chat/completions")
        said = chat(json={"messages": messages, "temperature": 0, "n": 2, "top_p": 0.5}).json()
        assert [it["message"]["content"] for it in said["choices"]] == ["fruit", "fruit"]
        assert said["usage"] == {"prompt_tokens": 9, "completion_tokens": 4, "total_tokens": 13}
        text = {"prompt": "<user> sort this old six plum <end> <assistant>", "temperature": 0}
        (cut,) = server.ask_model("/v1/completions", json=text | {"stop": "uit"}).json()["choices"]
        assert (cut["text"], cut["finish_reason"]) == ("fr", "stop")
        longest = {"prompt": {"prompt_token_ids": [7] * 511}}
        assert len(server.ask_model("/generate", json=longest).json()["logprobs"][0]) == 1
        for body in (
            {},
            [],
            {"messages": messages, "stream": True},
            {"messages": messages, "n": 0},
        ):
            assert chat(json=body).status_code == 400, body
        unknown = {"prompt": {"prompt_token_ids": [999]}}
        assert "no token 999" in server.ask_model("/generate", json=unknown).text
        assert chat(content=b"{").status_code == 400
        assert chat(json={}, headers={"Origin": "http://127.0.0.1"}).status_code == 403
        server.send(server.draw(ids(f"<s> <user> {held_out['prompt']} <end> <assistant>")))

    with meanwhile(ask):
        done = carl("train", "--json")
    assert done.code == 0, done.out
    assert done.history[-1]["sampler_gap"] < 1e-4 and abs(done.history[-1]["kl"]) < 1e-6
    warned = {"carl.eval.seen", "carl.atropos.sampling", "carl.atropos.bad_request"}
    assert warned <= {*done.warning_codes}


@slow
def test_a_run_outlives_its_server(carl, configure, server, monkeypatch):
    folder = configure(steps=4, **NO_GATE)

    def die():
        feed(server, 1)
        reached(folder, 1)
        server.kill()

    with monkeypatch.context() as patched, meanwhile(die):
        patched.setattr("carl.train.backends.atropos.method.PATIENCE", Backoff(2, 0.1))
        failed = carl("train", "--json").error
    assert failed["code"] == "carl.atropos.unreachable" and "--resume" in failed["hint"]
    assert carl("train", "--resume", "last", "--json").error["code"] == failed["code"]

    def restart():
        feed(server, 1)
        reached(folder, 2)
        server.kill()
        server.start()
        feed(server, 2)

    server.start()
    monkeypatch.setattr("carl.train.backends.atropos.method.PATIENCE", Backoff(200, 0.3, 0.3))
    with meanwhile(restart):
        done = carl("train", "--resume", "last", "--json")
    assert "Resuming after step 1" in done.err and "carl.atropos.restarted" in done.warning_codes
    assert [line["step"] for line in done.history] == [1, 2, 3, 4]
    assert server.get("status")["current_step"] == 4


@slow
def test_the_gate_needs_no_server(carl, configure, server, monkeypatch):
    def interrupt(verdict):
        raise Interrupted

    configure(steps=1, eval={"max_new_tokens": 1})
    with monkeypatch.context() as patched, meanwhile(lambda: feed(server, 1)):
        patched.setattr("carl.train.verdict.Verdict.judge", interrupt)
        assert carl("train", "--json").code == 130
    server.kill()
    done = carl("train", "--resume", "last", "--json")
    assert done.json["gate"]["candidate"] is not None and len(done.history) == 1


@slow
def test_a_starved_run_says_why_and_can_go_on(carl, configure, server):
    configure(options={"wait": 2}, steps=1, **NO_GATE)
    silent = carl("train", "--json").error
    assert silent["code"] == "carl.atropos.no_batch" and "Start an environment" in silent["hint"]
    server.send(group())
    again = ("train", "--resume", "last", "--json")
    assert "don't make up exactly 4 sequences" in carl(*again).error["hint"]
    server.send(group())
    assert carl(*again).error["code"] == "carl.atropos.no_logprobs"
    server.send(*[group(inference_logprobs=[[-30.0] * 4] * 2)] * 2)
    assert carl(*again).error["code"] == "carl.atropos.other_model"
    server.send(group(), group(scores=[1.0]))
    assert carl(*again).error["code"] == "carl.atropos.bad_batch"

    with meanwhile(lambda: feed(server, 1)):
        done = carl(*again, "--set", "training.backend_options.wait=60")
    assert done.code == 0, done.out
    assert done.history[0]["sampler_gap"] < 1e-4, "the refused batches left the weights alone"


@slow
def test_a_server_has_one_trainer(carl, configure, server, monkeypatch):
    other = {"wandb_group": "theirs", "wandb_project": "p", "batch_size": 4, "max_token_len": 512}
    other |= {"checkpoint_dir": "", "save_checkpoint_interval": 1}
    other |= {"starting_step": 0, "num_steps": 1}
    server.http.post("register", json=other)
    server.send(group())
    folder = configure(**NO_GATE)
    refused = carl("train", "--json").error
    assert refused["code"] == "carl.atropos.taken" and "theirs" in refused["message"]
    assert not runs(folder) and server.get("status")["queue_size"] == 1

    def while_it_waits(door, seconds):
        if runs(folder)[0].read().get("step"):
            server.http.get("reset_data")
            server.http.post("register", json=other)
        server.send(group(), group())

    configure(options={"reset": True, "uncorrected": True}, **NO_GATE)
    monkeypatch.setattr(Door, "take", while_it_waits)
    failed = carl("train", "--json")
    assert server.get("status")["queue_size"] == 2, "it left the other trainer's groups"
    assert "taken over" in failed.error["message"]
    assert "carl.atropos.uncorrected" in failed.warning_codes
    assert failed.history[0]["sampler_gap"] is None and failed.history[0]["grad_norm"] > 0
