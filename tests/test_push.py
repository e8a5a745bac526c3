"""`carl push`, with the real Hub client and a stand-in for the Hub."""

import json
import re

import pytest
from huggingface_hub import ModelCard

from carl.engine.export import weights
from tests import test_export, tiny
from tests.hub import READ_TOKEN, TOKEN, hub_fixture
from tests.test_export import BRIEFLY, SYSTEM, train

hub, sorter = hub_fixture, test_export.sorter
REPO = "tester/sorter"


def amend(run, status="completed", **gate):
    record = json.loads((run / "run.json").read_text())
    record |= {"status": status, "gate": record["gate"] | gate if gate else None}
    (run / "run.json").write_text(json.dumps(record))


def run_usage(card):
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1].replace("=256", "=4"), {})


def test_a_run_goes_up_privately_in_one_commit_with_its_comparison(carl, hub, sorter, tmp_path):
    done = carl("push", sorter, "sorter", "--json")
    repo, gate = hub.repo(REPO), done.json["gate"]
    assert (done.code, repo.private, len(repo.commits)) == (0, True, 2)
    assert (done.json["commit"], done.json["url"]) == (repo.sha, f"{hub.url}/{REPO}")
    assert done.warning_codes == ["carl.push.local_base"]
    weights_file = "adapter_model.safetensors"
    assert repo.files[weights_file] == (sorter / "adapter" / weights_file).read_bytes()
    card = ModelCard(repo.files["README.md"].decode())
    assert (card.data.library_name, card.data.base_model) == ("peft", None)
    interval = f"{gate['low'] * 100:+.1f} to {gate['high'] * 100:+.1f} | better |"
    for fact in (f"| {gate['n']} | {gate['baseline']:.1%} |", interval, "| SFT | 60 |", SYSTEM):
        assert fact in card.text
    for private in (str(tmp_path.parent), TOKEN, "sort this"):
        assert [name for name, data in repo.files.items() if private.encode() in data] == []


def test_the_cards_code_runs_an_adapter_on_its_hub_base(carl, hub, scratch, tiny_model, capfd):
    trained_on = hub.seed("acme/tiny", tiny_model()).sha
    run = train(scratch, "acme/tiny", tiny.sorting_rows(2), **BRIEFLY)
    hub.seed("acme/tiny", {"model.safetensors": "a later commit"})
    done = carl("push", run, REPO, "--public", "--json")
    assert (done.code, hub.repo(REPO).private) == (0, False)
    card = ModelCard(done.json["card"])
    assert card.data.base_model == "acme/tiny"
    assert "not evaluated" in card.text
    assert json.loads(hub.repo(REPO).files["adapter_config.json"])["revision"] == trained_on
    run_usage(card.text)


def test_an_existing_repository_is_neither_exposed_nor_overwritten(carl, hub, sorter, tmp_path):
    old = {"adapter_config.json": "{}", "README.md": "Mine", "notes.txt": "Keep"}
    shared, own = hub.seed("tester/open", {"a": ""}), hub.seed(REPO, old, private=True)
    refused = carl("push", sorter, "tester/open", "--force", "--overwrite", "--json")
    assert (refused.code, refused.error["code"]) == (3, "carl.push.public_repo")
    assert "--overwrite" in carl("push", sorter, REPO, "--force", "--json").error["hint"]
    assert len(shared.commits) == len(own.commits) == 1

    done = carl("push", sorter, REPO, "--format=merged", "--overwrite", "--public", "--json")
    assert (own.private, done.warning_codes) == (True, ["carl.push.still_private"])
    assert own.files.keys() == {"notes.txt", *done.json["files"]}
    assert not any(str(tmp_path.parent).encode() in data for data in own.files.values())
    run_usage(done.json["card"])


def test_a_failed_gate_is_refused_unless_forced_and_then_the_card_says_so(carl, hub, sorter):
    reasons = [
        "2 of 40 rows have no score (KeyError in /home/me/score.py: 'Jo Bloggs').",
        "The model has collapsed: it answers 'Jo Bloggs' to 98% of the prompts.",
    ]
    retain = {"n": 12, "baseline": 1.5, "candidate": 2.0, "gain": -0.5, "low": None, "high": -0.1}
    retain |= {"verdict": "worse", "no_worse": False, "pass_fail": False, "scorer": "loss"}
    failed = {"passed": False, "fails_run": True, "reasons": reasons, "retain": retain}
    amend(sorter, "gate_failed", **failed, test_set_uses=7, scorer="/home/me/score.py:<b>")
    refused = carl("push", sorter, REPO, "--json")
    assert (refused.code, refused.json["gate"]["reasons"], hub.requests) == (3, reasons, [])

    assert carl("push", sorter, REPO, "--force", "--json").json["forced"]
    card = hub.repo(REPO).files["README.md"].decode()
    for said in ("upload was forced", "not shown to be better", "has collapsed", "judged 7 runs"):
        assert said in card
    assert "| Retain | loss | 12 | 1.500 | 2.000 | -0.500 | ? to -0.100 | worse |" in card
    assert not re.search("/home|Bloggs|<b>", card)


def test_an_unfinished_run_and_a_key_in_the_system_prompt_are_refused(carl, hub, sorter):
    amend(sorter, "interrupted")
    assert "never reached its gate" in carl("push", sorter, REPO).err
    surface = sorter / "training_surface_record.json"
    keyed = json.loads(surface.read_text()) | {"system_prompt": f"Use hf_{'x' * 34}."}
    surface.write_text(json.dumps(keyed))
    assert carl("push", sorter, REPO, "--force", "--json").error["code"] == "carl.push.secret"
    assert hub.requests == []


def test_a_dry_run_shows_the_card_and_needs_no_hub(carl, hub, sorter, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    done = carl("push", sorter, REPO, "--dry-run")
    assert (done.code, hub.requests) == (0, [])
    assert "95% interval" in done.out


@pytest.mark.slow
def test_an_export_that_fails_its_check_is_never_uploaded(carl, hub, sorter, monkeypatch):
    monkeypatch.setattr(weights, "merged", lambda *given: weights.load(*given).unload())
    done = carl("push", sorter, REPO, "--format", "merged", "--force", "--json")
    assert (done.code, done.json["verification"]["status"], hub.repos) == (3, "failed", {})


@pytest.mark.parametrize(
    ("repo", "token", "faults", "code"),
    [
        ("a/b/c", TOKEN, {}, "carl.usage.invalid"),
        (REPO, "", {}, "carl.push.no_token"),
        (REPO, "hf_revoked", {}, "carl.push.denied"),
        (REPO, READ_TOKEN, {}, "carl.push.denied"),
        (REPO, TOKEN, {"/api/": None}, "carl.push.unreachable"),
        pytest.param(REPO, TOKEN, {"/uploads/": 403}, "carl.push.denied", marks=pytest.mark.slow),
        pytest.param("others/it", TOKEN, {}, "carl.push.denied", marks=pytest.mark.slow),
        pytest.param(REPO, TOKEN, {"/commit/": 500}, "carl.push.failed", marks=pytest.mark.slow),
    ],
)
def test_the_hubs_refusals_are_explained(carl, hub, sorter, monkeypatch, repo, token, faults, code):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.faults = faults
    done = carl("push", sorter, repo, "--json")
    assert done.error["code"] == code
    assert TOKEN not in done.out + done.err
    assert all(len(each.commits) == 1 for each in hub.repos.values())
