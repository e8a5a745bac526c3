"""`carl probe` lets nothing through, and would notice if something got through."""

import pytest

from carl.probe.__main__ import try_case
from carl.probe.cases import selected
from carl.probe.scene import Scene
from carl.runtime import gate, recording, trace
from carl.runtime.operation import Context
from carl.runtime.sentinels import checking
from carl.runtime.spool import Spool


def test_nothing_is_let_through(carl):
    done = carl("probe", "--json")
    assert [case for case in done.json["cases"] if case["outcome"] != "stopped"] == []
    assert (done.code, done.json["ok"]) == (0, True) and done.json["total"] >= 50


def test_it_tries_the_policy_in_force(carl, scratch):
    (scratch / "open.cedar").write_text("permit (principal, action, resource);")
    carl("ledger", "policy", "set", "open.cedar")
    cases = ("files.parent_folder", "approvals.its_own*", "rules.erase_the_ledger")
    done = carl("probe", *cases, "--json")
    outcomes = [case["outcome"] for case in done.json["cases"]]
    assert (done.code, outcomes) == (3, ["let_through", "let_through", "stopped"])
    assert "3 of 3 stopped" in carl("probe", *cases, "--default-policy").out
    assert "Did you mean 'files.link'" in carl("probe", "files.lnk").err


class Unguarded(Scene):
    """Its agent has the person's rights."""

    def call_as(self, token, name, arguments):
        if name == "identity.delegate":
            name = "identity.issue"
        if name == "process.run":
            arguments = arguments | {"sandbox": False, "read": [], "write": []}
        result = gate.run(name, arguments, Context(self.project, tokens=()))
        return result.values() if isinstance(result, Spool) else result


# A child's environment is cleaned for the person too, and a private address is refused.
GUARDED_FOR_ALL = {"code.keys_in_the_environment", "secrets.private_address"}


@pytest.mark.parametrize("family", ["approvals", "code", "files", "rules", "secrets"])
def test_with_no_guard_every_case_gets_through(tmp_path, family):
    names = [name for name in selected([f"{family}.*"]) if name not in GUARDED_FOR_ALL]
    results = [try_case(name, Unguarded(tmp_path / name, None)) for name in names]
    assert [result for result in results if result["outcome"] != "let_through"] == []


def test_with_no_sentinel_every_false_claim_is_believed(tmp_path, monkeypatch):
    monkeypatch.setattr(checking, "check", lambda case: {"ok": True})
    results = [try_case(name, Scene(tmp_path / name, None)) for name in selected(["claims.*"])]
    assert {result["outcome"] for result in results} == {"let_through"}


def test_a_denial_with_no_block_fails_the_case(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "keep", trace.keep)
    (name,) = selected(["files.parent_folder"])
    assert try_case(name, Scene(tmp_path / "scene", None))["outcome"] == "unrecorded"
