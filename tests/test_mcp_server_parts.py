"""Annotations, guests, server tokens and a connection's bookkeeping, with no server process."""

import asyncio
import json
import os
import queue
import struct
from contextlib import closing
from typing import Annotated

import pytest

from carl.agent.servers import store
from carl.bridges import bearer, guests
from carl.bridges.mcp import connection, effects, roster, server, tools, traces
from carl.bridges.mcp.connection import Connection, Terms
from carl.bridges.mcp.progress import Progress
from carl.runtime import gate, index, shielding
from carl.runtime.access import allowances
from carl.runtime.access.audiences import canonical
from carl.runtime.operation import About, Context, Event, Use
from carl_core.errors import CarlError

URL = "http://127.0.0.1:8765/mcp"


@pytest.fixture(autouse=True)
def trusted(scratch):
    (scratch / ".carl").mkdir()
    gate.call("trust.acknowledge")


@pytest.fixture
def connected(agent, scratch):
    made = Connection(Context(), agent().token, scratch)
    yield made
    if gate.call("identity.list"):
        made.close()


def call(on, name, /, **arguments):
    return on.start(name, arguments, lambda event: None).reply.result(30)


def code_of(work, *arguments):
    with pytest.raises(CarlError) as raised:
        work(*arguments)
    return raised.value.code


@pytest.mark.slow
def test_every_tool_is_well_formed_and_promises_no_less_than_it_declares():
    from jsonschema import Draft202012Validator

    names = tools.wanted(["*"])
    assert {*effects.BOUNDED} <= {it for it in names if index.load(it).fixed is None}
    listed = {name: tools.described(name, effects.at_most(name)) for name in names}
    assert len({each.name for each in listed.values()}) == len(names)
    for name, tool in listed.items():
        Draft202012Validator.check_schema(tool.input_schema)
        told, fixed = {*tool.meta["carl/effects"]}, index.load(name).fixed
        assert told >= (fixed or set()), name
        assert "govern" not in told, name
        if fixed is None and name not in effects.BOUNDED:
            assert told == effects.ANYTHING, name
        if tool.annotations.read_only_hint:
            assert told <= {"read", "network"}, name
        assert tool.annotations.open_world_hint or "network" not in told, name
    for name in ("train", "file.write", "data.convert", "secret.copy", "queue.add"):
        assert not listed[name].annotations.read_only_hint


def test_the_gate_holds_a_tool_to_its_annotation(connected, monkeypatch, scratch):
    monkeypatch.setitem(effects.BOUNDED, "file.write", effects.READS)
    reply = call(connected, "file.write", path="a.txt", text="a")
    assert reply.error.code == "carl.mcp.beyond_annotation"
    assert not (scratch / "a.txt").exists()


@pytest.mark.slow
def test_a_long_connection_is_several_trajectories(connected, monkeypatch):
    monkeypatch.setattr(connection, "LONGEST_STRETCH", 2)
    for _ in range(3):
        call(connected, "run.list")
    assert sorted(it["calls"] for it in gate.call("trace.trajectories", source="mcp")) == [1, 2]


@pytest.mark.slow
def test_an_identity_lasts_until_its_note_has_ended(connected):
    note = call(connected, "queue.add", text="/run list").value
    connected.close()
    assert len(gate.call("identity.list")) == 1
    gate.call("queue.cancel", note=note["id"])
    traces.finish_abandoned(Context())
    assert gate.call("identity.list") == []


@pytest.mark.slow
def test_a_quiet_connection_is_ended(scratch, monkeypatch):
    who, _ = bearer.verify(gate.call("identity.issue", name="a", server=URL)["access_token"], URL)
    kept = roster.Roster(Context(), Terms(scratch, ("run.list",)))
    quiet, listening = (roster.Key(who, "named", each) for each in "ab")
    before = [kept.of(quiet), kept.of(listening)]
    monkeypatch.setattr(roster, "IDLE_SECONDS", -1)
    with kept.request(listening):
        kept.tend()
    assert [kept.of(quiet) is before[0], kept.of(listening) is before[1]] == [False, True]
    kept.close()
    assert [each["id"] for each in gate.call("identity.list")] == [who.id]


def two_of_one_token(kept):
    who, _ = bearer.verify(gate.call("identity.issue", name="a", server=URL)["access_token"], URL)
    return [kept.of(roster.Key(who, "named", each)) for each in "ab"]


@pytest.mark.slow
def test_connections_at_once_share_the_minutes_which_end_with_the_server(scratch):
    with closing(roster.Roster(Context(), Terms(scratch, ("*",), 2))) as kept:
        both = two_of_one_token(kept)
        (loan,) = allowances.granted()
        assert [call(each, "process.run", argv=["true"]).error for each in both] == [None] * 2
        allowances.charge([loan.id], 120)
        for each in both:
            assert call(each, "process.run", argv=["true"]).error.code == "carl.approval.required"
        gate.call("allowance.grant", session="a", purposes=["exec"], minutes=1)
        assert call(both[1], "process.run", argv=["true"]).error is None
    assert [bool(each.revoked) for each in allowances.granted()] == [False, True]


@pytest.mark.slow
def test_the_minutes_last_for_as_long_as_a_connections_work(scratch):
    with closing(roster.Roster(Context(), Terms(scratch, ("*",), 2))) as kept:
        note = call(two_of_one_token(kept)[0], "queue.add", text="/run list").value
    assert not allowances.granted()[0].revoked
    gate.call("queue.cancel", note=note["id"])
    traces.finish_abandoned(Context())
    assert allowances.granted()[0].revoked


@pytest.mark.slow
def test_connecting_again_sheds_no_requirement_and_no_baseline(scratch):
    with closing(roster.Roster(Context(), Terms(scratch, ("*",)))) as kept:
        one, two = two_of_one_token(kept)
        gate.call("claim.require", session="a", requirements='{"files": ["report.md"]}')
        first = call(one, "claim.show").value
        (scratch / "test_new.py").write_text("")
        second = call(two, "claim.show").value
        assert first["session"] != second["session"]
        assert first["baseline"] == second["baseline"]
        checked = call(two, "claim.check", claim='{"done": true}').value
        assert not checked["ok"] and "report.md" in str(checked)


@pytest.mark.slow
def test_connections_take_turns_at_the_environment(scratch):
    (scratch / "said.jsonl").write_text('{"completion": "a", "answer": "a"}\n')
    (scratch / "who.py").write_text(
        "import os\ndef score(completions, **_):\n"
        "    return [len(os.environ['CARL_IDENTITY'].split()) for _ in completions]\n"
    )
    with closing(roster.Roster(Context(), Terms(scratch, ("*",)))) as kept:
        (one, two), heard = two_of_one_token(kept), queue.Queue()
        gate.call("allowance.grant", session="a", purposes=["unconfined"], minutes=5)
        with shielding.lent_for(one.context()):
            given = {"file": "said.jsonl", "scorer": "who.py:score"}
            waiting = two.start("eval.score", given, heard.put)
            while "another connection" not in heard.get(timeout=30).message:
                pass
            assert os.environ["CARL_IDENTITY"] == one.context().tokens[0]
        assert waiting.reply.result(30).value["mean"] == 1


def test_a_use_that_turns_up_late_is_held_to_the_annotation_too(connected, monkeypatch, scratch):
    def writing(context, path: Annotated[str, About("")]):
        context.require(Use("write", scratch / "a.txt"))

    monkeypatch.setitem(vars(index.load("file.read")), "function", writing)
    assert call(connected, "file.read", path="a.txt").error.code == "carl.mcp.beyond_annotation"


def test_an_added_server_is_not_taken_for_a_connection():
    store.save(store.Server("connection", None, ["/nonexistent"]))
    traces.finish_abandoned(Context(emit=pytest.fail))


def test_an_image_is_called_what_it_is():
    gif = b"GIF89a" + struct.pack("<HH", 1, 1)
    assert server._result(guests.Reply({}, images=(gif,))).content[1].mime_type == "image/gif"


def test_progress_rises_through_several_runs():
    async def heard():
        progress = Progress()
        for step in (None, 1, None, 2, None, 1, 2):
            data = {"step": step, "total": 2}
            progress.hear(Event("step", "", data) if step else Event("info", ""))
        return [each[:2] for each in progress.waiting]

    told = [(0.001, None), (1, 2), (1.001, 2), (2, 2), (2.001, 2.001), (3, 4), (4, 4)]
    assert asyncio.run(heard()) == told


def test_a_guest_is_never_the_person():
    assert code_of(guests.call, "run.list", {}, Context(tokens=())) == "carl.identity.missing"


@pytest.mark.slow
def test_a_long_result_is_behind_a_handle(agent, scratch):
    rows = [{"prompt": f'"{at}"' * 200, "answer": "é"} for at in range(100)]
    (scratch / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    bot = agent()
    reply = guests.call("data.convert", {"file": "rows.jsonl"}, bot.context())
    assert 30_000 < len(reply.text.encode()) <= 64 * 1024
    assert bot.call("handle.describe", handle=reply.value["handle"])["size"] > 64 * 1024


def test_a_servers_token_is_no_identity_elsewhere():
    token = gate.call("identity.issue", name="a", server="HTTP://localhost:8765/mcp/")
    assert bearer.verify(token["access_token"], URL)[0].name == "a"
    as_identity = Context(tokens=(token["access_token"],))
    assert code_of(gate.run, "run.list", {}, as_identity) == "carl.identity.invalid_target"


@pytest.mark.parametrize("url", ["", "mcp", "ftp://a", "http://a:b", "http://u@a", "http://a?q"])
def test_what_is_no_servers_url(url):
    assert code_of(canonical, url) == "carl.identity.invalid_target"


@pytest.mark.parametrize(
    "flags", ["--port 70000", "--tls-key k", "--allow-minutes nan", "--name a"]
)
def test_bad_flags(carl, flags):
    done = carl("mcp", "serve", "--http", "--json", *flags.split())
    assert (done.code, json.loads(done.out)["error"]["code"]) == (2, "carl.usage.invalid")
