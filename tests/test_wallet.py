"""The wallet's file, its passphrase, and the circuit breaker."""

import base64
import hashlib
import json
import subprocess
import sys
import time
from typing import ClassVar

import pytest
from cryptography.fernet import Fernet
from keyring.backend import KeyringBackend

from carl.cli.repl.history import SavedHistory
from carl.runtime import children, gate
from carl.runtime.operation import Context
from carl.wallet import store
from carl_core.breaker import Breaker, Unreachable
from carl_core.errors import CarlError
from carl_core.retry import Transient
from tests.market import BUYER, KEY, PASSPHRASE, PHRASE
from tests.market import wallet as wallet

VARIABLE = "CARL_WALLET_PASSPHRASE"


class Ring(KeyringBackend):
    """Stands in for the system's keyring."""

    priority = 1
    kept: ClassVar[dict] = {}

    def set_password(self, service, username, password):
        self.kept[service, username] = password

    def get_password(self, service, username):
        return self.kept.get((service, username))

    def delete_password(self, service, username):
        del self.kept[service, username]


def code_of(name, context=None, **arguments):
    with pytest.raises(CarlError) as raised:
        gate.run(name, arguments, context or Context())
    return raised.value.code


def everything_stored():
    files = (each for each in store.file().parent.rglob("*") if each.is_file())
    return b"".join(each.read_bytes() for each in files)


def test_a_new_wallet_is_plain_fernet_under_pbkdf2_and_is_never_replaced(carl, monkeypatch):
    assert carl("wallet", "create", "--json").error["code"] == "carl.wallet.no_passphrase"
    monkeypatch.setenv(VARIABLE, "short")
    assert code_of("wallet.create") == "carl.wallet.bad_passphrase"
    monkeypatch.setenv(VARIABLE, PASSPHRASE)
    made = carl("wallet", "create")
    stored = json.loads(before := store.file().read_bytes())
    derived = hashlib.pbkdf2_hmac(
        "sha256", PASSPHRASE.encode(), bytes.fromhex(stored["salt"]), 600_000
    )
    inside = json.loads(Fernet(base64.urlsafe_b64encode(derived)).decrypt(stored["token"]))
    assert inside["address"] in made.out and store.file().stat().st_mode & 0o777 == 0o600
    assert inside["key"][2:].encode() not in everything_stored()
    assert code_of("wallet.create") == code_of("wallet.import", key=KEY) == "carl.wallet.exists"
    assert store.file().read_bytes() == before


@pytest.mark.slow
def test_a_phrase_comes_back_from_an_export_and_is_in_no_record(carl, monkeypatch, scratch):
    monkeypatch.setenv(VARIABLE, PASSPHRASE)
    for bad in (KEY[:-1], "0" * 64, "f" * 64, PHRASE.replace("junk", "zebra"), ""):
        assert code_of("wallet.import", key=bad) == "carl.wallet.invalid_key"
    assert gate.call("wallet.import", key=f" {PHRASE.upper()}\r\n")["address"] == BUYER
    assert code_of("wallet.export", file="backup.txt") == "carl.wallet.export_exposed"
    assert carl("wallet", "export", "backup.key").code == 0
    assert (scratch / "backup.key").read_text().strip() == PHRASE
    assert (scratch / "backup.key").stat().st_mode & 0o777 == 0o600
    assert code_of("wallet.export", file="backup.key") == "carl.usage.invalid"
    for secret in (KEY[2:-1], PHRASE[:24], PASSPHRASE):
        assert secret.encode() not in everything_stored().lower()


def test_locked_and_corrupt_are_told_apart_and_neither_writes(wallet, monkeypatch):
    whole = wallet.read_bytes()
    monkeypatch.setenv(VARIABLE, "not the passphrase")
    assert code_of("wallet.export", file="a.key") == "carl.wallet.locked"
    assert gate.call("wallet.status")["locked"]
    monkeypatch.delenv(VARIABLE)
    assert code_of("wallet.export", file="a.key") == "carl.wallet.locked"
    assert wallet.read_bytes() == whole
    monkeypatch.setenv(VARIABLE, PASSPHRASE)
    for damaged in (b"", whole[:200], b"[]", b"\xff" * 99, whole.replace(b"gAAAAA", b"gAAAAB")):
        wallet.write_bytes(damaged)
        codes = {code_of("wallet.export", file="a.key"), code_of("wallet.create")}
        assert codes == {"carl.wallet.corrupt"} and wallet.read_bytes() == damaged


@pytest.mark.slow
def test_no_changed_byte_passes_for_a_wrong_passphrase(wallet):
    whole = wallet.read_bytes()
    for at in range(len(whole)):
        wallet.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with pytest.raises(CarlError, match="is damaged"):
            store.read()


def test_unlock_lasts_its_time_and_lock_ends_it(wallet, carl, monkeypatch):
    assert code_of("wallet.unlock") == "carl.wallet.no_keyring"
    assert carl("wallet", "lock").code == 0
    monkeypatch.setenv("PYTHON_KEYRING_BACKEND", "tests.test_wallet.Ring")
    monkeypatch.delenv(VARIABLE)
    typed = [PASSPHRASE, PASSPHRASE, "a slip of the hand"]
    person = Context(ask_secret=lambda prompt: typed.pop())

    until = gate.run("wallet.unlock", {"minutes": 5}, person)["until"]
    assert until == pytest.approx(time.time() + 300, abs=30)
    assert "unlocked by the keyring" in carl("wallet", "status").out
    # An unlock is only for paying.
    assert (
        code_of("wallet.export", file="a.key") == code_of("wallet.unlock") == "carl.wallet.locked"
    )
    assert gate.call("wallet.lock")["forgotten"] and not Ring.kept
    assert gate.call("wallet.status")["locked"]

    until = gate.run("wallet.unlock", {"minutes": 5}, person)["until"]
    monkeypatch.setattr(time, "time", lambda: until + 1)
    assert gate.call("wallet.status")["locked"] and not Ring.kept
    assert PASSPHRASE.encode() not in everything_stored()


def test_two_typed_passphrases_must_agree():
    typed = ["one passphrase", "another passphrase"]
    person = Context(ask_secret=lambda prompt: typed.pop())
    assert code_of("wallet.create", person) == "carl.wallet.bad_passphrase"
    assert not store.file().exists()


def test_a_program_or_a_training_run_never_gets_the_passphrase(wallet):
    code = f"import os; print({VARIABLE!r} in os.environ)"
    ran = gate.call("process.run", argv=[sys.executable, "-c", code])
    assert ran["stdout"]["preview"].strip() == "False"
    with children.for_carl(Context()) as inheritance:
        assert VARIABLE not in inheritance.environment


def test_the_breaker_counts_only_network_faults_and_closes_again():
    def fail(kind):
        def work():
            raise kind("carl.test", "No.")

        with pytest.raises(CarlError) as raised:
            breaker.call(work)
        return raised.value.code

    now = [0]
    breaker = Breaker("It", faults=2, pause=10, clock=lambda: now[0])
    kinds = [Transient, CarlError, Transient, Unreachable, CarlError, Unreachable, Unreachable]
    assert {*map(fail, kinds)} == {"carl.test"}
    assert fail(CarlError) == "carl.network.circuit_open"
    now[0] = 10
    assert [fail(Unreachable), fail(Unreachable)] == ["carl.test", "carl.network.circuit_open"]
    now[0] = 20
    # While one call tries, others are still turned away.
    assert breaker.call(lambda: fail(CarlError)) == "carl.network.circuit_open"
    assert breaker.call(lambda: "closed") == "closed"


def test_a_key_typed_in_the_repl_stays_out_of_its_history():
    history = SavedHistory(pytest.fail)
    for line in ("/wallet import " + "ab" * 32, "/wallet.unlock hunter2 again", "/wallet status"):
        history.append_string(line)
    assert [*history.load_history_strings()] == ["/wallet status"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "calls",
    [
        "carl.call('wallet.create')",
        "carl.call('camp.admin.org', name='a'); carl.call('camp.admin.sell', price='1', "
        "pay_to='0x' + '1' * 40, network='eip155:84532', facilitator='http://127.0.0.1:1')",
    ],
)
def test_the_sdk_leaves_deep_json_an_error_and_no_crash(calls, monkeypatch):
    monkeypatch.setenv("CARL_WALLET_PASSPHRASE", "correct horse battery")
    code = f"import carl, json; {calls}; import eth_account; json.loads('[' * 10**6)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "RecursionError" in done.stderr
