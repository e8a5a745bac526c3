"""Steps and blocks on their way to a camp: the real client against the real server."""

import json
import os
import random
import shutil
import socket
import subprocess
import sys
import threading
import time
from hashlib import sha256
from pathlib import Path
from typing import get_args

import pytest

from carl.camp import session
from carl.camp.client import Client
from carl.camp.forwarding import outbox, seals, sending, signals
from carl.runtime import gate, recording, trace
from carl.runtime.keys import signing_key
from carl.runtime.ledger import layout, lines, store
from carl.runtime.project import user_state
from carl.runtime.watching import forwarding
from carl_core.errors import CarlError
from carl_core.files import to_json
from carl_core.retry import Transient
from carl_core.steps import Chain, Coherence
from tests.camping import Camping
from tests.camping import camp as camp
from tests.chatting import Chat
from tests.conftest import COMMAND
from tests.forwarded import by_hand as by_hand
from tests.forwarded import (
    chain_lines,
    consent,
    eventually,
    everything_in,
    hashes,
    held,
    point_at,
    rows,
    sender_lives,
    work,
)
from tests.forwarded import senders as senders
from tests.provider_server import say
from tests.test_watching import collector as collector

SECRET = "sk-ant-api03-" + "a1B2" * 20


@pytest.fixture
def ada(camp, by_hand):
    """Blocks 1 to 4 are the org, the member, the login and the consent, and aren't due."""
    camp.login()
    consent()
    return camp


def replay(**flags):
    return gate.call("ledger.replay", **flags)


def actions(camp):
    return [name for (name,) in rows(camp, "SELECT action FROM steps ORDER BY time")]


def test_the_five_signals_have_their_keys_and_no_content(ada):
    train = {"details": {"effects": ["train"]}, "action": "train"}
    passed = {"output": {"gate": {"passed": True}}, "coherence": Coherence(0.5, input_digest="DIG")}
    chat = {"provider": "p", "model": "m", "usage": {"input_tokens": 9}, "project": "/PRIVATE"}
    expected = {
        work("PRIVATE", **train, **passed): {
            "action.dispatched",
            "skill.training_started",
            "skill.crystallized",
            "coherence.update",
        },
        work(**train, output={"gate": {"passed": False}}): {
            "action.dispatched",
            "skill.training_started",
        },
        work({"dry_run": True}, **train): {"action.dispatched"},
        work(action="chat", details=chat): {"interaction.created"},
    }
    with pytest.raises(CarlError):
        gate.call("data.check", file="PRIVATE.csv")
    expected[trace.find("last").id] = {"action.dispatched"}
    assert replay()["steps_sent"] == 5
    assert set(rows(ada, "SELECT step, signal_type, key FROM signals")) == {
        (id, type, sha256(f"{id}:{type}".encode()).hexdigest())
        for id in expected
        for type in expected[id]
    }
    kept = everything_in(ada)
    assert "PRIVATE" not in kept and "DIG" not in kept and str(user_state().parent) not in kept
    assert '"input_tokens": 9' in kept and "carl.data." in kept
    assert held(ada) == hashes(5)[:3]


def test_an_evolution_is_not_told_as_a_training():
    passed = {"output": {"gate": {"passed": True}}, "details": {"effects": ["train"]}}
    step = trace.find(work(action="evolve.run", **passed))
    assert signals.types_of(step) == ["action.dispatched"]


def test_content_needs_consent_when_made_and_when_sent_and_is_redacted(ada, carl):
    work("BEFORE")
    consent("telemetry_content")
    id = work(f"SHOWN \x1b[31m \ud800 {SECRET}", action="odd\ud800\x1b[31m")
    replay()
    work("WITHDRAWN")
    consent("telemetry_content", "off")
    replay()
    kept = everything_in(ada)
    assert [word in kept for word in ("BEFORE", "WITHDRAWN", SECRET, "SHOWN")] == [0, 0, 0, 1]
    assert rows(ada, "SELECT line FROM blocks WHERE number = 7") == [(chain_lines()[6].decode(),)]
    shown, listed = carl("camp", "activity", id[:8]).out, carl("camp", "activity").out
    assert "SHOWN" in shown and "agent:bot" in listed and "\x1b" not in shown + listed


def test_nothing_goes_without_consent_or_when_disabled_unless_asked(
    camp, by_hand, carl, monkeypatch
):
    work(action="before.login")
    camp.login()
    work(action="before.consent")
    assert carl("ledger", "replay", "--json").error["code"] == "carl.consent.required"
    assert carl("camp", "activity", "--json").warning_codes == ["carl.consent.required"]
    with Chain("c", "agent:bot", recording.keep).step("across.consent"):
        consent()
    with monkeypatch.context() as patch:
        patch.setenv("AXON_FORWARD_DISABLED", "1")
        work(action="disabled")
        assert carl("ledger", "replay", "--json").error["code"] == "carl.forwarding.disabled"
    work(action="due")
    assert replay()["sent"] == 1 and actions(camp) == ["due"]
    assert "0 blocks" not in carl("ledger", "replay", "--all").out
    assert held(camp) == hashes()[:-1] and {"before.login", "disabled"} < {*actions(camp)}
    (ledger,) = gate.call("camp.activity")["ledgers"]
    assert (ledger["first"], ledger["gaps"], ledger["head"]) == (
        1,
        0,
        "{}:{}".format(*held(camp)[-1]),
    )
    gate.call("ledger.export", output="audit")
    assert gate.call("ledger.verify", file="audit", key=ledger["key"], head=ledger["head"])["ok"]


def test_a_disabled_process_that_was_killed_and_the_admins_work_tell_nothing(ada):
    gate.call("consent.set", flag="telemetry_content", value="on")
    words = [COMMAND, "process", "run", "--no-sandbox", "--", "sh", "-c", "touch began; sleep 9"]
    with subprocess.Popen(words, env=os.environ | {"AXON_FORWARD_DISABLED": "1"}) as private:
        eventually(lambda: Path("began").exists())
        private.kill()
    ada.member("eve", org="rival")
    replay()
    assert trace.steps(action="process.run") and "process.run" not in actions(ada)
    assert "camp.admin.org" in actions(ada)
    assert "rival" not in json.dumps(
        gate.call("camp.activity", step="last", action="camp.admin.org")
    )


def test_consent_is_read_again_before_each_request(ada, monkeypatch):
    monkeypatch.setattr(sending, "BATCH_ITEMS", 2)
    work(count=5)
    with Client() as client, pytest.raises(CarlError, match="consent"):
        sending.Delivery(client, lambda: held(ada) and consent(value="off")).send_all()
    assert len(held(ada)) == 2 and not rows(ada, "SELECT * FROM signals")


def test_records_stay_with_their_account_and_gaps_are_bridged(ada, tmp_path):
    other = Camping(tmp_path / "other").start()
    try:
        work(action="adas.sent")
        replay()
        work(action="adas.unsent")
        with Chain("c", "agent:bot", recording.keep).step("adas.long") as draft:
            draft.details = {"effects": ["write"]}
            ada.login("bob")
        work(action="bobs")
        replay(everything=True)
        other.login()
        replay(everything=True)
        assert not {"adas.sent", "adas.unsent", "adas.long", "bobs"} & {*actions(other)}
    finally:
        other.stop()
    gate.call("camp.logout")
    work(action="signed.out")
    token = ada.admin("member", org="acme", name="ada", new_token=True)["token"]
    gate.call("camp.login", url=ada.url, token=token)
    work(action="adas.again")
    assert replay()["refused"] == 0
    query = "SELECT name, action FROM steps JOIN members ON member = members.id"
    told = {row for row in rows(ada, query) if not row[1].startswith(("ledger", "camp"))}
    assert told == {("bob", "bobs"), *(("ada", f"adas.{it}") for it in ("sent", "unsent", "again"))}
    assert gate.call("camp.activity")["ledgers"][0]["gaps"] == 1


def test_who_sees_whose_activity(ada, agent, carl):
    adas = work(action="adas")
    replay()
    ada.login("eve", org="other", role="admin")
    work(action="eves")
    replay()
    assert [it["action"] for it in gate.call("camp.activity")["steps"]] == ["eves"]
    for words in ([adas], ["--member", "ada"]):
        assert carl("camp", "activity", *words, "--json").error["code"] == "carl.camp.not_found"
    ada.login("bob")
    found = gate.call("camp.activity")
    assert (found["scope"], found["steps"], found["ledgers"]) == ("member", [], [])
    assert carl("camp", "activity", "--member", "ada").code == 3
    assert carl("camp", "activity", adas).code == 2
    ada.login("boss", role="admin")
    work(action="bosses")
    replay()
    found = gate.call("camp.activity", actor="agent")
    assert [(it["member"], it["action"]) for it in found["steps"]] == [
        ("ada", "adas"),
        ("boss", "bosses"),
    ]
    assert {it["member"] for it in found["ledgers"]} == {"ada", "boss"}
    assert [it["id"] for it in gate.call("camp.activity", member="ADA")["steps"]] == [adas]
    assert agent().call("camp.activity")["steps"] == []


def test_a_signals_key_is_checked_and_is_unique_in_its_org_only(ada):
    (signal,) = signals.signals(trace.find(work()), with_content=False)
    deep = json.loads('{"a":' * 40 + "1" + "}" * 40)

    def post(client, *given):
        return client.post("/api/axon/ingest", json={"format": 1, "signals": given})

    with ada.http(ada.member("bob")) as bob, ada.http(ada.member("eve", "other")) as eve:
        for bad in ({"key": "0" * 64}, {"signal_type": "x"}, {"content": deep}):
            assert post(bob, signal, signal | bad).status_code == 400
        assert post(bob, signal | {"step": signal["step"] | {"time": 1e99}}).status_code == 400
        assert post(bob, signal, signal).json() == {"accepted": 1, "duplicates": 1}
        assert post(eve, signal).json() == {"accepted": 1, "duplicates": 0}


def test_the_camp_refuses_edits_and_forks(ada):
    work("text", count=5)
    key, account, chain = signing_key("ledger"), session.current().account, chain_lines()

    def sealed(number, after=None, line=None, account=account, **changes):
        line = line or chain[number - 1]
        follows = after and lines.Head(after, lines.digest(chain[after - 1]))
        found = seals.Found("", lines.label_of(line), line, follows, True)
        text = to_json(json.loads(seals.seal(found, account, key)["seal"]) | changes)
        return {"seal": text, "signature": key.sign(seals.SIGNED_AS + text.encode()).hex()}

    def post(*blocks):
        body = {"format": 1, "key": lines.key_text(key), "blocks": blocks}
        try:
            with Client() as client:
                return client.post("/api/ledger/append", body)["accepted"]
        except CarlError as error:
            return error.code.rpartition(".")[2]

    edited, other = chain[5].replace(b'"text"', b'"lies"'), "1" * 64
    assert post(sealed(5), sealed(5)) == 1
    good = sealed(6, 5)
    assert post(good | {"seal": good["seal"].replace("agent:bot", "agent:bob")}) == "edited"
    assert post(good | {"line": edited.decode()}) == "edited"
    assert post(sealed(6, 5, edited) | {"line": edited.decode()}) == "edited"
    softened = json.loads(good["seal"])["step"] | {"action": "harmless"}
    assert post(sealed(6, 5, step=softened) | {"line": chain[5].decode()}) == "edited"
    assert post(sealed(6, 5, account="another")) == "edited"
    assert post(good | {"seal": "{}"}) == "invalid"
    assert post(sealed(5, hash=other)) == "forked"
    assert post(sealed(6, 5, previous=other)) == "forked"
    assert post(sealed(8, follows={"number": 5, "hash": other})) == "forked"
    assert post(sealed(8)) == post(sealed(7, 6)) == "conflict"
    assert post(good, sealed(7, 6, previous=other)) == "forked" and len(held(ada)) == 1
    assert post(sealed(8, 5)) == 1
    assert post(sealed(7, 5, hash=other)) == "forked"
    assert post(good | {"line": chain[5].decode()}, sealed(7, 6)) == 2
    assert held(ada) == hashes(5)[:4]


@pytest.mark.slow
def test_a_ledger_that_was_put_back_is_a_fork_until_it_is_begun_anew(ada, carl, tmp_path):
    work()
    shutil.copytree(layout.folder(), tmp_path / "copy")
    work(action="regretted")
    replay()
    before = held(ada)
    shutil.rmtree(layout.folder())
    shutil.copytree(tmp_path / "copy", layout.folder())
    work(count=3)
    done = carl("ledger", "replay", "--json")
    assert (done.code, done.json["refused"], held(ada)) == (3, 3, before)
    assert [(it["block"], it["code"]) for it in done.json["refusals"]] == [(6, sending.FORKED)]
    assert "forked at block 6" in carl("camp", "activity").out
    shutil.rmtree(layout.folder())
    for each in (user_state() / "keys").glob("ledger.*"):
        each.unlink()
    assert "Lost" in carl("ledger", "replay").out
    assert carl("ledger", "replay").code == 0
    assert len(gate.call("camp.activity")["ledgers"]) == 2


def test_an_edited_block_is_not_vouched_for_and_a_lost_head_shows(ada, carl):
    for text in ("one", "two", "three"):
        work(text)
    file = layout.folder() / layout.CHAIN
    file.write_bytes(file.read_bytes().replace(b'"two"', b'"owt"'))
    (layout.folder() / layout.HEAD).unlink()
    work()
    done = carl("ledger", "replay")
    assert done.code == 3 and "Block 6 is not as" in done.out
    assert [number for number, _ in held(ada)] == [5, 7, 8]
    assert "with 1 gap, damaged at block 8" in carl("camp", "activity").out


@pytest.mark.slow
def test_lost_answers_rotated_files_and_a_restored_camp(ada, monkeypatch):
    monkeypatch.setattr(store, "ROTATE_BYTES", 3000)
    work(count=12)
    answer_of = Client.answer_of

    def lose(self, response):
        if b"accepted" in response.content:
            raise Transient("carl.camp.unreachable", "Lost.")
        return answer_of(self, response)

    with monkeypatch.context() as patch, pytest.raises(Transient) as lost:
        patch.setattr(Client, "answer_of", lose)
        replay()
    assert lost.value.context == {"waiting": 12} and len(layout.rotated(layout.folder())) > 2
    result = replay()
    assert (result["sent"], result["already_there"], result["waiting"]) == (1, 12, 0)
    rows(ada, "DELETE FROM blocks WHERE number > 8")
    rows(ada, "UPDATE block_ranges SET last = 8")
    assert replay()["sent"] == 10 and held(ada) == hashes(5)[:-1]


@pytest.mark.slow
def test_large_steps_go_in_batches_that_the_camp_takes(ada):
    consent("telemetry_content")
    work(count=120, details={"effects": ["write"], **{str(n): "x " * 990 for n in range(40)}})
    assert sum(map(len, chain_lines())) > 8 << 20
    assert replay()["waiting"] == 0 and held(ada) == hashes(5)[:-1]
    assert rows(ada, "SELECT count(line) FROM blocks") == [(120,)]


@pytest.mark.slow
def test_spans_and_the_camp_both_get_a_step(ada, collector):
    id = work()
    assert collector.next()[0].span_id.hex() == id
    forwarding.stop()
    work(action="after")
    replay()
    assert actions(ada) == ["work", "after"]


def test_a_damaged_session_breaks_no_work(ada, agent, caplog):
    bot = agent()
    session.file().write_text("{")
    assert bot.call("run.list") == bot.call("run.list") == []
    assert caplog.text.count("carl.camp.session_corrupt") == 1


def test_without_a_camp_none_of_this_is_loaded():
    code = "import sys, carl; carl.call('run.list');"
    code += "assert not [m for m in sys.modules if m.startswith(('carl.camp', 'httpx'))]"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_short_command_is_forwarded_after_it_has_ended(camp, senders):
    camp.login()
    consent()
    code = "import sys, carl; carl.call('run.list'); assert 'httpx2' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
    eventually(lambda: actions(camp) == ["run.list"])


@pytest.mark.slow
def test_a_camp_that_hangs_holds_up_no_command(camp, senders):
    camp.login()
    consent()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        point_at(f"http://127.0.0.1:{silent.getsockname()[1]}")
        silent.settimeout(30)
        words = [COMMAND, "consent", "set", "updates", "on"]
        subprocess.run(words, capture_output=True, check=True, timeout=10)
        with silent.accept()[0]:
            assert not subprocess.run(words, capture_output=True, check=True, timeout=10).stderr
            assert sender_lives()
            point_at(camp.url)
    eventually(lambda: len(held(camp)) == 2)
    eventually(lambda: not sender_lives())


@pytest.mark.slow
def test_what_the_sender_could_not_do_is_told_once(camp, senders, caplog):
    camp.login()
    consent()
    camp.admin("member", org="acme", name="ada", remove=True)
    for _ in range(3):
        consent("updates")
        eventually(lambda: not sender_lives())
    assert caplog.text.count("carl.camp.unauthenticated") == 1
    assert outbox.counts(session.current().account)["waiting"] == 4


@pytest.mark.slow
def test_no_block_is_lost_or_doubled_when_the_camp_is_killed(camp, senders, monkeypatch):
    camp.spawn("--rate-limit", "1000000").login()
    consent()
    monkeypatch.setattr(sending, "BATCH_ITEMS", 3)
    over, cut_off = threading.Event(), []

    def write():
        while not over.wait(0.01):
            work()

    def resend():
        while not over.is_set():
            try:
                replay()
            except Transient as error:
                cut_off.append(error.code)

    threads = [threading.Thread(target=each) for each in (write, write, resend)]
    for each in threads:
        each.start()
    try:
        for _ in range(5):
            before = len(held(camp))
            eventually(lambda before=before: len(held(camp)) > before)
            time.sleep(random.uniform(0, 0.1))
            camp.stop(kill=True)
            camp.spawn("--rate-limit", "1000000")
    finally:
        over.set()
        for each in threads:
            each.join()
    # The sender finishes unasked.
    eventually(lambda: not sender_lives())
    assert cut_off and held(camp) == hashes(5) and len(held(camp)) > 100
    sent = rows(camp, "SELECT step FROM signals")
    assert sorted(sent) == sorted((step.id,) for step in trace.steps()[-len(hashes(5)) :])
    assert gate.call("ledger.verify")["ok"]


@pytest.mark.slow
def test_real_training_and_chat_give_the_five_signals(ada, project, provider, carl):
    project(
        training={"steps": 40, "learning_rate": 0.01, "batch_size": 16}, eval={"scorer": "loss"}
    )
    assert carl("train", "--json").json["gate"]["passed"]
    assert carl("infer", "last", "3 1 2").code == 0
    provider.use("openai")
    provider.script(say("Hello."))
    Chat()("Hi.")
    replay()
    kinds = {kind for (kind,) in rows(ada, "SELECT signal_type FROM signals")}
    assert kinds == set(get_args(signals.SignalType))
