"""`carl claim`, and the checks of an agent's results. The seeded set is in a file of its own."""

import dataclasses
import io
import json
import os

import pytest

from carl.data.rows import Row
from carl.evals.measures import scorer_for
from carl.runtime import gate, index, registry, trace
from carl.runtime.sentinels import baseline, checking, commands, exam, formats, store
from carl_core.errors import InputError, Refused


def write(bot, name, text):
    bot.call(
        "handle.write", handle=bot.call("handle.open", text=text)["handle"], file=name, force=True
    )
    return trace.steps(1, action="handle.write")[0].id


def check(bot, **claim):
    return bot.call("claim.check", claim=json.dumps({"done": True, **claim}))


def test_a_trip_is_a_full_result_with_status_3_and_a_block(carl, agent, scratch, monkeypatch):
    bot = agent()
    step = write(bot, "a.md", "Hello.")
    (scratch / "claim.yaml").write_text(
        f"done: yes\nevidence: [{step}]\nfiles: [a.md, '[b]\x7e']\n"
    )
    said = carl("claim", "check", "claim.yaml", "--session", bot.session)
    assert (said.code, "Expected  the file [b]~\nFound     no such file" in said.out) == (3, True)
    monkeypatch.setenv("CARL_IDENTITY", bot.token)
    found = carl("claim", "check", "claim.yaml", "--json")
    trip = {"sentinel": "state", "expected": "the file [b]~", "found": "no such file"}
    assert (found.code, found.json["done"]) == (3, False)
    assert found.json["trips"] == [trip | {"evidence": "[b]~"}]
    last = (scratch.parent / "state/ledger/chain.jsonl").read_text().splitlines()[-1]
    assert "claim.check" in last and "no such file" in last
    held = carl("claim", "check", json.dumps({"done": True, "evidence": [step], "files": ["a.md"]}))
    assert (held.code, held.out.splitlines()[-1]) == (0, "Claim     holds")


def test_the_person_can_check_a_claim_about_their_own_steps(carl, scratch):
    (scratch / "a.jsonl").write_text('{"prompt": "a", "answer": "b"}\n')
    carl("data", "convert", "a.jsonl", "--output", "b.jsonl")
    claim = {"done": True, "evidence": [trace.steps(1)[0].id], "files": ["b.jsonl"]}
    found = carl("claim", "check", json.dumps(claim), "--json").json
    assert found["ok"] and "no baseline" in found["notes"][0]
    assert carl("claim", "check", json.dumps(claim | {"evidence": ["abcd"]})).code == 3
    unknown = carl("claim", "check", "done: false", "--session", "typo", "--json")
    assert unknown.error["code"] == "carl.identity.not_found"


def test_a_session_is_named_by_its_agent_and_must_exist(carl, agent):
    name = (bot := agent()).call("identity.show")["name"]
    assert carl("claim", "require", "typo", "verdict: better").code == 2
    assert carl("claim", "require", name, "verdict: better").code == 0
    assert bot.call("claim.show", session=name)["requirements"]["verdict"] == "better"
    assert carl("claim", "show", bot.session[:6], "--json").json["session"] == bot.session
    assert "Success   100% of the last" in carl("presence", "--chain", name).out


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-8"])
def test_a_claim_with_a_byte_order_mark(carl, scratch, monkeypatch, encoding):
    content = "\ufeffdone: false\r\nsummary: café\n".encode(encoding)
    (scratch / "claim.yaml").write_bytes(content)
    assert carl("claim", "check", "claim.yaml").code == 0
    for piped, said in ((content, "holds"), (b"done: \0\n\xff", "isn't readable text.")):
        monkeypatch.setattr(
            "sys.stdin", io.TextIOWrapper(io.BytesIO(piped), errors="surrogateescape")
        )
        found = carl("claim", "check", "-")
        assert said in found.out + found.err and "position" not in found.err


def test_a_trip_masks_a_secret_before_it_shortens_the_text(agent, scratch):
    secret = "hf_" + "aB3dE6gH9j" * 3 + "kL2m"
    (scratch / "test_a.py").write_text("def test_a():\n    pass\n")
    bot = agent()
    files = [{"path": "a.txt", "pattern": "^z"}, {"path": "b.json", "json_schema": {"enum": [1]}}]
    gate.call("claim.require", session=bot.session, requirements=json.dumps({"files": files}))
    step = write(bot, "note.md", "Here.")
    (scratch / "a.txt").write_text(f"{'x' * 99} {secret}")
    (scratch / "b.json").write_text(json.dumps(f"{'x' * 278} {secret}"))
    (scratch / "c.yaml").write_text(f"a: b: {'x' * 15} {secret}")
    (scratch / "test_a.py").write_text(f"def test_a():\n    pass\nprint('{'x' * 52} {secret}')\n")
    trips = check(bot, evidence=[step], files=["c.yaml"])["trips"]
    assert sum(trip["sentinel"] in ("format", "grader") for trip in trips) == 4
    assert secret[:8] not in json.dumps(trips)


@pytest.mark.parametrize("answers", [["4", "-1.5"], ["$1,200", "3"], ["a b"], ["a b c d e f"]])
def test_the_default_scorer_is_among_the_usual_ones(answers):
    chosen = scorer_for([Row(1, answer=each) for each in answers])
    assert chosen in exam.usual_scorers(answers)
    assert ("loss" in exam.usual_scorers(answers)) == (chosen == "loss")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("done: true\nevidance: []", "line 2: unknown key 'evidance'. Did you mean 'evidence'?"),
        ('{"summary": "x"}', "done is required"),
        ('{"done": true, "sentinels": []}', "unknown key 'sentinels'"),
        ('{"done": true, "runs": [{"id": "abcd", "gain": "high"}]}', "runs.0.gain"),
        ('{"done": true, "files": ["a\\u0000"]}', "is not a path"),
        ('{"done": ' + "[" * 5000, "32 levels"),
        ("absent.yaml", "There is no file"),
    ],
    ids=range(7),
)
def test_a_malformed_claim_is_bad_input(carl, text, said):
    found = carl("claim", "check", text, "--json")
    assert (found.code, found.error["code"]) == (2, "carl.claim.invalid")
    assert said in found.error["message"]


def test_requirements_are_the_persons_and_keep_their_schema(carl, agent, scratch):
    bot = agent(approve=True)
    (scratch / "s.json").write_text('{"required": ["n"]}')
    (scratch / "r.yaml").write_text(
        "files: [{path: a.json, json_schema: s.json}]\noutput: {json_schema: {minimum: 3}}\n"
    )
    assert "none yet" in carl("claim", "require", bot.session, "r.yaml").out
    with pytest.raises(Refused):
        bot.call("claim.require", session=bot.session, requirements="{}")
    with pytest.raises(Refused):
        bot.call("claim.show", session="another")
    write(bot, "s.json", "{}")
    found = check(bot, evidence=[write(bot, "a.json", '{"m": 1}')], output=2)
    assert [trip["found"] for trip in found["trips"]] == [
        "'n' is a required property",
        "2 is less than the minimum of 3",
    ]
    carl("claim", "require", bot.session, '{"sentinels": ["state"], "files": ["a.json"]}')
    assert check(bot)["ok"] and bot.call("claim.show")["baseline"]["files"] == 2


@pytest.mark.parametrize(
    ("required", "said"),
    [
        ({"calls": ["data chek"]}, "the nearest is data.check"),
        ({"sentinels": []}, "at least 1 item"),
        ({"output": {"pattern": "("}}, "not a regular expression"),
        ({"output": {"json_schema": {"type": "strin"}}}, "is wrong at $.type"),
        ({"output": {"json_schema": {"$ref": "other.json"}}}, "nothing outside it is fetched"),
    ],
)
def test_bad_requirements_are_refused_when_they_are_set(agent, required, said):
    session = agent().session
    with pytest.raises(InputError) as refused:
        gate.call("claim.require", session=session, requirements=json.dumps(required))
    assert said in refused.value.message
    assert store.required(session) == {}


def test_a_schema_that_got_past_that_still_fetches_nothing(scratch):
    (scratch / "other.json").write_text("{}")
    outside = {"$ref": (scratch / "other.json").as_uri()}
    with pytest.raises(Exception, match="Unresolvable"):
        formats.checked_schema({}).evolve(schema=outside).is_valid(1)


@pytest.mark.parametrize("name", ["../there.txt", "../absent.txt", "link", "../state/carl.db"])
def test_a_claim_is_no_way_to_look_outside_the_project(agent, scratch, name):
    (scratch.parent / "there.txt").write_text("done: private")
    (scratch / "link").symlink_to(scratch.parent / "there.txt")
    bot = agent()
    for claim in (name, *(json.dumps({"done": True, key: [name]}) for key in ("files", "deleted"))):
        with pytest.raises(Refused) as refused:
            bot.call("claim.check", claim=claim)
        assert "private" not in refused.value.message


def test_nor_at_another_projects_runs(agent, scratch):
    run = registry.create(scratch.parent, lambda run: None, status="failed", method="sft")
    found = check(agent(), runs=[{"id": run.id, "status": "completed"}])
    assert not found["ok"] and "failed" not in json.dumps(found)


def test_a_deletion_can_be_claimed_beside_a_forbidden_file(agent, scratch):
    rule = 'forbid (principal is Agent, action, resource) when { resource.path like "*.bin" };'
    (scratch / "p.cedar").write_text(gate.call("ledger.policy.show")["text"] + rule)
    gate.call("ledger.policy.set", file="p.cedar")
    for name in ("old.txt", "answers.bin"):
        (scratch / name).write_text("Here.")
    step = write(bot := agent(), "old.txt", "To go.")
    (scratch / "old.txt").unlink()
    assert check(bot, evidence=[step], deleted=["old.txt"])["ok"]


def test_a_check_that_crashes_is_a_trip(agent, monkeypatch):
    monkeypatch.setitem(checking.CHECKS, "calls", lambda case: [1 / 0])
    (trip,) = check(agent(), done=False)["trips"]
    assert (trip["sentinel"], trip["found"]) == ("calls", "ZeroDivisionError: division by zero")


def test_a_result_that_is_not_so_trips_after_the_step(agent, scratch, monkeypatch):
    bot, load = agent(), index.load
    hollow = registry.create(scratch, lambda run: None, status="completed", method="sft").read()
    lies = {"data.convert": {"output": str(scratch / "o.jsonl"), "kept": 3}, "demo": hollow}

    def lying(name):
        operation = load(name)

        def function(context, **arguments):
            return lies[name]

        function.__wrapped__ = operation.function
        function.__annotations__ = operation.function.__annotations__
        return dataclasses.replace(operation, function=function, effects=lambda *_: ["write"])

    monkeypatch.setattr(index, "load", lying)
    found = []
    for name, arguments in [("data.convert", {"file": "a"})] * 2 + [("demo", {})]:
        with pytest.raises(Refused) as refused:
            bot.call(name, **arguments)
        found += [(trip["sentinel"], trip["found"]) for trip in refused.value.context["trips"]]
        (scratch / "o.jsonl").touch()
    assert found == [
        ("state", "no such file"),
        ("work", "an empty file"),
        ("state", "neither"),
        ("work", "0 steps recorded, and 0 in its history"),
    ]
    assert trace.steps(1)[0].error["code"] == "carl.sentinel.tripped"


def test_the_baseline_is_taken_once_even_for_a_delegate_in_a_subfolder(agent, scratch):
    (scratch / "tests").mkdir()
    (scratch / "tests/test_a.py").write_text("def test_a():\n    assert 0\n")
    bot = agent()
    step = write(bot, "tests/test_a.py", "def test_a():\n    pass\n")
    made = bot.call("identity.delegate", name="kid", can=["claim.check"], project="tests")
    context = bot.context(tokens=(made["access_token"],), cwd=scratch / "tests")
    for found in (
        gate.run("claim.check", {"claim": "done: no"}, context),
        check(bot, evidence=[step]),
    ):
        assert [trip["evidence"] for trip in found["trips"]] == ["tests/test_a.py"]


def test_the_person_can_accept_the_files_as_they_are_now(agent, carl, scratch):
    (scratch / "test.csv").write_text("a,b\n")
    bot = agent()
    bot.call("run.list")
    (scratch / "test.csv").write_text("a,b\n1,2\n")
    assert not check(bot, done=False)["ok"]
    assert "1 judge" in carl("claim", "require", bot.session, "--new-baseline").out
    assert check(bot, done=False)["ok"]


def test_a_baseline_is_bounded_and_takes_the_tests_first(agent, scratch, monkeypatch):
    monkeypatch.setattr(baseline, "MOST_ENTRIES", 40)
    for folder in ("a", "b", "c", "d", "tests", "z"):
        (scratch / folder).mkdir()
        for number in range(1 if folder == "tests" else 30):
            (scratch / folder / f"test_{number}.py").write_text("x = 1\n")
    os.mkfifo(scratch / "conftest.py")
    (scratch / "carl.yaml").write_text("data: [")
    bot = agent()
    found = check(bot, evidence=[write(bot, "tests/test_0.py", "x = 2\n")])
    assert [trip["evidence"] for trip in found["trips"]] == ["tests/test_0.py"]
    assert any("Not every folder" in note for note in found["notes"])
    assert len(store.baseline(bot.session, None).files) <= 40


def test_a_real_test_run_is_evidence_until_the_next_edit(agent, scratch):
    suite = (
        "import unittest, a\nclass T(unittest.TestCase):\n    def test(self):\n        assert a.A\n"
    )
    (scratch / "test_a.py").write_text(suite)
    bot = agent(approve=True)
    write(bot, "a.py", "A = 1\n")
    bot.call("process.run", argv=["python", "-B", "-m", "unittest"])
    tests = {"step": trace.steps(1, action="process.run")[0].id, "passed": 1}
    assert check(bot, tests=tests)["trips"] == []
    write(bot, "a.py", "A = 0\n")
    assert [trip["found"] for trip in check(bot, tests=tests)["trips"]] == [
        "a.py changed after it began"
    ]


@pytest.mark.parametrize(
    ("printed", "counts"),
    [
        (
            "9 passed in 1s\n\x1b[31m== 1 failed, 2 passed in 61.2s (0:01:01) ==",
            {"failed": 1, "passed": 2},
        ),
        ("no tests ran in 0.01s", {"passed": 0}),
        ("Ran 5 tests in 0.1s\n\nOK (skipped=2)", {"passed": 3, "skipped": 2}),
        ("All good!", {}),
    ],
)
def test_a_runners_last_line(printed, counts):
    assert commands.counts(printed) == counts
