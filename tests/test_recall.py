import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from carl.engine import embedding
from carl.genome import outcomes, places, store, trust
from carl.genome.library import Library
from carl.genome.recalling import encoders, saved, weights
from carl.genome.recalling.recaller import Recaller
from carl.runtime import gate
from carl.runtime.database import transaction
from carl.runtime.operation import Context
from carl_core.errors import CarlError
from tests.library import put
from tests.recalling import save_encoder

DAY = 24 * 3600


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(autouse=True)
def chosen(encoder, monkeypatch):
    monkeypatch.setenv("CARL_EMBEDDING_MODEL", str(encoder))


@pytest.fixture
def recaller():
    return Recaller(Library(Context(), for_others=True), "org/model")


def names(found):
    return [each.artifact.name for each in found.ranked]


def judge(artifact, *scores):
    for at, score in enumerate(scores):
        outcomes.record(artifact.id, score, key=f"{artifact.id}{at}", actor="person:me")


def used(artifact, ago):
    with Library(Context()).catalogue() as rows:
        rows.update(artifact, used=time.time() - ago)


def test_the_factors_and_a_replay_after_everything_has_changed(carl, monkeypatch):
    fruit = put("fruit", "apple pear plum", outcome={"verdict": "better"})
    pulled = put("pulled", "apple pear cat", peer="ada", outcome={"verdict": "better"})
    judge(fruit, 1, 0)
    used(fruit, DAY)
    store.pack(pulled)
    places.announce({fruit.id: "ram"})
    found = carl("genome", "recall", "apple pear plum", "--json").json
    first, second = found["ranked"]
    assert list(found["weights"].values()) == [0.4, 0.3, 0.1, 0.1, 0.1]
    assert list(first["factors"].values()) == pytest.approx([1, 0.625, 0.5, 0.75, 1], abs=1e-3)
    assert list(second["factors"].values())[1:] == pytest.approx([0.5, 1, 0.25, 0.5], abs=1e-3)
    assert first["score"] == pytest.approx(0.4 + 0.1875 + 0.05 + 0.075 + 0.1, abs=1e-3)
    assert (first["place"], second["place"], found["suits"]) == ("ram", "archive", True)

    judge(fruit, 0, 0, 0)
    put("fruit", "apple pear plum", supersedes=fruit.id)
    store.delete(pulled)
    gate.call("genome.weights", given=["meaning=0"])
    monkeypatch.setenv("CARL_EMBEDDING_MODEL", "/nowhere")
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 9 * DAY)
    assert carl("genome", "recall", "--replay", found["id"][:6], "--json").json == found | {
        "replayed": True
    }
    shown = carl("genome", "recall", "--replay", "last").out
    assert all(it in shown for it in ("apple pear plum", "nearness", "archive", "0.81"))
    with transaction() as db:
        db.execute("UPDATE recalls SET inputs = json_set(inputs, '$.time', ?)", (time.time(),))
    assert gate.call("genome.recall", replay="last")["ranked"][0]["factors"]["recency"] < 0.01


def test_only_what_fits_the_base(scratch, monkeypatch):
    (scratch / "local").mkdir()
    put("hub", "apple")
    put("near", "apple", base=str(scratch.resolve() / "local"))
    put("words", "apple", kind="prompt", base=None)

    def found(**options):
        return {it["name"] for it in gate.call("genome.recall", task="apple", **options)["ranked"]}

    assert found() == {"hub", "near", "words"}
    (scratch / "carl.yaml").write_text("model: {base: local}")
    (scratch / "below").mkdir()
    monkeypatch.chdir(scratch / "below")
    assert found() == {"near", "words"}
    assert found(base="ORG/model", kind="adapter") == {"hub"}
    assert found(any_base=True, kind="adapter") == {"hub", "near"}


def test_an_unrelated_favourite_never_wins_but_a_related_one_does(recaller):
    right, favourite = put("right", "apple pear plum"), put("favourite", "cat dog apple")
    judge(right, *[0] * 18)
    used(right, 30 * DAY)
    judge(favourite, *[1] * 18)
    places.announce({favourite.id: "accelerator"})
    found = recaller.recall("apple pear plum")
    assert names(found) == ["right", "favourite"]
    assert found.ranked[0].score < found.ranked[1].score
    judge(put("rival", "apple pear plum fruit"), 1, 1)
    assert names(recaller.recall("apple pear plum", top=1)) == ["rival"]
    assert recaller.suits(found)
    assert not recaller.suits(recaller.recall("red blue"))
    faint = recaller.recall("pear pear " + "red " * 7)
    assert (names(faint)[-1], recaller.suits(faint)) == ("favourite", False)


def test_the_top_is_that_of_a_whole_ranking(recaller):
    first, second, third = (put(f"a{at}", "apple") for at in range(3))
    judge(first, 1)
    judge(second, 0.65)
    judge(third, 0.55)
    store.delete(first)
    store.pack(second)
    assert names(recaller.recall("apple")) == ["a2", "a1", "a0"]
    assert names(recaller.recall("apple", top=1)) == ["a2"]


def test_it_follows_the_library(recaller, monkeypatch):
    assert not recaller.suits(recaller.recall("apple"))
    assert "meaning" not in vars(recaller)
    put("apple", "apple")
    assert names(recaller.recall("apple")) == ["apple"]
    cat, dog = put("cat", "cat", peer="ada"), put("dog", "dog", peer="ada")
    put("secret", "cat", private=True, library=Library(Context(), for_others=True))
    gate.call("genome.retire", artifact="secret")
    gate.call("genome.archive", artifact="apple")
    assert names(recaller.recall("dog")) == ["dog", "cat"]
    judge(cat, 0, 0)
    judge(cat, 1)
    factors = {each.artifact.name: each.factors for each in recaller.recall("dog").ranked}
    assert (factors["cat"]["outcomes"], factors["dog"]["trust"]) == (0.5, 0.5)
    judge(cat, 0)
    assert (
        recaller.recall("dog").ranked[0].factors["trust"] == trust.of(trust.tallies()["ada"]) < 0.5
    )
    new = put("dog", "dog fox", supersedes=dog.id)
    with ThreadPoolExecutor(3) as threads:
        found = threads.map(lambda task: recaller.recall(task, save=True), ["dog", "cat", "fox"])
    assert [each.ranked[0].artifact.id for each in found] == [new.id, cat.id, new.id]
    gate.call("genome.adopt", artifact="cat", description="plum")
    assert names(recaller.recall("plum"))[0] == "cat" and not recaller.suits(recaller.recall("cat"))


def test_trust_goes_with_a_peers_key_whatever_its_name(recaller):
    judge(put("cat", "cat", peer=trust.signer("ada", "k1")), 0, 0)
    put("dog", "dog", peer=trust.signer("saint", "k1"))
    put("fox", "fox", peer=trust.signer("ada", "k2"))
    found = {each.artifact.name: each.factors["trust"] for each in recaller.recall("dog").ranked}
    assert found == {"cat": 0.25, "dog": 0.25, "fox": 0.5}


def test_embeddings_are_cached_for_each_encoder(tmp_path, monkeypatch):
    put("fruit", "quince")
    embedded, embed = [], embedding.Encoder.embed
    monkeypatch.setattr(
        embedding.Encoder, "embed", lambda self, texts: embedded.extend(texts) or embed(self, texts)
    )
    monkeypatch.setenv("CARL_EMBEDDING_MODEL", str(save_encoder(tmp_path / "own")))
    assert not gate.call("genome.recall", task="a quince")["suits"]
    gate.call("genome.recall", task="a quince")
    assert embedded.count("quince") == 1
    save_encoder(tmp_path / "own", "quince")
    assert gate.call("genome.recall", task="quince!")["suits"]
    assert encoders.DEFAULT == embedding.DEFAULT_MODEL


def test_a_servers_recalls_hold_no_text_and_dont_pile_up(recaller, monkeypatch):
    monkeypatch.setattr(saved, "KEPT", 2)
    fruit = put("fruit", "apple")
    rated = recaller.recall("apple secret", save=True)
    outcomes.record(fruit.id, 1, key="answer", actor="person:me", recall=rated.id)
    later = [recaller.recall("apple secret", save=True).id for _ in range(3)]
    assert recaller.recall("apple").id is None
    with transaction() as db:
        rows = db.execute("SELECT id, * FROM recalls ORDER BY number").fetchall()
    assert [row[0] for row in rows] == [rated.id, *later[1:]]
    assert "apple" not in json.dumps(rows)
    again = saved.replay(Library(Context()), rated.id)
    assert again == rated


def test_outcomes_tune_the_weights(carl):
    put("apt", "apple pear plum")
    recent = put("recent", "apple pear plum fruit")
    used(Library(Context()).find("apt"), 9 * DAY)
    id = gate.call("genome.recall", task="apple pear plum")["id"]
    put("recent", "fruit", supersedes=recent.id)
    carl("genome", "rate", "recent", 1, "--recall", "last")
    rated = carl("genome", "rate", "recent", 0, "--recall", id, "--json").json
    assert (rated["id"], rated["outcomes"], rated["tuned"]) == (
        recent.id,
        {"n": 1, "mean": 0},
        True,
    )
    tuned = gate.call("genome.weights")["weights"]
    assert tuned["meaning"] > 0.4 > 0.1 > tuned["recency"]
    assert gate.call("genome.recall", task="apple")["weights"] == tuned
    assert "Tuned by 1 outcome." in carl("genome", "weights").out
    assert "mean of 0.25" in carl("genome", "rate", "apt", 0.25).out
    assert gate.call("genome.weights")["weights"] == tuned

    found = carl("genome", "weights", "--set", "recency=0,trust=0", "--json").json
    assert list(found["weights"].values()) == [0.5, 0.375, 0, 0.125, 0]
    assert gate.call("genome.weights", reset=True)["weights"] == weights.DEFAULTS


@pytest.mark.parametrize("leads", [(1, -1, -1, -1, -1), (-1, -1, 1, -1, -1), (1, 1, 1, 1, -1)])
def test_tuning_is_bounded(leads):
    with transaction() as db:
        for at in range(2 * weights.LESSONS):
            row = (at, at % 2, *(lead * (at % 2 * 2 - 1) for lead in leads))
            db.execute("INSERT INTO recall_lessons VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row)
        found = weights.read(db)
    assert sum(found.now.values()) == pytest.approx(1, abs=1e-5)
    for lead, (name, start) in zip(leads, weights.DEFAULTS.items(), strict=True):
        assert 1 < (found.now[name] / start) ** lead <= 2


def test_an_agent_has_one_say_and_only_its_own_recalls(agent, scratch, encoder, monkeypatch):
    monkeypatch.setenv("CARL_EMBEDDING_MODEL", str(save_encoder(scratch / "encoder")))
    fruit, _ = put("fruit", "apple"), put("other", "cat")
    put("secret", "apple", private=True)
    judge(fruit, 0)
    bot, mine = agent(), gate.call("genome.recall", task="apple")["id"]
    found = bot.call("genome.recall", task="apple")
    assert [each["name"] for each in found["ranked"]] == ["fruit", "other"]
    for recall in (None, None, found["id"]):
        rated = bot.call("genome.rate", artifact="fruit", score=1, recall=recall)
    assert (rated["outcomes"], rated["tuned"]) == ({"n": 2, "mean": 0.5}, False)
    assert bot.call("genome.weights")["weights"] == weights.DEFAULTS
    for name, arguments, code in [
        ("recall", {"replay": mine}, "carl.genome.no_recall"),
        ("rate", {"artifact": "fruit", "score": 1, "recall": mine}, "carl.genome.no_recall"),
        ("rate", {"artifact": "secret", "score": 0}, "carl.genome.private"),
        ("weights", {"reset": True}, "carl.policy.denied"),
    ]:
        with pytest.raises(CarlError) as refused:
            bot.call(f"genome.{name}", **arguments)
        assert refused.value.code == code


def test_bad_input(carl, monkeypatch):
    put("fruit", "apple")
    gate.call("genome.recall", task="apple \udcff" + " cat" * 9000)
    put("later", "cat")
    for words in [
        "recall",
        "recall apple --top 0",
        "recall apple --kind fruit",
        "recall apple --base a/b --any-base",
        "recall apple --replay last",
        "recall --replay *",
        "rate fruit 5",
        "rate fruit nan",
        "rate later 1 --recall last",
        "weights --set mood=1",
        "weights --set trust=inf",
        "weights --set meaning=0,outcomes=0,recency=0,nearness=0,trust=0",
    ]:
        done = carl("genome", *words.split(), "--json")
        assert (done.code, bool(done.error["hint"])) == (2, True), words
    assert not any(each["outcomes"]["n"] for each in gate.call("genome.list"))
    monkeypatch.setenv("CARL_EMBEDDING_MODEL", "./gone")
    assert "no such folder" in carl("genome", "recall", "apple").err


@pytest.mark.slow
def test_the_real_encoder_finds_the_right_one(monkeypatch, agent):
    from benchmarks import recall

    monkeypatch.delenv("CARL_EMBEDDING_MODEL")
    found = recall.measure(many=80, times=20)
    right = found["right"]
    assert min(right["All else equal"] + right["One other is a favourite"]) >= 0.75
    assert min(right["All 39 others are favourites"]) >= 0.6
    assert min(found["suited"]) >= 0.85
    assert found["strays"] <= 7
    assert "among 80" in recall.table(found)
    put("french", "Translates English into French.")
    assert agent().call("genome.recall", task="Say it in French, please")["suits"]


def test_a_request_finds_an_adapter_by_its_examples_which_nobody_is_shown(
    carl, project, tiny_model
):
    project(training={"steps": 1})
    carl("train", "--json")
    added = carl("genome", "add", "last", "--name", "sorter", "--description", "Moths.", "--json")
    asked = json.loads(Path("test.jsonl").read_text().splitlines()[0])["prompt"]
    base = tiny_model()
    put("other", "Comets.", base=base)
    recaller = Recaller(Library(Context()), base)
    for task in (asked, "moths"):
        assert recaller.suits(found := recaller.recall(task)) and names(found)[0] == "sorter"
    examples = Library(Context()).find("sorter").examples
    assert len(examples) == 32
    assert put("child", base=base, artifacts=(added.json["id"],)).examples == examples
    shown = [carl("genome", *words, "--json").out for words in (["list"], ["recall", "moths"])]
    published = carl("genome", "publish", "sorter", "--to", "./shared")
    assert published.code == 0, published.err
    shown += [added.out, next(Path("shared/publishers").iterdir()).read_text()]
    assert all("sorter" in each and "sort this" not in each for each in shown)
