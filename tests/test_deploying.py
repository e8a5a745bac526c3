"""Approving, deploying and rolling back."""

import hashlib
import subprocess
import sys
from pathlib import Path

import pytest

from carl.evolution.deploying import flow
from carl.runtime import deployments, gate
from carl.runtime.operation import Context
from carl_core.errors import CarlError
from tests.conftest import COMMAND
from tests.deploying import (
    BETTER,
    CONFIG,
    KEY,
    approve,
    blocks,
    configure,
    in_library,
    live,
    of_agent,
    prompt,
    waiting,
)

slow = pytest.mark.slow


def code_of(call, *given, **more):
    with pytest.raises(CarlError) as raised:
        call(*given, **more)
    return raised.value.code


def set_level(level):
    return gate.call("ledger.policy.set", level=level)


def test_a_deployment_is_a_block_an_artifact_and_the_config(carl):
    evolution = waiting()
    done = carl("evolve", "approve", "last")
    assert done.code == 0 and "router.prompt" in done.out
    assert Path("carl.yaml").read_text().count("#") == 3 and "3e-5" in Path("carl.yaml").read_text()
    assert (prompt(), live(), in_library()) == ("New.",) * 3
    assert (evolution.read()["state"], evolution.read()["outcome"]) == ("completed", "deployed")
    artifact = gate.call("genome.show", artifact="router.prompt")
    (told,) = [each["input"] for each in blocks("evolve.deploy")]
    hashes = [hashlib.sha256(text).hexdigest() for text in (b"Old.", b"New.")]
    assert [told["before_sha256"], told["after_sha256"]] == hashes
    assert (told["target"], told["autonomy"], told["artifact"]) == (KEY, "human", artifact["id"])
    assert told["comparison"] == artifact["provenance"]["outcome"] == BETTER
    assert told["approved_by"].startswith("person:") and in_library(told["replaced"]) == "Old."
    assert carl("evolve", "approve", "last", "--json").error["code"] == "carl.evolve.closed"

    assert "earlier prompt again" in carl("evolve", "rollback").out
    assert (Path("carl.yaml").read_text(), live(), in_library()) == (CONFIG, None, "Old.")
    assert len(blocks("evolve.undeploy")) == 1
    assert gate.call("ledger.verify")["ok"] and gate.call("genome.verify")["ok"]


@pytest.mark.parametrize("change", [{"verdict": "inconclusive"}, {"passed": False}])
def test_only_better_is_deployed(change):
    assert code_of(approve, waiting(gate=BETTER | change)) == "carl.evolve.not_better"
    assert (prompt(), live()) == ("Old.", None)


@slow
def test_a_rejection_is_final(carl):
    evolution = waiting()
    assert "rejected" in carl("evolve", "reject", evolution.id[:5], "--comment", "Too curt.").out
    assert (code_of(approve, evolution), prompt()) == ("carl.evolve.closed", "Old.")
    assert code_of(gate.call, "evolve.rollback") == "carl.evolve.not_deployed"
    running = waiting(state="scoring", gate=None, winner=None)
    assert code_of(approve, running) == "carl.evolve.closed"


@slow
def test_a_winner_over_another_text_is_stale():
    first, second = waiting("One."), waiting("Two.")
    approve(first)
    assert code_of(approve, second) == "carl.evolve.stale"
    assert (second.read()["outcome"], prompt(), live()) == ("stale", "One.", "One.")


@slow
def test_rolling_back_goes_further_each_time():
    first = waiting("One.")
    approve(first)
    approve(waiting("Two."))
    approve(waiting("One."))
    assert deployments.versions(Path.cwd(), KEY) == ["One.", "Two."]
    assert code_of(gate.call, "evolve.rollback", evolution=first.id) == "carl.evolve.not_deployed"
    gate.call("genome.gc", days=0)
    for text, deployed in [("Two.", "Two."), ("One.", "One."), ("Old.", None)]:
        gate.call("evolve.rollback")
        assert (prompt(), live()) == (text, deployed)
        assert flow.standing(first.id)["status"] != "superseded" or text == "Two."
    assert Path("carl.yaml").read_text() == CONFIG and gate.call("genome.verify")["ok"]


@slow
@pytest.mark.parametrize(
    ("edit", "config", "after"),
    [
        (("New.", "Mine."), "edited", "Mine."),
        (("3e-5", "1e-4"), "restored", "Old."),
        (("name:", "nmae:"), "unreadable", "New."),
    ],
)
def test_a_rollback_keeps_what_the_person_wrote(carl, edit, config, after):
    approve(waiting())
    configure(Path("carl.yaml").read_text().replace(*edit))
    done = carl("evolve", "rollback", "--json")
    assert (done.code, done.json["config"], live(), in_library()) == (0, config, None, "Old.")
    assert all(each in Path("carl.yaml").read_text() for each in (edit[1], after))
    assert ("left as it is" in done.err) == (config != "restored")


@slow
def test_a_hand_edit_between_two_deployments_is_what_comes_back():
    approve(waiting("One."))
    configure(CONFIG.replace("Old.", "Mine."))
    approve(waiting("Two."))
    gate.call("evolve.rollback")
    assert (prompt(), live(), in_library()) == ("Mine.", None, "Mine.")


BARE = "model: {base: org/model}\ndata: {train: rows.csv}"
FILES = {
    "no block": BARE,
    "an empty block": f"{BARE}\npreprocessing:\n",
    "flow": f"{BARE}\npreprocessing: {{max_length: 64, system_prompt: x}}\nname: no\n",
    "literal": f"{BARE}\npreprocessing:\n  system_prompt: |  # x\n    a\n    b\n  dedup: exact\n",
    "crlf": CONFIG.replace("\n", "\r\n"),
    "bom": CONFIG.encode("utf-8-sig"),
    "utf-16": CONFIG.encode("utf-16"),
}
TEXTS = [
    "Réponds: «oui» # 是 🙂\n\n- a: {b}\n  c \n",
    "two\nlines\n\n",
    ' a\r\n"b"\t\\ \x85\u2028\x1b',
    "null",
    "1.50",
]


@slow
@pytest.mark.parametrize("file", FILES)
def test_any_text_goes_into_any_config(file):
    configure(FILES[file])
    original, before = Path("carl.yaml").read_bytes(), prompt()
    for text in TEXTS:
        approve(waiting(text))
        assert (prompt(), live(), in_library()) == (text,) * 3
        assert (b"\r\n" in Path("carl.yaml").read_bytes()) == (file == "crlf")
        gate.call("evolve.rollback")
        assert Path("carl.yaml").read_bytes() == original
    approve(waiting())
    configure(b"# Later.\n" + Path("carl.yaml").read_bytes())
    gate.call("evolve.rollback")
    assert prompt() == before and Path("carl.yaml").read_text().startswith("# Later.")


@slow
def test_a_linked_config_stays_linked_and_private():
    Path("ours.yaml").write_text(CONFIG)
    Path("ours.yaml").chmod(0o640)
    Path("carl.yaml").symlink_to("ours.yaml")
    approve(waiting())
    assert Path("carl.yaml").is_symlink() and prompt() == "New."
    assert Path("ours.yaml").stat().st_mode & 0o777 == 0o640


KILL = """
import os, sys
from importlib import import_module
from carl.runtime import gate
where, name, operation = sys.argv[1:]
module = import_module(f"carl.{where}")
real = getattr(module, name)
setattr(module, name, lambda *given, **more: (real(*given, **more), os.kill(os.getpid(), 9)))
gate.call(operation, evolution="last")
"""


def killed_after(where, name, operation="evolve.approve"):
    done = subprocess.run([sys.executable, "-c", KILL, where, name, operation], check=False)
    assert done.returncode == -9


@slow
@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize(
    "point",
    [
        ("evolution.deploying.flow", "_approved"),
        ("runtime.deployments.blocks", "sign"),
        ("evolution.deploying.configs", "deploy"),
        ("genome.store", "put"),
        ("evolution.deploying.shelving", "add"),
        ("evolution.deploying.flow", "_carry_out"),
    ],
    ids=lambda it: it[1],
)
def test_a_killed_deployment_is_finished_once(point, resumed):
    evolution = waiting()
    killed_after(*point)
    assert blocks("evolve.deploy") or (prompt(), live()) == ("Old.", None)
    if resumed:
        flow.go_on(Context(), evolution, None)
    else:
        approve(evolution)
    assert (prompt(), live(), in_library()) == ("New.",) * 3
    assert (len(blocks("evolve.deploy")), evolution.read()["outcome"]) == (1, "deployed")
    gate.call("evolve.rollback")
    assert Path("carl.yaml").read_text() == CONFIG and gate.call("ledger.verify")["ok"]


@slow
def test_half_a_deployment_can_be_rolled_back_and_so_can_half_a_rollback():
    waiting()
    killed_after("evolution.deploying.shelving", "add")
    killed_after("evolution.deploying.configs", "restore", "evolve.rollback")
    gate.call("evolve.rollback")
    assert (Path("carl.yaml").read_text(), live(), in_library()) == (CONFIG, None, "Old.")
    assert len(blocks("evolve.undeploy")) == 1


@slow
def test_an_edit_after_a_kill_is_not_overwritten():
    evolution = waiting()
    killed_after("runtime.deployments.blocks", "sign")
    configure(CONFIG.replace("Old.", "Mine."))
    assert code_of(approve, evolution) == "carl.evolve.stale"
    assert (prompt(), live(), len(blocks("evolve.undeploy"))) == ("Mine.", None, 1)


@slow
def test_approvals_at_once_deploy_once():
    ids = [waiting("One.").id, waiting("Two.").id] * 2
    running = [subprocess.Popen([COMMAND, "evolve", "approve", id]) for id in ids]
    assert [each.wait() for each in running].count(0) == len(blocks("evolve.deploy")) == 1
    assert prompt() == live() == in_library() != "Old."


@slow
def test_the_library_refuses_to_move_what_is_deployed(carl):
    deployed = approve(waiting())
    Path("mine.md").write_text("Mine.")
    add = "add mine.md --kind prompt --name router.prompt --description x --method x --licence mit"
    moves = [f"{move} router.prompt" for move in ("rollback", "retire", "archive")]
    for words in [*moves, f"retire {deployed['replaced']}", f"{add} --supersedes router.prompt"]:
        error = carl("genome", *words.split(), "--json").error
        assert error["code"] == "carl.genome.deployed" and "carl evolve rollback" in error["hint"]
    gate.call("evolve.rollback")
    assert carl("genome", "retire", "router.prompt").code == 0
    assert approve(waiting())["name"] == "router.prompt" and in_library() == "New."


@slow
def test_two_projects_keep_their_own(scratch, monkeypatch):
    first = approve(waiting())
    (scratch.parent / "other").mkdir()
    monkeypatch.chdir(scratch.parent / "other")
    assert live() is None and approve(waiting())["name"] != first["name"]
    gate.call("evolve.rollback")
    assert (live(), deployments.text_for(scratch, KEY, None, None), in_library()) == (
        None,
        "New.",
        "New.",
    )


@slow
@pytest.mark.parametrize("key", ["tool_use", "skill:code"])
def test_an_agents_prompt_or_skill(key):
    first, second = of_agent(key, "Look first."), of_agent(key, "Ask first.")
    deployed = approve(first)
    assert deployments.text_for(Path.cwd(), key, "built in", None) == "Look first."
    kind = gate.call("genome.show", artifact=deployed["name"])["kind"]
    assert kind == ("prompt" if key == "tool_use" else "skill")
    assert code_of(approve, second) == "carl.evolve.stale"
    if kind == "skill":
        gate.call("genome.export", artifact=deployed["name"], folder="code")
        head, body = Path("code/SKILL.md").read_text().split("---\n")[1:]
        assert head.startswith("name: code\ndescription: ") and body.strip() == "Look first."
    approve(of_agent(key, "Think first."))
    gate.call("evolve.rollback")
    assert live(key) == "Look first."
    gate.call("evolve.rollback")
    assert deployments.text_for(Path.cwd(), key, "built in", None) == "built in"


def test_the_level_is_a_rule_that_leaves_the_rest_alone(carl):
    assert set_level("auto")["autonomy"] == "auto" and set_level("human")["default"]
    own = (
        '// @autonomy("auto")\n@id("all; of it")\npermit (principal, action, resource);\n// End.\n'
    )
    Path("own.cedar").write_text(own)
    assert gate.call("ledger.policy.set", file="own.cedar")["autonomy"] == "human"
    set_level("auto")
    assert carl("ledger", "policy", "set", "--autonomy", "supervised").code == 0
    assert "level is supervised" in carl("ledger", "policy", "show").out
    assert blocks("ledger.policy.set")[-1]["output"]["autonomy"] == "supervised"
    assert code_of(set_level, "all") == "carl.usage.invalid"
    set_level("human")
    assert gate.call("ledger.policy.show")["text"] == own
    Path("own.cedar").write_text('@autonomy("Auto") permit (principal, action, resource);')
    assert code_of(gate.call, "ledger.policy.set", file="own.cedar") == "carl.policy.invalid"


@slow
def test_under_human_no_agent_decides_whatever_is_permitted(agent):
    evolution, bot = waiting(), agent(approve=True)
    Path("open.cedar").write_text("permit (principal, action, resource);")
    gate.call("ledger.policy.set", file="open.cedar")
    for name in ("evolve.approve", "evolve.reject"):
        assert code_of(bot.call, name, evolution=evolution.id) == "carl.evolve.needs_person"
    flow.go_on(Context(), evolution, None)
    assert live() is None
    approve(evolution)
    assert code_of(bot.call, "evolve.rollback") == "carl.evolve.needs_person"


@slow
def test_under_supervised_only_another_agent_approves(agent):
    starter, resumer, other = agent("starter"), agent("resumer"), agent("other")
    evolution = waiting(
        by={"label": "agent:starter/kid", "session": starter.session},
        resumed_by=[{"label": "agent:resumer", "session": resumer.session}],
    )
    set_level("supervised")
    mate = gate.call("identity.issue", name="mate", session=starter.session)["access_token"]
    for token in (starter.token, resumer.token, mate, agent("starter").token):
        asked = ("evolve.approve", {"evolution": "last"}, Context(tokens=(token,)))
        assert code_of(gate.run, *asked) == "carl.evolve.own_proposal"
    done = other.call("evolve.approve", evolution=evolution.id)["deployment"]
    assert (done["approved_by"], done["autonomy"], prompt()) == (
        "agent:other",
        "supervised",
        "New.",
    )
    assert code_of(other.call, "evolve.rollback") == "carl.policy.denied"


@slow
def test_an_agents_write_of_the_config_goes_through_the_policy(agent):
    evolution = waiting()
    rule = 'forbid (principal is Agent, action == Action::"write", resource)'
    rule += ' when { resource.relative == "carl.yaml" };'
    Path("own.cedar").write_text(gate.call("ledger.policy.show")["text"] + rule)
    gate.call("ledger.policy.set", file="own.cedar", level="supervised")
    assert code_of(agent().call, "evolve.approve", evolution=evolution.id) == "carl.policy.denied"
    assert (prompt(), evolution.read()["state"]) == ("Old.", "awaiting_approval")


@slow
def test_under_auto_the_policy_deploys_and_says_so():
    set_level("auto")
    first, second, events = waiting(), waiting("Other."), []
    for each in (first, second):
        flow.go_on(Context(emit=events.append), each, None)
    (told,) = [each["input"] for each in blocks("evolve.deploy")]
    assert (told["approved_by"], told["autonomy"], live()) == ("policy:auto", "auto", "New.")
    assert [each.data["code"] for each in events] == ["carl.evolve.stale"]


def texts(count):
    units = (f"unit-{at}" for at in range(count))
    return {unit: deployments.text_for(Path.cwd(), KEY, "Old.", unit) for unit in units}


@slow
def test_a_canary_has_its_share_until_it_is_promoted(carl):
    evolution = waiting()
    for share in ("0", "1", "20", "nan"):
        assert carl("evolve", "approve", "last", "--canary", share).code == 2
    assert "20% of traffic" in carl("evolve", "approve", "last", "--canary", "0.2").out
    given = texts(200)
    assert 10 < [*given.values()].count("New.") < 75 and texts(200) == given
    assert deployments.text_for(Path.cwd(), KEY, "Old.", None) == prompt() == in_library() == "Old."
    for unit, text in given.items():
        deployments.observe(Context(), Path.cwd(), unit, float(text == "New."))
        deployments.observe(Context(), Path.cwd(), unit, float(text != "New."))
    deployments.observe(Context(), Path.cwd(), "never given a text", 0)
    arms = flow.standing(evolution.id)["arms"]
    assert arms["canary"]["n"] + arms["control"]["n"] == 200
    assert (arms["canary"]["mean"], arms["control"]["mean"]) == (1, 0)
    assert code_of(approve, waiting("Other.")) == "carl.evolve.target_busy"
    assert approve(evolution)["status"] == "live" and {*texts(9).values()} == {prompt()} == {"New."}
    assert [each["input"]["share"] for each in blocks("evolve.deploy")] == [0.2, None]
    assert [each["name"] for each in gate.call("genome.list")] == ["router.prompt"]
    gate.call("evolve.rollback")
    assert (prompt(), live(), in_library()) == ("Old.", None, "Old.")


@slow
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_worse_canary_is_withdrawn(by_hand):
    approve(waiting("One."))
    evolution, events = waiting("Two."), []
    artifact = approve(evolution, canary=0.5)["artifact"]
    if by_hand:
        gate.call("evolve.rollback")
    for unit, text in texts(150).items():
        deployments.observe(Context(emit=events.append), Path.cwd(), unit, float(text == "One."))
    assert flow.standing(evolution.id)["status"] == ("rolled_back" if by_hand else "withdrawn")
    told = [each.data["code"] for each in events]
    assert told == ["carl.evolve.withdrawn"] * (not by_hand)
    assert [each["actor"] for each in blocks("evolve.withdraw")] == ["policy:canary"] * len(told)
    assert gate.call("genome.show", artifact=artifact)["state"] == "retired"
    assert {*texts(30).values()} == {prompt(), live(), in_library()} == {"One."}
    assert code_of(approve, evolution) == "carl.evolve.closed"
    assert gate.call("ledger.verify")["ok"]
