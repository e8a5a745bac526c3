"""The SDK's facilitator and a shop made with its server, on loopback. The chain is simulated."""

import hashlib
import json
import os
import ssl
import threading
from collections import Counter, deque
from datetime import UTC, datetime, timedelta
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from carl.runtime import gate
from carl.runtime.extras import require_extra
from carl.wallet import store

# Before the SDK is imported here, as CARL does.
require_extra("wallet")

NETWORK, USDC = "eip155:84532", "0x036CbD53842c5426634e7929541eC2318f3dCF7e"
SELLER = "0x209693Bc6afc0C5328bA36FaF03C514EF312287C"
# The first account of the phrase that Ethereum's development tools publish.
PHRASE = "test test test test test test test test test test test junk"
KEY = "0xac0974bec39a17e36ba4a6b4d238ff944bacb478cbed5efcae784d7bf4f2ff80"
BUYER = "0xf39Fd6e51aad88F6F4ce6aB8827279cffFb92266"
PASSPHRASE = "correct horse battery"

_derive = cache(hashlib.pbkdf2_hmac)
_made = []


@pytest.fixture
def wallet(monkeypatch):
    """One file for all tests, whose 600,000 rounds are worked out once in this process."""
    monkeypatch.setattr(hashlib, "pbkdf2_hmac", _derive)
    monkeypatch.setenv("CARL_WALLET_PASSPHRASE", PASSPHRASE)
    if _made:
        store.file().parent.mkdir(exist_ok=True)
        store.file().write_bytes(_made[0])
    else:
        gate.call("wallet.import", key=KEY)
        _made.append(store.file().read_bytes())
    return store.file()


class Chain:
    """USDC's transferWithAuthorization, less the signature check, which is the facilitator's."""

    def __init__(self):
        self.balances = Counter({BUYER.lower(): 100 * 10**6})
        self.transfers, self._used, self._lock = [], set(), threading.Lock()

    def get_addresses(self):
        return [SELLER]

    def get_code(self, address):
        return b"code" if address.lower() == USDC.lower() else b""

    def read_contract(self, address, abi, name, payer, to, value, after, before, nonce, *signed):
        if (payer.lower(), nonce) in self._used:
            raise RuntimeError("execution reverted: FiatTokenV2: authorization is used or canceled")
        if self.balances[payer.lower()] < value:
            raise RuntimeError("execution reverted: ERC20: transfer amount exceeds balance")

    def write_contract(self, address, abi, name, *arguments, data_suffix=None):
        payer, to, value, _, _, nonce, *_ = arguments
        with self._lock:
            self.read_contract(address, abi, name, *arguments)
            self._used.add((payer.lower(), nonce))
            self.balances.update({payer.lower(): -value, to.lower(): value})
            self.transfers.append(value)
        return f"0x{os.urandom(32).hex()}"

    def wait_for_transaction_receipt(self, tx_hash):
        return SimpleNamespace(status=1, logs=None)


class Served:
    """Each of `tricks` is given one request's work, and returns an answer, or None to hang up."""

    def __init__(self):
        served, self.tricks = self, deque()

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = self.rfile.read(int(self.headers.get("content-length", 0)))
                if answer := served.answer(self.path, self.headers, body):
                    status, headers, body = answer
                    self.send_response(status)
                    for name, value in {**headers, "Content-Length": len(body)}.items():
                        self.send_header(name, value)
                    self.end_headers()
                    self.wfile.write(body)

            do_POST = do_GET

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 64

        self._server = Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()

    def tricky(self, work):
        return self.tricks.popleft()(work) if self.tricks else work()

    def secured(self, pem):
        """Its address with TLS, under a certificate of its own."""
        key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
        name, day = x509.Name.from_rfc4514_string("CN=shop"), timedelta(1)
        host = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
        made = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        form = serialization.Encoding.PEM
        pem.write_bytes(
            made.add_extension(host, False).sign(key, hashes.SHA256()).public_bytes(form)
            + key.private_bytes(
                form, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            )
        )
        (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(pem)
        self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        return self.url.replace("http", "https")

    def stop(self):
        self._server.shutdown()
        self._server.server_close()


def lose_the_answer(work):
    work()


def hang_up(work):
    return None


class Facilitator(Served):
    def __init__(self):
        from x402 import x402FacilitatorSync
        from x402.mechanisms.evm.exact.facilitator import ExactEvmScheme

        self.chain, self.sdk, self.calls, self.down = Chain(), x402FacilitatorSync(), [], False
        self.sdk.register([NETWORK], ExactEvmScheme(self.chain))
        super().__init__()

    def answer(self, path, headers, body):
        from x402.schemas import VerifyRequest

        def work():
            asked = VerifyRequest.model_validate_json(body)
            said = getattr(self.sdk, path[1:])(asked.payment_payload, asked.payment_requirements)
            return 200, {}, said.model_dump_json().encode()

        self.calls.append(path)
        return None if self.down else self.tricky(work) if path == "/settle" else work()


class Shop(Served):
    """/0.25 costs $0.25. It keeps no record, so a used authorisation gets a 402, as is usual."""

    def __init__(self, facilitator):
        from x402 import x402ResourceServerSync
        from x402.http import PaymentOption, RouteConfig, x402HTTPResourceServerSync
        from x402.mechanisms.evm.exact.server import ExactEvmScheme

        self.signatures, self.bodies, self.paths, self.edit = [], [], [], None
        self.chain = facilitator.chain
        server = x402ResourceServerSync(facilitator.sdk)
        server.register(NETWORK, ExactEvmScheme())
        option = PaymentOption("exact", SELLER, lambda it: f"${it.path[1:]}", NETWORK)
        self._sdk = x402HTTPResourceServerSync(server, {"/*": RouteConfig(option)})
        self._sdk.initialize()
        super().__init__()

    def answer(self, path, headers, body):
        self.paths.append(path)
        if path == "/free":
            return 200, {}, b"gratis"
        if path == "/moved":
            return 302, {"Location": f"{self.url}/0.25"}, b""
        if not (signature := headers.get("PAYMENT-SIGNATURE")):
            return self._edited(*self._sell(path, headers))
        self.signatures.append(signature)
        self.bodies.append(body)
        return self.tricky(lambda: self._sell(path, headers))

    def _edited(self, status, headers, body):
        from x402.http.utils import safe_base64_decode, safe_base64_encode

        if self.edit:
            asked = json.loads(safe_base64_decode(headers["PAYMENT-REQUIRED"]))
            asked["accepts"][0] |= self.edit
            headers["PAYMENT-REQUIRED"] = safe_base64_encode(json.dumps(asked))
        return status, headers, body

    def _sell(self, path, headers):
        from x402.http import HTTPRequestContext

        adapter = SimpleNamespace(
            get_header=headers.get,
            get_method=lambda: "GET",
            get_path=lambda: path,
            get_url=lambda: self.url + path,
            get_accept_header=lambda: "*/*",
            get_user_agent=lambda: "",
        )
        result = self._sdk.process_http_request(HTTPRequestContext(adapter, path, "GET"))
        if result.response:
            return result.response.status, result.response.headers, b"{}"
        settled = self._sdk.process_settlement(result.payment_payload, result.payment_requirements)
        return 200 if settled.success else 402, settled.headers, b"the \x1b[31mgoods"


@pytest.fixture
def facilitator():
    yield (served := Facilitator())
    served.stop()


@pytest.fixture
def shop(facilitator):
    yield (served := Shop(facilitator))
    served.stop()
