"""Real models from the Hub."""

import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from carl.engine import losses
from carl.engine.chat import Chat
from carl.engine.policy import Policy
from carl.engine.types import Lora, ModelSpec, Sampling
from carl.train.operations import DEMO
from tests.conftest import COMMAND
from tests.test_engine import DEVICE

ROOT = Path(__file__).parents[2]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def tickets(name):
    return list(csv.DictReader((DEMO / name).read_text().splitlines()))


SHORTER = ["--set", "training.stages.0.epochs=1", "--set", "training.stages.1.steps=2"]


@pytest.mark.parametrize(
    ("flags", "times_guessing"),
    [
        pytest.param(SHORTER, 1, id="shorter"),
        pytest.param([], 2, id="whole", marks=pytest.mark.slow),
    ],
)
def test_the_demo_teaches_a_real_model(flags, times_guessing):
    done = subprocess.run([COMMAND, "demo", *flags, "--json"], capture_output=True, text=True)
    result = json.loads(done.stdout)
    assert (done.returncode, result["warnings"], result["gate"]["passed"]) == (0, [], True)
    assert result["gate"]["n"] == 100
    assert result["gate"]["low"] > times_guessing * result["gate"]["commonest_answer_share"]
    surface = json.loads((Path(result["run_dir"]) / "training_surface_record.json").read_text())
    assert re.fullmatch("[0-9a-f]{40}", surface["engine"]["model_commit"])
    shown = subprocess.check_output([COMMAND, "run", "show", "last"], text=True)
    assert re.search(r"Held-out accuracy.* [\d.]+% +[\d.]+%", shown)
    assert "95% interval" in shown


def test_the_demos_held_out_rows_share_no_four_words_in_a_row_with_its_training_rows():
    def phrases(name):
        words = [re.findall(r"\w+", ticket["message"].lower()) for ticket in tickets(name)]
        return {tuple(each[at : at + 4]) for each in words for at in range(len(each) - 3)}

    assert phrases("tickets.csv") & phrases("held-out.csv") == set()


@pytest.mark.parametrize(
    "model",
    [
        SMOL,
        pytest.param("ibm-granite/granite-4.0-350m", marks=pytest.mark.slow),
        pytest.param("distilbert/distilgpt2", marks=pytest.mark.slow),
    ],
)
def test_the_tree_equals_the_plain_path_on_a_real_model(model):
    chat = Chat(model)
    conversations = [
        [{"role": "user", "content": t["message"]}, {"role": "assistant", "content": t["queue"]}]
        for t in tickets("tickets.csv")[:5]
    ]
    examples = [chat.turn(conversation) for conversation in conversations]
    assert [chat.text(e.tokens[e.targets[0] :]).strip() for e in examples] == [
        conversation[1]["content"] for conversation in conversations
    ]
    found = []
    for plain in (False, True):
        spec = ModelSpec(model, lora=Lora(), dtype="float32", device=DEVICE)
        policy = Policy(spec, chat.stop_ids, chat.context, plain=plain)
        assert bool(policy.plain_reason) == plain
        loss = losses.sft(policy, examples)["loss"]
        gradient = torch.cat([weight.grad.flatten() for weight in policy.trainable.values()])
        said = policy.sample([chat.prompt(each[:1]) for each in conversations], Sampling(4))
        found.append((loss, gradient, [completion.tokens for completion in said]))
    (loss, gradient, said), (plain_loss, plain_gradient, plain_said) = found
    assert loss == pytest.approx(plain_loss, rel=1e-4)
    assert (gradient - plain_gradient).norm() < 1e-3 * plain_gradient.norm()
    assert said == plain_said


def build_wheel(source, folder):
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", folder, source]
    subprocess.run(command, check=True, capture_output=True)
    return next(folder.glob("*.whl"))


def test_the_core_builds_alone_and_runs_with_no_other_package(tmp_path):
    wheel = build_wheel(ROOT / "packages" / "carl-core", tmp_path / "dist")
    assert wheel.name.startswith("carl_workbench_core-")
    code = f"import sys; sys.path.append({str(wheel)!r}); import carl_core.comparison"
    subprocess.run([sys.executable, "-I", "-S", "-c", code], check=True)


@pytest.mark.slow
def test_the_demo_runs_from_an_installed_wheel(tmp_path):
    wheel = build_wheel(ROOT, tmp_path / "dist")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    pip, carl = (tmp_path / "venv" / "bin" / name for name in ("pip", "carl"))
    install = [pip, "install", "--quiet", "--constraint", ROOT / "constraints.txt"]

    def demo():
        return json.loads(subprocess.run([carl, "demo", "--json"], capture_output=True).stdout)

    subprocess.run([*install, wheel], check=True)
    error = demo()["error"]
    assert (error["code"], "torch" in error["message"]) == ("carl.extra.missing", True)
    subprocess.run([*install, f"{wheel}[train]"], check=True)
    assert demo()["gate"]["passed"]
