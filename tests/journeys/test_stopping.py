"""The installed command in processes of its own: Ctrl-C, a kill, a stop, a closed terminal."""

import fcntl
import json
import os
import pty
import signal
import subprocess
import termios
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conftest import COMMAND
from tests.test_train import GRPO, reward, same_weights

# While the file `hold` exists, step 7 waits, so that a test knows just where its signal lands.
PAUSING_REWARD = """
import os, time
def f(completions, trainer_state):
    print("the reward is talking")
    os.system("echo so is its child")
    while trainer_state.global_step == 6 and os.path.exists("hold"):
        open("waiting", "w").close()
        time.sleep(0.02)
    return [len(set(c.split())) for c in completions]
"""


@pytest.fixture
def unbroken(carl, project, scratch):
    stages = [{"method": "sft", "steps": 3}, GRPO | {"steps": 7, "kl": 0.1}]
    training = {"stages": stages, "save_every": 4, **reward(scratch, PAUSING_REWARD)}
    project(model={"lora": {"dropout": 0.1}}, training=training)
    finished = carl("train", "--json")
    (scratch / "hold").touch()
    yield finished
    (scratch / "hold").unlink(missing_ok=True)


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def status(carl):
    return carl("run", "show", "last", "--json").json["status"]


def assert_resumes_to(unbroken, carl, first_step):
    resumed = carl("train", "--resume", "last", "--json")
    assert f"Resuming after step {first_step}." in resumed.err
    assert resumed.json["run_id"] != unbroken.json["run_id"]
    assert same_weights(resumed, unbroken)
    assert [line["loss"] for line in resumed.history] == [line["loss"] for line in unbroken.history]


@pytest.mark.slow
def test_ctrl_c_saves(unbroken, carl, scratch):
    process = subprocess.Popen([COMMAND, "train", "--json"], stdout=subprocess.PIPE)
    wait_until((scratch / "waiting").exists)
    assert carl("train", "--resume", "last", "--json").error["code"] == "carl.run.running"
    process.send_signal(signal.SIGINT)
    (scratch / "hold").unlink()
    printed = json.loads(process.communicate()[0])
    assert (process.returncode, printed["status"], status(carl)) == (130, *["interrupted"] * 2)
    assert f"--resume {printed['run_id']}" in printed["error"]["hint"]
    assert_resumes_to(unbroken, carl, first_step=6)


def test_sigterm_clears_away_a_half_written_file(scratch):
    (scratch / "rows.jsonl").write_text('{"prompt": "a", "answer": "b"}\n' * 500_000)
    process = subprocess.Popen([COMMAND, "data", "convert", "rows.jsonl", "--output", "out.jsonl"])
    wait_until(lambda: any(scratch.glob(".*.partial")))
    process.terminate()
    assert (process.wait(), [file.name for file in scratch.iterdir()]) == (130, ["rows.jsonl"])


def test_a_kill_goes_back_to_the_last_checkpoint(unbroken, carl, scratch):
    process = subprocess.Popen([COMMAND, "train"])
    wait_until((scratch / "waiting").exists)
    assert carl("run", "stop", "last", "--force", "--json").json["status"] == "killed"
    assert process.wait() == -signal.SIGKILL
    (scratch / "hold").unlink()
    assert_resumes_to(unbroken, carl, first_step=4)


@pytest.mark.slow
def test_a_detached_run_can_be_followed_and_stopped(unbroken, carl, scratch):
    assert carl("train", "--detach", "--json").json["status"] == "running"
    follower = subprocess.Popen(
        [COMMAND, "run", "logs", "last", "--follow"], stdout=subprocess.PIPE
    )
    wait_until((scratch / "waiting").exists)
    impatient = carl("run", "stop", "last", "--timeout", "0", "--json")
    assert impatient.error["code"] == "carl.run.still_running"
    (scratch / "hold").unlink()
    assert carl("run", "stop", "last", "--json").json["status"] == "interrupted"
    followed = follower.communicate()[0]
    assert followed.count(b"step 6/10") == followed.count(b"was interrupted") == 1
    assert_resumes_to(unbroken, carl, first_step=6)


@pytest.mark.slow
def test_the_live_display_and_a_run_that_outlives_its_terminal(unbroken, carl, scratch):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (30, 100))
    process = subprocess.Popen(
        [COMMAND, "train"],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        env=os.environ | {"TERM": "xterm-256color", "NO_COLOR": "1"},
    )
    os.close(theirs)
    screen = bytearray()

    def read_until_paused():
        while b"sample" not in screen.partition(b"6/10")[2]:
            screen.extend(os.read(ours, 65536))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(read_until_paused).result(timeout=180)
    frame = screen.partition(b"6/10")[2].decode(errors="replace")
    assert all(word in frame for word in ("left", "reward", "phi", "prompt"))
    assert any(bar in frame for bar in "▁█")
    assert b"\x1b[32m" not in screen
    os.close(ours)
    (scratch / "hold").unlink()
    assert (process.wait(timeout=180), status(carl)) == (0, "completed")
