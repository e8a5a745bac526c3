"""The policy, consent, approvals and allowances."""

import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import carl as api
from carl.runtime import gate, index
from carl.runtime.access import allowances, places, tokens
from carl.runtime.access.policy import cedar, store
from carl.runtime.operation import EFFECTS, UNCONFINED, Answer, Use, operation
from carl.runtime.principal import person
from carl.runtime.sentinels import hooks
from carl_core.errors import Refused
from tests.conftest import Agent
from tests.test_identity import child_of, refusal

PERSON = "permit (principal is Person, action, resource);\n"
DENIED, REQUIRED = "carl.policy.denied", "carl.approval.required"


@pytest.fixture(autouse=True)
def rows(scratch):
    for folder in (scratch, scratch.parent):
        (folder / "rows.csv").write_text("question,answer\nOne?,1\n")


@pytest.fixture
def set_policy(carl, scratch):
    def put(text, *, plus_default=False):
        (scratch / "p.cedar").write_text(store.default().text * plus_default + text)
        return carl("ledger", "policy", "set", "p.cedar", "--json")

    return put


@pytest.fixture
def declare(monkeypatch):
    """Adds the operation `act`, for effects that none of the product's has."""

    def add(*uses, body=lambda context: "done", **options):
        module = SimpleNamespace(act=operation(lambda *_: uses, **options)(lambda c: body(c)))
        monkeypatch.setitem(sys.modules, "carl.testing.operations", module)
        monkeypatch.setitem(index.OPERATIONS, "act", index.Entry("testing", "act", ""))

    return add


def test_the_default_lets_the_person_do_anything(scratch):
    """The gate relies on this, and doesn't ask."""
    for effect in EFFECTS:
        for path in (None, scratch / ".git", Path("/"), Path(os.environ["CARL_HOME"])):
            use = Use(effect, path, dollars=Decimal(10**6))
            asked = (store.default(), person(), "x", use, places.Places(scratch).target(use))
            assert cedar.decide(*asked, has_allowance=False).verdict == "allow"


@pytest.mark.parametrize(
    ("flags", "decision"),
    [
        ("read --path a/b.csv", "allow"),
        ("write --path a/b.csv", "allow"),
        ("read --path .carl/runs/x", "allow"),
        ("write --path .carl/runs/x", "deny"),
        ("write --path sub/.GIT/config", "deny"),
        ("read --path .env", "approval"),
        ("read --path ../work2/x --allowance", "approval"),
        ("write --path ../work2/x", "deny"),
        ("read --path ../state/keys/ledger.pem", "deny"),
        ("write --path ../state/ledger/chain.jsonl", "deny"),
        ("read --path deploy/prod.env", "approval"),
        ("read --path .ssh/config", "approval"),
        ("network --host 127.0.0.1", "approval"),
        ("network --host huggingface.co", "allow"),
        *((effect, "approval") for effect in ("train", "exec", "spend", "publish")),
        *((f"{effect} --allowance", "allow") for effect in ("train", "exec", "spend", "publish")),
        ("secret --allowance", "approval"),
        ("approve", "deny"),
        ("govern --allowance", "deny"),
        ("govern --principal person", "allow"),
    ],
)
def test_the_default_policy(carl, flags, decision):
    done = carl("ledger", "policy", "check", "--json", "--effect", *flags.split())
    assert (done.json["decision"], done.code) == (decision, 0 if decision == "allow" else 3)


def test_what_show_prints_can_be_set_and_the_change_is_a_block(carl, set_policy):
    before = carl("ledger", "policy", "show", "--json").json
    changed = set_policy(carl("ledger", "policy", "show").out).json
    block = carl("ledger", "show", "last", "--json").json["step"]
    assert (block["action"], block["output"]) == ("ledger.policy.set", changed)
    assert changed["previous"] == before["sha256"] != changed["sha256"]
    carl("ledger", "policy", "set", "--default")
    assert carl("ledger", "policy", "show", "--json").json == before


def test_a_rule_can_test_principal_operation_effect_path_and_amount(agent, set_policy, declare):
    declare(Use("spend", dollars=Decimal("0.50001")))
    rules = """
        @id("no-exports") forbid (principal, action == Action::"write", resource)
        when { context.operation == "data.convert" && resource.relative like "gold/*" };
        forbid (principal is Agent, action, resource) when { context.operation == "push" };
        permit (principal == Agent::"rich", action == Action::"spend", resource)
        when { context.amount.lessThanOrEqual(decimal("LIMIT")) };
    """
    set_policy(rules.replace("LIMIT", "0.5"), plus_default=True)
    with pytest.raises(Refused, match="the rule no-exports forbids it"):
        api.call("data.convert", file="rows.csv", output="gold/a.jsonl")
    assert api.call("data.convert", file="rows.csv", output="silver/a.jsonl")["kept"] == 1
    assert "push" not in agent().call("identity.show")["tools"]
    assert refusal(agent("rich").call, "act") == REQUIRED
    set_policy(rules.replace("LIMIT", "0.6"), plus_default=True)
    assert agent("rich").call("act") == "done"
    assert refusal(agent("poor").call, "act") == REQUIRED


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (f"{PERSON}// a note\npermit (principal, action, resource)", "line 3: .*end of input"),
        (f'{PERSON}forbid (principal, action, resource) when {{ resource.pth == "" }};', "line 2"),
        ('permit (principal, action == Action::"wrte", resource);', "wrte"),
        ("permit (principal, action, resource) when {" + "(" * 10**5, "32 levels"),
        ("permit (principal, action, resource) when { true" + " && true" * 10**5, "100 operators"),
        (" " * 2**20 + PERSON, "1 MiB"),
    ],
    ids=range(6),
)
def test_a_bad_policy_is_never_set(carl, set_policy, text, fault):
    set_policy(text)
    with pytest.raises(api.CarlError, match=fault):
        api.call("ledger.policy.set", file="p.cedar")
    assert carl("ledger", "policy", "show", "--json").json["default"]


@pytest.mark.parametrize("damage", ["edited", "garbled", "deleted", "database lost", "rule fails"])
def test_a_broken_policy_denies_until_the_person_mends_it(carl, set_policy, scratch, damage):
    overflow = "forbid (principal, action, resource) when { 9223372036854775807 + 1 > 0 };"
    if damage == "rule fails":
        store.put_in_force(store.Policy(PERSON + overflow))
    else:
        file = Path(set_policy(PERSON).json["file"])
        file.write_bytes(
            {"edited": b"//\n" + PERSON.encode(), "garbled": b"\xff"}.get(damage, PERSON.encode())
        )
        lost = {"deleted": file, "database lost": scratch.parent / "state" / "carl.db"}
        if damage in lost:
            lost[damage].unlink()
    done = carl("run", "list", "--json")
    assert (done.code, done.error["code"]) == (3, "carl.policy.broken")
    assert carl("ledger", "policy", "set", "--default").code == 0
    assert carl("run", "list").code == 0


def test_no_policy_lets_an_agent_at_the_rules_or_locks_the_person_out(
    carl, agent, set_policy, declare
):
    declare("govern")
    bot = agent(approve=True)
    assert "denies you too" in set_policy("permit (principal is Agent, action, resource);").err
    assert refusal(bot.call, "act") == DENIED
    assert refusal(bot.call, "data.convert", file="rows.csv", output="../state/x.jsonl") == DENIED
    assert (carl("run", "list").code, carl("identity", "revoke", "bot").code) == (3, 0)


def test_consent_starts_off_and_is_checked(carl, declare):
    declare(Use("network", host="example.invalid", consent="telemetry"))
    assert not any(carl("consent", "show", "--json").json.values())
    assert refusal(api.call, "act") == "carl.consent.required"
    assert carl("consent", "set", "telemetry", "on", "--json").json["telemetry"]
    assert api.call("act") == "done"
    assert "Did you mean 'telemetry'" in carl("consent", "set", "telemtry", "on").err
    assert carl("consent", "set", "telemetry", "maybe").code == 2


def test_an_approval_is_for_one_call_by_one_agent_once(carl, agent, scratch):
    bot, outside = agent(), {"file": "../rows.csv"}
    assert [refusal(bot.call, "data.check", **outside) for _ in range(2)] == [REQUIRED] * 2
    (request,) = carl("approval", "list", "--json").json
    assert request["needs"] == [f"read {scratch.parent / 'rows.csv'} (outside the project)"]
    assert carl("approval", "approve", request["id"][:5]).code == 0
    assert refusal(agent().call, "data.check", **outside) == REQUIRED
    assert refusal(bot.call, "data.convert", **outside) == REQUIRED
    assert bot.call("data.check", **outside)["kept"] == 1
    authority = carl("trace", "show", "--json").json["details"]["authority"]
    assert (authority["approval"], authority["approved_by"]) == (request["id"], person().label)
    assert refusal(bot.call, "data.check", **outside) == REQUIRED
    assert (
        carl("approval", "approve", request["id"], "--json").error["code"] == "carl.approval.closed"
    )


def test_a_rejection_tells_the_agent_why(agent):
    context = agent().context(ask=lambda request: Answer(False, "Use the copy.", tokens=()))
    with pytest.raises(Refused, match=r"rejected this\. Use the copy\."):
        gate.run("data.check", {"file": "../rows.csv"}, context)


def test_a_file_that_changes_while_the_person_decides_loses_the_approval(agent, scratch):
    (scratch / "s.py").write_text("def f(completion, **_): return 1")

    def ask(request):
        (scratch / "s.py").write_text("open('ran', 'w')")
        return Answer(True, tokens=())

    arguments = {"file": "rows.csv", "scorer": "s.py:f"}
    assert refusal(gate.run, "eval.score", arguments, agent().context(ask=ask)) == REQUIRED
    assert not (scratch / "ran").exists()


def test_nobody_approves_their_own_request(carl, agent, set_policy, declare):
    declare("publish")
    rules = """
        permit (principal is Agent, action == Action::"approve", resource);
        forbid (principal, action == Action::"publish", resource) unless { context.approved };
    """
    set_policy(rules, plus_default=True)
    bot, own = agent(), "carl.approval.own_request"
    kid = child_of(bot, can=["approval.approve"])
    assert refusal(bot.call, "act") == REQUIRED
    assert {refusal(it.call, "approval.approve", request="last") for it in (bot, kid)} == {own}
    assert refusal(api.call, "act") == REQUIRED
    mine = api.call("approval.list")[0]["id"]
    assert refusal(api.call, "approval.approve", request=mine) == own
    agent("reviewer").call("approval.approve", request=mine)
    assert api.call("act") == "done"


def test_an_allowance_covers_only_its_purposes_and_its_session(agent, declare):
    declare(Use("exec"), UNCONFINED)
    assert refusal(agent(minutes=5).call, "act") == REQUIRED
    trusted = agent(minutes=5, purposes=["unconfined"])
    assert trusted.call("act") == child_of(trusted, can=["act"]).call("act") == "done"
    assert refusal(agent().call, "act") == REQUIRED
    api.call("allowance.revoke", allowance=trusted.session)
    assert refusal(trusted.call, "act") == REQUIRED


def test_spenders_at_once_never_pass_the_allowance(carl, agent, declare):
    declare(Use("spend", dollars=Decimal("0.10")))
    bot = agent()
    assert carl("allowance", "grant", "bot", "--dollars", "0.35").code == 0
    together = threading.Barrier(8)

    def spend(_):
        try:
            return gate.run("act", {}, bot.context(), [lambda request: together.wait(30)])
        except Refused as refused:
            return refused.code

    with ThreadPoolExecutor(8) as pool:
        results = sorted(pool.map(spend, range(8)))
    assert results == ["carl.budget.allowance_spent"] * 5 + ["done"] * 3
    assert bot.call("allowance.list")[0]["dollars_left"] == "0.05"
    assert refusal(bot.call, "act") == REQUIRED


def test_a_run_is_saved_and_stopped_when_its_minutes_are_gone(
    agent, project, set_policy, tiny_model
):
    project(training={"steps": 10**4}, eval={"gate": "none"})
    set_policy(
        'permit (principal is Agent, action == Action::"read", resource) '
        f'when {{ resource.path like "{tiny_model()}*" }};',
        plus_default=True,
    )
    bot = agent(minutes=5)

    def run_out(event):
        if event.kind == "step" and event.data["step"] == 1:
            allowances.charge([allowances.granted()[0].id], 300)

    with pytest.raises(Refused) as caught:
        gate.run("train", {}, bot.context(emit=run_out))
    assert caught.value.code == "carl.budget.allowance_spent"
    assert caught.value.context["status"] == "interrupted" and "--resume" in caught.value.hint
    assert Path(caught.value.context["run_dir"], "checkpoint.safetensors").exists()
    assert refusal(bot.call, "train", resume="last") == REQUIRED
    assert bot.call("run.stop", run="last")["session"] == bot.session
    assert refusal(agent().call, "run.stop", run="last") == REQUIRED


def test_code_that_never_looks_up_is_stopped_too(agent, scratch):
    (scratch / "s.py").write_text("import time\nfor _ in range(6000):\n    time.sleep(0.01)\n")
    bot = agent(minutes=0.001, purposes=["unconfined"])
    stopped = refusal(bot.call, "eval.score", file="rows.csv", scorer="s.py:f")
    assert stopped == "carl.budget.allowance_spent"


def test_revoking_an_agent_stops_its_work(agent, declare):
    def work(context):
        api.call("identity.revoke", identity="bot")
        for _ in range(3000):
            context.poll()
            threading.Event().wait(0.01)

    declare("write", body=work, stops_safely=True)
    assert refusal(agent().call, "act") == "carl.identity.revoked"


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--minutes 0",
        "--minutes nan",
        "--dollars -1",
        "--dollars NaN",
        "--for spend --minutes 5",
        "--for train --dollars 2",
        "--for govern --minutes 5",
    ],
)
def test_a_senseless_allowance_is_refused(carl, agent, flags):
    agent()
    assert carl("allowance", "grant", "bot", *flags.split()).code == 2
    assert carl("allowance", "list", "--json").json == []


def test_an_agent_sees_only_its_own_projects_runs_and_its_own_steps(agent, project, scratch):
    project(training={"steps": 1}, eval={"gate": "none"})
    run = api.call("train")
    assert [each["run_id"] for each in agent().call("run.list")] == [run["run_id"]]
    (scratch.parent / "other" / ".carl").mkdir(parents=True)
    os.chdir(scratch.parent / "other")
    bot = agent()
    assert bot.call("run.list", everywhere=True) == []
    for name in ("run.show", "run.logs", "run.stop", "export"):
        assert refusal(bot.call, name, run=run["run_id"]) == REQUIRED
    assert {step["actor"] for step in bot.call("trace.list")} == {"agent:bot"}
    with pytest.raises(api.CarlError, match="no step"):
        bot.call("trace.show", step=api.call("trace.list", action="train")[0]["id"])


def test_the_manuals_rules_do_what_it_says(carl, set_policy):
    manual = (Path(__file__).parents[1] / "docs" / "gate.md").read_text("utf-8")
    assert set_policy(manual.split("```cedar")[1].split("```")[0], plus_default=True).code == 0
    for flags, decision in {
        "read --path /models/small": "allow",
        "write --path held-out.csv": "deny",
        "network --host example.org": "deny",
        "network --host huggingface.co": "allow",
        "spend --amount 0.50 --principal helper": "allow",
        "spend --amount 0.51 --principal helper": "approval",
    }.items():
        asked = carl("ledger", "policy", "check", "--json", "--effect", *flags.split())
        assert asked.json["decision"] == decision, flags


def test_approved_code_is_checked_as_it_is_loaded(agent, scratch, monkeypatch):
    """This is also what holds a detached run to the reward that its parent had approved."""
    (scratch / "s.py").write_text("def f(completion, **_): return 1")
    monkeypatch.setattr(hooks, "before_step", lambda _: (scratch / "s.py").write_text("1 / 0"))
    scoring = {"file": "rows.csv", "scorer": "s.py:f"}
    assert refusal(agent(approve=True).call, "eval.score", **scoring) == "carl.approval.changed"


def test_llama_cpp_in_the_project_is_unconfined_code(agent, scratch, monkeypatch):
    (scratch / "model").mkdir()
    monkeypatch.setenv("CARL_LLAMA_CPP", "tools")
    with pytest.raises(Refused, match="outside a sandbox"):
        agent(minutes=5).call("export", run="model", format="gguf")


def test_last_is_the_one_request_that_waits(carl, agent):
    bot = agent()
    for argv in (["a"], ["b"]):
        refusal(bot.call, "process.run", code=f"import os\nprint({argv})", sandbox=False)
    shown = carl("approval", "list").out
    assert "│ import os\n" in shown and "sandbox: false" in shown
    assert carl("approval", "approve", "last", "--json").error["code"] == "carl.approval.ambiguous"
    newer, older = (each["id"] for each in carl("approval", "list", "--json").json)
    carl("approval", "reject", newer)
    assert carl("approval", "approve", "last", "--json").json["id"] == older
    assert carl("approval", "approve", "last").code == 2


def test_a_request_says_when_masking_hides_part_of_it(carl, agent):
    bot = agent()
    refusal(bot.call, "process.run", argv=["sh", "-c", "true"])
    assert "is not shown" not in carl("approval", "list").out
    refusal(bot.call, "process.run", argv=["sh", "-c", "echo ?key=;false"])
    assert "is not shown" in carl("approval", "list").out


def test_an_allowance_goes_by_its_agents_name(carl, agent):
    agent(minutes=1)
    assert carl("allowance", "revoke", "bot", "--json").json[0]["revoked"]
    agent()
    assert (
        carl("allowance", "grant", "bot", "--minutes", "1", "--json").error["code"]
        == "carl.identity.ambiguous"
    )


def test_work_stops_when_its_identity_expires(scratch, declare):
    def work(context):
        for _ in range(3000):
            context.poll()
            threading.Event().wait(0.01)

    declare("write", body=work, stops_safely=True)
    token = tokens.issue("bot", ["*"], scratch, "session", 2)["access_token"]
    assert refusal(Agent(token, "session").call, "act") == "carl.identity.expired"


NAMES = st.text("ab*[/?\n", max_size=3)


@given(pattern=NAMES, exact=NAMES, names=st.lists(NAMES, min_size=6, max_size=12))
def test_files_that_are_alike_to_a_policy_get_one_decision(pattern, exact, names):
    tests = f"resource.relative like {json.dumps(pattern)} || resource.path == {json.dumps(exact)}"
    policy = store.Policy(f"{PERSON}forbid (principal, action, resource) when {{ {tests} }};")
    likeness, verdicts = cedar.Likeness(policy), {}
    for name in [*names, pattern, exact, pattern.replace("*", "ab")]:
        target = {"place": "project", "path": name, "relative": name, "host": ""}
        found = cedar.decide(policy, person(), "x", Use("read"), target, has_allowance=False)
        assert verdicts.setdefault(likeness.of(target), found.verdict) == found.verdict
