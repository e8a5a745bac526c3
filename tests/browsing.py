"""Sites on loopback for the browser's tests, and a policy that lets a page reach no other."""

import html
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from carl.runtime import gate

PASSWORD = "Tr0ub4dor &3*é~/+horse"
LOCAL = ["127.0.0.1"]
LOGIN = """<title>Sign in</title><h1>Sign in</h1><form method=post action=/session>
<label>User <input name=user></label> <label>Password <input id=pw name=pw type=password></label>
<button type=button onclick="pw.type='text'">Show</button> <button>Log in</button></form>"""
ONLY_HERE = """@id("only-here") forbid (principal, action == Action::"network", resource)
unless { ["127.0.0.1", "127.0.0.2", "localhost"].contains(resource.host) };"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        parts = urlsplit(self.path)
        form = {key: value for key, (value, *_) in parse_qs(body or parts.query).items()}
        self.server.seen.append((parts.path, form))
        page = self.server.pages.get(parts.path, (404, {}, "Not here"))
        page = page(form) if callable(page) else page
        status, headers, text = (200, {}, page) if isinstance(page, str) else page
        self.send_response(status)
        for name, value in ({"Content-Type": "text/html; charset=utf-8"} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.replace("{cookie}", self.headers.get("Cookie", "none")).encode())

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


def welcome(form):
    """As a careless site does, it repeats the password."""
    if form.get("pw") != PASSWORD:
        return 403, {}, "Wrong"
    said = html.escape(form["pw"])
    page = (
        f"<title>In with {said}</title><h1>Welcome, {form.get('user')}</h1><p>You gave {said}</p>"
    )
    return 200, {"Set-Cookie": "in=yes"}, page + "<p>Balance: 42 credits. Mail ada@example.org</p>"


class Site(ThreadingHTTPServer):
    def __init__(self, host, tls):
        super().__init__((host, 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://{host}:{self.server_port}"
        self.seen, self.connections = [], 0
        self.pages = {"/login": LOGIN, "/session": welcome}

    def verify_request(self, request, address):
        self.connections += 1
        return True


def restrict(folder, rules=ONLY_HERE):
    (folder / "more.cedar").write_text(f"{gate.call('ledger.policy.show')['text']}\n{rules}")
    gate.call("ledger.policy.set", file=str(folder / "more.cedar"))


@pytest.fixture
def sites(tmp_path):
    """Makes sites. Pages that are still open at the end are closed."""
    pytest.importorskip("playwright")
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH")
    restrict(tmp_path)
    made = []

    def make(host="127.0.0.1", tls=None):
        made.append(Site(host, tls))
        threading.Thread(target=made[-1].serve_forever, args=(0.01,), daemon=True).start()
        return made[-1]

    yield make
    for each in gate.call("browser.list"):
        gate.call("browser.close", page=each["handle"])
    for each in made:
        each.shutdown()
        each.server_close()
