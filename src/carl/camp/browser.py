"""Signing in through a browser, which comes back to a listener on loopback (RFC 8252)."""

import base64
import hashlib
import hmac
import os
import secrets
import sys
import threading
import time
import webbrowser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs, urlencode, urlsplit

from carl.runtime.operation import Context, Event
from carl_core.errors import CarlError

CALLBACK = "/callback"
PATIENCE = 300
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; "
    "frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
}


def challenge_of(verifier: str) -> str:
    digest = hashlib.sha256(verifier.encode(errors="replace")).digest()
    return base64.urlsafe_b64encode(digest).rstrip(b"=").decode()


def page(title: str, body: str) -> str:
    """Both are HTML already."""
    style = "font: 17px/1.5 system-ui; max-width: 32em; margin: 15vh auto; padding: 0 1em"
    return f"""<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>
        <meta name="viewport" content="width=device-width">
        <style>:root {{ color-scheme: light dark }} button {{ font: inherit; padding: .4em 1.2em }}
        </style><body style="{style}"><h1>{title}</h1>{body}</body></html>"""


def obtain_code(context: Context, url: str, *, open_it: bool) -> tuple[str, str]:
    """The code, and the verifier that redeems it."""
    verifier, state, codes = secrets.token_urlsafe(48), secrets.token_urlsafe(24), list[str]()

    class Callback(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            parts = urlsplit(self.path)
            given = {name: values[0] for name, values in parse_qs(parts.query).items()}
            same = hmac.compare_digest(given.get("state", "").encode(), state.encode())
            is_ours = parts.path == CALLBACK and same and "code" in given
            said = ("Signed in", "Go back to the terminal.") if is_ours else ("Not this login", "")
            self.send_response(200 if is_ours else 400)
            for name, value in (PAGE_HEADERS | {"Content-Type": "text/html"}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(page(said[0], f"<p>{said[1]}</p>").encode())
            codes.extend([given["code"]] if is_ours else [])

        def log_message(self, format: str, *args: Any) -> None:
            """A request's line holds the code."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Callback) as server:
        server.timeout, deadline = 0.1, time.monotonic() + PATIENCE
        asked = {"port": server.server_port, "state": state, "challenge": challenge_of(verifier)}
        address = f"{url}/api/auth/authorize?{urlencode(asked)}"
        how = "In a browser on this machine, give your name, and your token as the password:"
        context.emit(Event("info", f"{how}\n{address}", {"url": address}))
        if open_it and _has_a_browser():
            threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()
        context.emit(Event("activity", "Waiting for the browser"))
        while not codes:
            context.poll()
            if time.monotonic() > deadline:
                hint = "Try again; or over ssh, pass `--token -` and paste your token."
                raise CarlError("carl.camp.login_timeout", "The browser didn't come back.", hint)
            server.handle_request()
    return codes[0], verifier


def _has_a_browser() -> bool:
    """With no display, Python would start a text browser in this very terminal."""
    return sys.platform == "darwin" or any(
        map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"))
    )
