"""`carl handle open URL`. Every name leads to a server that the test started, on loopback."""

import datetime
import socket
import ssl
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from carl import CarlError, call
from carl.handles.data import addresses
from carl.handles.data.addresses import is_public, plain_host
from tests.test_handles_data import code_of, forbid, stored

LOCAL = ["127.0.0.1"]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.headers)
        kind, _, rest = self.path[1:].partition("/")
        with suppress(OSError):
            if kind in ("to", "loop"):
                target = unquote(rest) or "/loop"
                self.wfile.write(f"HTTP/1.0 302 Found\r\nLocation: {target}\r\n\r\n".encode())
            elif kind == "drip":
                self.wfile.write(b"HTTP/1.0 200 OK\r\n" + b"\r\n" * (rest == "body"))
                while self.wfile.write(b"x"):
                    time.sleep(0.02)
            else:
                status = "404 No" if kind == "missing" else "200 OK"
                length = f"Content-Length: {rest}\r\n" if kind == "stating" else ""
                self.wfile.write(f"HTTP/1.0 {status}\r\n{length}\r\nhello".encode())


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """No look-up leaves the process. A name's answers are used up in turn."""
    answers, real = {}, socket.getaddrinfo

    def look_up(host, *arguments, **options):
        address = answers[host].pop(0) if answers.get(host) else host
        if address not in ("127.0.0.1", "127.0.0.2"):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return real(address, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return answers


@pytest.fixture
def serve():
    servers = []

    def start(address="127.0.0.1", port=0, tls=None):
        try:
            server = ThreadingHTTPServer((address, port), Handler)
        except OSError:
            assert address != "127.0.0.1"
            pytest.skip("This system has only one loopback address.")
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.seen, server.url = [], f"http://{address}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def refusal(url, by=call, **arguments):
    return code_of(by, "handle.open", source=url, **{"allow_private": LOCAL, **arguments})


def test_which_addresses_are_public():
    private = """0.0.0.0 10.0.0.1 127.9.9.9 169.254.169.254 172.31.0.1 192.168.1.1 100.64.0.1
        192.0.0.192 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 168.63.129.16 :: ::1 fe80::1%eth0
        fd00:ec2::254 fec0::1 ff0e::1 ::ffff:127.0.0.1 ::ffff:8.8.8.8 ::10.0.0.1 64:ff9b::a00:1
        64:ff9b:1::1 2002:a00:1:: 2001::1 2001:db8::1"""
    assert [each for each in private.split() if is_public(each)] == []
    public = "8.8.8.8 172.32.0.1 100.128.0.1 2606:4700::1111 64:ff9b::808:808"
    assert all(map(is_public, public.split()))


def test_a_host_has_one_spelling():
    for odd in ("2130706433", "0x7f.1", "0177.0.0.1", "127.1", "[::ffff:7f00:1]"):
        assert plain_host(odd) == ("127.0.0.1", True)
    assert plain_host("Bücher.Example.") == ("xn--bcher-kva.example", False)
    assert plain_host("[0:0::1]") == ("::1", False)
    for bad in ("", "a b", "1.2.3.4.5", "host:80", "%31.test", "a.test.."):
        with pytest.raises(CarlError):
            plain_host(bad)


def test_a_private_address_is_refused_unless_its_host_is_allowed(carl, serve, names):
    server = serve()
    names["inner.test"] = ["127.0.0.1"]
    for host in ("127.0.0.1", "2130706433", "[::ffff:127.0.0.1]", "inner.test"):
        refused = carl("handle", "open", f"http://{host}:{server.server_port}/", "--json")
        assert (refused.code, refused.error["code"]) == (3, "carl.url.private")
    assert server.seen == []
    assert carl("handle", "open", f"{server.url}/to//x", "--allow-private", "127.0.0.1").code == 0
    assert carl("handle", "read", "last").out == "hello\n"


def test_each_redirect_is_checked_and_gets_no_login(serve):
    first, second = serve(), serve("127.0.0.2")
    url = f"{first.url.replace('//', '//me:pw@')}/to/{second.url}/"
    assert refusal(url) == "carl.url.private"
    assert second.seen == []
    made = call("handle.open", source=url, allow_private=[*LOCAL, "127.0.0.2"])
    assert first.seen[0]["Authorization"] and not second.seen[0]["Authorization"]
    assert "pw" not in made["label"]
    assert refusal(f"{first.url}/to/file:///data.bin") == "carl.url.invalid"
    assert refusal(f"{first.url}/loop") == "carl.url.failed"


def test_a_redirect_doesnt_get_round_the_policy(serve, agent, names, monkeypatch):
    first, second = serve(), serve()
    assert refusal(first.url, agent().call) == "carl.approval.required"
    monkeypatch.setattr(addresses, "is_public", lambda address: True)
    names["banned.test"] = ["127.0.0.1"]
    forbid('resource.host == "banned.test"')
    url = f"{first.url}/to/http://Banned.test.:{second.server_port}/"
    assert refusal(url, agent(approve=True).call) == "carl.policy.denied"
    assert (len(first.seen), second.seen) == (1, [])


def test_it_connects_to_the_address_that_it_checked(serve, names, monkeypatch):
    checked = serve()
    other = serve("127.0.0.2", checked.server_port)
    monkeypatch.setattr(addresses, "is_public", lambda address: address == "127.0.0.1")
    monkeypatch.setenv("http_proxy", other.url)
    names["moving.test"], host, events = ["127.0.0.1", "127.0.0.2"], "moving.test", []
    call("handle.open", source=f"http://{host}:{checked.server_port}/", on_event=events.append)
    assert checked.seen[0]["Host"] == f"{host}:{checked.server_port}"
    assert other.seen == []
    assert [each.data["code"] for each in events] == ["carl.url.proxy_ignored"]


def test_a_download_that_fails_leaves_nothing(serve):
    url = serve().url
    assert refusal(f"{url}/missing") == refusal(f"{url}/stating/9") == "carl.url.failed"
    assert refusal("http://nowhere.test/") == "carl.url.failed"
    assert refusal(f"{url}/stating/{1 << 40}") == "carl.handle.too_large"
    assert refusal(url, max_bytes=4) == "carl.handle.too_large"
    for part in ("headers", "body"):
        assert refusal(f"{url}/drip/{part}", timeout=0.2) == "carl.url.timed_out"
    for bad in ("ftp://nowhere.test/", "file:///data.bin", "http://", "http://nowhere.test:99999"):
        assert refusal(bad) == "carl.url.invalid"
    assert stored() == []


def test_https_is_verified_against_the_name(serve, names, monkeypatch):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=files.test"), datetime.timedelta(1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("files.test")]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    Path("site.pem").write_bytes(certificate.public_bytes(pem) + private)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("site.pem")
    monkeypatch.setenv("SSL_CERT_FILE", "site.pem")
    port, hosts = serve(tls=tls).server_port, ["files.test", "other.test", *LOCAL]
    names.update({"files.test": LOCAL * 3, "other.test": LOCAL * 1})
    url = f"https://files.test:{port}"
    assert call("handle.open", source=url, allow_private=hosts)["size"] == 5
    assert refusal(f"https://other.test:{port}/", allow_private=hosts) == "carl.url.failed"
    assert refusal(f"{url}/to/{serve().url}", allow_private=hosts) == "carl.url.downgraded"
    assert refusal(f"{url}/drip/body", allow_private=hosts, timeout=0.2) == "carl.url.timed_out"
