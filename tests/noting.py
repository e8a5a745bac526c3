"""Sticky notes for a test: a model that plays each stage, and a heartbeat to work them."""

import json
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest

from carl import sitter
from carl.autonomy import desk
from carl.autonomy.heartbeat.tending import Tended
from carl.autonomy.sitting import Sitting
from carl.cli.narration import Narrator
from carl.runtime import gate
from carl.runtime.operation import Context
from tests.chatting import results
from tests.provider_server import call

COMMAND = str(Path(sys.executable).with_name("carl"))
FORMS = ("state_goal", "submit_plan", "report", "recommend")
LEARNS = {"steps": 120, "learning_rate": 0.01}
BRIEF = {"steps": 2, "learning_rate": 1e-7}


def milestone(worker, *calls, title="The work", **more):
    return {"title": title, "worker": worker, "task": f"Do it: {title}", "calls": calls, **more}


def plan(*milestones, **more):
    return call("submit_plan", {"milestones": milestones, **more})


def report(done=True, summary="It is done.", **more):
    return call("report", {"done": done, "summary": summary, **more})


def last(body):
    return json.JSONDecoder().raw_decode(results(body)[-1])[0]


def true_report(body):
    run = last(body)
    stated = {"id": run["run_id"], "verdict": run["gate"]["verdict"], "gain": run["gate"]["gain"]}
    return report(runs=[stated])


def brief_of(body):
    content = next(it["content"] for it in body["messages"] if it["role"] == "user")
    return content if isinstance(content, str) else content[0]["text"]


def form_of(body):
    return next(name for name in FORMS if f'"name": "{name}"' in json.dumps(body["tools"]))


@dataclass
class Player:
    """For each form, the replies of each task in turn. The last of either is repeated.

    It goes by the request alone, so a task that is taken up after a crash gets the same replies.
    """

    state_goal: list = field(default_factory=lambda: [[call("state_goal", {"goal": "Do it."})]])
    submit_plan: list = field(default_factory=lambda: [[plan(milestone("data"))]])
    report: list = field(default_factory=lambda: [[call("data_check"), report()]])
    recommend: list = field(
        default_factory=lambda: [[call("recommend", {"report": "Found.", "next": ["Try more."]})]]
    )
    briefs: dict = field(default_factory=lambda: {name: [] for name in FORMS})

    def __call__(self, body):
        form, brief = form_of(body), brief_of(body)
        known, tasks = self.briefs[form], getattr(self, form)
        known += [brief] * (brief not in known)
        replies = tasks[min(known.index(brief), len(tasks) - 1)]
        turn = sum(each["role"] == "assistant" for each in body["messages"])
        reply = replies[min(turn, len(replies) - 1)]
        return reply(body) if callable(reply) else reply


def add(text, **how):
    return gate.call("queue.add", text=text, **how)["id"]


def show(id="last"):
    return gate.call("queue.show", note=id, log=True)


def beat(id="last"):
    gate.call("heartbeat.run", until_empty=True)
    return show(id)


def until(holds, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := holds()):
        assert time.monotonic() < deadline, gate.call("queue.list")
        time.sleep(0.02)
    return found


@pytest.fixture
def here(monkeypatch):
    """Notes are worked in this process, which has imported torch and the SDKs already."""

    def work(self, may_go_on):
        note = self._note
        desk.prepare(note)
        self._offset, context = desk.events(note)[1], Context(note.start, tokens=())
        Sitting(note, context, dict(self._choice), sitter._parse, Narrator().line).sit()
        self._relay()

    monkeypatch.setattr(Tended, "work", work)


@pytest.fixture
def heartbeats():
    """Starts real heartbeats, and ends them and their children afterwards."""
    started = []

    def start(*flags):
        words = [COMMAND, "heartbeat", "run", "--json", *flags]
        started.append(psutil.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL))
        return started[-1]

    yield start
    for each in started:
        if each.poll() is None:
            kill(each)
        each.stdout.close()


def kill(heartbeat):
    for each in [heartbeat, *heartbeat.children(recursive=True)]:
        try:
            each.kill()
        except psutil.NoSuchProcess:
            continue
    heartbeat.wait()
