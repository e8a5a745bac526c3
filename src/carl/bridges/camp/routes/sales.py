"""Credits for sale, over x402. The SDK is loaded only in a camp that sells."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

from fastapi import APIRouter, Body, Header
from fastapi.responses import JSONResponse, Response

from carl.bridges.camp import answers
from carl.bridges.camp.credits import balance
from carl.bridges.camp.guard import Caller, ThisCamp
from carl.bridges.camp.selling import sales, terms
from carl.bridges.camp.store import Camp
from carl.runtime.extras import require_extra
from carl_core.errors import CarlError, Refused, as_carl_error

if TYPE_CHECKING:
    from carl.bridges.camp.selling.till import Till

PATH = "/api/credits/buy"
SECONDS_BETWEEN_ROUNDS = 30

router = APIRouter()
_tills: dict[Camp, "Till"] = {}


@router.post(PATH)
def buy(
    camp: ThisCamp,
    caller: Caller,
    credits: Annotated[int, Body(embed=True, strict=True, ge=1, le=10**9)],
    signature: Annotated[str | None, Header(alias="PAYMENT-SIGNATURE", max_length=16384)] = None,
) -> Response:
    with camp.transaction() as db:
        # A payment that was made while it sold is still honoured.
        if not (terms.current(db) or (signature and sales.any_of(db, caller.org_id))):
            raise terms.not_selling()
    till = _till(camp)
    from x402.http import constants, utils
    from x402.schemas import SettleResponse

    if not signature:
        return _payment_required(camp, credits, None)
    if (sale := till.sell(caller, credits, signature)).status == "doubtful":
        message = "The camp can't tell whether the payment was taken."
        raise Refused("carl.camp.sale_doubtful", message, "The camp's admin can look it up.")
    if sale.status != "credited":
        return _payment_required(camp, credits, sale.reason)
    with camp.transaction() as db:
        answer = {"org": caller.org, "bought": sale.credits, "credits": balance(db, sale.org)}
    receipt = SettleResponse(success=True, transaction=sale.receipt, network=sale.network)
    header = utils.encode_payment_response_header(receipt)
    return JSONResponse(answer, headers={constants.PAYMENT_RESPONSE_HEADER: header})


def _payment_required(camp: Camp, credits: int, reason: str | None) -> Response:
    from x402.http import constants, utils
    from x402.schemas import PaymentRequired, ResourceInfo

    from carl.bridges.camp.selling.till import requirements

    with camp.transaction() as db:
        accepts = [requirements(terms.current(db), credits)]
    resource = ResourceInfo(url=PATH, description=f"{credits} credits")
    asked = PaymentRequired(error=reason, resource=resource, accepts=accepts)
    error = Refused("carl.camp.payment_required", reason or "Pay first.", "Use `carl camp buy`.")
    answer = answers.of_error(error, status=402)
    answer.headers[constants.PAYMENT_REQUIRED_HEADER] = utils.encode_payment_required_header(asked)
    return answer


def _till(camp: Camp) -> "Till":
    require_extra("wallet")
    from carl.bridges.camp.selling.till import Till

    return _tills.get(camp) or _tills.setdefault(camp, Till(camp))


@contextmanager
def lifespan(camp: Camp) -> Iterator[None]:
    """A sale that a kill or an outage cut off is finished even if its buyer never comes back."""
    stopping = threading.Event()

    def finish_sales() -> None:
        while not stopping.is_set():
            try:
                with camp.transaction() as db:
                    waiting = sales.unfinished(db)
            except (CarlError, OSError) as error:
                waiting = []
                _log(error)
            for sale in waiting:
                try:
                    if not stopping.is_set():
                        _till(camp).resume(sale.id)
                except (CarlError, OSError) as error:
                    _log(error)
            stopping.wait(SECONDS_BETWEEN_ROUNDS)

    (thread := threading.Thread(target=finish_sales, daemon=True)).start()
    try:
        yield
    finally:
        stopping.set()
        thread.join(5)
        _tills.pop(camp, None)


def _log(cause: Exception) -> None:
    logging.getLogger("carl.camp").warning("A sale is unfinished: %s", as_carl_error(cause).message)
