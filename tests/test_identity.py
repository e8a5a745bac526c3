"""Identities, delegation, and processes that inherit one."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import carl as api
from carl.runtime import gate, index
from carl.runtime.access import tokens
from carl.runtime.operation import Context
from carl_core.errors import InputError, Refused
from tests.conftest import COMMAND, Agent


def refusal(call, *words, **arguments):
    with pytest.raises(Refused) as caught:
        call(*words, **arguments)
    return caught.value.code


def child_of(parent, **arguments):
    made = parent.call("identity.delegate", **{"name": "kid", "can": ["run.list"], **arguments})
    return Agent(made["access_token"], made["session"])


def test_an_agent_sees_and_calls_only_its_tools(carl, agent, monkeypatch):
    bot = agent(can=["data.*", "identity.show", "consent.set"])
    tools = bot.call("identity.show")["tools"]
    assert tools == ["data.check", "data.convert", "data.curate", "data.augment", "identity.show"]
    assert refusal(bot.call, "run.list") == "carl.gate.capability"
    assert refusal(bot.call, "consent.set", flag="telemetry", value="on") == "carl.gate.capability"
    monkeypatch.setenv("CARL_IDENTITY", bot.token)
    listed = [line.split()[0] for line in carl("--help").out.splitlines() if line[:2] == "  "]
    assert {*listed} & {name.partition(".")[0] for name in index.OPERATIONS} == {"data", "identity"}
    assert carl("run", "list").code == 3


def test_the_index_tells_the_truth_about_who_an_operation_is_for():
    for name, entry in index.OPERATIONS.items():
        operation = index.load(name)
        arguments = {p.name: "x" if p.required else p.default for p in operation.parameters}
        try:
            first = next(iter(operation.effects(Context(), arguments)), None)
        except api.CarlError:
            first = None
        assert (first == "govern") <= (not entry.for_agents), name


def test_the_exchange_follows_the_rfcs(agent, scratch):
    (scratch / "part one").mkdir()
    bot = agent()
    request = {
        "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
        "subject_token": bot.token,
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "scope": "data.check run.l*",
        "resource": (scratch / "part one").as_uri(),
    }
    reply = tokens.exchange(request, "kid", 10**9)
    claims = jwt.decode(reply["access_token"], options={"verify_signature": False})
    parent = jwt.decode(bot.token, options={"verify_signature": False})
    assert (claims["sub"], claims["act"], claims["aud"]) == (
        "bot",
        {"sub": "kid"},
        request["resource"],
    )
    assert claims["scope"] == reply["scope"] == "data.check run.layers run.list run.logs"
    assert claims["exp"] == parent["exp"]
    assert reply["issued_token_type"] == request["subject_token_type"]
    kid = Agent(reply["access_token"], bot.session)
    assert refusal(kid.call, "run.list") == "carl.identity.invalid_target"
    assert gate.run("run.list", {}, kid.context(cwd=scratch / "part one")) == []
    again = request | {"subject_token": kid.token, "scope": "run.list"}
    assert refusal(tokens.exchange, again, "grandchild", 60) == "carl.identity.invalid_request"


PATTERNS = st.lists(
    st.sampled_from(["*", "data.*", "run.*", "identity.*", "*.list", "train", "data.check"]),
    min_size=1,
    max_size=3,
)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(held=PATTERNS, wanted=PATTERNS)
def test_a_delegate_is_made_exactly_when_it_is_strictly_narrower(agent, held, wanted):
    held = [*held, "identity.delegate"]
    parent, has, wants = agent(can=held), {*tokens.expand(held)}, {*tokens.expand(wanted)}
    if wants <= has - {"identity.delegate"}:
        assert {*tokens.verify(child_of(parent, can=wanted).token).capabilities} == wants
    else:
        assert refusal(child_of, parent, can=wanted) == "carl.identity.invalid_scope"


def test_a_delegate_stays_within_its_parents_folder(agent, scratch):
    (scratch / "link").symlink_to(scratch.parent)
    for folder in ("..", "link", "/"):
        assert refusal(child_of, agent(), project=folder) == "carl.identity.invalid_target"


def test_a_token_ends_when_it_expires_or_its_parent_is_revoked(carl, agent, scratch):
    old = tokens.issue("old", ["*"], scratch, "session", -1)["access_token"]
    assert refusal(Agent(old, "").call, "run.list") == "carl.identity.expired"
    kid = child_of(agent())
    assert kid.call("run.list") == []
    assert carl("identity", "revoke", "bot").code == 0
    assert refusal(kid.call, "run.list") == "carl.identity.revoked"
    found = carl("identity", "list", "--all", "--json").json
    assert [each["status"] for each in found] == ["revoked", "revoked", "expired"]


def test_a_forged_or_empty_token_is_nobody(carl, agent, monkeypatch):
    claims = jwt.decode(agent(can=["run.list"]).token, options={"verify_signature": False})
    forged = jwt.encode(claims, Ed25519PrivateKey.generate(), "EdDSA")
    for token in (forged, jwt.encode(claims, None, "none"), "", " ", "é.\udcff.c"):
        monkeypatch.setenv("CARL_IDENTITY", token)
        done = carl("run", "list", "--json")
        assert (done.code, done.error["code"]) == (3, "carl.identity.invalid")
    monkeypatch.delenv("CARL_IDENTITY")
    denied = carl("ledger", "show", "--outcome", "denied", "--json").json
    assert [block["step"]["actor"] for block in denied] == ["agent:unverified"] * 5


def test_of_several_tokens_the_narrowest_counts(agent):
    parent = agent()
    kid = child_of(parent)
    assert tokens.narrowest([kid.token, parent.token]).name == "bot/kid"
    assert refusal(tokens.narrowest, [kid.token, agent().token]) == "carl.identity.invalid"


def test_a_home_folder_is_no_project(scratch, monkeypatch):
    monkeypatch.setenv("HOME", str(scratch))
    with pytest.raises(InputError, match="whole home"):
        api.call("identity.issue", name="bot")


def test_unsetting_the_variable_sheds_nothing(agent):
    inner = ["env", "-u", "CARL_IDENTITY", COMMAND, "identity", "show", "--json"]
    done = subprocess.run(
        [sys.executable, "-c", "import subprocess, sys; subprocess.run(sys.argv[1:])", *inner],
        env=os.environ | {"CARL_IDENTITY": agent().token},
        capture_output=True,
    )
    assert json.loads(done.stdout)["name"] == "bot"


def test_an_agents_scorer_is_the_agent(agent, scratch):
    (scratch / "rows.csv").write_text("completion,answer\n1,1\n")
    (scratch / "who.py").write_text(f"""
import json, pathlib, subprocess, carl
def score(completion, **_):
    shown = subprocess.run([{COMMAND!r}, "identity", "show", "--json"], capture_output=True).stdout
    names = json.loads(shown)["name"], carl.call("identity.show")["name"]
    pathlib.Path("names").write_text(" ".join(names))
    return 1
""")
    agent(approve=True).call("eval.score", file="rows.csv", scorer="who.py:score")
    assert (scratch / "names").read_text() == "bot bot"
    assert api.call("identity.show")["kind"] == "person"


@pytest.mark.slow
def test_a_detached_run_goes_on_under_its_one_approval(agent, project):
    project(training={"steps": 2}, eval={"gate": "none"})
    started = agent(approve=True).call("train", detach=True)
    api.call("run.logs", run=started["run_id"], follow=True)
    assert api.call("run.show", run="last")["status"] == "completed", Path(
        started["run_dir"], "output.log"
    ).read_text()
    deadline = time.monotonic() + 30
    while len(steps := api.call("trace.list", action="train")) < 2 and time.monotonic() < deadline:
        time.sleep(0.05)
    assert [(step["actor"], step["outcome"]) for step in steps] == [("agent:bot", "ok")] * 2
    assert {each["status"] for each in api.call("approval.list", everything=True)} == {"used"}
