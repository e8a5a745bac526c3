"""x402, through its SDK: what a server asks, the signed authorisation, and what came of it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from eth_account import Account
from x402 import x402ClientSync
from x402.http import utils
from x402.http.constants import PAYMENT_REQUIRED_HEADER, PAYMENT_RESPONSE_HEADER
from x402.mechanisms.evm.constants import ERR_NONCE_ALREADY_USED
from x402.mechanisms.evm.default_assets import DEFAULT_ASSETS, ExactDefaultAssetInfo
from x402.mechanisms.evm.exact.client import ExactEvmScheme
from x402.mechanisms.evm.signers import EthAccountSigner
from x402.schemas import PaymentRequired, PaymentRequirements, SettleResponse

from carl.wallet.store import ADDRESS
from carl_core.errors import CarlError, Refused
from carl_core.redaction import excerpt

LONGEST_VALID = 3600
"""Seconds. Or a server could save signatures up for days, and use them all in one."""
_UNREADABLE = (ValueError, TypeError, AttributeError, RecursionError)


def coins(network: str) -> list[ExactDefaultAssetInfo]:
    """The SDK's dollar coins whose unit is a millionth, and that need no standing approval."""
    return [
        coin
        for coin in DEFAULT_ASSETS.get(network, ())
        if "USD" in coin["symbol"] + coin["name"]
        and coin["decimals"] == 6
        and "asset_transfer_method" not in coin
    ]


@dataclass(frozen=True)
class Offer:
    asked: PaymentRequired
    terms: PaymentRequirements
    coin: str

    def signed(self, key: str) -> tuple[str, float]:
        """The header, and when it lapses."""
        client = x402ClientSync()
        client.register(self.terms.network, ExactEvmScheme(EthAccountSigner(Account.from_key(key))))
        # The amount is reserved under the user's own caps, which may be above the SDK's $1.
        client.set_spend_controls({"max_amount_per_payment": False})
        life = min(self.terms.max_timeout_seconds, LONGEST_VALID)
        shorter = self.terms.model_copy(update={"max_timeout_seconds": life}, deep=True)
        made = client.create_payment_payload(self.asked.model_copy(update={"accepts": [shorter]}))
        header = utils.encode_payment_signature_header(
            made.model_copy(update={"accepted": self.terms})
        )
        return header, float(made.payload["authorization"]["validBefore"])


def offer_in(headers: Mapping[str, str], network: str | None) -> Offer:
    """The first that the wallet can pay."""
    if not (asked := _asked(headers)):
        raise CarlError(
            "carl.wallet.bad_offer",
            f"It wants payment, but has no {PAYMENT_REQUIRED_HEADER} header that can be read.",
            "CARL speaks version 2 of x402. Nothing was paid.",
        )
    for terms in asked.accepts:
        if (coin := _coin_of(terms)) and network in (None, terms.network):
            return Offer(asked, terms, coin)
    listed = "; ".join(f"{it.amount} of {it.asset} on {it.network}" for it in asked.accepts[:3])
    raise Refused(
        "carl.wallet.unsupported_offer",
        f"None of its offers can be paid{f' on {network}' * bool(network)}: "
        f"{excerpt(listed, 400) or 'it makes none'}.",
        "The wallet pays only exact amounts of known dollar stablecoins, by EIP-3009.",
    )


def _coin_of(terms: PaymentRequirements) -> str | None:
    is_plain = (
        terms.scheme == "exact"
        and re.fullmatch(r"[1-9][0-9]{0,14}", terms.amount)
        and ADDRESS.fullmatch(terms.pay_to)
        and terms.max_timeout_seconds > 0
        and terms.extra.get("assetTransferMethod") in (None, "eip3009")
        and terms.extra.get("paymentFlow") in (None, "authorization", "upfront")
        and all(isinstance(terms.extra.get(it, ""), str) for it in ("name", "version"))
    )
    known = (it for it in coins(terms.network) if it["asset"].lower() == terms.asset.lower())
    return next((it["symbol"] for it in known), None) if is_plain else None


class Outcome(NamedTuple):
    settled: bool | None
    """None if the server gave no receipt."""
    transaction: str | None
    reason: str | None

    @property
    def was_used(self) -> bool:
        return self.reason == ERR_NONCE_ALREADY_USED


def outcome_in(headers: Mapping[str, str]) -> Outcome:
    receipt, asked = _receipt(headers), _asked(headers)
    reason = (receipt and receipt.error_reason) or (asked and asked.error) or ""
    transaction = excerpt(receipt.transaction, 100) if receipt else ""
    return Outcome(receipt.success if receipt else None, _text(transaction), _text(reason))


def _text(given: str) -> str | None:
    return excerpt(given, 300).encode(errors="replace").decode() or None


def _asked(headers: Mapping[str, str]) -> PaymentRequired | None:
    try:
        found = utils.decode_payment_required_header(headers.get(PAYMENT_REQUIRED_HEADER, ""))
    except _UNREADABLE:
        return None
    return found if isinstance(found, PaymentRequired) and found.x402_version == 2 else None


def _receipt(headers: Mapping[str, str]) -> SettleResponse | None:
    try:
        return utils.decode_payment_response_header(headers.get(PAYMENT_RESPONSE_HEADER, ""))
    except _UNREADABLE:
        return None
