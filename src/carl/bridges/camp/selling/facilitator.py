"""The facilitator that the admin named. The SDK's default host is never used."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import httpx2
from x402.http import FacilitatorConfig, HTTPFacilitatorClientSync
from x402.schemas import PaymentPayload, SettleResponse, VerifyResponse

from carl.wallet import transport
from carl_core.breaker import Breaker, Unreachable
from carl_core.files import to_json
from carl_core.retry import Transient, retry_after

T = TypeVar("T")
SECONDS, LARGEST_ANSWER = 60, 1 << 20


class Facilitator:
    def __init__(self, url: str) -> None:
        transport.checked_url(url)
        self._sdk = HTTPFacilitatorClientSync(FacilitatorConfig(url=url, http_client=_Http()))
        self._breaker = Breaker("The camp's facilitator")

    def verify(self, payload: PaymentPayload) -> VerifyResponse:
        return self._call(lambda: self._sdk.verify(payload, payload.accepted))

    def settle(self, payload: PaymentPayload, before: Callable[[], object]) -> SettleResponse:
        """`before` is called only if the request is about to be made."""

        def work() -> SettleResponse:
            before()
            return self._sdk.settle(payload, payload.accepted)

        return self._call(work)

    def _call(self, work: Callable[[], T]) -> T:
        try:
            return self._breaker.call(work)
        except ValueError as error:
            raise _failed("an answer that isn't x402's") from error


class _Http:
    """In place of the SDK's own client, which follows redirects and reads without a limit."""

    def post(self, url: str, headers: Mapping[str, str], json: Any) -> httpx2.Response:
        body = to_json(json).encode()
        try:
            reply = transport.exchange(httpx2.URL(url), body, headers, LARGEST_ANSWER, SECONDS)
        except Unreachable as error:
            message = "The camp can't reach its facilitator."
            raise Unreachable("carl.camp.facilitator_down", message, "Try again later.") from error
        # Some say no with a 400 and the usual body.
        if reply.status not in (200, 400, 402):
            failure = _failed(f"status {reply.status}")
            failure.after = retry_after(reply.headers)
            raise failure
        return httpx2.Response(200, content=reply.body)


def _failed(what: str) -> Transient:
    message = f"The camp's facilitator gave {what}."
    return Transient("carl.camp.facilitator_failed", message, "Try again, or tell the admin.")
