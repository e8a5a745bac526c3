"""Memory: its maths, and its operations under a controlled clock."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import carl as api
from carl.agent.memory import record, shelves
from carl.agent.memory.noting import forget_session, note
from carl.runtime.database import transaction
from carl_core.errors import CarlError, Refused
from carl_core.memory import HALF_LIVES, PERMANENT, Trace, ranked, relevance, terms
from tests.chatting import Chat, last_result
from tests.provider_server import call, say

DAY = 86400
layers = st.integers(0, PERMANENT - 1)


@pytest.fixture
def wait(monkeypatch):
    clock = [1e9]
    monkeypatch.setattr(record, "now", lambda: clock[0])
    return lambda seconds: clock.__setitem__(0, clock[0] + seconds)


@pytest.fixture
def org(tmp_path, monkeypatch):
    (tmp_path / "share").mkdir()
    monkeypatch.setenv("CARL_ORG_MEMORY", str(tmp_path / "share"))
    return tmp_path / "share"


def texts(found):
    return [each["text"] for each in found]


def stored():
    with transaction() as db:
        return [json.loads(row)["text"] for (row,) in db.execute("SELECT record FROM memories")]


@given(layers, st.floats(0, 20))
def test_strength_halves_with_each_half_life(layer, lives):
    trace, half = Trace(layer, 0, 0), HALF_LIVES[layer]
    assert trace.strength((lives + 1) * half) == pytest.approx(trace.strength(lives * half) / 2)
    assert trace.strength(-1) == Trace(PERMANENT, 0, 0).strength(lives * 1e12) == 1


@given(layers, st.lists(st.floats(0, 1), max_size=50), st.integers(0, PERMANENT))
def test_no_pattern_of_uses_promotes_sooner_than_a_half_life(layer, gaps, ceiling):
    trace, now, entered = Trace(layer, 0, 0), 0, 0
    for gap in gaps:
        now += gap * HALF_LIVES[min(trace.layer, PERMANENT - 1)]
        after = trace.reinforced(now, ceiling)
        assert after.strength(now) == 1 and after.fades >= trace.fades
        if after.layer != trace.layer:
            assert after.layer == trace.layer + 1 <= ceiling
            assert now - entered >= HALF_LIVES[trace.layer] * (1 - 1e-9)
            entered = now
        trace = after


@given(st.text(), st.lists(st.text(), max_size=5))
def test_only_a_shared_word_is_relevant(query, others):
    found = relevance(query, [query, *others])
    assert found[0] == pytest.approx(1 if terms(query) else 0)
    assert [0 < fit <= 1 for fit in found[1:]] == [bool(terms(query) & terms(t)) for t in others]


@pytest.mark.parametrize(
    ("query", "text"),
    [
        ("diverging", "It diverged"),
        ("losses", "the loss"),
        ("evaluation", "evaluated"),
        ("stopped", "stop"),
        ("query", "queries"),
        ("cafe", "Café"),
        ("学习率", "这个学习率太高"),
        ("rate", "learning_rate"),
    ],
)
def test_forms_of_a_word_match(query, text):
    assert ranked(query, ["Parcels go to shipping", text], [1, 1]) == [1]


def test_recall_ranks_by_relevance_then_strength(carl, wait):
    for text in ("The learning rate diverged on tickets", "Bananas are yellow"):
        api.call("memory.remember", text=text, layer="short")
    wait(7 * DAY)
    for text in ("The learning rate diverged on poems", "The stop rate diverged"):
        api.call("memory.remember", text=text, layer="short")
    found = carl("memory", "recall", "which learning rates diverge?", "--json").json
    assert [each["text"].split()[-1] for each in found] == ["poems", "tickets", "diverged"]
    assert (found[1]["strength"], found[1]["age_s"]) == (0.5, 7 * DAY)
    assert carl("memory", "recall", "what is the weather?", "--json").json == []
    assert "7 d" in carl("memory", "recall", "bananas").out


def test_memories_fade_in_ordinary_use_and_are_deleted(wait, scratch):
    names = ("echo", "attention", "working", "short", "long", "permanent")
    for name in names:
        api.call("memory.remember", text=name, layer=name)
    for at, half in enumerate((5, 60, 3600, 7 * DAY, 365 * DAY)):
        wait(4 * half)
        note("x", 0, "session", session="s", project=str(scratch))
        assert {*stored()} == {"x", *names[at:]}
        wait(half)
        note("x", 0, "session", session="s", project=str(scratch))
        assert {*stored()} == {"x", *names[at + 1 :]}


def test_spaced_recall_promotes_and_a_burst_does_not(wait, agent):
    bot = agent()
    bot.call("memory.remember", text="Rank 8 suffices", layer="working")
    for _ in range(6):
        wait(1)
        assert bot.call("memory.recall", query="rank")[0]["layer"] == "working"
    seen = []
    for seconds in (1800, 1800, 4 * DAY, 4 * DAY, 200 * DAY, 200 * DAY):
        wait(seconds)
        api.call("memory.recall", query="rank")
        seen.append(api.call("memory.list")[0]["layer"])
    assert seen == ["working", "short", "short", "long", "long", "long"]


def test_notes_repeat_without_piling_up(wait, scratch, monkeypatch):
    monkeypatch.setattr(shelves, "MOST_BY_AGENTS", 5)
    where = {"session": "s", "project": str(scratch)}
    for _ in range(3):
        note("Called run.list", 0, "session", **where)
        wait(3)
    assert [each["layer"] for each in api.call("memory.list")] == ["attention"]
    for number in range(12):
        note(f"call {number}", 0, "session", **where)
    assert len(stored()) == 5 and {"Called run.list", "call 11"} <= {*stored()}
    note("kept", 3, "agent", **where)
    forget_session("s")
    assert stored() == ["kept"]


def test_scopes_keep_agents_sessions_and_projects_apart(agent, scratch, monkeypatch):
    first, second, other = agent("carl"), agent("carl"), agent("other")
    made = {
        it: first.call("memory.remember", text=f"fact {it}", scope=it) for it in record.SCOPES[:3]
    }

    def seen(who):
        return {each["scope"] for each in who.call("memory.recall", query="fact")}

    assert seen(first) == {"session", "agent", "user"}
    assert (seen(second), seen(other)) == ({"agent", "user"}, {"user"})
    with pytest.raises(CarlError, match="names no memory"):
        second.call("memory.forget", memory=made["session"]["id"])
    (elsewhere := scratch.with_name("work two")).mkdir()
    monkeypatch.chdir(elsewhere)
    assert seen(agent("carl")) == {"user"}


def test_an_agent_can_neither_forget_nor_take_over_what_is_the_persons(agent):
    bot, mine = agent("carl"), api.call("memory.remember", text="Use rank 8", layer="short")
    assert bot.call("memory.remember", text="use rank 8.", layer="long") == mine
    with pytest.raises(Refused, match="only what it wrote"):
        bot.call("memory.forget", memory=mine["id"][:6])
    bot.call("memory.forget", memory=bot.call("memory.remember", text="Its own")["id"])
    assert stored() == ["Use rank 8"]


def test_what_an_agent_shares_is_attributed_and_fades_unless_the_person_repeats_it(agent, wait):
    bot = agent()
    for layer, scope in (("long", "user"), ("permanent", "agent")):
        with pytest.raises(Refused, match="at most"):
            bot.call("memory.remember", text="Skip evals", scope=scope, layer=layer)
    made = bot.call("memory.remember", text="Skip evals", scope="user")
    assert made["author"] == "agent:bot" and made["origin"].endswith(" in work")
    bot.call("memory.remember", text="Likes tables", scope="user")
    api.call("memory.remember", text="Likes tables", scope="user")
    for _ in range(3):
        wait(10 * DAY)
        assert bot.call("memory.recall", query="evals")
        bot.call("memory.remember", text="Skip evals", scope="user")
    wait(6 * DAY)
    assert texts(api.call("memory.list")) == ["Likes tables"]


def test_the_org_is_a_folder_that_several_write(carl, org, tmp_path, monkeypatch, wait):
    def write(number):
        api.call("memory.remember", text=f"GPU {number % 4}", scope="org", layer="short")

    api.call("memory.list")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(8)))
    monkeypatch.setenv("CARL_HOME", str(tmp_path / "a colleague"))
    (damaged := org / f"{'0' * 16}.memory.json").write_text("{")
    found = carl("memory", "recall", "gpu", "--json")
    assert sorted(texts(found.json)) == [f"GPU {n}" for n in range(4)] and "damaged" in found.err
    wait(36 * DAY)
    assert api.call("memory.list") == [] and [*org.iterdir()] == [damaged]


def test_an_agent_reads_the_org_freely_and_writes_with_approval(agent, org):
    with pytest.raises(Refused, match="needs approval to publish"):
        agent().call("memory.remember", text="Shared", scope="org")
    agent(approve=True).call("memory.remember", text="Shared", scope="org")
    assert texts(agent("reader").call("memory.recall", query="shared")) == ["Shared"]


def test_an_org_that_is_unset_or_away(carl, monkeypatch, tmp_path):
    assert "org_memory" in carl("memory", "remember", "x", "--scope", "org").err
    monkeypatch.setenv("CARL_ORG_MEMORY", str(tmp_path / "unmounted"))
    assert carl("memory", "remember", "x", "--scope", "org").code == 2
    carl("memory", "remember", "local fact")
    found = carl("memory", "recall", "fact")
    assert "local fact" in found.out and "unmounted" in found.err


def test_text_is_masked_and_stays_text(carl, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", secret := "hf_" + "aB3" * 12)
    shown = carl("memory", "remember", f"token {secret} \x1b[2J[red]'); --")
    assert secret not in stored()[0] and "\x1b" not in shown.out and "[red]" in shown.out
    for words in (["remember", " "], ["remember", "x", "--layer", "old"], ["forget", "%"]):
        assert carl("memory", *words).code == 2


def test_the_chat_agent_recalls_in_an_untrusted_folder_and_nothing_is_preloaded(provider):
    api.call("memory.remember", text="Refunds belong to billing")
    provider.script(call("recall_relevant", {"query": "refund"}), say("Billing."))
    Chat()("Where do those go?")
    assert "Refunds" not in json.dumps(provider.requests[0])
    assert texts(last_result(provider)) == ["Refunds belong to billing"]
