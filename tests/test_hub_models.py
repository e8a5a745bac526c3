"""Models and data that live on the Hub, through a stand-in for it."""

import json

import pytest

from carl.engine import losses
from carl_core.errors import Interrupted
from tests import tiny
from tests.hub import hub_fixture
from tests.test_train import same_weights

hub = hub_fixture


@pytest.mark.slow
def test_a_run_keeps_to_its_commit_and_its_pushed_adapter_is_a_model(
    carl, hub, tiny_model, tmp_path, monkeypatch
):
    hub.seed("acme/tiny", tiny_model())
    rows = "".join(json.dumps(row) + "\n" for row in tiny.sorting_rows(100))
    hub.seed("acme/sorting", {"train.jsonl": rows}, kind="dataset")
    words = ["train", "--json", "--model", "acme/tiny", "--data", "acme/sorting"]
    words += ["--set", "training.learning_rate=1e-2"]
    whole = carl(*words)
    with monkeypatch.context() as patch:
        patch.setattr(losses, "sft", lambda *_: (_ for _ in ()).throw(Interrupted()))
        assert carl(*words).code == 130

    hub.seed("acme/tiny", tiny.save_model(tmp_path / "later", initializer_range=0.1))
    assert same_weights(whole, carl("train", "--resume", "last", "--json"))
    assert "own base" in carl("push", "last", "acme/tiny", "--force", "--dry-run").err
    assert carl("push", "last", "tester/sorter", "--force").code == 0
    pushed = carl("eval", "run", "tester/sorter", "--like", "last", "--json")
    said = [
        [line["completion"] for line in each.lines("eval_candidate.jsonl")]
        for each in (pushed, whole)
    ]
    assert said[0] == said[1]
