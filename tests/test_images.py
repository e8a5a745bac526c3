"""The model sees what a tool shows, in both protocols, and Claude's toolset reaches the browser."""

import io
import json
import sys
import threading
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path

import pytest

from carl.agent import catalogue, conditions, sessions
from carl.agent.catalogue import Catalogue
from carl.agent.servers import pool
from carl.llm import counting, images
from carl.llm.types import Image, Message, Request
from carl.runtime import gate, index
from carl.runtime.operation import Answer
from carl_core.errors import Refused
from tests import other_server, provider_server
from tests.chatting import Chat, is_summary, results
from tests.other_server import png
from tests.provider_server import TOOLSET, call, calls, fail, say

slow = pytest.mark.slow
BOTH = pytest.mark.parametrize("protocol", ["anthropic", "openai"])
needs_browser = pytest.mark.skipif(not find_spec("playwright"), reason="needs the browser extra")


@pytest.fixture
def painter():
    gate.call("trust.acknowledge")
    gate.call("mcp.add", name="it", command=[sys.executable, other_server.__file__], allow=["*"])
    yield
    pool.close()


def picture(shade, **more):
    return "call_tool", {"name": "mcp__it__picture", "arguments": {"shade": shade, **more}}


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        *((kind, {}) for kind in ("png", "gif", "jpeg", "webp")),
        ("jpeg", {"progressive": True}),
        ("webp", {"lossless": True}),
        ("webp", {"exif": b"Exif\0\0II*\0"}),
    ],
)
def test_an_image_is_measured_by_its_bytes(kind, how):
    pillow = pytest.importorskip("PIL.Image")
    pillow.new("RGB", (301, 17)).save(file := io.BytesIO(), kind, **how)
    assert images.measured(file.getvalue()) == (f"image/{kind}", 301, 17)
    with pytest.raises(ValueError, match=r"cut off|not a PNG"):
        images.measured(file.getvalue()[:9])


def test_one_that_a_provider_would_refuse_is_not_taken():
    for data in (png(8001, 1), png(1, 1) + bytes(images.LARGEST), b"<svg/>"):
        with pytest.raises(ValueError, match=r"^it "):
            images.measured(data)


def test_the_caps_bound_covers_an_image():
    shown = Message("tool", "x", call_id="a", images=(Image("ab", "image/png", 1280, 800),))
    assert counting.most_input(Request("", [shown])) > 1280 * 800 / 32**2 * 2.46


def test_the_browser_is_listed_only_where_it_is_installed(monkeypatch):
    def listed():
        return Catalogue([*index.OPERATIONS], "free").more

    monkeypatch.setattr(catalogue, "find_spec", lambda name: None)
    without = listed()
    assert not [name for name in without if name.startswith(("browser", "mcp_call"))]
    monkeypatch.setattr(catalogue, "find_spec", lambda name: object())
    assert "browser_open" in listed()
    with conditions.imposed(conditions.Conditions()):
        assert listed() == without


@slow
@BOTH
def test_the_model_sees_it_and_the_log_stays_text(provider, painter, protocol, tmp_path):
    provider.use(protocol)
    provider.script(calls(picture(1), picture(2), picture(3, broken=True)), say("Grey."), say("Ok"))
    (chat := Chat())()
    chat()
    shown = [png(1000, 750, 1), png(1000, 750, 2)]
    assert [*map(provider_server.images, provider.requests)] == [[], shown, shown]
    assert "not a PNG" in results(provider.requests[-1])[2]
    folder = sessions.folder_of(chat.session)
    log = (folder / "log.jsonl").read_text()
    assert "iVBOR" not in log + json.dumps(gate.call("trace.list"))
    entries = map(json.loads, log.splitlines())
    assert not any("images" in each.get("message", ()) for each in entries)
    messages = gate.call("session.show", session=chat.session)["messages"]
    files = [Path(file) for each in messages for file in each.get("images", ())]
    assert [each.read_bytes() for each in files] == shown

    files[0].write_bytes(b"damaged")
    provider.script(say("One."))
    chat()
    assert provider_server.images(provider.requests[-1]) == shown[1:]
    assert "its file is gone" in results(provider.requests[-1])[0]
    gate.call("session.delete", session=chat.session)
    assert not files[1].exists()


@slow
def test_an_export_says_where_one_was_and_teaches_nothing_after_it(provider, painter, carl):
    provider.script(call(*picture(1)), say("It is grey."))
    Chat()()
    whole = carl("trace", "export", "--format", "trajectories").out
    assert images.NOT_KEPT in whole and "It is grey." in whole and "iVBOR" not in whole
    done = carl("trace", "export", "--format", "sft")
    assert "mcp__it__picture" in done.out and "It is grey." not in done.out
    assert "follow an image" in done.err


@slow
@pytest.mark.parametrize(
    "refusal",
    [
        fail(400, "Invalid content type. image_url is only supported by certain models."),
        fail(500, "image input is not supported - hint: you may need to provide the mmproj"),
        fail(404, "No endpoints found that support image input"),
    ],
)
def test_a_model_that_cannot_see_is_told_so(provider, painter, refusal):
    provider.use("openai")
    provider.blind = refusal
    provider.script(call(*picture(1)), call(*picture(2)), say("I can't see it."))
    assert (chat := Chat())()["stop"] == "done" and chat.warnings == ["carl.llm.no_images"]
    assert all("can't be shown to you" in each for each in results(provider.requests[-1]))
    assert sum(bool(provider_server.images(each)) for each in provider.requests) == 1


@slow
@BOTH
def test_only_the_latest_are_resent_and_the_cache_mostly_holds(provider, painter, protocol):
    provider.use(protocol)
    provider.script(*(call(*picture(it), thinking="Hm.") for it in range(12)), say("Done."))
    Chat()()
    sent = [*map(provider_server.images, provider.requests)]
    assert [*map(len, sent)] == [0, 1, 2, 3, 4, 5, 6, 3, 4, 5, 6, 3, 4]
    assert sent[-1] == [png(1000, 750, shade) for shade in range(8, 12)]
    read = [each["cache_read_input_tokens"] for each in provider.usages]
    assert [at for at in range(1, 13) if read[at] < read[at - 1]] == [7, 11]


@slow
def test_images_fill_the_window_and_compaction_makes_room(provider, painter):
    provider.use(window=9000)
    turns = iter([*(call(*picture(it)) for it in range(9)), say("Done.")])
    provider.otherwise = lambda body: say("Pictures.") if is_summary(body) else next(turns)
    assert (chat := Chat())()["stop"] == "done" and chat.of_kind("compaction")
    assert len(provider.usages) == len(provider.requests), "none was too long"
    assert not any(provider_server.images(it) for it in provider.requests if is_summary(it))


@slow
def test_the_cap_counts_an_image_before_it_is_sent(provider, painter):
    provider.script(say("Hi."))
    (chat := Chat())()
    cap = round(sessions.load(chat.session).spent + Decimal("0.03"), 4)
    provider.otherwise = calls(*(picture(it) for it in range(6)))
    with pytest.raises(Refused, match="could cost"):
        chat(max_budget_usd=str(cap))
    assert len(provider.requests) == 2 and sessions.load(chat.session).spent < cap


@pytest.fixture
def computer(provider, monkeypatch):
    gate.call("trust.acknowledge")
    monkeypatch.setenv("CARL_COMPUTER_USE", "on")
    monkeypatch.setenv("CARL_CHAT_MODEL", "claude-sonnet-5-5")


@slow
@needs_browser
def test_the_toolset_is_only_for_claude_and_only_if_turned_on(provider, computer, monkeypatch):
    def declared():
        Chat()()
        return [it.get("type") or it["name"] for it in provider.requests[-1]["tools"]]

    provider.otherwise = say("Hi.")
    assert TOOLSET in declared()
    provider.script(fail(400, f"This model does not support tool types: {TOOLSET}"))
    assert "computer" in declared()
    monkeypatch.setenv("CARL_CHAT_MODEL", "qwen")
    assert "computer" in declared()
    monkeypatch.setenv("CARL_CHAT_MODEL", "claude-sonnet-5-5")
    monkeypatch.setenv("CARL_COMPUTER_USE", "off")
    assert not {TOOLSET, "computer"} & {*declared()}


class _Page(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()
        self.wfile.write(b'<input style="width:99vw;height:50vh" oninput="out.append(event.data)">')
        self.wfile.write(b'<p id="out">Typed:</p>')

    def log_message(self, *arguments):
        pass


@slow
@needs_browser
def test_claudes_toolset_works_a_real_page(provider, computer):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Page) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{site.server_port}/"
        provider.script(
            call("browser_open", {"url": url, "allow_private": ["127.0.0.1"]}),
            calls(
                ("computer.left_click", {"coordinate": [100, 100]}),
                ("computer.type", {"text": "hello"}),
                ("computer.screenshot", {}),
                thinking="Hm.",
            ),
            calls(("computer.key", {"text": "ctrl+l"}), ("computer.type", {"text": "astray"})),
            call("browser_text"),
            call("browser_close"),
            say("Done."),
        )
        assert (chat := Chat(Answer(True, tokens=())))()["stop"] == "done"
        site.shutdown()
    *_, unsupported, halted, text, _ = results(body := provider.requests[-1])
    assert "carl.browser.unsupported" in unsupported and halted.startswith("Not executed")
    assert "Typed:hello" in text and "astray" not in text
    assert images.measured(provider_server.images(body)[-1]) == ("image/png", 1280, 800)
    assert json.dumps(body).count('"toolset_name": "computer"') == 10
    assert len(gate.call("trace.list", action="browser.computer")) == 4

    # The history is still one that another provider takes.
    provider.use("openai")
    provider.script(say("Still here."))
    assert chat(provider="openai")["answer"] == "Still here."
