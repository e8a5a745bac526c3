"""From a signed authorisation to credits, once."""

import re
import threading
import time
from dataclasses import replace
from functools import cache

from x402.http.utils import decode_payment_signature_header
from x402.mechanisms.evm import constants
from x402.schemas import PaymentPayload, PaymentRequirements

from carl.bridges.camp.accounts import Member
from carl.bridges.camp.selling import sales, terms
from carl.bridges.camp.selling.facilitator import Facilitator
from carl.bridges.camp.selling.sales import Sale
from carl.bridges.camp.selling.terms import Terms
from carl.bridges.camp.store import Camp
from carl.wallet import protocol
from carl.wallet.store import ADDRESS
from carl_core.errors import InputError
from carl_core.hashing import hash_value
from carl_core.retry import Backoff, Transient, retry

BACKOFF = Backoff(attempts=3, first=0.25, longest=2)
MOST_MICRODOLLARS = 10**15 - 1
_NONCE = re.compile(r"0x[0-9a-fA-F]{64}")
_NOTHING_MOVED = (
    constants.ERR_INSUFFICIENT_BALANCE,
    constants.ERR_INVALID_SIGNATURE,
    constants.ERR_VALID_AFTER_FUTURE,
    constants.ERR_VALID_BEFORE_EXPIRED,
)
"""Any other failure to settle may have come after the transfer was broadcast."""


def requirements(selling: Terms | None, credits: int) -> PaymentRequirements:
    if not selling:
        raise terms.not_selling()
    if (amount := selling.microdollars * credits) > MOST_MICRODOLLARS:
        raise InputError("carl.camp.invalid", "That is too much for one payment.", "Buy fewer.")
    coin = protocol.coins(selling.network)[0]
    return PaymentRequirements(
        scheme="exact",
        network=selling.network,
        asset=coin["asset"],
        amount=str(amount),
        pay_to=selling.pay_to,
        # Only while it is valid can the facilitator say whether it was used.
        max_timeout_seconds=protocol.LONGEST_VALID,
        extra={"name": coin["name"], "version": coin["version"]},
    )


class Till:
    """One process serves a camp, so locks in memory keep a sale to one thread."""

    def __init__(self, camp: Camp) -> None:
        self._camp, self._facilitator = camp, cache(Facilitator)
        self._locks = [threading.Lock() for _ in range(256)]

    def sell(self, caller: Member, credits: int, header: str) -> Sale:
        id, payload = _understood(header)
        with self._lock_of(id):
            with self._camp.transaction() as db:
                sale, selling = sales.find(db, id), terms.current(db)
            if sale and sale.org != caller.org_id:
                message = "That payment was for another purchase."
                raise InputError("carl.camp.conflict", message, "Sign a new one.")
            if not sale or sale.status == "failed":
                # The facilitator holds the signature to our terms, not to those that came with it.
                ours = PaymentPayload(payload=payload, accepted=requirements(selling, credits))
                text, url = ours.model_dump_json(exclude_none=True), selling and selling.facilitator
                sale = Sale(id, caller.org_id, caller.id, time.time(), credits, text, str(url))
            return self._finished(sale)

    def resume(self, id: str) -> None:
        with self._lock_of(id):
            with self._camp.transaction() as db:
                sale = sales.find(db, id)
            if sale:
                self._finished(sale)

    def _lock_of(self, id: str) -> threading.Lock:
        return self._locks[int(id[:2], 16)]

    def _finished(self, sale: Sale) -> Sale:
        def attempt() -> Sale:
            with self._camp.transaction() as db:
                stored, selling = sales.find(db, sale.id), terms.current(db)
            now = stored if stored and stored.status != "failed" else sale
            if now.status not in ("new", "settling"):
                return now
            return self._advanced(now, self._facilitator((selling or now).facilitator))

        return retry(attempt, BACKOFF)

    def _advanced(self, sale: Sale, facilitator: Facilitator) -> Sale:
        payload = PaymentPayload.model_validate_json(sale.payload)
        if not (verdict := facilitator.verify(payload)).is_valid:
            return self._invalid(sale, (verdict.invalid_reason or "invalid")[:200])
        settled = facilitator.settle(payload, lambda: self._keep(sale, status="settling"))
        if settled.success:
            return self._keep(sale, status="credited", receipt=settled.transaction[:100], reason="")
        reason = (settled.error_reason or "not settled")[:200]
        # If it was settling already, an earlier request may be what made this one fail.
        if sale.status == "new" and reason in _NOTHING_MOVED:
            return self._keep(sale, status="failed", reason=reason)
        if sale.status == "new" and reason == constants.ERR_NONCE_ALREADY_USED:
            # Not by us: someone else sent the transfer, or the payer cancelled it.
            return self._keep(sale, status="doubtful", reason=reason)
        raise _undecided(reason)

    def _invalid(self, sale: Sale, reason: str) -> Sale:
        if sale.status == "new":
            with self._camp.transaction() as db:
                failed = sales.find(db, sale.id)
            if failed and reason == constants.ERR_NONCE_ALREADY_USED:
                return self._keep(failed, status="doubtful", reason=reason)
            # Not kept: a forged signature mustn't take the place of the real one.
            return replace(sale, status="failed", reason=reason)
        if reason == constants.ERR_NONCE_ALREADY_USED:
            # It was unused when we asked to settle it, and we never heard how that ended.
            return self._keep(sale, status="credited", reason="The facilitator's answer was lost.")
        if reason == constants.ERR_INSUFFICIENT_BALANCE:
            return self._keep(sale, status="failed", reason=reason)
        is_old = time.time() > sale.time + protocol.LONGEST_VALID
        if is_old or reason == constants.ERR_VALID_BEFORE_EXPIRED:
            return self._keep(sale, status="doubtful", reason=reason)
        raise _undecided(reason)

    def _keep(self, sale: Sale, **changes: object) -> Sale:
        with self._camp.transaction() as db:
            return sales.keep(db, sale, **changes)


def _understood(header: str) -> tuple[str, dict[str, object]]:
    """The sale's id, and the signed part."""
    try:
        given = decode_payment_signature_header(header)
        authorization, signature = given.payload["authorization"], given.payload["signature"]
        payer, nonce = authorization["from"], authorization["nonce"]
        parts = [signature, *(authorization[it] for it in ("to", "value", "validBefore"))]
        # With one spelling for each, the same authorisation can't come under two ids.
        is_plain = ADDRESS.fullmatch(payer) and _NONCE.fullmatch(nonce)
        if is_plain and isinstance(given, PaymentPayload) and all(map(str.isalnum, parts)):
            signed = {"authorization": authorization, "signature": signature}
            return hash_value([payer.lower(), nonce.lower()]), signed
        raise ValueError("it is of another form")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        message = "PAYMENT-SIGNATURE isn't an EIP-3009 authorisation in version 2 of x402."
        raise InputError("carl.camp.invalid", message, "Use `carl camp buy`.") from error


def _undecided(reason: str) -> Transient:
    message = f"The payment isn't settled yet: {reason}."
    return Transient("carl.camp.settlement_pending", message, "The camp keeps trying.")
