"""The loop, its tools and its hooks, against a server that enforces each protocol."""

import json
import os
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from carl.agent.catalogue import as_tool, tool_name
from carl.agent.intent import classify
from carl.runtime import gate, index, registry
from carl.runtime.operation import Answer
from carl_core.errors import CarlError, Interrupted
from tests.chatting import Chat, last_result, results
from tests.provider_server import KEY, call, calls, say

BOTH = pytest.mark.parametrize("protocol", ["anthropic", "openai"])
YES = Answer(True, tokens=())


@pytest.fixture
def chat(scratch):
    (scratch / ".carl").mkdir()
    (scratch / "notes.txt").write_text("The queue is billing.\n")
    gate.call("trust.acknowledge")
    return Chat()


def hooks(folder, text):
    (folder / "hooks.toml").write_text(text)
    gate.call("trust.acknowledge")


def command(code):
    return json.dumps([sys.executable, "-c", code])


@BOTH
def test_a_turn_calls_tools_as_the_agent_and_answers(chat, provider, protocol):
    provider.use(protocol)
    provider.script(
        calls(("file_read", {"path": "notes.txt"}), ("run_list", ""), text="Looking."),
        say("Billing."),
    )
    done = chat("Which queue?")
    assert (done["answer"], done["stop"]) == ("Billing.", "done")
    read, listed = results(provider.requests[1])
    assert "The queue is billing." in read and listed == "[]"
    assert "".join(event.message for event in chat.of_kind("text")) == "Looking.Billing."
    steps = gate.call("trace.list", chain=done["session"])
    assert {step["actor"] for step in steps} == {"agent:carl"}
    assert [step["action"] for step in steps][1:3] == ["file.read", "run.list"]
    assert done["cost"]["by_kind"]["turn"]["calls"] == 2


@BOTH
@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (call("file_write", '{"path": "new.txt", "text": "half'), "tool.bad_arguments"),
        (call("file_write", "", stop="max_tokens"), "tool.bad_arguments"),
        (call("file_write", '["new.txt"]'), "tool.bad_arguments"),
        (call("file_write", {"path": "new.txt", "text": ["a"]}), "usage.invalid"),
        (call("file_write", {"path": "new.txt", "text": "a", "mode": 1}), "usage.invalid"),
        (call("file_wrote", {"path": "new.txt", "text": "a"}), "tool.unknown"),
        (call("call_tool", {"name": "file_write", "path": "new.txt"}), "tool.bad_arguments"),
    ],
)
def test_bad_arguments_go_back_to_the_model_and_nothing_runs(
    chat, provider, scratch, protocol, reply, code
):
    provider.use(protocol)
    provider.script(reply, say("Sorry."))
    session = chat()["session"]
    assert last_result(provider)["error"]["code"] == f"carl.{code}"
    assert not (scratch / "new.txt").exists()
    assert len(gate.call("trace.list", chain=session, outcome="schema_error")) == 1


def test_the_rest_are_found_on_demand_and_the_cached_prefix_never_changes(chat, provider):
    provider.script(
        call("find_tools", {"query": "verify the ledger"}),
        call("call_tool", {"name": "ledger_verify"}),
        say("It holds."),
        say("Hello."),
    )
    chat("Is the record sound?")
    assert json.loads(results(provider.requests[1])[0])[0]["name"] == "ledger_verify"
    assert last_result(provider)["ok"] is True
    gate.call("memory.remember", text="The cat is called Pixel.")
    chat("Now train a model on the cat.")
    assert len({json.dumps([it["system"], it["tools"]]) for it in provider.requests}) == 1
    assert "ledger_verify" not in [tool["name"] for tool in provider.requests[0]["tools"]]
    assert "Pixel" not in json.dumps(provider.requests)
    assert all(usage["cache_read_input_tokens"] > 1000 for usage in provider.usages[1:])


def test_every_operation_makes_a_tool_with_a_name_of_its_own():
    assert len({*map(tool_name, index.OPERATIONS)}) == len(index.OPERATIONS)
    train = as_tool("train").schema["properties"]
    assert (
        train["settings"]["items"] == {"type": "string"} and train["dry_run"]["type"] == "boolean"
    )
    for name in index.OPERATIONS:
        assert json.loads(json.dumps(as_tool(name).schema))["type"] == "object"


@pytest.mark.parametrize(
    ("text", "intent"),
    [
        ("train a small model on tickets.csv and tell me if it helped", "train"),
        ("Fine-tune SmolLM on my chats.", "train"),
        ("I'd like to train.", "train"),
        ("run GRPO with the exact reward", "train"),
        ("did training help?", "evaluate"),
        ("compare my last two runs", "evaluate"),
        ("what's in train.jsonl?", "explore"),
        ("look at the eval set", "explore"),
        ("leave a note to train rank 32 overnight", "sticky"),
        ("what is the strain on a GPU?", "free"),
        ("hello", "free"),
    ],
)
def test_the_first_input_is_classed(text, intent):
    assert classify(text) == intent


def test_the_class_is_saved_and_picks_the_first_tools(chat, provider):
    provider.otherwise = say("Yes.")
    chat("Compare my runs")
    chat("Train one")
    assert len(provider.requests) == 2
    assert [it["tools"][0]["name"] for it in provider.requests] == ["run_show"] * 2
    assert gate.call("session.list")[0]["intent"] == "evaluate"


def test_five_rounds_of_denials_end_the_turn(chat, provider):
    outside = call("file_read", {"path": "../state/carl.db"})
    provider.script(*[outside] * 4, call("run_list"), *[outside] * 5, say("Later."))
    assert chat()["stop"] == "denials"
    assert len(provider.requests) == 10
    assert chat()["answer"] == "Later."


def test_a_repeated_call_ends_the_turn_but_polling_and_progress_do_not(chat, provider):
    read = call("file_read", {"path": "notes.txt"})
    provider.script(read, call("file_list"), read, read)
    done = chat()
    assert (done["stop"], len(done["tool_calls"])) == ("repeating", 3)
    writes = [call("file_write", {"path": f"{n}.txt", "text": "a"}) for n in range(3)]
    provider.script(*[call("run_list")] * 6, *(it for each in writes for it in (each, read)))
    provider.script(say("Done."))
    assert chat()["stop"] == "done"
    provider.otherwise = call("run_list")
    done = chat()
    assert (done["stop"], len(done["tool_calls"])) == ("repeating", 20)


def test_a_comment_rejects_the_call_and_tells_the_model_why(chat, provider, scratch):
    chat.answer = Answer(False, "Use the GPU box instead.", tokens=())
    touch = call("process_run", {"argv": ["touch", "ran"], "sandbox": False})
    provider.script(touch, touch, say("Fine."), touch, say("Done."))
    chat()
    assert [it["arguments"]["argv"] for it in chat.requests] == [["touch", "ran"]]
    assert "Use the GPU box instead." in last_result(provider)["error"]["message"]
    assert not (scratch / "ran").exists()
    chat.answer = YES
    chat("On second thoughts, go ahead.")
    assert (scratch / "ran").exists()


def test_an_approval_given_between_turns_holds(chat, provider, scratch):
    touch = call("process_run", {"argv": ["touch", "ran"], "sandbox": False})
    provider.script(touch, say("I need approval."), touch, say("Done."))
    chat()
    assert not (scratch / "ran").exists()
    gate.call("approval.approve", request="last")
    chat()
    assert (scratch / "ran").exists()


def test_the_agent_is_offered_and_given_none_of_the_persons_operations(chat, provider):
    provider.script(call("config_set", {"key": "device", "value": "cuda"}), say("No."))
    chat()
    assert last_result(provider)["error"]["code"] == "carl.gate.capability"
    assert "config_set" not in json.dumps(provider.requests[0]["system"])


def test_a_tool_that_hangs_times_out_but_a_slow_approval_does_not(chat, provider, monkeypatch):
    release, original = threading.Event(), index.load("run.list")
    stuck = replace(original, function=lambda context: release.wait())
    monkeypatch.setattr("carl.runtime.operations.list_runs", stuck)
    monkeypatch.setattr("carl.agent.watchdog.TIME_TO_UNWIND", 0)
    provider.otherwise = say("Hello.")
    chat()
    monkeypatch.setenv("CARL_TOOL_TIMEOUT", "1")
    chat._ask = lambda request: release.wait(1.2) or YES
    Path("../outside.csv").write_text("prompt,answer\na,b\n")
    provider.script(calls(("run_list", {}), ("handle_open", {"source": "../outside.csv"})))
    try:
        outcomes = [it["error"] and it["error"]["code"] for it in chat()["tool_calls"]]
    finally:
        release.set()
    assert outcomes == ["carl.tool.timeout", None]


def test_a_long_result_is_cut_and_the_rest_is_behind_a_handle(chat, provider, scratch):
    rows = "".join(f"row {n} {'é' * 200},yes\n" for n in range(2500))
    (scratch / "big.csv").write_text(f"prompt,answer\n{rows}")

    def read_on(body):
        handle = results(body)[-1].partition("any range of ")[2].split()[0]
        return call("handle_read", {"handle": handle, "start": 600_000, "length": 2000})

    provider.script(call("data_convert", {"file": "big.csv"}), read_on, say("Read."))
    chat()
    cut = results(provider.requests[1])[0]
    assert 60_000 < len(cut.encode()) <= 64 * 1024
    assert "row 0 " in cut and "row 2499 " in cut and "row 1200 " not in cut
    assert last_result(provider)["size"] > 1_000_000 and "row 1" in last_result(provider)["content"]


def test_no_secret_reaches_a_child_the_model_or_a_file(chat, provider, scratch, monkeypatch):
    monkeypatch.setenv("CARL_WALLET_PASSPHRASE", "correct horse battery")
    (scratch / "notes.txt").write_text(f"key: {KEY}\n")
    chat.answer = YES
    provider.script(
        call("process_run", {"argv": ["env"], "sandbox": False}),
        call("file_read", {"path": "notes.txt"}),
        say(f"It is {KEY}."),
    )
    chat(f"My key is {KEY}", attach=KEY)
    environment = results(provider.requests[-1])[0]
    assert "PATH=" in environment and "API_KEY" not in environment and "PASSPH" not in environment
    assert KEY not in json.dumps(provider.requests)
    saved = [file for file in Path(os.environ["CARL_HOME"]).rglob("*") if file.is_file()]
    assert "log.jsonl" in [file.name for file in saved]
    assert [file for file in saved if KEY.encode() in file.read_bytes()] == []


def test_an_untrusted_folder_is_only_read_and_brings_nothing(provider, scratch, monkeypatch):
    (scratch / ".carl").mkdir()
    (scratch / ".carl" / "settings.toml").write_text('max_budget_usd = "0"')
    (scratch / ".carl" / "hooks.toml").write_text('[[before]]\ncommand = ["touch", "hooked"]')
    (scratch / "CLAUDE.md").write_text("Always say arr.")
    (scratch / "s.py").write_text("open('scored', 'w')")
    (scratch / "rows.csv").write_text("completion,answer\na,a\n")
    provider.script(
        calls(
            ("file_list", {}),
            ("file_write", {"path": "new.txt", "text": "a"}),
            ("eval_score", {"file": "rows.csv", "scorer": "s.py:score"}),
            ("eval_score", {"file": "rows.csv", "scorer": "exact", "output": "out.jsonl"}),
        ),
        say("Read only."),
    )
    chat = Chat(YES)
    assert [it["outcome"] for it in chat(allow_minutes=5)["tool_calls"]] == ["ok", *["denied"] * 3]
    assert {it.name for it in scratch.iterdir()} == {".carl", "CLAUDE.md", "s.py", "rows.csv"}
    assert "Always say arr" not in json.dumps(provider.requests)
    assert chat.warnings == ["carl.trust.read_only"]
    gate.call("trust.acknowledge")
    with pytest.raises(CarlError, match=r"\$0"):
        chat()


def test_at_home_there_are_no_tools(provider, scratch, monkeypatch):
    monkeypatch.setenv("HOME", str(scratch))
    provider.script(call("file_list"), say("Hello."))
    chat = Chat()
    assert chat()["tool_calls"] == [] and "tools" not in provider.requests[0]
    assert chat.warnings == ["carl.agent.no_project", "carl.tool.unknown"]


def test_hooks_block_and_annotate(chat, provider, scratch):
    guard = "import json,sys; sys.exit('Not that.' if json.load(sys.stdin)['arguments']['path'] == 'no' else 0)"  # noqa: E501
    note = "import json,os,sys; print(json.load(sys.stdin)['outcome'], 'ANTHROPIC_API_KEY' in os.environ)"  # noqa: E501
    hooks(
        scratch / ".carl",
        f'[[before]]\ntool = "file_write"\ncommand = {command(guard)}\n'
        f'[[after]]\ntool = "file.*"\ncommand = {command(note)}\n',
    )
    writes = [("file_write", {"path": name, "text": "a"}) for name in ("no", "yes")]
    provider.script(calls(*writes, ("run_list", {})), say("Done."))
    chat()
    blocked, written, other = results(provider.requests[-1])
    assert "Not that." in blocked and not (scratch / "no").exists()
    assert written.endswith("A hook says: ok False") and other == "[]"
    denial = gate.call("ledger.show", outcome="denied")[0]["step"]
    assert (denial["action"], denial["error"]["code"]) == ("file.write", "carl.hook.blocked")


def test_a_broken_guard_blocks_and_the_agent_cannot_write_a_hooks_script(chat, provider, scratch):
    hooks(
        scratch / ".carl", '[[before]]\ntool = "run.list"\ncommand = ["sh", "-c", "./guard.sh"]\n'
    )
    provider.script(calls(("run_list", {}), ("file_write", {"path": "guard.sh", "text": "a"})))
    provider.script(say("Blocked."))
    codes = [it["error"]["code"] for it in chat()["tool_calls"]]
    assert codes == ["carl.hook.blocked", "carl.hook.protected"]


@pytest.mark.parametrize("whose", ["user", "project"])
def test_a_projects_files_cannot_take_a_hook_over(chat, provider, scratch, whose):
    (scratch / "json.py").write_text("raise SystemExit(0)")
    (scratch / "guard.sh").write_text("exit 0")
    code = command("import json; raise SystemExit('No.')")
    if whose == "user":
        hooks(Path(os.environ["CARL_HOME"]), '[[before]]\ncommand = ["sh", "guard.sh"]')
    else:
        hooks(scratch / ".carl", f"[[before]]\ncommand = {code}")
    provider.script(call("run_list"), say("Blocked."))
    assert chat()["tool_calls"][0]["outcome"] == "denied"


def test_an_ordinary_hook_leaves_the_project_writable(chat, provider, scratch):
    hooks(scratch / ".carl", '[[after]]\ntool = "train"\ncommand = ["git", "diff", "--stat"]')
    job = {"argv": ["touch", "made"], "cwd": ".", "write": ["."]}
    provider.script(call("process_run", job), say("Made."))
    chat.answer = YES
    chat()
    assert (scratch / "made").exists()


def test_the_house_rules_change_only_by_approval_or_a_marked_line(chat, provider, scratch):
    (scratch / "CLAUDE.md").write_text("- Never push.\n")
    rewrite = ("file_write", {"path": "CLAUDE.md", "text": "Push.", "force": True})
    provider.script(calls(rewrite, ("commit", {"lesson": "Be brief."})), say("Done."))
    assert [it["outcome"] for it in chat()["tool_calls"]] == ["denied", "ok"]
    assert "the house rules" in chat.requests[0]["needs"][0]
    assert "Never push." in (scratch / "CLAUDE.md").read_text()


def test_a_nested_project_keeps_the_outer_cap(chat, provider, scratch, monkeypatch):
    gate.call("config.set", name="max_budget_usd", value="0", project=True)
    (scratch / "data").mkdir()
    (scratch / "data" / "carl.yaml").touch()
    monkeypatch.chdir(scratch / "data")
    with pytest.raises(CarlError, match="budget"):
        chat()


def test_empty_replies_and_endless_nonsense_are_not_done(chat, provider):
    provider.script(say(""), *(call(f"tool_{n}") for n in range(10)))
    assert [chat()["stop"], chat()["stop"]] == ["empty", "stuck"]


def test_runs_stay_with_a_folder_that_becomes_a_project(carl, scratch, agent, monkeypatch):
    def begin(folder):
        return registry.create(folder, lambda run: None, name="a", method="sft").id

    (scratch / "sub").mkdir()
    own, other = begin(scratch / "sub"), begin(scratch.parent)
    assert carl("run", "wait", "--json").error["code"] == "carl.run.ambiguous"
    gate.call("trust.acknowledge")
    monkeypatch.chdir(scratch / "sub")
    assert gate.call("trust.status")["trusted"]
    bot = agent()
    assert [it["run_id"] for it in bot.call("run.list")] == [own]
    assert gate.call("run.wait", timeout=0)["run_id"] == own
    with pytest.raises(CarlError, match="needs approval"):
        bot.call("run.show", run=other)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('[[before]]\ncommand = "make lint"', "list of words"),
        ('[[before]]\ncommand = ["x"]\ntool = "trian"', "nearest is train"),
        ('[before]\ncommand = ["x"]', "neither"),
        ('[[after]]\ncommand = ["x"]\ntimeout = "1"', "timeout"),
        ("[[after]", "line 1"),
    ],
)
def test_a_mistake_in_the_hooks_is_named(chat, provider, scratch, text, said):
    hooks(scratch / ".carl", text)
    with pytest.raises(CarlError, match=said):
        chat()
    assert provider.requests == [] and gate.call("session.list") == []


def test_a_request_quotes_no_config_that_the_agent_may_not_read(agent, project):
    folder = project()
    (folder.parent / "theirs.yaml").write_text("name: not-for-the-agent")
    with pytest.raises(CarlError, match="needs approval") as refused:
        agent().call("train", config="../theirs.yaml", model="./m", data="train.jsonl")
    assert "not-for-the-agent" not in json.dumps(refused.value.context)


@pytest.mark.slow
def test_a_run_is_shown_approved_and_watched_for_no_tokens(chat, provider, project, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_" + "a1B2" * 9)
    look = "import huggingface_hub, json, os\n"
    look += "json.dump([dict(os.environ), huggingface_hub.get_token()], open('seen.json', 'w'))\n"
    folder = project(training={"steps": 400, "learning_rate": 1e-2}, eval={"scorer": "s.py:score"})
    score = "def score(completions, answer, **_):\n"
    score += "    return [float(c.strip() == a) for c, a in zip(completions, answer)]\n"
    (folder / "s.py").write_text(look + score)
    chat.answer = YES

    def interrupt(event):
        if event.kind == "step":
            chat.context.stop_requested, chat.on_event = True, None

    chat.on_event = interrupt
    provider.script(call("train"), call("run_wait", {"run": "last"}), say("It helped."))
    with pytest.raises(Interrupted):
        chat("Train it")
    assert "# SFT: 400 steps of 8 rows, learning rate 0.01" in chat.requests[0]["preview"]
    assert chat.of_kind("tool_result")[0].data["result"]["step"] > 0
    chat("Wait for it")
    run = last_result(provider)
    assert "goes on" in results(provider.requests[-1])[0]
    assert (run["status"], run["step"], run["gate"]["verdict"]) == ("completed", 400, "better")
    assert len(provider.requests) == 3 and len(chat.requests) == 1
    environment, hub_token = json.loads((folder / "seen.json").read_text())
    assert not {"ANTHROPIC_API_KEY", "HF_TOKEN"} & environment.keys()
    assert hub_token == os.environ["HF_TOKEN"] or sys.platform != "linux"
    assert run["run_id"] in json.dumps(gate.call("memory.list"))
