"""The chat cap and the wallet, held to what the other side of the wire really took."""

from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from carl.llm.types import Message
from carl.runtime import gate
from carl.runtime.access.policy.store import default
from carl.runtime.operation import Context
from carl.wallet import store
from carl_core import retry
from carl_core.errors import CarlError
from tests.market import facilitator as facilitator
from tests.market import hang_up, lose_the_answer
from tests.market import shop as shop
from tests.market import wallet as wallet
from tests.properties import afresh, examples, refusal
from tests.provider_server import fail, say
from tests.test_providers import Talk

LONG = "word " * 2000
REPLIES = {
    "short": say("Yes."),
    "long": say(LONG),
    "thinking": say("Yes.", thinking=LONG),
    "busy": fail(429),
    "refused": fail(400),
    **{how: say(LONG, then=how) for how in ("break", "end", "error")},
}
calls = st.tuples(
    st.integers(1, 300),
    st.sampled_from([70, 400]),
    st.lists(st.sampled_from([*REPLIES]), max_size=3),
)


@pytest.mark.parametrize("protocol", ["anthropic", "openai"])
def test_the_providers_bill_never_passes_the_chat_cap(provider, protocol, monkeypatch):
    monkeypatch.setattr(retry.random, "uniform", lambda low, high: 0)
    provider.use(protocol)
    cached = ("0.3", "3.75") if protocol == "anthropic" else ("3", "3")
    names = (
        "input_tokens",
        "output_tokens",
        "cache_read_input_tokens",
        "cache_creation_input_tokens",
    )
    prices = dict(zip(names, map(Decimal, ("3", "15", *cached)), strict=True))

    @examples(3)
    @given(st.decimals("0.002", "0.02", places=4), st.lists(calls, min_size=2, max_size=4))
    @example(Decimal("0.012"), [(9, 400, ["break", "busy", "error"]), (9, 400, [])])
    def holds(cap, calls):
        talk, history, start = Talk(cap=cap), [], len(provider.usages)
        for size, most, replies in calls:
            script = iter(replies)
            provider.otherwise = lambda body, script=script: REPLIES[next(script, "long")]
            asked = [*history, Message("user", "é" * size)]
            try:
                history = [*asked, talk.ask(*asked, tools=(), most=most).message]
            except CarlError as error:
                assert error.code.startswith(("carl.budget.cap_exceeded", "carl.llm."))
            used = provider.usages[start:]
            bill = sum(each[name] * prices[name] for each in used for name in prices) / Decimal(
                10**6
            )
            assert bill <= talk.model.spent <= cap
            assert sum(each.dollars for each in talk.charges) == talk.model.spent

    holds()


def says_no_but_takes_it(work):
    work()
    return 402, {}, b"{}"


TRICKS = {
    "hang up": hang_up,
    "lose the answer": lose_the_answer,
    "fail": lambda work: (503, {}, b""),
    "say no": lambda work: (402, {}, b"{}"),
    "say no, but take it": says_no_but_takes_it,
}
orders = st.tuples(st.integers(1, 3), st.lists(st.sampled_from([*TRICKS]), max_size=2))


def test_the_chain_never_moves_more_than_is_allowed_or_one_purchase_twice(wallet, shop):
    sealed = wallet.read_bytes()

    @examples(2)
    @given(st.tuples(*[st.integers(2, 9)] * 3), st.lists(orders, min_size=3, max_size=4))
    @example((4, 9, 9), [(2, ["say no, but take it"]), (3, []), (2, []), (1, [*TRICKS][:2])])
    def holds(caps, orders):
        shop.chain.transfers.clear()
        shop.signatures.clear()
        with afresh() as patch:
            patch.setattr("carl.wallet.paying.BACKOFF", retry.Backoff(2, 0.001, longest=1))
            store.file().parent.mkdir()
            store.file().write_bytes(sealed)
            daily, session, allowed = (f"0.0{cents}" for cents in caps)
            gate.call("config.set", name="x402_daily_cap_usd", value=daily)
            gate.call("config.set", name="x402_session_cap_usd", value=session)
            # The shop is on loopback, and a yes to reaching it would be a yes to the price too.
            reach = 'permit (principal, action == Action::"network", resource);'
            Path("policy.cedar").write_text(f"{default().text}\n{reach}")
            gate.call("ledger.policy.set", file="policy.cedar")
            made = gate.call("identity.issue", name="bot")
            gate.call(
                "allowance.grant", session=made["session"], purposes=["spend"], dollars=allowed
            )
            for number, (cents, tricks) in enumerate(orders):
                shop.tricks.clear()
                shop.tricks.extend(map(TRICKS.get, tricks))
                # The same price is the same purchase, tried again.
                order = {
                    "url": f"{shop.url}/0.0{cents}",
                    "max_usd": f"0.0{cents}",
                    "idempotency_key": str(cents),
                }
                code = refusal(
                    gate.run, "wallet.pay", order, Context(tokens=(made["access_token"],))
                )
                moved = shop.chain.transfers
                assert sum(moved) <= min(caps) * 10**4 and len(moved) == len({*moved})
                assert len({*shop.signatures}) <= len({it for it, _ in orders[: number + 1]})
                assert code or cents * 10**4 in moved
                assert number or shop.signatures or cents > min(caps), code

    holds()
