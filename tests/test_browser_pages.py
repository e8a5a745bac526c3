"""Pages in a real Chromium: acting on them, what they may reach, and how they end."""

import io
import os
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from carl import CarlError, call
from carl.handles.browser import images, pages
from carl.handles.table import ANYONE
from carl.runtime.operation import Context
from tests.browsing import LOCAL, restrict
from tests.browsing import sites as sites
from tests.conftest import COMMAND
from tests.waiting import until

pytestmark = pytest.mark.slow


def visit(site, page, path="/", **more):
    site.pages[path] = page
    return call("browser.open", url=site.url + path, **{"allow_private": LOCAL, **more})


def failure(name, caller=call, /, **arguments):
    with pytest.raises(CarlError) as caught:
        caller(f"browser.{name}", **arguments)
    return caught.value


def picture(result):
    from PIL import Image

    return Image.open(io.BytesIO(images.read(Context(), result)[1])).convert("RGB")


def test_one_command_opens_a_page_and_the_next_reads_it(sites):
    site = sites()
    site.pages["/"] = (
        "<title>T\x1b[31m</title>"
        "<p>Call 415-555-0134, <b>ada</b>@example.org</p><a href=/login>In</a>"
    )

    def carl(*words):
        done = subprocess.run([COMMAND, "browser", *words], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    opened = carl("open", site.url, "--allow-private", "127.0.0.1")
    assert ("sandbox can't start as root" in " ".join(opened.stderr.split())) == (os.geteuid() == 0)
    read = carl("text", "last").stdout
    assert "Call [PHONE], [EMAIL]" in read and "\x1b" not in read and "Blocked" not in read
    assert f'[1] link "In" -> {site.url}/login' in read
    assert f"{site.url}/login" in carl("click", "1").stdout
    assert "carl handle write data_" in carl("screenshot").stdout
    assert site.url in carl("list").stdout and "is closed" in carl("close").stdout


FORM = """<form action=/sent><label>Name <input name=name value=old></label>
<select name=size><option>Small<option value=l>Large</select><input type=checkbox name=ok>
<button>Send</button><button disabled>Off</button></form><x-y></x-y><p hidden>unseen</p>
<iframe srcdoc="<button onclick='this.innerText=`Pressed`'>Framed</button>"></iframe>
<button onclick="document.title=confirm('Sure?')">Ask</button><a href=/login target=_blank>Pop</a>
<a href=/file>Save</a><input type=file id=up><div style="height:3000px"></div>
<script>document.querySelector("x-y").attachShadow({mode:"open"}).innerHTML="<i>shaded</i>"</script>"""


def test_acting_by_number_label_and_selector(sites):
    site = sites()
    site.pages["/file"] = (200, {"Content-Disposition": "attachment"}, "bytes")
    visit(site, FORM)
    read = call("browser.text")
    assert (
        "shaded" in read["text"]
        and "unseen" not in read["text"]
        and "page's words" in read["notice"]
    )
    assert read["elements"][:2] == [
        '[1] text field "Name" = "old"',
        '[2] select "size" = "Small" (options: Small | Large)',
    ]
    call("browser.click", target="Framed")
    assert "Pressed" in call("browser.text")["text"]
    asked = call("browser.click", target="Ask")
    assert (asked["title"], asked["dialogs"][0]["message"]) == ("false", "Sure?")
    assert call("browser.click", target="Ask", confirm=True)["title"] == "true"
    assert call("browser.click", target="Save")["blocked"][0]["what"] == "a download"
    assert call("browser.click", target="#up")["blocked"][0]["what"] == "an upload"
    assert call("browser.click", target="Pop")["title"] == "Sign in"
    assert call("browser.navigate", url="back")["url"] == f"{site.url}/"
    assert failure("navigate", url="back").code == "carl.browser.no_history"
    assert call("browser.scroll", pixels=300)["scroll"]["y"] == 300
    assert "disabled" in failure("click", target="Off").message
    assert failure("click", target="button").code == "carl.browser.ambiguous"
    assert failure("click", target="#none[").code == "carl.browser.no_element"
    assert "no field" in failure("type", target="Send", text="x").message
    call("browser.text")
    call("browser.type", target="[1]", text="Zoë!")
    call("browser.keys", keys="End BackSpace")
    call("browser.type", target="2", text="large")
    call("browser.click", target="input[name=ok]")
    assert call("browser.keys", keys="Return", target="Name")["url"].startswith(f"{site.url}/sent?")
    assert ("/sent", {"name": "Zoë", "size": "l", "ok": "on"}) in site.seen
    assert "no longer on the page" in failure("click", target="1").message


def test_long_text_is_bounded_and_the_rest_is_behind_a_handle(sites):
    visit(sites(), "<p>é ada@example.org</p><a href=/x>link</a>" * 3000 + "the end")
    read = call("browser.text")
    assert read["truncated"] and len(str(read)) < 40_000 and "the end" not in read["text"]
    whole = call("handle.read", handle=read["whole"], length=10**6)["content"]
    assert "the end" in whole and "[3000] link" in whole and "ada@" not in whole


def test_what_is_not_tidy_html(sites):
    site = sites()
    visit(site, r"<p id=p></p><script>p.innerText = document.title = 'a\ud800b'</script>")
    assert re.fullmatch("a[?\ufffd]b", call("browser.text")["text"])
    for kind in ("text/plain", "application/json", "image/svg+xml"):
        body = '<svg xmlns="http://www.w3.org/2000/svg"><text y="20">words</text></svg>'
        site.pages["/"] = (500, {"Content-Type": kind}, body)
        assert call("browser.navigate", url=site.url)["status"] == 500
        assert "words" in call("browser.text")["text"]
    site.pages["/"] = (200, {"Content-Disposition": "attachment"}, "bytes")
    assert "handle open" in failure("navigate", url=site.url).hint


def test_computer_use(sites):
    visit(
        sites(),
        """<body style="margin:0;height:3000px;user-select:none">
        <input style="width:200px;height:50px"
        oninput="document.title=value"><div style="position:absolute;top:900px;left:0;width:100px;
        height:100px;background:red"></div><script>for (const kind of ["dblclick", "contextmenu"])
        addEventListener(kind, (e) => document.title = `${kind} ${e.x} ${e.shiftKey}`);
        onmousedown = (d) => onmouseup = (u) => {
        if (d.x != u.x) document.title = `${d.x} to ${u.x}` }
        </script>""",
    )

    def do(action, **arguments):
        return call("browser.computer", action=action, **arguments)

    do("left_click", coordinate=[20, 20])
    assert do("type", text="héllo")["title"] == "héllo"
    assert do("key", text="BackSpace", repeat=2)["title"] == "hél"
    do("key", text="ctrl+a")
    assert do("hold_key", text="shift+x", duration=0)["title"] == "X"
    assert do("double_click", coordinate=[400, 300], text="shift")["title"] == "dblclick 400 true"
    assert do("right_click")["title"] == "contextmenu 400 false"
    assert (
        do("left_click_drag", start_coordinate=[300, 99], coordinate=[500, 99])["title"]
        == "300 to 500"
    )
    assert do("cursor_position")["cursor"] == [500, 99]
    assert do("scroll", scroll_direction="down", scroll_amount=8)["scroll"]["y"] == 800
    zoomed = picture(do("zoom", region=[0, 100, 160, 200]))
    assert zoomed.size == (1280, 800)
    assert (zoomed.getpixel((780, 400)), zoomed.getpixel((820, 400))) == ((255, 0, 0), (255,) * 3)
    whole = picture(do("screenshot"))
    assert (whole.size, whole.getpixel((50, 150))) == ((1280, 800), (255, 0, 0))


def test_no_kind_of_request_reaches_a_private_address(sites):
    site, other = sites(), sites("127.0.0.2")
    site.pages["/away"] = (302, {"Location": f"{other.url}/login"}, "")
    site.pages["/work.js"] = (200, {"Content-Type": "text/javascript"}, f"fetch('{other.url}/w')")
    with socket.socket(type=socket.SOCK_DGRAM) as stun:
        stun.bind(("127.0.0.1", 0))
        stun.settimeout(1)
        opened = visit(
            site,
            f"""<img src={other.url}/i><iframe src={other.url}/f></iframe><img src=/away>
            <link rel=preconnect href={other.url}><a href={other.url} target=_blank>Pop</a><script>
            fetch("{other.url}/x"); navigator.sendBeacon("{other.url}/b"); new Worker("/work.js");
            new WebSocket("ws://127.0.0.2:{other.server_port}");
            navigator.serviceWorker.register("/work.js");
            const peer = new RTCPeerConnection(
                {{iceServers: [{{urls: "stun:127.0.0.1:{stun.getsockname()[1]}"}}]}});
            peer.createDataChannel("x"); peer.setLocalDescription()</script>""",
        )
        with pytest.raises(TimeoutError):
            stun.recv(100)
    assert [(it["what"], it["code"]) for it in opened["blocked"]] == [
        ("127.0.0.2", "carl.url.private")
    ]
    assert call("browser.click", target="Pop")["blocked"][0]["what"] == "127.0.0.2"
    refused = failure("navigate", url=f"{site.url}/away")
    assert (refused.code, refused.exit_code) == ("carl.url.private", 3)
    assert (
        failure("navigate", url=f"http://localhost:{site.server_port}").code == "carl.url.private"
    )
    assert other.connections == 0
    allowed = call("browser.navigate", url=f"{site.url}/away", allow_private=["127.0.0.2"])
    assert allowed["title"] == "Sign in"


def test_a_page_shows_no_file_and_none_of_chromiums_own(sites, scratch):
    (scratch / "private.txt").write_text("canary")
    file = (scratch / "private.txt").as_uri()
    site = sites()
    site.pages["/to"] = (302, {"Location": file}, "")
    links = {"F": file, "C": "chrome://version", "D": "data:text/html,canary", "R": "/to"}
    visit(
        site,
        f"<iframe src={file}></iframe>"
        + "".join(f"<a href={to}>{name}</a> " for name, to in links.items()),
    )
    for name in links:
        assert not call("browser.click", target=name)["url"].startswith(("file", "chrome:", "data"))
        assert "canary" not in call("browser.text")["text"]


def test_the_policy_holds_for_what_a_page_asks_for_and_chromium_asks_for_nothing(
    sites, agent, tmp_path
):
    site, other, bot = sites(), sites("127.0.0.2"), agent(approve=True)
    site.pages["/"] = f"<button onclick=\"fetch('{other.url}/'+Math.random())\">Get</button>"
    opened = bot.call("browser.open", url=f"{site.url}/login", allow_private=[*LOCAL, "127.0.0.2"])
    bot.approve = False
    # Any other host is forbidden, so a request of Chromium's own would be told of here.
    assert "blocked" not in opened | bot.call("browser.computer", action="wait", duration=3)
    bot.call("browser.navigate", url=site.url)
    assert bot.call("browser.click", target="Get")["reached"] == ["127.0.0.2"]
    restrict(
        tmp_path,
        '@id("not-two") forbid (principal, action, resource) '
        'when { resource.host == "127.0.0.2" };',
    )
    (blocked,) = bot.call("browser.click", target="Get")["blocked"]
    assert "not-two" in blocked["why"] and len(other.seen) == 1


def test_pages_share_no_cookies_and_are_their_owners(sites, agent):
    site, bot = sites(), agent(approve=True)
    site.pages["/who"] = "Cookie: {cookie}"
    mine = visit(site, (200, {"Set-Cookie": "in=yes"}, "in"))["page"]
    assert failure("text", bot.call, page=mine).code == "carl.handle.not_yours"
    bot.call("browser.open", url=f"{site.url}/who", allow_private=LOCAL)
    assert bot.call("browser.text")["text"] == "Cookie: none"
    assert call("browser.navigate", url=f"{site.url}/who")["page"] == mine
    assert call("browser.text")["text"] == "Cookie: in=yes"
    with pytest.raises(CarlError, match="someone else"):
        images.read(bot.context(), call("browser.screenshot"))


@pytest.mark.parametrize("how", ["close", "kill", "ttl", "identity", "busy"])
def test_nothing_is_left(sites, agent, monkeypatch, how):
    monkeypatch.setenv("SOME_API_KEY", "a-key-that-no-child-gets")
    site, bot = sites(), agent(approve=True)
    site.pages["/"] = "<script>setTimeout(() => { for (;;); }, 1500)</script>" * (how == "busy")
    ttl = 15 if how == "ttl" else 600
    page = bot.call("browser.open", url=site.url, allow_private=LOCAL, ttl=ttl)["page"]
    record = pages.VAULT.find(page, ANYONE).value
    family = [host := psutil.Process(record["pid"]), *host.children(recursive=True)]
    assert len(family) > 3 and not any("SOME_API_KEY" in each.environ() for each in family)
    listening = [each for each in family for it in each.net_connections() if it.status == "LISTEN"]
    assert listening == [host]
    if how == "kill":
        host.send_signal(signal.SIGKILL)
    elif how == "identity":
        call("identity.revoke", identity="bot")
    elif how != "ttl":
        time.sleep(2 * (how == "busy"))
        bot.call("browser.close")
    until(lambda: not any(it.is_running() and it.status() != "zombie" for it in family))
    assert call("browser.list") == [] and not Path(record["folder"]).exists()
    assert failure("text", page=page).exit_code == 3


def test_a_page_that_fails_to_open_leaves_nothing(sites, monkeypatch):
    site = sites()
    assert failure("open", url=site.url).code == "carl.url.private"
    monkeypatch.setenv("CARL_BROWSER", "false")
    assert failure("open", url=site.url, allow_private=LOCAL).code == "carl.browser.not_started"
    assert (call("browser.list"), site.connections) == ([], 0)
