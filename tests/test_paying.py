"""Paying a shop and a camp, with real signatures, the SDK's facilitator and a simulated chain."""

import base64
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import carl as library
from carl.runtime import confirming, gate
from carl.runtime.operation import Context
from carl.wallet import store
from carl_core.errors import CarlError
from carl_core.retry import Backoff
from tests.camping import camp as camp
from tests.conftest import COMMAND
from tests.market import BUYER, KEY, NETWORK, PASSPHRASE, SELLER, hang_up, lose_the_answer
from tests.market import facilitator as facilitator
from tests.market import shop as shop
from tests.market import wallet as wallet

DAILY, SESSION = "CARL_X402_DAILY_CAP_USD", "CARL_X402_SESSION_CAP_USD"


@pytest.fixture(autouse=True)
def ready(wallet, monkeypatch):
    monkeypatch.setenv(DAILY, "10")
    monkeypatch.setenv(SESSION, "10")
    monkeypatch.setattr(confirming, "_registered", None)
    monkeypatch.setattr("carl.wallet.paying.BACKOFF", Backoff(2, 0.001, longest=1))
    monkeypatch.setattr("carl.bridges.camp.selling.till.BACKOFF", Backoff(3, 0.001, longest=1))


def pay(shop, price="0.25", context=None, **more):
    arguments = {"url": f"{shop.url}/{price}", "max_usd": "5", **more}
    return gate.run("wallet.pay", arguments, context or Context())


def refusal(work, *given, **more):
    with pytest.raises(CarlError) as raised:
        work(*given, **more)
    return raised.value.code.removeprefix("carl.")


def states():
    return [each["status"] for each in reversed(gate.call("wallet.history", limit=99))]


def used():
    return gate.call("wallet.status")["daily"]["used_usd"]


def decoded(signature):
    return json.loads(base64.b64decode(signature))


def start(*words, **variables):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([COMMAND, *words, "--json"], env=os.environ | variables, **pipes)


def result_of(process):
    return json.loads(process.communicate(timeout=280)[0])


def test_a_payment_moves_the_money_and_leaves_no_secret(shop, carl, scratch):
    paid = carl("wallet", "pay", f"{shop.url}/1.5", "--max-usd", "2", "--data", '{"q": 1}')
    assert paid.code == 0 and "$1.50" in paid.out and r"the \x1b[31mgoods" in paid.out
    assert shop.chain.balances[SELLER.lower()] == 1_500_000 and shop.bodies == [b'{"q": 1}']
    assert pay(shop, "0.000001", output="goods.bin")["payment"]["usd"] == "0.000001"
    assert (scratch / "goods.bin").read_bytes() == b"the \x1b[31mgoods"
    assert pay(shop, "free")["payment"] is None and used() == "1.500001"
    assert "$1.50" in carl("wallet", "history").out
    ledger = (store.file().parent / "ledger" / "chain.jsonl").read_text()
    assert "wallet.pay" in ledger
    assert not any(each in ledger for each in (KEY[2:], PASSPHRASE, shop.signatures[0][:99]))


def test_caps_start_at_zero_and_are_exact(shop, carl, monkeypatch):
    monkeypatch.delenv(DAILY)
    monkeypatch.delenv(SESSION)
    for variable, kind in ((DAILY, "daily"), (SESSION, "session")):
        stopped = carl("wallet", "pay", f"{shop.url}/0.1", "--max-usd", "1", "--json")
        assert (stopped.code, stopped.error["code"]) == (3, f"carl.budget.{kind}_cap_exceeded")
        monkeypatch.setenv(variable, "0.3")
    assert not shop.signatures
    # As floats, these come to more than 0.3.
    pay(shop, "0.1"), pay(shop, "0.2")
    assert refusal(pay, shop, "0.000001") == "budget.daily_cap_exceeded"
    later = time.time() + 24 * 3600 + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert refusal(pay, shop, "0.000001") == "budget.session_cap_exceeded"
    for bad in ("NaN", "inf", "-1", "1e9"):
        monkeypatch.setenv(DAILY, bad)
        assert refusal(pay, shop) == "settings.invalid"


def test_a_flow_is_one_session_and_each_command_another(shop, carl, monkeypatch):
    monkeypatch.setenv(SESSION, "0.3")
    words = f"wallet pay {shop.url}/0.25 --max-usd 1"
    assert [carl(*words.split()).code for _ in range(2)] == [0, 0]
    steps = carl("flow", f"/{words} /{words}", "--json").json["steps"]
    assert steps[1]["error"]["code"] == "carl.budget.session_cap_exceeded"
    assert len(shop.chain.transfers) == 3


def test_a_price_needs_a_yes_and_what_is_not_signed_is_released(shop, monkeypatch):
    def callback(payment):
        seen.append((payment["usd"], payment["pay_to"], used()))
        return answers.pop()

    seen, answers = [], [True, True, "no", False]
    assert refusal(pay, shop, max_usd="0.249999") == "budget.price_too_high"
    with pytest.raises(CarlError) as raised:
        pay(shop, max_usd=None)
    assert raised.value.hint == "Pass --max-usd 0.25."
    library.confirm_payments(callback)
    assert refusal(pay, shop) == refusal(pay, shop, max_usd=None) == "wallet.declined"
    with monkeypatch.context() as patch:
        patch.delenv("CARL_WALLET_PASSPHRASE")
        assert refusal(pay, shop) == "wallet.locked"
    assert not shop.signatures and used() == "0.00"
    pay(shop, max_usd=None)
    assert seen == [("0.25", SELLER, "0.25")] * 4 and states() == ["released"] * 4 + ["paid"]


def test_a_signature_that_could_not_leave_is_released(shop):
    library.confirm_payments(lambda payment: shop.stop() or True)
    assert refusal(pay, shop) == "wallet.unreachable"
    assert states() == ["released"] and used() == "0.00"


def test_only_plain_offers_in_known_dollars_are_signed(shop):
    for shop.edit in (
        {"asset": SELLER},
        {"network": "eip155:8453"},
        {"scheme": "upto"},
        {"amount": "-5"},
        {"amount": "0.5"},
        {"payTo": "nobody"},
        {"extra": {"assetTransferMethod": "permit2"}},
    ):
        assert refusal(pay, shop) == "wallet.unsupported_offer"
    shop.edit = {"amount": None}
    assert refusal(pay, shop) == "wallet.bad_offer" and not shop.signatures
    shop.edit = {"maxTimeoutSeconds": 10**9}
    shop.tricks.append(lambda work: (200, {}, b""))
    pay(shop)
    lapses = int(decoded(shop.signatures[0])["payload"]["authorization"]["validBefore"])
    assert lapses <= time.time() + 3600


def test_tls_is_demanded_no_redirect_is_followed_and_an_answer_is_bounded(shop, carl, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("carl.wallet.transport.exchange", lambda *_: pytest.fail("It was sent."))
        assert refusal(pay, shop, url="http://shop.invalid/") == "wallet.tls_required"
    assert refusal(pay, shop, "moved") == "wallet.no_offer"
    shop.tricks.append(lambda work: (307, {"Location": f"{shop.url}/free"}, b""))
    assert refusal(pay, shop) == "wallet.refused" and "/free" not in shop.paths
    cut = carl("wallet", "pay", f"{shop.url}/0.5", "--max-usd", "1", "--max-bytes", "3", "--json")
    assert (cut.code, cut.json["body"], cut.json["payment"]["status"]) == (1, "the", "paid")


def test_a_retry_resends_the_same_authorisation(shop, monkeypatch):
    shop.tricks.extend([hang_up, lambda work: (503, {}, b"")])
    assert refusal(pay, shop) == "wallet.unconfirmed" and used() == "0.25"
    monkeypatch.delenv("CARL_WALLET_PASSPHRASE")
    assert pay(shop)["repeated"]
    assert len(shop.signatures) == 3 and len({*shop.signatures}) == 1
    assert shop.chain.transfers == [250_000] and states() == ["paid"]


def test_a_lost_answer_is_not_paid_for_again(shop):
    shop.tricks.append(lose_the_answer)
    assert refusal(pay, shop, idempotency_key="a") == "wallet.answer_lost"
    assert refusal(pay, shop, idempotency_key="a") == "wallet.answer_lost"
    assert refusal(pay, shop) == "wallet.answer_lost"
    assert shop.chain.transfers == [250_000] and states() == ["paid"]
    assert not pay(shop, idempotency_key="b")["repeated"]


def test_a_refused_signature_still_counts_and_is_resent(shop):
    shop.chain.balances.clear()
    assert refusal(pay, shop) == refusal(pay, shop, new=True) == "wallet.refused"
    assert used() == "0.50"
    shop.chain.balances[BUYER.lower()] = 10**6
    assert pay(shop)["repeated"] and shop.signatures[2] == shop.signatures[1] != shop.signatures[0]


def test_a_call_id_pays_once(shop):
    first, again, other = (pay(shop, context=Context(call_id=id)) for id in ("n.0", "n.0", "n.1"))
    assert again == first | {"repeated": True} and not other["repeated"]
    assert len(shop.chain.transfers) == 2


def test_an_agent_spends_through_the_gate_and_a_variable_does_not_raise_its_cap(
    shop, agent, monkeypatch
):
    bot = agent()
    assert refusal(pay, shop, context=bot.context(), max_usd=None) == "wallet.confirmation_required"
    assert refusal(pay, shop, context=bot.context(), max_usd="0.3") == "approval.required"
    assert any("$0.3" in each for each in gate.call("approval.list")[0]["needs"]) and not shop.paths
    bot.approve = True
    assert pay(shop, context=bot.context())["payment"]["actor"] == "agent:bot"
    gate.call("config.set", name="x402_daily_cap_usd", value="0.6")
    gate.call("config.set", name="x402_session_cap_usd", value="0.3")
    monkeypatch.setenv("CARL_IDENTITY", bot.token)
    monkeypatch.setenv("CARL_SESSION", "another")
    assert refusal(pay, shop, "0.5", bot.context()) == "budget.daily_cap_exceeded"
    assert refusal(pay, shop, "0.1", bot.context()) == "budget.session_cap_exceeded"


def test_threads_never_pass_a_cap(shop, monkeypatch):
    monkeypatch.setenv(DAILY, "0.6")
    with ThreadPoolExecutor(6) as pool:
        tries = [pool.submit(pay, shop) for _ in range(6)]
    codes = [each.exception().code for each in tries if each.exception()]
    assert codes == ["carl.budget.daily_cap_exceeded"] * 4 and len(shop.chain.transfers) == 2


@pytest.fixture
def selling(camp, facilitator):
    camp.admin("sell", price="0.01", pay_to=SELLER, network=NETWORK, facilitator=facilitator.url)
    camp.login(tier="FREE")
    return camp


def buy(credits=100, **more):
    return gate.call("camp.buy", credits=credits, max_usd="5", **more)


def sales(camp):
    return [each["status"] for each in camp.admin("sell")["sales"]]


@pytest.mark.slow
def test_a_camp_sells_only_on_whole_terms(camp, facilitator, carl):
    camp.login()
    assert refusal(buy) == "camp.not_selling"
    whole = {"price": "0.01", "pay_to": SELLER, "network": NETWORK, "facilitator": facilitator.url}
    slips = [{"facilitator": None}, {"price": "0"}, {"network": "base"}]
    for slip in [*slips, {"pay_to": SELLER.replace("Bc", "bc")}]:
        assert refusal(camp.admin, "sell", **whole | slip) == "usage.invalid"
    assert refusal(camp.admin, "sell", facilitator="http://a.invalid") == "wallet.tls_required"
    camp.admin("sell", **whole)
    camp.admin("sell", price="0.02")
    assert "Bought 50 credits. acme has 50." in carl("camp", "buy", "50", "--max-usd", "1").out
    assert facilitator.chain.balances[SELLER.lower()] == 10**6
    assert "credited" in carl("camp", "admin", "sell", "--folder", camp.folder, "--stop").out
    assert refusal(buy) == "camp.not_selling"


def test_a_camp_credits_a_payment_once_and_only_to_its_buyers_org(selling, facilitator):
    from carl.wallet import protocol

    def post(http, signature=None, credits=100):
        headers = {"PAYMENT-SIGNATURE": signature} if signature else {}
        return http.post("/api/credits/buy", json={"credits": credits}, headers=headers)

    with (
        selling.http(selling.member("bob")) as ours,
        selling.http(selling.member("eve", org="rival")) as theirs,
        selling.http() as nobody,
    ):
        signature, _ = protocol.offer_in(post(ours).headers, None).signed(KEY)
        forged = decoded(signature)
        forged["payload"]["signature"] = f"0x{'11' * 64}1b"
        assert post(nobody, signature).status_code == 401
        assert post(ours, "rubbish").status_code == 400
        assert post(theirs, base64.b64encode(json.dumps(forged).encode())).status_code == 402
        assert post(ours, signature, credits=1000).status_code == 402
        with ThreadPoolExecutor(3) as pool:
            answers = [*pool.map(lambda _: post(ours, signature).json(), range(3))]
        assert answers == [{"org": "acme", "bought": 100, "credits": 100}] * 3
        assert post(theirs, signature).status_code == 409
        assert theirs.get("/api/credits").json()["credits"] == 0
    assert facilitator.chain.transfers == [10**6]


def test_a_camp_retries_a_facilitator_whose_answer_is_lost(selling, facilitator):
    facilitator.tricks.extend([lambda work: (503, {}, b""), lose_the_answer])
    assert buy()["credits"] == 100 and facilitator.chain.transfers == [10**6]


@pytest.mark.slow
def test_refusals_do_not_open_the_breaker_and_network_faults_do(selling, facilitator):
    facilitator.chain.balances.clear()
    assert {refusal(buy) for _ in range(6)} == {"wallet.refused"}
    facilitator.calls.clear()
    facilitator.down = True
    assert {refusal(buy) for _ in range(3)} == {"wallet.unconfirmed"}
    assert len(facilitator.calls) == 5 and used() == "1.00" and sales(selling) == []


@pytest.mark.slow
def test_a_sale_that_lapses_unresolved_is_left_to_the_admin(selling, facilitator, monkeypatch):
    facilitator.tricks.extend([lambda work: (503, {}, b"")] * 6)
    assert refusal(buy) == "wallet.unconfirmed" and sales(selling) == ["settling"]
    later = time.time() + 3700
    monkeypatch.setattr(time, "time", lambda: later)
    assert refusal(buy) == "camp.sale_doubtful" and sales(selling) == ["doubtful"]
    assert gate.call("camp.credits")["credits"] == 0


@pytest.mark.slow
def test_over_tls_a_certificate_must_be_vouched_for(shop, tmp_path, monkeypatch):
    shop.url = shop.secured(certificate := tmp_path / "shop.pem")
    assert refusal(pay, shop) == "wallet.unreachable" and not shop.paths
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert pay(shop)["payment"]["status"] == "paid"


@pytest.mark.slow
def test_a_server_that_hangs_is_given_up_on(shop):
    over = threading.Event()
    shop.tricks.extend([lambda work: over.wait(60) and None] * 2)
    assert refusal(pay, shop, timeout=1) == "wallet.unconfirmed" and states() == ["sent"]
    over.set()


@pytest.mark.slow
def test_a_camp_killed_between_settling_and_crediting_credits_once(selling, facilitator):
    selling.spawn()
    facilitator.tricks.append(lambda work: work() and selling.stop(kill=True))
    assert refusal(buy) == "wallet.unconfirmed" and sales(selling) == ["settling"]
    selling.spawn()
    deadline = time.monotonic() + 60
    while sales(selling) != ["credited"]:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    again = buy()
    assert (again["repeated"], again["credits"]) == (True, 100)
    assert facilitator.chain.transfers == [10**6] and states() == ["paid"]


@pytest.mark.slow
def test_twenty_processes_never_pass_a_cap(shop):
    words = ("wallet", "pay", f"{shop.url}/0.1", "--max-usd", "0.1")
    results = [*map(result_of, [start(*words, **{DAILY: "0.75"}) for _ in range(20)])]
    codes = [each["error"]["code"] for each in results if "error" in each]
    assert codes == ["carl.budget.daily_cap_exceeded"] * 13
    assert shop.chain.transfers == [100_000] * 7 and len(shop.signatures) == 7


@pytest.mark.slow
def test_a_kill_releases_a_reservation_but_not_a_signature(shop):
    code = f"""import carl, os
carl.confirm_payments(lambda payment: os.kill(os.getpid(), 9))
carl.call("wallet.pay", url="{shop.url}/0.25")"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert states() == ["released"] and used() == "0.00"
    words, ended = ("wallet", "pay", f"{shop.url}/0.25", "--max-usd", "1"), threading.Event()
    shop.tricks.append(lambda work: killed.kill() or ended.set())
    killed = start(*words)
    killed.communicate(timeout=120)
    assert ended.wait(10) and states() == ["released", "sent"] and used() == "0.25"
    assert result_of(start(*words))["repeated"]
    assert shop.signatures[0] == shop.signatures[1] and shop.chain.transfers == [250_000]


@pytest.mark.slow
def test_a_child_process_is_in_its_parents_session(shop, monkeypatch):
    monkeypatch.setenv(SESSION, "0.3")
    pay(shop)
    argv = [COMMAND, "wallet", "pay", f"{shop.url}/0.1", "--max-usd", "1", "--json"]
    ran = gate.call("process.run", argv=argv, sandbox=False, timeout=120)
    assert "carl.budget.session_cap_exceeded" in ran["stdout"]["preview"]


@pytest.mark.slow
def test_an_agent_cannot_undo_a_lower_cap_that_its_parent_was_given(agent):
    gate.call("config.set", name="x402_daily_cap_usd", value="5")
    line = ["sh", "-c", f"{DAILY}=9 {COMMAND} wallet status --json; exit"]
    given = os.environ | {DAILY: "0.1", "CARL_IDENTITY": agent().token}
    assert json.loads(subprocess.check_output(line, env=given))["daily"]["cap_usd"] == "0.10"


@pytest.mark.slow
def test_each_note_is_a_session(shop, monkeypatch):
    monkeypatch.setenv(SESSION, "0.3")
    line = f"/wallet pay {shop.url}/0.25 --max-usd 1"
    ids = [gate.call("queue.add", text=text)["id"] for text in (line, f"{line} {line}")]
    result_of(start("heartbeat", "run", "--until-empty"))
    first, second = (gate.call("queue.show", note=id) for id in ids)
    assert first["status"] == "done" and len(shop.chain.transfers) == 2
    assert second["result"]["error"]["code"] == "carl.budget.session_cap_exceeded"


@pytest.mark.slow
def test_a_terminal_is_asked_and_a_repl_is_one_session(shop, monkeypatch):
    from tests.journeys.terminal import IDLE, Terminal

    def answer(times=1):
        terminal.see("Pay $0.25? (y/N)", times=times)
        terminal.enter("y")
        terminal.see("The wallet's passphrase:")
        terminal.enter(PASSPHRASE)
        terminal.see("Paid $0.25 in USDC")

    monkeypatch.delenv("CARL_WALLET_PASSPHRASE")
    monkeypatch.setenv(SESSION, "0.3")
    gate.call("init", skip=True), gate.call("trust.acknowledge")
    line = f"wallet pay {shop.url}/0.25"
    terminal = Terminal(*line.split())
    try:
        answer()
        terminal.child.close(force=True)
        terminal = Terminal()
        terminal.see(IDLE)
        terminal.enter(f"/{line}")
        answer()
        terminal.enter(f"/{line}")
        terminal.see("would pass the session cap")
        terminal.enter(f"!{COMMAND} {line}")
        terminal.see("would pass the session cap", times=2)
        assert PASSPHRASE.encode() not in terminal.raw and len(shop.chain.transfers) == 2
    finally:
        terminal.child.close(force=True)
