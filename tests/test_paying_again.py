"""What a retry, a refusal or a fault half way does to the money."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import carl as library
from carl.camp import session
from carl.camp.entitlements import source
from carl.camp.forwarding import hook
from carl.runtime import gate
from carl.runtime.operation import Context
from carl_core.errors import CarlError
from tests.camping import camp as camp
from tests.market import BUYER, PASSPHRASE, hang_up
from tests.market import facilitator as facilitator
from tests.market import shop as shop
from tests.market import wallet as wallet
from tests.test_paying import DAILY, SESSION, buy, pay, refusal, result_of, sales, start, states
from tests.test_paying import ready as ready
from tests.test_paying import selling as selling

pytestmark = pytest.mark.slow

PROGRAM = """import multiprocessing, subprocess, sys, carl
def pay():
    try:
        carl.call("wallet.pay", url=sys.argv[1], max_usd="1")
    except carl.CarlError as error:
        print(error.code)
if __name__ == "__main__":
    for how in ("fork", "spawn"):
        (child := multiprocessing.get_context(how).Process(target=pay)).start()
        child.join()
    pay()
    command = sys.executable.rpartition("/")[0] + "/carl"
    subprocess.run([command, "wallet", "pay", sys.argv[1], "--max-usd", "1", "--json"])
"""


def leave_sent(shop, **more):
    shop.tricks.extend([hang_up] * 2)
    assert refusal(pay, shop, **more) == "wallet.unconfirmed"


def test_a_programs_children_share_its_session(shop, monkeypatch):
    monkeypatch.setenv(SESSION, "0.25")
    Path("program.py").write_text(PROGRAM)
    said = subprocess.check_output([sys.executable, "program.py", f"{shop.url}/0.2"], text=True)
    assert said.count("session_cap_exceeded") == 3 and shop.chain.transfers == [200_000]


def test_background_processes_get_a_proxy_and_no_secret(camp, monkeypatch):
    camp.login()
    given, real = [], subprocess.Popen
    proxy = "http://ada:word@127.0.0.1:9"
    for name, value in {"HF_TOKEN": "hf_fake", "ODD": "hf_fake", "HTTPS_PROXY": proxy}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(
        subprocess, "Popen", lambda _, env, **more: given.append(env) or real("true")
    )
    hook.start_sender()
    source._refresh_behind(session.require(), Context())
    assert [each["HTTPS_PROXY"] for each in given] == [proxy] * 2
    assert all(each["CARL_HOME"] == os.environ["CARL_HOME"] for each in given)
    assert PASSPHRASE not in str(given) and "hf_fake" not in str(given)


def test_a_transfer_that_is_reported_as_failed_is_credited(selling, facilitator, monkeypatch):
    def time_out(*given, **more):
        write(*given, **more)
        raise TimeoutError("The node didn't answer.")

    write = facilitator.chain.write_contract
    monkeypatch.setattr(facilitator.chain, "write_contract", time_out)
    assert buy()["credits"] == 100 and facilitator.chain.transfers == [10**6]
    assert sales(selling) == ["credited"]


def test_a_failed_sale_that_was_taken_after_all_is_left_to_the_admin(selling, facilitator):
    def deny(work):
        work()
        said = '"errorReason": "invalid_exact_evm_insufficient_balance", "transaction": ""'
        return 200, {}, f'{{"success": false, {said}, "network": "eip155:84532"}}'.encode()

    facilitator.tricks.append(deny)
    assert refusal(buy) == "wallet.refused" and sales(selling) == ["failed"]
    assert refusal(buy) == "camp.sale_doubtful" and sales(selling) == ["doubtful"]


def test_a_resend_in_progress_makes_another_wait(shop):
    arrived, over = threading.Event(), threading.Event()
    leave_sent(shop)
    shop.tricks.append(lambda work: arrived.set() or (over.wait(30) and work()))
    with ThreadPoolExecutor(1) as pool:
        resend = pool.submit(pay, shop)
        try:
            assert arrived.wait(30)
            assert refusal(pay, shop) == refusal(pay, shop, idempotency_key="a") == "wallet.busy"
        finally:
            over.set()
    assert resend.result()["repeated"] and shop.chain.transfers == [250_000]


@pytest.mark.parametrize("call_id", [None, "n.0"])
def test_a_key_added_to_a_retry_takes_the_payment_over(shop, call_id):
    leave_sent(shop, context=Context(call_id=call_id))
    assert all(pay(shop, idempotency_key="a")["repeated"] for _ in range(2))
    assert states() == ["paid"]
    leave_sent(shop, idempotency_key="b")
    assert not pay(shop, idempotency_key="c")["repeated"]


def test_a_later_payment_takes_the_place_of_a_refused_one(selling, facilitator):
    facilitator.chain.balances.clear()
    assert refusal(buy) == "wallet.refused"
    facilitator.chain.balances[BUYER.lower()] = 10**7
    selling.admin("sell", price="0.02")
    buy(new=True)
    assert not buy()["repeated"] and facilitator.chain.transfers == [2 * 10**6] * 2


def test_a_refused_payment_needs_all_that_a_new_one_does(shop, monkeypatch):
    monkeypatch.setenv(DAILY, "0.25")
    shop.tricks.append(lambda work: (403, {}, b""))
    assert refusal(pay, shop) == "wallet.refused"
    for name, value, code in (
        (DAILY, "0", "budget.daily_cap_exceeded"),
        (SESSION, "0", "budget.session_cap_exceeded"),
        ("CARL_WALLET_PASSPHRASE", "", "wallet.locked"),
    ):
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert refusal(pay, shop) == code
    assert refusal(pay, shop, max_usd=None) == "wallet.confirmation_required"
    library.confirm_payments(lambda payment: False)
    assert refusal(pay, shop) == "wallet.declined" and len(shop.signatures) == 1
    library.confirm_payments(None)
    monkeypatch.setenv("CARL_SESSION", "later")
    assert pay(shop)["repeated"] and states() == ["paid"]
    assert gate.call("wallet.status")["session"]["used_usd"] == "0.25"


def test_an_answer_that_cannot_be_written_is_paid_for_once(shop, scratch):
    assert refusal(pay, shop, output="x" * 250) == "usage.invalid" and not shop.paths
    (folder := scratch / "out").mkdir()
    shop.tricks.append(lambda work: folder.rmdir() or work())
    with pytest.raises(CarlError, match=r"\$0.25 was paid") as raised:
        pay(shop, output="out/goods")
    assert raised.value.context["payment"]["status"] == "paid"
    assert pay(shop, output="goods")["repeated"] and b"goods" in Path("goods").read_bytes()
    assert len(shop.chain.transfers) == 1 and not pay(shop)["repeated"]


def test_ctrl_c_after_the_signature_has_left_says_so(shop):
    over = threading.Event()
    shop.tricks.append(lambda work: paying.send_signal(signal.SIGINT) or (over.wait(30) and None))
    paying = start("wallet", "pay", f"{shop.url}/0.25", "--max-usd", "1", "--timeout", "5")
    said = result_of(paying)
    over.set()
    assert paying.returncode == 130 and said["payment"]["status"] == "sent"
    assert "may or may not have been taken" in said["error"]["message"]
    assert pay(shop)["repeated"]


def test_tries_are_counted_once(selling, facilitator):
    facilitator.tricks.extend([lambda work: (503, {}, b"")] * 6)
    with pytest.raises(CarlError) as raised:
        buy()
    assert raised.value.message.count("(tried") == 1


def test_status_names_a_wrong_passphrase(carl, monkeypatch):
    assert "wrong" not in carl("wallet", "status").out
    monkeypatch.setenv("CARL_WALLET_PASSPHRASE", "not the passphrase")
    assert "CARL_WALLET_PASSPHRASE is wrong" in carl("wallet", "status").out
