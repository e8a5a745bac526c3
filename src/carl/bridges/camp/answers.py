"""Errors over HTTP, in the shape that `--json` gives them."""

import logging

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from starlette.exceptions import HTTPException

from carl_core.errors import CarlError, InputError, Refused
from carl_core.files import to_json
from carl_core.redaction import excerpt, mask
from carl_core.retry import Transient

UNAUTHENTICATED = "carl.camp.unauthenticated"
_BY_ENDING = {
    "unauthenticated": 401,
    "not_found": 404,
    "conflict": 409,
    "too_large": 413,
    "rate_limited": 429,
}


def of_error(error: CarlError, scheme: str = "Bearer", status: int | None = None) -> Response:
    """The status follows from the code's last word, or else from the error's class."""
    by_class = 400 if isinstance(error, InputError) else 403 if isinstance(error, Refused) else 503
    status = 429 if isinstance(error, Transient) and error.code == UNAUTHENTICATED else status
    status = status or _BY_ENDING.get(error.code.rpartition(".")[2], by_class)
    headers = {"WWW-Authenticate": scheme} if error.code == UNAUTHENTICATED else {}
    if isinstance(error, Transient):
        headers |= {"Retry-After": f"{error.after:g}"} if error.after else {}
    elif status >= 500:
        # Its message may name the machine's own files.
        logging.getLogger("carl.camp").error("%s [%s]", mask(error.message), error.code)
        error = CarlError("carl.camp.failed", "The camp failed.", "Its admin can read its log.")
    body = to_json({"error": error.to_dict(), **error.context})
    return Response(body.encode(errors="replace"), status, headers, "application/json")


def install(app: FastAPI) -> None:
    async def answer(request: Request, cause: Exception) -> Response:
        if isinstance(cause, CarlError):
            return of_error(cause)
        if isinstance(cause, RequestValidationError):
            # Without the values, one of which may be a secret.
            first = cause.errors()[0]
            fault = excerpt(f"{'.'.join(map(str, first['loc']))}: {first['msg']}.", 300)
            return of_error(InputError("carl.camp.invalid", fault, "Mend the request."))
        if isinstance(cause, HTTPException):
            code = "not_found" if cause.status_code == 404 else "invalid"
            hint = "The camp and your CARL may be of different versions."
            error = InputError(f"carl.camp.{code}", f"The camp says: {cause.detail}.", hint)
            return of_error(error, status=cause.status_code)
        # The server logs the traceback once this has been sent.
        return of_error(CarlError("carl.internal", type(cause).__name__), status=500)

    for kind in (CarlError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, answer)
