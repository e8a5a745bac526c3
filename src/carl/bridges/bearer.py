"""The tokens that our HTTP servers take. Each is bound to one server (RFC 8707)."""

from carl.runtime.access import tokens
from carl.runtime.principal import Principal
from carl_core.errors import Refused


def verify(token: str, url: str) -> tuple[Principal, str]:
    """Whose it is, and the token with which to call the gate. Ask again at every request."""
    try:
        own = tokens.behind(token, url)
        return tokens.verify(own), own
    except Refused as error:
        fault = error.message.replace(tokens.IN_THE_VARIABLE, "The bearer token")
        raise Refused(error.code, fault, _how_to_get_one(url)) from error


def from_header(authorization: str | None, url: str) -> tuple[Principal, str]:
    """`verify`, for the value of an Authorization header."""
    scheme, _, token = (authorization or "").strip().partition(" ")
    if scheme.lower() != "bearer" or not token.strip():
        raise Refused("carl.identity.missing", "There is no bearer token.", _how_to_get_one(url))
    return verify(token.strip(), url)


def challenge(error: Refused) -> str:
    """The WWW-Authenticate header of the 401 (RFC 6750)."""
    fault = "" if error.code == "carl.identity.missing" else ', error="invalid_token"'
    return f'Bearer realm="carl"{fault}'


def _how_to_get_one(url: str) -> str:
    return f"In the server's project, the person can run `carl identity issue NAME --server {url}`."
