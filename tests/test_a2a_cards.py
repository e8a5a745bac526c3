"""`carl agent register`, `list` and `publish`, with a real camp. The cards are model-written."""

import json
import socket
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from carl.bridges.camp import store
from carl.bridges.camp.routes import cards as routes
from carl.runtime import gate, trace
from carl.runtime.database import transaction
from carl_core.errors import CarlError, Refused
from carl_core.hashing import hash_value
from tests.camping import Camping
from tests.camping import camp as camp

slow = pytest.mark.slow


def card(name="Weather", url="https://weather.example/a2a", **more):
    return {
        "name": name,
        "description": "Tells the weather.",
        "version": "1",
        "supportedInterfaces": [
            {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
        ],
        "capabilities": {"streaming": True},
        "defaultInputModes": ["text/plain"],
        "defaultOutputModes": ["text/plain"],
        "skills": [{"id": "sky", "name": "Sky", "description": "Looks up.", "tags": ["sky"]}],
    } | more


def written(*given, **more):
    Path("card.json").write_text(json.dumps(card(*given, **more)))
    return "card.json"


def register(*given, **flags):
    return gate.call("agent.register", source=written(*given), **flags)


def at_camp(camp):
    with camp.store.transaction() as db:
        query = "SELECT orgs.name, summary FROM cards JOIN orgs ON orgs.id = org"
        return sorted((org, json.loads(it)["name"]) for org, it in db.execute(query))


def test_a_card_is_known_by_its_content(carl):
    first = carl("agent", "register", written(), "--json")
    assert "aren't signed in" in first.err and first.json["hash"] == hash_value(card())
    respelled = json.dumps(dict(reversed(card().items())), indent=4).replace("\n", "\r\n")
    Path("same.json").write_text(respelled, "utf-16")
    again = gate.call("agent.register", source="same.json")
    assert (again["hash"], again["new"]) == (first.json["hash"], False)
    assert gate.call("agent.register", source=written(version="2"))["new"]
    listed = [(it["version"], it["current"]) for it in gate.call("agent.list")]
    assert listed == [("2", True), ("1", False)]
    with transaction() as db:
        db.execute("UPDATE cards SET card = replace(card, 'weather.example', 'other.example')")
    assert "is damaged" in carl("agent", "list").err
    assert carl("agent", "send", "Weather", "Hi", "--json").error["code"] == "carl.a2a.damaged"
    assert register()["hash"] == gate.call("agent.list")[0]["hash"]


def extension(**params):
    return json.dumps(card(capabilities={"extensions": [{"uri": "urn:x", "params": params}]}))


@slow
@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("[]", "invalid_card"),
        ("{", "invalid_card"),
        ("[" * 100_000, "invalid_card"),
        (" " * 300_000, "too_large"),
        (json.dumps(card(skills=[])), "invalid_card"),
        (json.dumps(card(skills="many")), "invalid_card"),
        (json.dumps(card(name="\ud800")), "invalid_card"),
        (json.dumps(card(description=f"Use hf_{'k' * 34}")), "secret"),
        (json.dumps(card(url="https://ada:hunter2hunter2@weather.example")), "secret"),
        (extension(api_key="Zx81kq0PmW7vTt42"), "secret"),
    ],
    ids=range(10),
)
def test_what_is_no_fit_card_is_not_kept(carl, text, code):
    Path("bad.json").write_text(text)
    assert carl("agent", "register", "bad.json", "--json").error["code"] == f"carl.a2a.{code}"
    assert gate.call("agent.list") == []


def test_a_name_is_not_taken_over_unnoticed(agent):
    register()
    with pytest.raises(CarlError, match="is the agent at"):
        register("Weather", "https://other.example")
    with pytest.raises(Refused, match="someone else's"):
        agent().call("agent.register", source="card.json", replace=True)
    assert register("Weather", "https://other.example", replace=True)["new"]
    register(prefix := hash_value(card())[:8])
    with pytest.raises(CarlError, match="more than one"):
        gate.call("agent.send", agent=prefix)


def test_a_name_goes_with_its_current_card(carl):
    first, second, third = (register("Weather", f"https://a.example/{n}")["hash"] for n in "123")
    other = register("Other")["hash"]
    assert gate.call("agent.remove", card=first[:8])["removed"] == [first]
    assert f"{third[:12]}, {second[:12]} from this" in carl("agent", "remove", third[:8]).out
    assert [it["hash"] for it in gate.call("agent.list")] == [other]
    assert carl("agent", "remove", "Weather", "--json").error["code"] == "carl.a2a.not_found"


@slow
def test_a_card_is_removed_from_a_camp_by_its_publisher_or_an_admin(carl, camp):
    camp.login("ada")
    ours, route = (hash := register()["hash"])[:8], f"/api/cards/{hash}"
    with (
        camp.http(camp.member("bob")) as bob,
        camp.http(camp.member("eve", org="rival", role="admin")) as eve,
        camp.http(camp.member("root", role="admin")) as admin,
    ):
        assert (bob.delete(route).status_code, eve.delete(route).status_code) == (403, 404)
        assert admin.delete(route).status_code == 200
    assert gate.call("agent.list")[0]["camp"] is None
    gate.call("agent.publish", card="Weather")
    assert f"remove camp:{ours}" in carl("agent", "remove", "Weather").out
    assert carl("agent", "remove", "camp:").code == 2 and at_camp(camp)
    assert "from acme" in carl("agent", "remove", f"camp:{ours}").out and at_camp(camp) == []

    camp.stop()
    assert register()["sync"]["pending"] == [hash]
    gate.call("agent.remove", card="Weather")
    camp.start()
    assert gate.call("agent.publish")["published"] == at_camp(camp) == []


@slow
def test_cards_sync_within_one_org(carl, camp):
    camp.login("eve", org="rival")
    theirs = register("Theirs")["hash"]
    camp.login("ada")
    own = carl("agent", "register", "--org", "acme", "--json").json
    assert own["sync"]["published"][0]["new"] and own["url"] == "http://127.0.0.1:8772"
    assert "acme already had carl" in carl("agent", "publish", "carl").out
    assert carl("agent", "list", "--org", "rival", "--json").error["code"] == "carl.camp.wrong_org"
    assert at_camp(camp) == [("acme", "carl"), ("rival", "Theirs")]

    with camp.http(camp.member("bob")) as bob, camp.http() as nobody:
        assert [it["name"] for it in bob.get("/api/cards").json()["cards"]] == ["carl"]
        assert bob.get(f"/api/cards/{theirs}").status_code == 404
        assert nobody.get("/api/cards").status_code == 401
        assert bob.put(f"/api/cards/{theirs}", json=card("Forged")).status_code == 400
        leaky = card(description=f"hf_{'k' * 34}")
        assert bob.put(f"/api/cards/{hash_value(leaky)}", json=leaky).status_code == 403
        bobs = hash_value(card("Bob's\x1b[2J"))
        assert bob.put(f"/api/cards/{bobs}", json=card("Bob's\x1b[2J")).json()["new"]
    shown = carl("agent", "list").out
    assert "by bob" in shown and "by eve" not in shown and "\x1b" not in shown
    assert gate.call("agent.register", source=f"camp:{bobs[:8]}")["hash"] == bobs
    with camp.store.transaction() as db:
        db.execute("UPDATE cards SET card = replace(card, 'weather.example', 'other.example')")
    assert carl("agent", "register", f"camp:{bobs[:8]}").code == 3


@slow
def test_local_only_opens_no_socket(carl, camp, monkeypatch):
    camp.login()
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It connected."))
    assert register(local_only=True)["sync"] is None
    assert len(gate.call("agent.list", local_only=True)) == 1
    assert gate.call("agent.publish", card="Weather", local_only=True)["published"] == []
    assert carl("agent", "register", camp.url, "--local-only").code == 2
    assert gate.call("agent.publish")["pending"] == at_camp(camp) == []


@slow
def test_a_camp_that_is_down_loses_nothing_and_only_that_account_sends_later(carl, camp):
    ada = camp.member("ada")
    gate.call("camp.login", url=camp.url, token=ada)
    camp.stop()
    done = carl("agent", "register", written(), "--json")
    assert done.code == 0 and "sends it later" in done.err
    assert carl("agent", "publish").code == 1
    listed = carl("agent", "list", "--json")
    assert "Only local cards" in listed.err and listed.json[0]["camp"] == "pending"
    camp.start().login("eve", org="rival")
    assert gate.call("agent.publish")["published"] == at_camp(camp) == []
    gate.call("camp.login", url=camp.url, token=ada)
    assert gate.call("agent.publish")["pending"] == [] and at_camp(camp) == [("acme", "Weather")]


@slow
def test_a_released_camp_says_that_it_is_too_old_and_upgrades(carl, tmp_path, monkeypatch):
    released, camp = store._migrations()[:6], Camping(tmp_path / "old")
    try:
        with monkeypatch.context() as old:
            old.setattr(store, "_migrations", lambda: released)
            old.setattr(routes, "router", type(routes.router)())
            camp.start().login()
            assert register()["sync"]["problem"]["code"] == "carl.camp.too_old"
            camp.stop()
        with closing(sqlite3.connect(camp.folder / "camp.db")) as db:
            assert db.execute("PRAGMA user_version").fetchone() == (6,)
        camp.start()
        assert carl("agent", "publish").code == 0 and at_camp(camp) == [("acme", "Weather")]
    finally:
        camp.stop()


@slow
def test_whatever_publishes_passes_the_coherence_gate(carl, camp):
    camp.login()
    for _ in range(16):
        carl("data", "check", "missing.csv")
    for words in (("register", written()), ("publish", "Weather")):
        done = carl("agent", *words, "--json")
        assert (done.code, done.error["code"]) == (3, "carl.coherence.too_low")
        assert done.json["coherence"]["kuramoto_r"] == 0
        assert trace.steps(action=f"agent.{words[0]}")[-1].output["coherence"]["samples"] == 16
    assert gate.call("agent.publish")["published"] == at_camp(camp) == []
    for _ in range(16):
        register(local_only=True)
    done = carl("agent", "publish", "Weather", "--json")
    assert done.json["coherence"]["constant"] and "at each of 16 steps" in done.err
    steps = trace.steps(action="agent.publish")
    (step,) = [it for it in steps if (it.output or {}).get("published")]
    assert "publish" in step.details["effects"] and step.output["coherence"]["kuramoto_r"] == 1


@slow
def test_an_agent_publishes_once_approved_and_is_told_of_no_data(camp, agent):
    camp.login()
    bot = agent()
    with pytest.raises(Refused, match="approval to publish") as asked:
        bot.call("agent.register", source=written())
    assert at_camp(camp) == []
    gate.call("approval.approve", request=asked.value.context["approval"]["id"])
    reading = bot.call("agent.register", source="card.json")["sync"]["coherence"]
    assert not reading["has_data"] and at_camp(camp) == [("acme", "Weather")]
    with pytest.raises(CarlError, match="whole hash"):
        bot.call("agent.publish", card="Weather")
