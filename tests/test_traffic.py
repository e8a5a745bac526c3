"""Kept traffic and feedback."""

import pytest

from carl.genome import outcomes
from carl.genome.refining import traffic
from carl.runtime import consent, gate
from carl.runtime.operation import Context
from carl.runtime.project import user_state
from carl_core.errors import CarlError
from tests.library import put
from tests.refining import answered

KEY = "hf_" + "a1" * 17


def files_with(word):
    files = (file for file in user_state().rglob("*") if file.is_file())
    return [file.name for file in files if word.encode() in file.read_bytes()]


@pytest.fixture
def sorter():
    consent.record("traffic", on=True)
    return put("sorter")


def test_nothing_is_kept_without_consent(carl):
    put("sorter")
    id = answered("quokka")
    refused = carl("genome", "feedback", id, "1", "--correction", "quokka", "--json")
    assert (refused.code, refused.error["code"]) == (3, "carl.consent.required")
    with pytest.raises(CarlError, match="consent"):
        traffic.give_feedback(Context(), id, 1)
    assert (gate.call("genome.traffic")["kept"], files_with("quokka")) == (0, [])


def test_it_is_shown_masked_and_cleared_without_a_trace(carl, sorter):
    id = answered(f"quokka \x1b[31m[bold] {KEY} \ud800")
    assert carl("genome", "feedback", id[9:], "0", "--correction", "numbat").code == 0
    assert outcomes.tallies([sorter.id])[sorter.id] == (1, 0)
    shown = carl("genome", "traffic").out
    assert all(word in shown for word in (id, "[bold] [secret]", "numbat"))
    assert ("\x1b" in shown, files_with(KEY)) == (False, [])

    carl("consent", "set", "traffic", "off")
    answered("wombat")
    assert carl("genome", "refine", "sorter", "--json").error["code"] == "carl.consent.required"
    assert gate.call("genome.traffic")["kept"] == 1
    assert carl("genome", "traffic", "--clear", "--json").json["cleared"] == 1
    assert [files_with(word) for word in ("quokka", "numbat", "wombat")] == [[], [], []]


def test_only_whole_good_answers_of_an_adapter_are_trained_on(sorter):
    def why_not(score=1, correction=None, **exchange):
        id = answered(**{"prompt": "sort"} | exchange)
        return traffic.give_feedback(Context(), id, score, correction)["why_not"] or ""

    assert why_not() == why_not(0, "animal", finish_reason="length") == ""
    assert "under 0.75" in why_not(0.5)
    assert "cut off" in why_not(finish_reason="length")
    assert "secret" in why_not(answer=KEY)
    assert "empty" in why_not(answer=" ")
    assert "base model" in why_not(name=None)
    assert "raw text" in why_not(messages=[])
    assert "too long" in why_not(prompt="a " * traffic.LONGEST)


def test_feedback_replaces_earlier_feedback_and_checks_its_input(sorter, agent):
    id, _ = answered("one"), answered("two")
    for score in (1, 0.25):
        gate.call("genome.feedback", id=id, score=score)
    assert (outcomes.tallies([sorter.id])[sorter.id], gate.call("genome.traffic")["good"]) == (
        (1, 0.25),
        0,
    )
    for arguments, cause in (
        ({"score": float("nan")}, "from 0 to 1"),
        ({"correction": " "}, "right answer"),
        ({"id": "chatcmpl"}, "could be"),
        ({"id": ""}, "No answer"),
    ):
        with pytest.raises(CarlError, match=cause):
            gate.call("genome.feedback", **{"id": id, "score": 1} | arguments)
    with pytest.raises(CarlError, match="No answer"):
        traffic.give_feedback(Context(), "last", 1)
    with pytest.raises(CarlError, match="may not call"):
        agent().call("genome.traffic")


def test_the_oldest_go_first_and_unrated_answers_never_push_out_rated_ones(sorter, monkeypatch):
    monkeypatch.setattr(traffic, "MOST_EXCHANGES", 2)
    traffic.give_feedback(Context(), rated := answered("first"), 1)
    ids = [answered(f"number {at}") for at in range(4)]
    assert [it["id"] for it in gate.call("genome.traffic")["exchanges"]] == [*ids[:1:-1], rated]
    monkeypatch.setattr(traffic, "MOST_BYTES", 300)
    ids = [answered("a " * 70) for _ in range(2)]
    assert [it["id"] for it in gate.call("genome.traffic")["exchanges"]] == [ids[1], rated]


def test_a_persona_sees_and_clears_only_what_is_open_to_it(sorter, monkeypatch):
    monkeypatch.setenv("CARL_PERSONA", "ada")
    put("diary", private=True)
    hidden, _ = answered("quokka", name="diary"), answered("sort")
    monkeypatch.setenv("CARL_PERSONA", "bob")
    with pytest.raises(CarlError, match="No answer"):
        gate.call("genome.feedback", id=hidden, score=1)
    assert gate.call("genome.traffic", clear=True)["cleared"] == 1
    monkeypatch.delenv("CARL_PERSONA")
    assert gate.call("genome.traffic", artifact="diary")["kept"] == 1
