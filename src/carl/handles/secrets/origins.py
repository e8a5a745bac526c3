"""The site that a secret belongs to: a scheme, a host and a port."""

from urllib.parse import urlsplit

from carl.handles.data.addresses import plain_host
from carl.runtime.addresses import is_loopback
from carl_core.errors import InputError

_PORTS = {"http": 80, "https": 443}


def origin_of(url: str) -> str | None:
    """As a browser writes it. None for what isn't http or https."""
    try:
        parts = urlsplit(url)
        host, port = parts.hostname, parts.port
    except ValueError:
        return None
    if parts.scheme not in _PORTS or not host:
        return None
    name = f"[{host}]" if ":" in host else host
    return f"{parts.scheme}://{name}" + ("" if port in (None, _PORTS[parts.scheme]) else f":{port}")


def checked(url: str) -> str:
    origin = origin_of(url.strip())
    if origin is None or "\\" in url or "@" in urlsplit(url.strip()).netloc:
        raise _invalid("--origin takes an http(s) address, with no login in it.")
    if not origin.isascii():
        # Python and browsers turn some letters into different names.
        raise _invalid("Give a host with letters outside ASCII in its xn-- form.")
    written = urlsplit(origin).hostname or ""
    host, _ = plain_host(written)
    if host != written:
        raise _invalid(f"Write the host as {host}.")
    if origin.startswith("http:") and not is_loopback(host):
        raise _invalid("Over plain http, anyone on the way could read the secret.")
    return origin


def _invalid(message: str) -> InputError:
    return InputError(
        "carl.secret.invalid", message, "Such as https://example.org or http://127.0.0.1:8000."
    )
