"""One purchase: the price, a reservation, a yes, a signature, and then only ever that signature."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from x402.http.constants import PAYMENT_SIGNATURE_HEADER

from carl.runtime import confirming
from carl.runtime.access.allowances import in_micro
from carl.runtime.operation import Context, Event, Use
from carl.runtime.project import user_state
from carl.wallet import caps, orders, passphrases, payments, protocol, store
from carl.wallet.orders import Order
from carl.wallet.payments import Payment
from carl.wallet.transport import Reply, Unsent
from carl_core.errors import CarlError, InputError, Refused, as_carl_error
from carl_core.files import atomic_path
from carl_core.hashing import hash_value
from carl_core.redaction import excerpt
from carl_core.retry import Backoff, Transient, retry, retry_after
from carl_core.steps import new_id

BACKOFF = Backoff(attempts=4, first=0.5, longest=10)
_UNKNOWN = "The payment may or may not have been taken."
_RESEND = "Run the same command again: it resends this authorisation, and can't pay twice."


class Bought(NamedTuple):
    payment: Payment | None
    """None if it was free."""
    reply: Reply
    repeated: bool = False
    """It was paid by an authorisation from an earlier try."""


def answer_file(payment: Payment) -> Path:
    return user_state() / "purchases" / payment.id


def buy(context: Context, order: Order) -> Bought:
    sealed = store.read()
    request = hash_value([sealed.address, order.request])
    named = order.key or context.call_id
    kind = payments.CHOSEN if order.key else ""
    key = kind + hash_value([request, context.principal.session, named]) if named else None
    if earlier := payments.take_earlier(request, key, new=order.new):
        return _again(context, order, earlier)
    reply = retry(lambda: _answered(order, order.send({})), BACKOFF, context.poll)
    if reply.status != 402:
        return Bought(None, _free(order, reply))
    offer = protocol.offer_in(reply.headers, order.network)
    payment = _priced(context, order, request, offer)
    try:
        payments.reserve(payment, key, caps.in_force(context.cwd))
        header, expires = offer.signed(_agreed(context, order, payment).key)
        context.poll()
        payment = payments.change(
            payment, status="sent", authorization=header, expires=expires, time=time.time()
        )
        return _deliver(context, order, payment, repeated=False)
    finally:
        payments.let_go(payment.id)


@contextmanager
def handing_over(payment: Payment | None) -> Iterator[None]:
    """Around what is done with the answer. If that fails, a retry gets it and pays nothing."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as cause:
        if not payment:
            raise
        error, paid = as_carl_error(cause), caps.dollars(payment.microdollars)
        fact = f"${paid} was paid, and the answer is kept in {answer_file(payment)}."
        hint = "The same request gets that answer without paying; --new pays anew."
        try:
            payments.withhold(payment, error.message)
        except (CarlError, OSError):
            hint = "This fault couldn't be recorded, so the same command would pay again."
        raise _with(payment, error, fact, hint) from (None if error is cause else cause)
    if payment and payment.reason:
        payments.withhold(payment, None)


def _agreed(context: Context, order: Order, payment: Payment) -> store.Contents:
    confirming.confirm(context, payment.described(), within_max_usd=order.max_usd is not None)
    return passphrases.open_wallet(context, store.read())[0]


def _priced(context: Context, order: Order, request: str, offer: protocol.Offer) -> Payment:
    terms, amount = offer.terms, int(offer.terms.amount)
    _require_allowed(context, order, amount)
    return Payment(
        id=new_id(),
        time=time.time(),
        status="reserved",
        request=request,
        url=excerpt(order.url, 500),
        actor=context.principal.label,
        sessions=json.dumps(context.sessions()),
        microdollars=amount,
        coin=offer.coin,
        network=terms.network,
        pay_to=terms.pay_to,
    )


def _require_allowed(context: Context, order: Order, amount: int) -> None:
    if (most := orders.limit(order.max_usd)) is not None and amount > in_micro(most):
        raise Refused(
            "carl.budget.price_too_high",
            f"It costs ${caps.dollars(amount)}, which is above --max-usd {most}.",
            "If that price is right, raise --max-usd.",
        )
    if most is None:
        context.require(Use("spend", host=order.host, dollars=Decimal(caps.dollars(amount))))


def _again(context: Context, order: Order, payment: Payment) -> Bought:
    if payment.status == "paid":
        if not (payment.http_status and (file := answer_file(payment)).exists()):
            raise _answer_lost(payment)
        reply = Reply(payment.http_status, {}, file.read_bytes(), bool(payment.truncated))
        return Bought(payment, reply, repeated=True)
    try:
        payment = _cleared(context, order, payment)
        context.emit(Event("info", f"Sending payment {payment.id[:8]} again. Nothing is signed."))
        return _deliver(context, order, payment, repeated=True)
    finally:
        payments.let_go(payment.id)


def _cleared(context: Context, order: Order, payment: Payment) -> Payment:
    """After a refusal, the user takes it that nothing was bought. So they are asked again."""
    try:
        _require_allowed(context, order, payment.microdollars)
        if payment.status != "refused":
            return payment
        payment = payments.reserve_again(payment, context.sessions(), caps.in_force(context.cwd))
        _agreed(context, order, payment)
    except CarlError as error:
        fact = f"This would resend payment {payment.id[:8]}, which is `{payment.status}`."
        raise _with(payment, error, fact, "--new pays anew, at today's price.") from None
    # Recorded as sent, in case of a kill; the caller still sees that it had been refused.
    payments.change(payment, status="sent")
    return payment


def _deliver(context: Context, order: Order, payment: Payment, *, repeated: bool) -> Bought:
    may_have_left, was_refused = int(repeated), payment.status == "refused"

    def send() -> Reply:
        nonlocal may_have_left
        may_have_left += 1
        try:
            reply = order.send({PAYMENT_SIGNATURE_HEADER: str(payment.authorization)})
        except Unsent:
            may_have_left -= 1
            raise
        return reply if protocol.outcome_in(reply.headers).settled else _answered(order, reply)

    try:
        reply = retry(send, BACKOFF, context.poll)
        return Bought(_concluded(payment, reply), reply, repeated)
    except Transient as error:
        if not may_have_left:
            payments.change(payment, status="released", authorization=None, reason=error.message)
            raise
        payment = payments.change(payment, status="sent", reason=error.message)
        unconfirmed = Transient("carl.wallet.unconfirmed", error.message)
        raise _with(payment, unconfirmed, _UNKNOWN, _RESEND) from error
    except (InputError, Refused) as error:
        # A no to a later try says nothing of an earlier one.
        is_no = may_have_left == 1 + was_refused and error.code != "carl.camp.sale_doubtful"
        status = "refused" if is_no else "sent"
        payment = payments.change(payment, status=status, reason=error.message)
        hint = "The same command resends this payment; --new pays anew."
        raise _with(payment, error, f"Payment {payment.id[:8]} is `{status}`.", hint) from None
    except (Exception, KeyboardInterrupt) as cause:
        if "payment" in (fault := as_carl_error(cause)).context:
            raise
        raise _with(payment, fault, _UNKNOWN, _RESEND) from (None if fault is cause else cause)


def _concluded(payment: Payment, reply: Reply) -> Payment:
    outcome = protocol.outcome_in(reply.headers)
    if outcome.settled or 200 <= reply.status < 300:
        answer_file(payment).parent.mkdir(mode=0o700, exist_ok=True)
        with atomic_path(answer_file(payment)) as scratch:
            scratch.write_bytes(reply.body)
        answer = {"http_status": reply.status, "truncated": reply.truncated, "reason": None}
        return payments.change(payment, status="paid", receipt=outcome.transaction, **answer)
    if outcome.was_used:
        raise _answer_lost(payments.change(payment, status="paid", reason="Its answer was lost."))
    reason = outcome.reason or _in_words(reply)
    payment = payments.change(payment, status="refused", reason=reason)
    if (payment.expires or 0) > time.time():
        hint = "It still counts against the caps. The same command resends it; --new pays anew."
    else:
        hint = "It has lapsed, and may have been taken before. Ask the seller before you pay anew."
    message = f"The server didn't accept the payment: {reason}."
    raise _about(payment, CarlError("carl.wallet.refused", message, hint))


def _answered(order: Order, reply: Reply) -> Reply:
    if reply.status == 429 or reply.status >= 500:
        message = f"{order.host} answered with status {reply.status}."
        error = Transient("carl.wallet.server_failed", message, "Try again later.")
        error.after = retry_after(reply.headers)
        raise error
    return reply


def _free(order: Order, reply: Reply) -> Reply:
    if 200 <= reply.status < 300:
        return reply
    message = f"{order.host} named no price: {_in_words(reply)}."
    raise CarlError("carl.wallet.no_offer", message, "Check the URL. Nothing was paid.")


def _in_words(reply: Reply) -> str:
    if 300 <= reply.status < 400 and (location := reply.headers.get("location")):
        return f"it redirects to {excerpt(location, 300)}, and no redirect is followed"
    return f"status {reply.status}"


def _answer_lost(payment: Payment) -> CarlError:
    message = f"Payment {payment.id[:8]} was taken, but what it bought was lost."
    hint = "Ask the seller for it. To pay a second time, pass --new, and no key that it had."
    return _about(payment, CarlError("carl.wallet.answer_lost", message, hint))


def _with(payment: Payment, error: CarlError, fact: str, hint: str) -> CarlError:
    error.message = f"{error.message.rstrip('.')}. {fact}"
    error.hint = " ".join(filter(None, (error.hint, hint)))
    return _about(payment, error)


def _about(payment: Payment, error: CarlError) -> CarlError:
    error.context = {"payment": payment.described()}
    return error
