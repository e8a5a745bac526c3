"""`carl trace export`, and reading what it wrote."""

import json
from pathlib import Path

import pytest

from carl.agent import sessions
from carl.agent.trajectories import reading
from carl.runtime import gate, trace
from carl_core.errors import InputError
from tests import tiny
from tests.chatting import Chat
from tests.hub import READ_TOKEN, hub_fixture
from tests.provider_server import call, say

hub, slow = hub_fixture, pytest.mark.slow
NOTHING = "carl.trace.nothing_to_export"
WITH_CALLS = (
    "{{ bos_token }}{% for t in tools or [] %}{{ t.function.name }} {% endfor %}"
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} "
    "{% for c in m.tool_calls or [] %}{{ c.function.name }} "
    "{{ c.function.arguments.values() | join(' ') }} {% endfor %}"
    "<end> {% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


@pytest.fixture
def turn(provider, scratch):
    (scratch / ".carl").mkdir()
    for name in ("apple", "pear", "plum"):
        (scratch / name).write_text("fruit\n")
    gate.call("trust.acknowledge")

    def take(prompt, *replies):
        provider.script(*replies)
        (chat := Chat())(prompt)
        return chat

    return take


def read(path, **how):
    return call("file_read", {"path": path}, **how)


def rows_of(text):
    return [json.loads(line) for line in text.splitlines()]


def test_sft_holds_good_work_with_its_failed_calls_masked(turn, carl):
    turn("Read it.", call("file_read", '{"path": "app'), read("cat"), read("apple"), say("Fruit."))
    turn("Say something.", say(""))
    done = carl("trace", "export")
    (row,) = rows_of(done.out)
    replies = [each for each in row["messages"] if each["role"] == "assistant"]
    assert [each.get("weight") for each in replies] == [0, None, None]
    assert [each["role"] for each in row["messages"]].count("tool") == 2
    assert replies[1]["tool_calls"][0]["function"]["arguments"] == {"path": "apple"}
    assert row["written_by"]["model"] == "test-model" and "Left out 1: it failed" in done.err


@slow
def test_pairs_are_a_correction_or_the_same_request_done_well_and_badly(turn, carl):
    turn("Hello.", say("Hello."))
    none = carl("trace", "export", "--format", "preference", "--json")
    assert (none.code, none.error["code"]) == (1, NOTHING) and "corrected" in none.error["hint"]
    turn("Read one.", read("cat"), read("apple", text="Sorry."), say("Fruit."))
    turn("Look, then read.", read("dog"), call("file_list"), read("pear"), say("Fruit."))
    turn("Read the plum.", read("fox"), say("It is a fox."))
    turn("Read the plum.", read("plum"), say("Fruit."))
    turn("Read something else.", read("red"), say("It is red."))
    pairs = gate.call("trace.export", format="preference")

    def path(side):
        (reply,) = side
        return reply["content"] + reply["tool_calls"][0]["function"]["arguments"]["path"]

    assert [
        (it["prompt"][-1]["content"], path(it["chosen"]), path(it["rejected"])) for it in pairs
    ] == [
        ("Read one.", "apple", "cat"),
        ("Read the plum.", "plum", "fox"),
    ]


@slow
@pytest.mark.parametrize("format", ["sft", "preference", "trajectories"])
def test_nothing_private_is_exported(turn, carl, scratch, monkeypatch, format):
    monkeypatch.setenv("HOME", str(scratch.parent))
    late, mail, card = "later-known-as-a-key-123", "ann.lee@acme-mail.org", "4111 1111 1111 1111"
    (scratch / "people").write_text(f"Ann\n{mail}\ncard {card}\nDB_PASSWORD=hunter2222\n{late}\n")
    wrong = call("file_read", {"path": mail, "phone": 4155552671, "password": "swordfish99"})
    turn(
        f"Read {scratch}/people for {mail}.", wrong, read(f"{scratch}/people"), say(f"Try {mail}.")
    )
    monkeypatch.setenv("SOME_API_KEY", late)
    out = carl("trace", "export", "--format", format).out
    for private in (late, mail, card, "hunter2222", "swordfish99", "4155552671", scratch.parent):
        assert str(private) not in out
    assert "~/work/people" in out
    for message in rows_of(out)[0].get("messages", ()):
        if message["role"] == "tool":
            assert json.loads(message.get("content") or message["text"])
        assert all(json.loads(each["arguments"]) for each in message.get("calls", ()))


@slow
@pytest.mark.parametrize(("format", "method"), [("sft", "sft"), ("preference", "dpo")])
def test_an_export_is_checked_and_trained_on_with_no_drops(turn, carl, scratch, format, method):
    for n, name in enumerate(["apple", "pear", "plum"] * 2):
        turn(f"{name} {'red ' * n}", read("cat"), read(name), say("fruit"))
    model = tiny.save_model(scratch / "m", template=WITH_CALLS, max_position_embeddings=4096)
    assert carl("trace", "export", "--format", format, "--output", "rows.jsonl").code == 0
    checked = carl("data", "check", "rows.jsonl", "--model", model, "--json").json
    assert (checked["kept"], checked["dropped"]) == (6, [])
    words = ("--data", "rows.jsonl", "--model", model, "--set", "training.steps=2", "--json")
    trained = carl("train", *words)
    assert trained.json.get("status") == "completed", trained.out
    assert [each["stage"] for each in trained.history] == [method] * 2
    assert not [code for code in trained.warning_codes if "drop" in code]

    carl("trace", "export", "--format", format, "--output", "rows.jsonl", "--mark", "--force")
    assert carl("data", "check", "rows.jsonl", "--json").json["model_written"] == 6
    assert carl("train", *words).error["code"] == "carl.data.too_few_rows"
    assert carl("train", *words, "--set", "eval.gate=none").json["status"] == "completed"


@slow
def test_talk_alone_suits_a_template_with_no_tools(turn, carl, scratch):
    turn("apple", say("fruit"))
    turn("Read one.", read("apple"), say("fruit"))
    model = tiny.save_model(scratch / "m", max_position_embeddings=4096)
    carl("trace", "export", "--no-tools", "--output", "rows.jsonl")
    checked = carl("data", "check", "rows.jsonl", "--model", model, "--json").json
    assert (checked["kept"], checked["dropped"]) == (1, [])


@slow
def test_every_format_and_plain_data_are_read_back(turn, carl, scratch):
    turn("Read one.", read("cat"), read("apple"), say("Fruit."))
    (kept,) = reading.recorded(scratch, pytest.fail)
    for format in ("trajectories", "sft", "preference"):
        carl("trace", "export", "--format", format, "--output", f"{format}.jsonl")
        (found,) = reading.from_file(Path(f"{format}.jsonl"))
        assert (found.request, found.system, found.tools) == ("Read one.", kept.system, kept.tools)
        last = found.decisions[-1]
        assert (last.operation, last.outcome, found.succeeded) == ("file.read", "ok", True)
    assert reading.from_file(Path("trajectories.jsonl"))[0].decisions == kept.decisions
    (scratch / "plain.csv").write_text("question,answer\nTwo and two?,4\n")
    (plain,) = reading.from_file(Path("plain.csv"))
    assert [each.text for each in plain.messages] == ["Two and two?", "4"]
    with Path("trajectories.jsonl").open("a") as file:
        file.write('{"trajectory_format": 1, "time": 0}\n')
    with pytest.raises(InputError, match="Line 2"):
        reading.from_file(Path("trajectories.jsonl"))


@slow
def test_filters_listing_and_bad_input(turn, carl, scratch, monkeypatch):
    first = turn("One [bold].", say("1"))
    turn("Two.", read("cat"), say("2"))
    assert "One [bold]." in carl("trace", "trajectories").out
    (failed,) = carl("trace", "trajectories", "--failed", "--json").json
    assert "file_read" in carl("trace", "trajectories", failed["id"][:6]).out

    def count(*flags):
        return len(carl("trace", "export", "--format", "trajectories", *flags).out.splitlines())

    assert [count(), count("--session", first.session), count("--source", "note")] == [2, 1, 0]
    assert [count("--since", "1h"), count("--since", "2999-01-01")] == [2, 0]
    (scratch / "mine.jsonl").write_text("mine")
    for flags in (
        *(["--format", "csv"], ["--since", "soon"], ["--source", "x"], ["me/repo"]),
        *(["--output", "mine.jsonl"], ["--output", "."], ["--output", "rows.csv"]),
    ):
        assert carl("trace", "export", *flags, "--json").error["code"] == "carl.usage.invalid"
    assert (scratch / "mine.jsonl").read_text() == "mine"
    monkeypatch.chdir(scratch.parent)
    assert [count(), count("--all")] == [0, 2]


@slow
def test_uploads_are_private_and_add_up(turn, carl, hub):
    def there():
        return rows_of(hub.repo("tester/carl-traces", "dataset").files["sft/train.jsonl"].decode())

    first = turn("One.", say("1"))
    carl("trace", "export")
    assert hub.requests == []
    assert "datasets/tester/carl-traces" in carl("trace", "export", "--upload").out
    assert hub.repo("tester/carl-traces", "dataset").private
    assert "publish" in trace.steps(action="trace.export")[-1].details["effects"]
    again = carl("trace", "export", "--upload", "--json").json["upload"]
    assert (again["commit"], again["added"]) == (None, 0)
    sessions.delete(first.session)
    turn("Two.", say("2"))
    hub.faults["/commit/"] = 400
    assert carl("trace", "export", "--upload", "--json").error["code"] == "carl.push.failed"
    hub.faults.clear()
    carl("trace", "export", "--upload")
    assert [row["messages"][-1]["content"] for row in there()] == ["1", "2"]


@slow
def test_an_upload_that_is_refused_sends_nothing(turn, carl, hub, monkeypatch):
    turn("One.", say("1"))
    public = hub.seed("tester/open", {"README.md": ""}, kind="dataset")
    odd = hub.seed("tester/odd", {"sft/train.jsonl": "mine"}, kind="dataset", private=True)

    def refusal(repo):
        return carl("trace", "export", "--upload", repo, "--json").error["code"]

    assert refusal("tester/open") == "carl.push.public_repo"
    assert refusal("odd") == "carl.push.exists"
    assert refusal("other/traces") == "carl.push.denied"
    assert refusal("a/b/c") == "carl.usage.invalid"
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    assert refusal("tester/new") == "carl.push.denied"
    assert len(public.commits) == len(odd.commits) == 1 and len(hub.repos) == 2
