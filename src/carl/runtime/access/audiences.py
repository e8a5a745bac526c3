"""A server's URL, in the one spelling by which a token is bound to it."""

from urllib.parse import urlsplit

from carl_core.errors import InputError
from carl_core.redaction import excerpt

_USUAL_PORTS = {"http": 80, "https": 443}


def canonical(url: str) -> str:
    """`localhost` is 127.0.0.1. Case, a scheme's own port and a final slash don't count."""
    try:
        parts = urlsplit(url)
        host, port = parts.hostname, parts.port
    except ValueError as error:
        raise _invalid(url) from error
    extra = parts.query or parts.fragment or "@" in parts.netloc
    if parts.scheme not in _USUAL_PORTS or not host or extra or not url.isascii() or " " in url:
        raise _invalid(url)
    host = "127.0.0.1" if host == "localhost" else f"[{host}]" if ":" in host else host
    after = "" if port in (None, _USUAL_PORTS[parts.scheme]) else f":{port}"
    return f"{parts.scheme}://{host}{after}{parts.path.rstrip('/')}"


def _invalid(url: str) -> InputError:
    return InputError(
        "carl.identity.invalid_target",
        f"'{excerpt(url, 200)}' is not a server's URL.",
        "Give one such as http://127.0.0.1:8765/mcp, with no login, query or fragment.",
    )
