"""Signed entitlements, pins and the tier gate: the real client against the real server."""

import json
import socket
import stat
import subprocess
import sys
import time
from types import SimpleNamespace

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from carl.bridges.camp import guard
from carl.bridges.camp.guard import Caller
from carl.bridges.camp.routes import entitlements as routes
from carl.bridges.camp.signing import keys
from carl.camp import session
from carl.camp.client import Client
from carl.camp.entitlements import cache, notes, pins, refreshing, source, tokens
from carl.runtime import gate, index
from carl.runtime.access import tiers
from carl.runtime.operation import Context, Use, operation
from carl_core.errors import CarlError, Refused
from tests.camping import Camping
from tests.camping import camp as camp

WANTED = "managed_training"
HOUR = 3600


@pytest.fixture
def offer(monkeypatch):
    """Makes an operation with these uses, under a name that agents may call."""

    def make(*uses, work=lambda context: "ran"):
        made, load = operation(lambda context, arguments: uses)(work), index.load
        monkeypatch.setattr(index, "load", lambda name: made if name == "camp.buy" else load(name))
        return lambda **how: gate.run("camp.buy", {}, Context(), **how)

    return make


@pytest.fixture
def paid(offer):
    return offer(Use("network", host="127.0.0.1", entitlement=WANTED))


@pytest.fixture
def later(monkeypatch):
    """Moves the client's clock, and not the camp's."""

    def move(seconds):
        monkeypatch.setattr(cache, "time", SimpleNamespace(time=lambda: time.time() + seconds))

    return move


@pytest.fixture
def behind(monkeypatch):
    """The refreshes that would have begun in the background."""
    begun = []
    monkeypatch.setattr(source, "_refresh_behind", lambda *given: begun.append(given))
    return begun


def show(**how):
    return gate.call("entitlements.show", **how)


def refusal(call, **how):
    with pytest.raises(CarlError) as caught:
        call(**how)
    return caught.value.code.removeprefix("carl.")


def cached():
    return json.loads(cache.file().read_text())["token"]


def put(token):
    cache.file().write_text(json.dumps({"format": 1, "token": token}))


def claims_of(token):
    return jwt.decode(token, options={"verify_signature": False})


def resigned(camp, **changes):
    """The cached token with other claims, really signed by the camp's key."""
    claims = {name: it for name, it in (claims_of(cached()) | changes).items() if it is not None}
    return keys.signed(camp.store, pins.pinned(camp.url).key, claims)


def test_any_jwt_library_can_check_a_token_against_the_published_keys(camp):
    assert (tokens.KEYS_ROUTE, tokens.ROUTE) == (guard.KEYS, "/api/platform/entitlements")
    with camp.http() as stranger, camp.http(camp.member()) as ada:
        published = stranger.get(guard.KEYS).json()
        token, account = ada.get(tokens.ROUTE).json()["token"], ada.get("/api/account").json()
    key = jwt.PyJWKSet.from_dict(published)[jwt.get_unverified_header(token)["kid"]]
    found = jwt.decode(token, key, ["EdDSA"], audience="carl-workbench")
    assert (found["sub"], found["org_id"]) == (account["id"], account["org_id"]) and found["iss"]
    assert (found["tier"], found["entitlements"]) == ("PAID", [WANTED])
    assert found["exp"] - found["iat"] == 900 and "d" not in published["keys"][0]


def test_from_login_to_logout(camp, carl):
    assert "missing" in carl("entitlements", "show").out
    said = carl("camp", "login", camp.url, "--token", camp.member()).err
    found = carl("entitlements", "show", "--json").json
    assert (found["status"], found["tier"], found["entitlements"]) == ("fresh", "PAID", [WANTED])
    assert found["key_id"] in said and found["key_id"] in carl("entitlements", "show").out
    for file in (cache.file(), *camp.folder.glob("keys/*")):
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
    camp.admin("tier", org="acme", tier="FREE")
    assert carl("entitlements", "show", "--refresh", "--json").json["tier"] == "FREE"
    carl("camp", "logout")
    assert not cache.file().exists() and pins.pinned(camp.url).key.id == found["key_id"]
    nothing = {"tier": "FREE", "entitlements": [], "age_s": None, "key_id": None, "reason": None}
    assert show() == {"status": "missing", **nothing}


def test_a_camp_that_is_down_gets_a_day(camp, carl, paid, later, behind):
    camp.login()
    camp.stop()
    ages = {880: "fresh", 901: "stale", 3580: "stale", 3601: "offline_grace"}
    for age, status in (ages | {24 * HOUR - 20: "offline_grace"}).items():
        later(age)
        found = show(refresh=True)
        assert (found["status"], paid()) == (status, "ran") and 0 <= found["age_s"] - age < 20
        assert found["reason"]["code"] == "carl.entitlements.network_unavailable"
    assert len(behind) == 4
    later(24 * HOUR + 1)
    assert (show()["status"], show()["entitlements"]) == ("offline_grace_expired", [])
    assert refusal(paid) == "entitlements.network_unavailable"
    later(60)
    assert (show()["status"], refusal(paid)) == ("unavailable", "entitlements.clock_wrong")
    cache.file().unlink()
    done = carl("entitlements", "show", "--refresh", "--json")
    assert (done.code, done.json["status"]) == (1, "unavailable")
    assert done.error["code"] == "carl.entitlements.network_unavailable"


def test_a_camp_whose_clock_is_ahead_gives_no_more_time(camp, later, monkeypatch):
    monkeypatch.setattr(keys, "time", SimpleNamespace(time=lambda: time.time() + 200))
    camp.login()
    later(901)
    assert show()["status"] == "stale"
    monkeypatch.setattr(keys, "time", SimpleNamespace(time=lambda: time.time() + 9 * HOUR))
    assert refusal(show, refresh=True) == "entitlements.clock_wrong" and show()["tier"] == "FREE"


def test_the_camps_last_word_stands_even_if_its_clock_went_back(camp, monkeypatch):
    camp.login()
    camp.admin("tier", org="acme", tier="FREE")
    monkeypatch.setattr(keys, "time", SimpleNamespace(time=lambda: time.time() - 60))
    assert (show(refresh=True)["tier"], show()["status"]) == ("FREE", "fresh")


def test_editing_the_cache_grants_nothing(camp, paid):
    camp.login("eve", org="rich")
    anothers = cached()
    camp.login(tier="FREE")
    own, more = cached(), {"tier": "PAID", "entitlements": [WANTED]}
    claims, named = claims_of(own) | more, {"kid": show()["key_id"]}
    forged = jwt.encode(claims, Ed25519PrivateKey.generate(), "EdDSA", named)
    invalid = [
        *(anothers, forged, "", "a.b.c", "\ud800"),
        ".".join([*forged.split(".")[:2], own.split(".")[2]]),
        jwt.encode(claims, None, "none", named),
        jwt.encode(claims, pins.pinned(camp.url).key.x, "HS256", named),
        *(resigned(camp, **more, **{it: "x"}) for it in ("iss", "aud", "sub", "org_id", "iat")),
        *(resigned(camp, **more, **{it: None}) for it in ("iss", "aud", "iat")),
    ]
    early = resigned(camp, **more, iat=int(time.time()) + HOUR)
    cache.file().write_text(json.dumps({"format": 1, "token": own, **more}))
    assert (show()["status"], show()["tier"]) == ("fresh", "FREE")
    camp.stop()
    for token in invalid:
        put(token)
        assert (show()["status"], refusal(paid)) == ("corrupt", "entitlements.signature_invalid")
    for text in (b"", b"[]", b"\xff", b"[" * 9999, b'{"format": 1, "token": 7}', b" " * 10**5):
        cache.file().write_bytes(text)
        assert (show()["status"], refusal(paid)) == ("corrupt", "entitlements.cache_corrupt")
    put(early)
    assert (show()["status"], refusal(paid)) == ("unavailable", "entitlements.clock_wrong")
    notes.file().write_text("{")
    camp.start()
    assert refusal(paid) == "gate.tier_required" and show()["status"] == "fresh"


def test_an_upgrade_works_at_once_and_a_yes_that_was_taken_back_stays_gone(camp, paid, agent):
    camp.login(tier="FREE")
    bot = agent()
    assert refusal(paid) == refusal(lambda: bot.call("camp.buy")) == "gate.tier_required"
    camp.admin("grant", org="acme", entitlement=WANTED)
    assert bot.call("camp.buy") == paid() == "ran"
    assert bot.call("entitlements.show")["key_id"] == show()["key_id"]
    assert refusal(lambda: bot.call("camp.repin")) == "gate.capability"
    yes = cached()
    camp.admin("grant", org="acme", entitlement=WANTED, revoke=True)
    show(refresh=True)
    camp.stop()
    assert refusal(paid) == "gate.tier_required"
    put(yes)
    assert (show()["status"], refusal(paid)) == ("corrupt", "entitlements.signature_invalid")


@pytest.mark.parametrize("asking", [("entitlements", "show", "--refresh"), ("camp", "account")])
def test_a_camp_that_says_no_gets_no_grace(camp, carl, paid, asking):
    camp.login()
    camp.admin("member", org="acme", name="ada", remove=True)
    done = carl(*asking, "--json")
    assert (done.code, done.error["code"]) == (3, "carl.camp.unauthenticated")
    assert (show()["status"], refusal(paid)) == ("missing", "camp.unauthenticated")
    camp.stop()
    assert refusal(paid) == "entitlements.network_unavailable"


def test_the_server_checks_again(tmp_path, offer, monkeypatch):
    def resource(caller: Caller, wanted: str):
        caller.require(wanted)

    def using(wanted):
        def work(context):
            with Client() as client:
                return client.get("/api/resource", wanted=wanted)

        return offer(session.require().use(WANTED), work=work)

    monkeypatch.setattr(routes.router, "routes", [*routes.router.routes])
    routes.router.get("/api/resource")(resource)
    camp = Camping(tmp_path / "camp").start()
    try:
        camp.login()
        assert refusal(using("python_rewards")) == "gate.tier_required" and show()["entitlements"]
        camp.admin("tier", org="acme", tier="FREE")
        assert refusal(using(WANTED)) == "gate.tier_remote_mismatch"
        assert show()["status"] == "missing" and refusal(using(WANTED)) == "gate.tier_required"
    finally:
        camp.stop()


def test_a_client_follows_the_rotations_that_it_slept_through(camp, carl):
    camp.login()
    first = resigned(camp)
    made = [camp.admin("rotate") for _ in range(3)]
    assert made[0]["previous_key_id"] == show()["key_id"] and all(it["vouched"] for it in made)
    assert show(refresh=True)["key_id"] == made[-1]["key_id"]
    assert len([*camp.folder.glob("keys/*")]) == 1
    put(first)
    assert show()["status"] == "corrupt"
    assert "need do nothing" in carl("camp", "admin", "rotate", "--folder", camp.folder).out
    assert show(refresh=True)["status"] == "fresh"


def test_a_key_that_nothing_vouches_for_needs_a_repin(camp, carl, paid):
    login = ("camp", "login", camp.url, "--token", camp.member())
    carl(*login)
    old = show()["key_id"]
    next(camp.folder.glob("keys/*")).unlink()
    assert refusal(lambda: camp.admin("rotate")) == "key.unreadable"
    assert "repin" in carl("camp", "admin", "rotate", "--compromised", "--folder", camp.folder).out
    new = camp.admin("rotate")["key_id"]
    assert old not in camp.http().get(guard.KEYS).text
    done = carl("entitlements", "show", "--refresh", "--json")
    assert (done.code, done.error["code"]) == (3, "carl.entitlements.jwks_stale")
    carl("camp", "logout")
    assert "carl camp repin" in carl(*login).err and refusal(paid) == "entitlements.jwks_stale"
    assert [carl("camp", "repin", "--key", it).code for it in (old, "x")] == [3, 2]
    assert pins.pinned(camp.url).key.id == old
    assert f"in place of {old}" in carl("camp", "repin", "--key", new).out and paid() == "ran"
    pins.file(camp.url).write_text("{}")
    assert refusal(paid) == "entitlements.jwks_stale"
    assert carl("camp", "repin", "--json").json["key_id"] == new


def test_a_false_voucher_is_not_followed(camp):
    camp.login()
    pin = pins.pinned(camp.url)
    camp.admin("rotate")
    with camp.store.transaction() as db:
        (true,) = db.execute("SELECT max(voucher) FROM signing_keys").fetchone()
        own = Ed25519PrivateKey.generate()
        false = jwt.encode(claims_of(true), own, "EdDSA", {"kid": pin.key.id})
        db.execute("UPDATE signing_keys SET voucher = ? WHERE voucher = ?", (false, true))
    assert refusal(show, refresh=True) == "entitlements.signature_invalid"
    assert pins.pinned(camp.url) == pin and show()["status"] == "unavailable"


def test_pins_are_kept_for_each_address(camp, tmp_path):
    assert pins.file("https://Camp.invalid") == pins.file("https://camp.invalid:443")
    camp.login()
    pin, other = pins.pinned(camp.url), Camping(tmp_path / "other").start()
    try:
        other.login()
        assert show()["status"] == "fresh" and pins.pinned(camp.url) == pin
        camp.stop()
        other.stop()
        other.start(port=camp.port).login("bob")
        assert show()["reason"]["code"] == "carl.entitlements.jwks_stale"
    finally:
        other.stop()


def test_an_answer_that_comes_after_the_logout_is_not_kept(camp, monkeypatch):
    camp.login()
    monkeypatch.setattr(cache, "check_clock", lambda claims: gate.call("camp.logout"))
    refreshing.refresh(session.require())
    assert not cache.file().exists()


def test_a_silent_camp_holds_the_gate_only_briefly(camp, paid, monkeypatch):
    camp.login()
    camp.stop()
    monkeypatch.setattr(source, "PATIENCE", 0.1)
    with socket.create_server(("127.0.0.1", camp.port)) as silent:
        silent.setblocking(False)
        assert paid() == "ran"
        with pytest.raises(BlockingIOError):
            silent.accept()
        cache.file().unlink()
        assert refusal(paid) == "entitlements.network_unavailable"


def test_the_source_is_pluggable_and_comes_after_consent(offer):
    def own(wanted, context):
        asked.append(wanted)
        return tiers.Held("FREE", ["sauna"])

    def never(request):
        raise Refused("carl.budget.none", "No.")

    asked, pool = [], Use("network", host="127.0.0.1", entitlement="pool")
    tiers.register(own)
    try:
        assert refusal(offer(pool, Use("read", consent="telemetry"))) == "consent.required"
        assert offer(Use("read"))() == "ran" and not asked
        assert offer(Use("read", entitlement="sauna"))() == "ran"
        assert refusal(offer(pool), checks=[never]) == "gate.tier_required"
        assert refusal(offer(work=lambda context: context.require(pool))) == "gate.tier_required"
    finally:
        assert tiers.register(None) is own


def test_the_doctor_reads_the_cache(camp, carl, monkeypatch):
    monkeypatch.setattr("carl.workspace.requirements.dependencies", lambda extras=None: [])
    camp.login()
    assert "Entitlements: fresh, PAID" in carl("doctor").out
    put("edited")
    done = carl("doctor", "--json")
    assert (done.code, done.json["entitlements"]["status"]) == (1, "corrupt")


SHORT_COMMAND = """
import sys
from carl.runtime import gate, index
from carl.runtime.operation import Use, operation
gate.call("run.list")
assert not [name for name in sys.modules if name.startswith("carl.camp.entitlements")]
index.load = lambda name: operation({Use("read", entitlement="managed_training")})(lambda it: 1)
assert gate.call("camp.buy") and "httpx2" not in sys.modules
"""


@pytest.mark.slow
def test_a_short_command_leaves_its_refresh_running(camp):
    def command():
        subprocess.run([sys.executable, "-c", SHORT_COMMAND], capture_output=True, check=True)

    camp.login()
    put(resigned(camp, iat=int(time.time()) - 2 * HOUR))
    camp.admin("tier", org="acme", tier="FREE")
    # The camp can't answer while its database is held, so neither command waited for it.
    with camp.store.transaction():
        command()
        started = notes.Notes.of(session.require()).started
        command()
        assert notes.Notes.of(session.require()).started == started > 0
        assert (show()["status"], show()["reason"]) == ("offline_grace", None)
    deadline = time.monotonic() + 30
    while show()["status"] != "fresh":
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert show()["tier"] == "FREE"
