"""`carl camp buy`."""

import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from carl.camp import session as sessions
from carl.camp.client import ONCE, Client
from carl.runtime.extras import require_extra
from carl.runtime.operation import About, Context, Use, operation
from carl.wallet import orders
from carl.wallet.orders import Key, MaxUsd, New, Order
from carl.wallet.transport import Reply
from carl_core.errors import CarlError, InputError

PATH = "/api/credits/buy"
MOST = 10**9
SECONDS = 120
"""The camp answers once the chain has settled."""


def _effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    yield (session := sessions.require()).use()
    yield orders.spending(context, sessions.host_of(session.url), arguments["max_usd"])


@operation(_effects)
def buy(
    context: Context,
    credits: Annotated[int, About("How many.", positional=True)],
    max_usd: MaxUsd = None,
    idempotency_key: Key = None,
    new: New = False,
) -> dict[str, Any]:
    if not 0 < credits <= MOST:
        raise InputError("carl.usage.invalid", f"Buy from 1 to {MOST:,} credits.", "Try 100.")
    require_extra("wallet")
    from carl.wallet import paying

    with Client(timeout=SECONDS, backoff=ONCE, poll=context.poll) as camp:

        def send(headers: Mapping[str, str]) -> Reply:
            response = camp.send("POST", PATH, headers, json={"credits": credits})
            if not (response.is_success or response.status_code == 402):
                raise camp.error_of(response)
            return Reply(response.status_code, response.headers, response.content)

        host, request = sessions.host_of(camp.url), [camp.session.account, credits]
        order = Order(camp.url + PATH, host, request, send, max_usd, idempotency_key, new)
        payment, reply, repeated = paying.buy(context, order)
    with paying.handing_over(payment):
        sold = _sold(reply)
    shown = payment and payment.described() | {"reason": None}
    return sold | {"payment": shown, "repeated": repeated}


def _sold(reply: Reply) -> dict[str, Any]:
    try:
        answer = json.loads(reply.body)
        return {name: answer[name] for name in ("org", "bought", "credits")}
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        message = "The camp's answer doesn't say what was bought."
        raise CarlError("carl.camp.bad_answer", message, "See `carl camp credits`.") from error
