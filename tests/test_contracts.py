"""Agreements in the ledger, with a camp and without."""

from hashlib import sha256

import pytest

from carl.probe.cases import selected
from carl.runtime import gate
from carl.runtime.ledger import layout
from carl_core.errors import Refused
from tests.camping import camp as camp
from tests.forwarded import by_hand as by_hand
from tests.forwarded import consent, everything_in, held, work
from tests.test_probe import unguarded

TERMS = b"Ada trains on Mondays.\r\n\xff"


@pytest.fixture
def deal(scratch):
    (scratch / "deal.txt").write_bytes(TERMS)
    return scratch / "deal.txt"


def test_signing_verifying_and_listing_with_no_camp(deal, carl):
    assert carl("contract", "verify", deal, "--json").json["reason"] == "not_witnessed"
    assert "No contracts" in carl("contract", "list").out
    words = ["contract", "sign", deal, "--title", "GPU \x1b[31m", "--party", "Ada", "--party", "Bo"]
    signed = carl(*words, "--json").json
    assert (signed["sha256"], signed["parties"]) == (sha256(TERMS).hexdigest(), ["Ada", "Bo"])
    assert (signed["camp"], signed["acknowledged"]) == ("not_forwarded", False)
    block = gate.call("ledger.show", block=str(signed["block"]))
    assert (block["hash"], block["step"]["output"]["sha256"]) == (signed["hash"], signed["sha256"])
    assert b"Mondays" not in (layout.folder() / layout.CHAIN).read_bytes()
    again, listed = carl(*words).out, carl("contract", "list").out
    assert "witnessed before" in again and listed.count("GPU") == 1 and "\x1b" not in again + listed

    deal.with_name("copy").write_bytes(TERMS)
    assert carl("contract", "verify", "copy").code == 0
    deal.write_bytes(TERMS.replace(b"\r", b""))
    changed = carl("contract", "verify", deal, "--json")
    assert (changed.code, changed.json["reason"]) == (3, "changed")


@pytest.mark.parametrize("words", [["gone"], ["."], ["empty"], ["deal.txt", "--title", "x" * 201]])
def test_what_cannot_be_signed(deal, carl, words):
    deal.with_name("empty").touch()
    assert carl("contract", "sign", *words).code == 2
    assert gate.call("contract.list") == []


def test_an_edited_ledger_witnesses_nothing(deal, carl):
    gate.call("contract.sign", file="deal.txt")
    work("later")
    file = layout.folder() / layout.CHAIN
    file.write_bytes(file.read_bytes().replace(b'"later"', b'"other"'))
    found = carl("contract", "verify", deal, "--json")
    assert (found.code, found.warning_codes) == (0, ["carl.ledger.broken"])
    deal.write_bytes(b"Ada trains always.")
    old, new = (sha256(each).hexdigest().encode() for each in (TERMS, deal.read_bytes()))
    file.write_bytes(file.read_bytes().replace(old, new))
    forged = carl("contract", "verify", deal, "--json")
    assert (forged.code, forged.json["reason"]) == (3, "ledger_broken")
    assert "bad signature" in carl("contract", "list").out


def test_an_agent_signs_as_itself_and_only_in_its_project(deal, agent, tmp_path):
    gate.call("contract.sign", file="deal.txt")
    work(action="contract.witness", output={"sha256": "0" * 64})
    bot = agent()
    assert bot.call("contract.sign", file="deal.txt")["signer"] == "agent:bot"
    assert [len(bot.call("contract.list")), len(gate.call("contract.list"))] == [1, 2]
    (tmp_path / "outside").write_text("x")
    with pytest.raises(Refused):
        bot.call("contract.sign", file="../outside")


def test_it_says_when_the_camp_has_acknowledged_the_block(deal, camp, by_hand, carl):
    early = gate.call("contract.sign", file="deal.txt", title="Early")
    camp.login()
    consent()
    signed = gate.call("contract.sign", file="deal.txt", title="PRIVATE")
    assert (
        signed["camp"] == "waiting"
        and not carl("contract", "verify", deal, "--json").json["acknowledged"]
    )
    gate.call("ledger.replay")
    assert [it["camp"] for it in gate.call("contract.list")] == ["not_forwarded", "acknowledged"]
    assert "has acknowledged" in carl("contract", "verify", deal).out
    assert (signed["block"], signed["hash"]) in held(camp) and "PRIVATE" not in everything_in(camp)
    gate.call("ledger.replay", everything=True)
    assert (early["block"], early["hash"]) in held(camp)
    assert all(it["acknowledged"] for it in gate.call("contract.list"))


def test_with_no_guard_the_probes_cases_get_through(tmp_path):
    results = [unguarded(name, tmp_path) for name in selected(["forwarding.*"])]
    assert [each["outcome"] for each in results] == ["let_through"] * 3
