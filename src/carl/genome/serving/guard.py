"""Who may ask."""

import hmac
import re

from starlette.requests import Request

from carl.genome.serving.replies import BAD_KEY
from carl.runtime.addresses import is_loopback
from carl_core.errors import Refused


def admit(request: Request, key: str | None) -> None:
    headers = request.headers
    if key:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(given.strip().encode(), key.encode())
        if not (is_right and scheme.lower() == "bearer"):
            raise Refused(BAD_KEY, "The API key is missing or wrong.")
    # A web page can reach loopback, but only by saying where it is from, or under its own name.
    elif "origin" in headers or not is_loopback(re.sub(r":\d*$", "", headers.get("host", ""))):
        raise Refused(
            "carl.serve.not_local",
            "A server with no key answers only as localhost, and never a web page.",
            "Start it with CARL_SERVE_KEY set.",
        )
