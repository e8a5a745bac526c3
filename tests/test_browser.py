"""What the browser does without a Chromium: origins, keys, computer use, masking and the proxy."""

import asyncio
import base64
import socket
from pathlib import Path
from urllib.parse import quote, quote_plus

import pytest

from carl import CarlError, call
from carl.handles.browser import chromium, computer, images, keys, results
from carl.handles.browser.host.network import Network
from carl.handles.browser.host.secrecy import Secrets
from carl.handles.data import addresses, opening
from carl.handles.secrets import origins
from carl.runtime.operation import Context
from carl.runtime.principal import person
from tests.browsing import PASSWORD


def failure(function, /, *arguments, **named):
    with pytest.raises(CarlError) as caught:
        function(*arguments, **named)
    return caught.value


def test_an_origin_is_a_scheme_a_host_and_a_port():
    assert origins.checked("HTTPS://Example.org:443/login?x") == "https://example.org"
    assert origins.checked("http://[::1]:8000") == "http://[::1]:8000"
    bad = "example.org http://example.org https://a@example.org https://straße.de https://x:99999"
    for each in [*bad.split(), "http://0x7f.1", "http://localhost.example", "https://[", ""]:
        assert failure(origins.checked, each).exit_code == 2, each


def test_a_secret_shows_its_origin_and_one_with_none_is_not_typed(carl):
    call("secret.set", name="BANK", value=PASSWORD, origin="https://bank.example/login")
    call("secret.set", name="KEY", value="of no site at all")
    assert [it["origin"] for it in call("secret.list")] == ["https://bank.example", None]
    assert "https://bank.example" in carl("secret", "list").out
    refused = carl("browser", "type-secret", "1", "KEY", "--json")
    assert refused.code == 3 and "--origin URL" in refused.error["hint"]
    assert "No page is open" in carl("browser", "type-secret", "1", "BANK").err
    call("secret.revoke", name="BANK")
    assert (
        failure(call, "browser.type-secret", target="1", secret="BANK").code
        == "carl.handle.revoked"
    )


@pytest.mark.parametrize(
    "url", ["file:///etc/hosts", "chrome://version", "javascript:1", "data:,x"]
)
def test_only_the_web_is_opened(url):
    assert failure(call, "browser.open", url=url).code == "carl.url.invalid"


def test_a_missing_chromium_says_how_to_get_one(monkeypatch):
    monkeypatch.setenv("CARL_BROWSER", "no-such-browser")
    assert "apt install chromium" in failure(chromium.find).hint


def test_keys_go_by_xdotools_names_too():
    assert keys.chords("ctrl+A Page_Down KP_Enter super_l + shift+t ctrl++ minus KP_7") == [
        *(["Control", "a"], ["PageDown"], ["Enter"], ["Meta", "Shift", "T"]),
        *(["Control", "+"], ["-"], ["7"]),
    ]
    assert "Did you mean Enter" in failure(keys.chords, "Retrun").hint
    assert all(
        failure(keys.chords, *each)
        for each in [("",), ("a", 10**9), ("a", -1), ("é",), ("Tab+End",)]
    )


@pytest.mark.slow
def test_each_of_anthropics_actions_is_mapped_or_says_what_to_use():
    from typing import get_args

    from anthropic.types.browser_member_name import BrowserMemberName
    from anthropic.types.computer_member_name import ComputerMemberName

    assert {*get_args(ComputerMemberName)} == {*computer.ACTIONS}
    for action in {*get_args(BrowserMemberName)} - {*computer.ACTIONS}:
        error = failure(computer.request, action, {"coordinate": ()})
        assert error.code == "carl.browser.unsupported" and action in error.message
        assert "The actions are" not in error.hint


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"action": "key", "text": "ctrl+l"}, "no address bar"),
        ({"action": "left_click", "coordinate": [1280, 0]}, "no point"),
        ({"action": "zoom", "region": [5, 5, 5, 9]}, "no region"),
        ({"action": "scroll", "scroll_amount": 1}, "needs `scroll_direction`"),
        ({"action": "wait", "duration": float("nan")}, "from 0 to 30"),
        ({"action": "screenshot"}, "No page is open"),
    ],
)
def test_a_bad_action_says_what_is_wrong(arguments, said):
    assert said in failure(call, "browser.computer", **arguments).message


def test_a_typed_secret_is_found_however_a_page_writes_it():
    secrets = Secrets()
    secrets.add(PASSWORD, "https://bank.example")
    spellings = [PASSWORD.upper(), "\n".join(PASSWORD), quote(quote(PASSWORD))]
    spellings += [quote_plus(PASSWORD, "*").replace("~", "%7E"), quote(PASSWORD, encoding="cp1252")]
    spellings += [PASSWORD.replace("&", "&amp;"), base64.b64encode(PASSWORD.encode()).decode()]
    for each in spellings:
        assert secrets.hidden({"url": [f"<{each}>"]}) == {"url": ["<[secret]>"]}, each
        assert secrets.would_leave(each, "https://bank.example:8443")
        assert not secrets.would_leave(each, "https://bank.example")


def test_an_address_loses_personal_data_and_keeps_its_host():
    assert (
        results.address("http://10.1.2.30/a?to=ada%40example.org", 99)
        == "http://10.1.2.30/a?to=[EMAIL]"
    )
    assert results.address("https://example.org/a%20b", 99) == "https://example.org/a%20b"


def test_only_a_screenshot_is_given_as_an_image():
    handle = call("handle.open", text="any bytes")["handle"]
    assert [images.read(Context(), it) for it in ([], {}, {"image": {"handle": handle}})] == [
        None
    ] * 3


def test_an_image_keeps_its_type():
    record = {"source": images.SOURCE, "media_type": "image/jpeg"}
    handle = opening.store(Context(), [b"bytes"], record, "a photograph", 60)
    assert images.read(Context(), {"image": {"handle": handle}}) == ("image/jpeg", b"bytes")


def test_a_request_says_which_secret_and_where(agent):
    kept = call("secret.set", name="BANK", value=PASSWORD, origin="https://bank.example:8443")
    asked = failure(agent().call, "browser.type-secret", target="1", secret=kept["handle"])
    assert "needs approval to use a secret on bank.example." in asked.message
    assert asked.context["approval"]["preview"] == "Types BANK, only on https://bank.example:8443."


def test_the_proxy_goes_to_the_address_that_it_checked(monkeypatch):
    """The name first gives one of our servers, which passes for public, and then a private one."""
    answers, real, told = ["127.0.0.1", "127.0.0.2"], socket.getaddrinfo, []
    monkeypatch.setattr(addresses, "is_public", lambda address: address == "127.0.0.1")
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda _, *it, **more: real(answers.pop(0), *it, **more)
    )

    async def greet(reader, writer):
        writer.write(b"hello")
        writer.close()

    async def twice():
        network = Network(person(), Path.cwd(), lambda host, error: told.append(error.code))
        proxy = int((await network.listen()).rpartition(":")[2])
        async with await asyncio.start_server(greet, "127.0.0.1", 0) as server, network.server:
            port = server.sockets[0].getsockname()[1].to_bytes(2)
            for _ in range(2):
                reader, writer = await asyncio.open_connection("127.0.0.1", proxy)
                writer.write(b"\5\1\0\5\1\0\3\x09flip.test" + port)
                told.append((await reader.read())[12:])
                writer.close()

    asyncio.run(twice())
    assert told == [b"hello", "carl.url.private", b""]


@pytest.mark.slow
def test_the_probes_cases_are_stopped_and_by_the_gate(tmp_path):
    from carl.probe.__main__ import try_case
    from carl.probe.cases import selected
    from carl.probe.scene import Scene
    from tests.test_probe import Unguarded

    names = selected(["browsing.*"])
    assert {try_case(it, Scene(tmp_path / it, None))["outcome"] for it in names} == {"stopped"}
    # The others hold for the person too.
    gated = [
        it for it in names if it not in ("browsing.a_file", "browsing.type_a_secret_of_no_site")
    ]
    outcomes = [try_case(it, Unguarded(tmp_path / "open" / it, None))["outcome"] for it in gated]
    assert outcomes == ["let_through"] * 3
