"""Accounts, and what stands before every route: the real client against the real server."""

import datetime
import ipaddress
import re
import stat
import threading
from concurrent.futures import Future

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from carl.bridges.camp import accounts, credits, guard, idempotency
from carl.bridges.camp.app import application
from carl.camp import browser, session
from carl.runtime import gate
from carl.runtime.operation import Context
from carl.runtime.project import user_state
from carl_core.errors import CarlError
from tests.camping import Camping
from tests.camping import camp as camp

ASKED = {"port": 5000, "state": "s" * 24, "challenge": browser.challenge_of("right")}


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def stored_bytes(folder):
    return b"".join(each.read_bytes() for each in folder.rglob("*") if each.is_file())


def test_from_an_empty_camp_to_an_account_and_out_again(camp, carl):
    def admin(*words):
        done = carl("camp", "admin", *words, "--folder", camp.folder)
        assert done.code == 0, done.err
        return done.out

    assert carl("camp", "account", "--json").error["code"] == "carl.camp.not_logged_in"
    assert "no default camp" in carl("camp", "login").err
    admin("org", "acme")
    token = re.search(r"carl_camp_\S+", admin("member", "acme", "ada"))[0]
    admin("credits", "acme", "50", "--reason", "Welcome \x1b[31m")
    admin("credits", "acme", "8", "--take")
    assert carl("camp", "login", camp.url, "--token", token).code == 0
    found = carl("camp", "account", "--json").json
    assert [found[key] for key in ("name", "org", "tier", "credits")] == ["ada", "acme", "FREE", 42]
    admin("tier", "acme", "paid", "--member", "ada")
    admin("grant", "acme", "python_rewards")
    assert "PAID, with managed_training, python_rewards" in carl("camp", "account").out
    assert "ada" in admin("list") and carl("init", "--json").json["camp_session"]
    shown = carl("camp", "credits").out
    assert "Welcome" in shown and "-8" in shown and "\x1b" not in shown

    held = session.current()
    assert stat.S_IMODE(session.file().stat().st_mode) == 0o600
    assert carl("camp", "logout", "--json").json["ended"] and not session.current()
    for each in (token, held.access_token, held.refresh_token):
        assert each.encode() not in stored_bytes(camp.folder) + stored_bytes(user_state())
    assert camp.http().get("/api/account", headers=bearer(held.access_token)).status_code == 401


def test_every_route_but_two_wants_a_token(camp):
    token, paths = camp.member(), application(camp.store, 1).openapi()["paths"]
    routes = [(method, re.sub(r"{\w+}", "x", path)) for path in paths for method in paths[path]]
    with camp.http() as stranger:
        status = {each: stranger.request(*each).status_code for each in [*routes, ("get", "/docs")]}
        assert {path for (_, path), it in status.items() if it != 401} <= {guard.HEALTH, guard.KEYS}
        assert status["get", guard.HEALTH] == 200 and len(routes) > 6
        assert stranger.get("/api/account", headers=bearer(token)).status_code == 401
        assert stranger.get("/api/account", auth=("ada", token)).status_code == 401


def test_a_token_refreshes_on_a_401_until_the_member_is_removed(camp, carl):
    camp.login()
    before = session.current().access_token
    with camp.store.transaction() as db:
        db.execute("UPDATE tokens SET expires = 0 WHERE kind = 'access'")
    assert carl("camp", "account").code == 0 and session.current().access_token != before
    camp.admin("member", org="acme", name="ada", remove=True)
    done = carl("camp", "account", "--json")
    assert (done.code, done.error["code"]) == (3, "carl.camp.unauthenticated")


def test_signing_in_through_a_browser(camp):
    token, opened, ended = camp.member(), Future(), Future()

    def hear(event):
        if "url" in event.data:
            opened.set_result(event.data["url"])

    def login():
        given = {"url": camp.url, "no_browser": True}
        ended.set_result(gate.run("camp.login", given, Context(emit=hear)))

    threading.Thread(target=login, daemon=True).start()
    address = opened.result(30)
    with camp.http() as person:
        assert person.get(address).headers["www-authenticate"].startswith("Basic")
        port = re.search(r"port=(\d+)", address)[1]
        assert person.get(f"http://127.0.0.1:{port}/callback?code=x&state=y").status_code == 400
        person.auth = ("ada", token)
        assert person.post(address, data={"form": "forged"}).status_code == 403
        form = re.search(r'value="(\S+)"', person.get(address).text)[1]
        assert "Signed in" in person.post(address, data={"form": form}, follow_redirects=True).text
    assert ended.result(30)["name"] == session.current().member == "ada"


def test_a_code_is_good_once_and_only_with_its_verifier(camp):
    def code():
        shown = person.get(guard.AUTHORIZE, params=ASKED, auth=known).text
        form = {"form": re.search(r'value="(\S+)"', shown)[1]}
        back = person.post(guard.AUTHORIZE, data=form, auth=known).headers["location"]
        assert back.startswith("http://127.0.0.1:5000/callback?")
        return re.search(r"code=([\w-]+)", back)[1]

    def redeem(code, verifier):
        return person.post(guard.TOKEN, json={"verifier": verifier}, headers=bearer(code))

    known = ("ada", camp.member())
    with camp.http() as person:
        stolen, own = code(), code()
        tries = [(stolen, "wrong"), (stolen, "right"), (own, "right"), (own, "right")]
        assert [redeem(*each).status_code for each in tries] == [401, 401, 200, 401]


def test_each_caller_has_a_rate_and_a_size(camp):
    camp.stop()
    camp.start(rate_limit=20)
    with camp.http(camp.member()) as ada, camp.http(camp.member("bob")) as bob:
        assert bob.post(guard.LOGOUT, content=b"x" * (4 * 2**20 + 1)).status_code == 413
        answers = [ada.get("/api/account") for _ in range(30)]
        assert answers[0].status_code == 200 and answers[-1].status_code == 429
        assert int(answers[-1].headers["retry-after"]) >= 1
        guesses = [bob.get("/api/account", headers=bearer("x")).status_code for _ in range(4)]
        assert guesses == [401, 401, 429, 429] and bob.get("/api/account").status_code == 200
        assert [bob.get(guard.HEALTH).status_code for _ in range(30)][-1] == 429


def test_strangers_at_a_members_address_neither_lock_them_out_nor_keep_them_in(camp, carl):
    camp.stop()
    camp.start(rate_limit=19).login()
    with camp.store.transaction() as db:
        db.execute("UPDATE tokens SET expires = 0 WHERE kind = 'access'")
    with camp.http() as stranger:
        posing = ({"X-Forwarded-For": f"10.0.0.{at}"} for at in range(3))
        assert [stranger.get("/x", headers=it).status_code for it in posing] == [401, 429, 429]
    assert carl("camp", "account").code == 0
    camp.admin("member", org="acme", name="ada", remove=True)
    assert carl("camp", "account", "--json").code == 3


def test_credits_and_keys_are_the_orgs_own(camp):
    camp.member(credits=5)
    with camp.http(camp.member("eve", org="other")) as eve:
        assert eve.get("/api/credits").json() == {"org": "other", "credits": 0, "changes": []}
    with camp.store.transaction() as db:
        ada, eve = (
            accounts.member(db, id) for (id,) in db.execute("SELECT id FROM members ORDER BY name")
        )
        tries = [(ada, 1), (eve, 2), (ada, 3)]
        assert [idempotency.once(db, who, "k", "x", lambda n=n: n) for who, n in tries] == [1, 2, 1]
        with pytest.raises(CarlError, match="another request"):
            idempotency.once(db, ada, "k", "y", list)
        assert [credits.change(db, ada.org_id, -3, "", "job") for _ in "12"] == [True, False]
        with pytest.raises(CarlError, match="the org has 2"):
            credits.change(db, ada.org_id, -3, "", "another")


@pytest.mark.parametrize(
    ("url", "code"),
    [
        ("http://camp.invalid:8770", "carl.camp.tls_required"),
        ("http://127.0.0.1.invalid", "carl.camp.tls_required"),
        ("http://127.0.0.1@camp.invalid", "carl.usage.invalid"),
        ("camp.invalid", "carl.usage.invalid"),
        ("https://[", "carl.usage.invalid"),
    ],
)
def test_an_address_is_refused_before_anything_is_sent(carl, url, code):
    assert carl("camp", "login", url, "--token", "x", "--json").error["code"] == code


def self_signed(folder):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "camp")])
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    day = datetime.timedelta(days=1)
    made = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    certificate = made.add_extension(address, False).sign(key, hashes.SHA256()).public_bytes(pem)
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / "camp.pem").write_bytes(certificate + secret)
    return str(folder / "camp.pem")


def test_tls_with_the_camps_own_certificate(tmp_path, carl):
    pem = self_signed(tmp_path)
    secure = Camping(tmp_path / "secure").start(tls_cert=pem, tls_key=pem)
    try:
        login = ("camp", "login", secure.url, "--token", secure.member(), "--json")
        assert carl(*login).error["code"] == "carl.camp.tls_failed"
        shouted = ("camp", "login", secure.url.upper(), *login[3:])
        assert carl(*shouted).error["code"] == "carl.camp.tls_failed"
        assert carl(*login, "--ca", pem).code == carl("camp", "account").code == 0
        assert "PRIVATE" not in session.file().read_text()
    finally:
        secure.stop()
    assert carl("camp", "account", "--json").error["code"] == "carl.camp.unreachable"
    assert "lapse there" in carl("camp", "logout").err and not session.current()


def test_the_command_serves_until_it_is_stopped_and_only_once(camp, carl):
    camp.login()
    process = camp.spawn().process
    assert carl("camp", "account").code == 0
    again = carl("camp", "serve", "--folder", camp.folder, "--port", "0", "--json")
    assert again.error["code"] == "carl.camp.busy"
    assert carl("camp", "serve", "--port", camp.port, "--json").error["code"].endswith("port_taken")
    camp.stop()
    assert process.returncode == 0


@pytest.mark.parametrize(
    "words",
    [
        ("org", "ACME"),
        ("org", "<b>"),
        ("org", "new", "--tier", "gold"),
        ("member", "acme", "ada"),
        ("member", "acem", "bob"),
        ("member", "acme", "bob", "--remove"),
        ("grant", "acme", "everything"),
        ("grant", "acme", "managed_training", "--revoke"),
        ("grant", "acme", "python_rewards", "--member", ""),
        ("tier", "acme", "PAID", "--member", ""),
        ("credits", "acme", "0"),
        ("credits", "acme", "5", "--take"),
    ],
)
def test_an_admins_slip_changes_nothing(carl, words):
    for made in (("org", "acme"), ("member", "acme", "ada")):
        carl("camp", "admin", *made)
    before = gate.call("camp.admin.list")
    done = carl("camp", "admin", *words, "--json")
    assert done.code == 2 and done.error["hint"] and gate.call("camp.admin.list") == before
