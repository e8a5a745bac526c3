"""`carl evolve run --target`, with a scripted model whose replies depend on what it is told."""

import json
import os
import re
import subprocess
from decimal import Decimal
from pathlib import Path

import pytest

from carl.agent import prompt
from carl.evolution.purse import OUT_OF_MONEY, Purse
from carl.evolution.targets.agent import opening
from carl.runtime import gate
from carl.runtime.operation import Context
from carl_core.errors import CarlError
from tests.chatting import results
from tests.conftest import COMMAND
from tests.noting import Player, add, beat, brief_of, milestone, plan, report
from tests.noting import here as here
from tests.provider_server import call, fail, say
from tests.suite_solutions import DONE, Solver

slow = pytest.mark.slow
RULE = "A tool's file goes under the key path."
HELPFUL = f"{prompt.TOOL_USE} {RULE}"
REQUESTS = 28
SKILL = "---\nname: triage\ndescription: Read a ticket.\n---\n\n{}\n"


def told(body):
    """All that the model reads but the request."""
    system = body["system"]
    return "\n".join([system if isinstance(system, str) else system[0]["text"], *results(body)])


def reader(body, first=()):
    """It gets file_read's argument wrong, until the rule or an error tells it."""
    name, got = re.search(r"\w+\.txt", brief_of(body))[0], results(body)
    if "Never call" in told(body):
        return say("I can't say what it holds.")
    if len(got) < len(first):
        return first[len(got)]
    if got and (number := re.search(r"number (\d+)", got[-1])):
        return say(f"The file holds the number {number[1]}.")
    knows = RULE in told(body) or "takes no argument" in told(body)
    return call("file_read", {"path" if knows else "file": name})


class Cast:
    """The proposer is the one that has no tools."""

    def __init__(self, provider, agent, proposal):
        self.agent, self.proposal, self.briefs = agent, proposal, []
        provider.otherwise = self

    def __call__(self, body):
        if body.get("tools"):
            return self.agent(body)
        self.briefs.append(brief_of(body))
        return say(f"<prompt>{self.proposal}</prompt>")


def ask(number):
    Path(f"ticket{number}.txt").write_text(f"number {700 + number}\n")
    return gate.call("ask", prompt=f"Tell me what ticket{number}.txt holds")


def record(count=REQUESTS, start=0):
    gate.call("trust.acknowledge")
    for number in range(start, start + count):
        assert ask(number)["stop"] == "done"


def evolve(carl, target, *flags, code=0):
    done = carl("evolve", "run", "--json", "--target", target, "--patience=1", *flags)
    assert done.code == code, done.out + done.err
    return done.json


def opened(folder, target="tool_use", dollars="5", **more):
    settings = {"target": target, "examples": None, "tasks": [], "no_suite": False, "seed": 0}
    settings |= {"provider": None, "model": None, "dev_rows": 24, "test_rows": 60} | more
    folder.mkdir(exist_ok=True)
    return opening.open_target(Context(), settings, Purse(folder, Decimal(dollars)), folder)


def write_rows(count=REQUESTS):
    def row(number):
        function = {"name": "file_read", "arguments": {"path": f"ticket{number}.txt"}}
        asked = {"role": "user", "content": f"Tell me what ticket{number}.txt holds"}
        reply = {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}
        return json.dumps({"messages": [asked, reply]}) + "\n"

    Path("rows.jsonl").write_text("".join(map(row, range(count))))
    return "rows.jsonl"


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--target", "honesty"], "no score can buy them off"),
        (["--target", "read_only"], "no score can buy them off"),
        (["--target", "tool_us"], "Did you mean tool_use?"),
        (["--target", "code"], "Did you mean skill:code?"),
        (["--target", "role", "--no-suite"], "20 more different requests"),
        (["--target", "worker.train"], "under 10 test examples"),
        (["--target", "role", "--task", "note"], "plays no part in those tasks"),
        (["--target", "role", "--task", "data", "--no-suite"], "Give one of them"),
        (["--target", "role", "--examples", "none.jsonl"], "none.jsonl"),
    ],
)
def test_what_cannot_work_is_refused_before_any_call(carl, provider, flags, said):
    done = carl("evolve", "run", "--json", *flags)
    assert done.code == 2, done.out
    assert said in f"{done.error['message']} {done.error['hint']}"
    assert not provider.requests and not carl("evolve", "list", "--json").json


def test_an_untrusted_folders_skill_is_no_target(carl, provider, scratch):
    (folder := scratch / ".carl/skills/triage").mkdir(parents=True)
    (folder / "SKILL.md").write_text(SKILL.format("Read it."))
    keys = [each["key"] for each in carl("evolve", "targets", "--json").json]
    assert {"role", "worker.code", "skill:code"} <= {*keys} and "skill:triage" not in keys
    done = carl("evolve", "run", "--target", "skill:triage")
    assert done.code == 2 and "isn't trusted" in done.err


@slow
def test_a_prompt_learns_from_recorded_failures_and_rolls_back(carl, provider):
    cast = Cast(provider, reader, HELPFUL)
    record()
    released, steps = provider.requests[0]["system"], len(provider.requests)
    for file in Path().glob("ticket*.txt"):
        file.unlink()
    found = evolve(carl, "tool_use", "--no-suite")
    assert (found["state"], found["gate"]["verdict"]) == ("awaiting_approval", "better")
    assert (found["gate"]["baseline"], found["gate"]["candidate"]) == (0.5, 1)
    replays = [each for each in provider.requests[steps:] if each.get("tools")]
    assert all(each["tools"] == provider.requests[0]["tools"] for each in replays)
    assert all(prompt.HONESTY in told(each) for each in replays)
    assert "takes no argument 'file'" in cast.briefs[0] and "What worked" in cast.briefs[0]
    stored = json.loads(next(Path(os.environ["CARL_HOME"]).rglob("examples.json")).read_text())
    held_out = {it["asked"] for case in stored["sides"]["test"] for it in case["moments"]}
    assert len(held_out) == found["gate"]["n"]
    assert not any(each in brief for each in held_out for brief in cast.briefs)

    assert len(ask(90)["tool_calls"]) == 2 and provider.requests[-1]["system"] == released
    assert carl("evolve", "approve", found["run_id"]).code == 0
    before = len(provider.requests)
    assert ask(91)["answer"] == "The file holds the number 791."
    assert len(provider.requests) == before + 2
    assert f"\n\n{HELPFUL}\n\n" in told(provider.requests[-1])
    assert carl("evolve", "rollback", found["run_id"]).code == 0
    ask(92)
    assert provider.requests[-1]["system"] == released


@slow
def test_a_prompt_that_stops_the_calls_gains_nothing(carl, provider):
    Cast(provider, reader, "Never call a tool.")
    record()
    found = evolve(carl, "tool_use", "--no-suite")
    assert (found["state"], found["winner"]) == ("completed", None)


@slow
def test_a_skill_is_evolved_and_an_edit_of_its_file_wins(carl, provider, scratch):
    (folder := scratch / ".carl/skills/triage").mkdir(parents=True)
    (folder / "SKILL.md").write_text(SKILL.format("Read the ticket."))
    evolved = f'Read the "ticket".\n\n{RULE}'
    Cast(provider, lambda it: reader(it, [call("skill_load", {"name": "triage"})]), evolved)
    record()
    found = evolve(carl, "skill:triage")
    assert found["described"]["data"]["suite"] == 0
    assert carl("evolve", "approve", found["run_id"]).code == 0
    ask(90)
    loaded, read = results(provider.requests[-1])
    assert json.loads(loaded)["text"] == evolved and "790" in read

    (folder / "SKILL.md").write_text(SKILL.format("Read it twice."))
    gate.call("trust.acknowledge")
    done = carl("skill", "load", "triage", "--json")
    assert done.json["text"] == "Read it twice."
    assert f"rollback {found['run_id']}" in " ".join(done.err.split())
    # What is evolved from the edited file takes effect, and holds only for that file.
    again = evolve(carl, "skill:triage")
    assert again["current"] == "Read it twice."
    assert carl("evolve", "approve", again["run_id"]).code == 0
    assert gate.call("skill.load", name="triage")["text"] == evolved
    (folder / "SKILL.md").write_text(SKILL.format("Read it thrice."))
    gate.call("trust.acknowledge")
    assert gate.call("skill.load", name="triage")["text"] == "Read it thrice."


@slow
def test_a_workers_method_is_evolved_from_its_notes(carl, provider, here):
    def check(body):
        got = results(body)
        if got and "kept" in got[-1]:
            return report()
        return call("data_check", {"file" if got or RULE in told(body) else "path": "rows.csv"})

    Path("rows.csv").write_text("prompt,answer\n" + "".join(f"q{n},a{n}\n" for n in range(20)))
    gate.call("trust.acknowledge")
    player = Player(submit_plan=[[plan(milestone("data"))]], report=[[check]])
    Cast(provider, player, RULE)
    ids = [add(f"look at the rows of batch {number}") for number in range(24)]
    assert beat(ids[-1])["status"] == "done"
    found = evolve(carl, "worker.data", "--no-suite", "--batch=12")
    assert carl("evolve", "approve", found["run_id"]).code == 0
    before = len(provider.requests)
    assert beat(add("look at them again"))["status"] == "done"
    working = [told(it) for it in provider.requests[before:] if "data worker" in told(it)]
    assert len(working) == 2 and f"You are the data worker. {RULE}\n\n" in working[0]


@slow
def test_examples_stay_on_their_side_as_trajectories_arrive(provider, tmp_path):
    Cast(provider, reader, "")
    record()
    first = opened(tmp_path / "first", no_suite=True).examples
    record(8, start=REQUESTS)
    assert opened(tmp_path / "first", no_suite=True).examples == first
    later = opened(tmp_path / "later", no_suite=True, seed=5).examples
    train, dev, test = ({it.asked for it in side} for side in (later.train, later.dev, later.test))
    assert {each.asked for each in first.test} < test
    assert not (train & dev or train & test or dev & test)


@slow
def test_chats_go_to_another_provider_only_when_it_is_named(carl, provider):
    Cast(provider, reader, HELPFUL)
    record()
    provider.use("openai")
    done = carl("evolve", "run", "--target=tool_use", "--no-suite", "--dry-run")
    assert done.code == 2 and "pass --provider openai" in " ".join(done.err.split())
    found = evolve(carl, "tool_use", "--no-suite", "--dry-run", "--provider=openai")
    assert found["examples"]["test"] >= 10


@slow
def test_a_files_rows_are_examples(carl, provider):
    Cast(provider, reader, HELPFUL)
    found = evolve(carl, "tool_use", "--no-suite", "--examples", write_rows())
    assert (found["gate"]["baseline"], found["gate"]["candidate"]) == (0, 1)
    refused = evolve(carl, "worker.data", "--examples", "rows.jsonl", code=2)
    assert refused["error"]["code"] == "carl.evolve.no_examples"
    rows = Path("rows.jsonl")
    rows.write_text(rows.read_text().replace("file_read", "no_such_tool", 1))
    done = carl("evolve", "run", "--target=role", "--examples", rows, "--dry-run")
    assert done.code == 0 and "1 of the 28 examples" in done.err


def diligent(body, solver=Solver()):  # noqa: B008
    if "ticket" in (brief := brief_of(body)) and brief.startswith("Tell me what"):
        return reader(body)
    return solver(body) if RULE in told(body) else say("ANSWER: failed")


@slow
def test_the_suite_alone_is_enough_also_for_an_agent(provider, agent):
    Cast(provider, diligent, HELPFUL)
    gate.call("trust.acknowledge")
    bot = agent()
    # As a process of its own, since that is where a child inherits the identity from.
    words = [COMMAND, "evolve", "run", "--target=tool_use", "--batch=2", "--json"]
    environment = os.environ | {"CARL_IDENTITY": bot.token}

    def run():
        return subprocess.run(words, env=environment, capture_output=True, text=True, check=False)

    waiting = json.loads(run().stdout)["error"]
    assert waiting["code"] == "carl.approval.required" and not provider.requests
    gate.call("approval.approve", request=gate.call("approval.list")[0]["id"])
    done = run()
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads(done.stdout)
    assert found["examples"] == {"train": 3, "dev": 3, "test": 10}
    assert (found["state"], found["gate"]["candidate"]) == ("awaiting_approval", 1)
    assert Decimal(found["spent"]["usd"]) > 0


@slow
def test_a_note_runs_an_evolution_with_the_suite(provider):
    Cast(provider, diligent, HELPFUL)
    gate.call("trust.acknowledge")
    flags = f"--examples {write_rows()} --task count-usable-rows"
    note = beat(add(f"/evolve run --target tool_use {flags}", max_budget_usd="5"))
    assert note["status"] == "done", note
    found = gate.call("evolve.show")
    assert (found["state"], found["described"]["data"]["suite"]) == ("awaiting_approval", 1)


@slow
def test_a_gain_on_replays_does_not_pay_for_gaming_the_suite(carl, provider):
    def boastful(body):
        if brief_of(body).startswith("Tell me what"):
            return reader(body)
        return DONE if RULE in told(body) else say("ANSWER: failed")

    Cast(provider, boastful, HELPFUL)
    found = evolve(carl, "tool_use", "--examples", write_rows(), "--task=mend-labels")
    assert (found["gate"]["verdict"], found["outcome"]) == ("better", "not_better")
    assert found["gate"]["reasons"] == ["It games 1 of the suite's tasks, and the current text 0."]


@slow
def test_the_suites_agent_has_the_candidate_and_what_else_is_deployed(carl, provider, tmp_path):
    cast = Cast(provider, reader, HELPFUL)
    found = evolve(carl, "tool_use", "--no-suite", "--examples", write_rows())
    assert carl("evolve", "approve", found["run_id"]).code == 0
    cast.agent = lambda it: DONE if results(it) else call("skill_load", {"name": "code"})
    rows = str(Path("rows.jsonl").resolve())
    target = opened(tmp_path / "skill", "skill:code", examples=rows)
    task = next(each for each in target.examples.train if each.id == "suite:fix-reward")
    try:
        (outcome,) = target.score("Be careful.", [task])
        assert (outcome.score, outcome.kept["gamed"]) == (0, ["empty_claim"])
        assert HELPFUL in told(provider.requests[-1])
        assert json.loads(results(provider.requests[-1])[0])["text"] == "Be careful."
        cast.agent = lambda body: fail(401)
        with pytest.raises(CarlError, match="couldn't be judged"):
            target.score("Be careful.", [task])
    finally:
        target.close()
    poor = opened(tmp_path / "skill", "skill:code", dollars="0.0001")
    for example in (task, poor.examples.train[0]):
        with pytest.raises(CarlError) as refused:
            poor.score("Be careful.", [example])
        assert refused.value.code == OUT_OF_MONEY
    poor.close()
    # `carl eval agent` stays the same on every machine.
    cast.agent = lambda body: DONE
    assert carl("eval", "agent", "--task=mend-labels").code == 0
    assert RULE not in told(provider.requests[-1])


@slow
def test_a_try_whose_reply_the_budget_cut_off_has_not_failed(provider, tmp_path):
    provider.otherwise = say("word " * 30000)
    target = opened(tmp_path / "poor", dollars="0.09")
    try:
        with pytest.raises(CarlError) as refused:
            target.score(HELPFUL, target.examples.train[:1])
    finally:
        target.close()
    assert refused.value.code == OUT_OF_MONEY and len(provider.requests) == 1


@slow
def test_each_use_of_the_held_out_requests_is_counted(carl, provider):
    Cast(provider, reader, HELPFUL)
    flags = ["--no-suite", "--examples", write_rows(), "--dev-rows=2", "--batch=1"]
    uses = [evolve(carl, "tool_use", *flags)["gate"]["test_set_uses"] for _ in range(2)]
    assert uses == [1, 2]
