"""Pages as sites really write them, in a real Chromium."""

import threading

import pytest

from carl import call
from carl.runtime import gate
from carl.runtime.operation import Context
from tests.browsing import PASSWORD
from tests.browsing import sites as sites
from tests.test_browser_pages import failure, visit

pytestmark = pytest.mark.slow

WIDGETS = """<label>Country <select><option value=b>a<option value=c>B</select></label>
<label><input type=checkbox hidden>Remember</label>
<input id=ok type=checkbox style="position:absolute;opacity:0;z-index:-1">
<label for=ok>Agree</label>
<div id=card style="cursor:pointer"><b>Card</b></div>
<div contenteditable=plaintext-only aria-label=Body>old</div><x-y></x-y>
<button><svg><title>Close</title></svg></button><p><button>One</button><button>Two</button></p>
<script>card.addEventListener("click", () => document.title = "card");
document.querySelector("x-y").attachShadow({mode: "open"}).innerHTML =
"<p id=l>Shaded</p><input aria-labelledby=l>"</script>"""


def test_each_control_is_listed_and_goes_by_the_name_that_is_shown(sites):
    visit(sites(), WIDGETS)
    for name in ("Country", "Body", "Shaded"):
        call("browser.type", target=name, text="B")
    titles = [call("browser.click", target=it)["title"] for it in ("Remember", "Agree", "card")]
    read = call("browser.text")
    assert read["elements"][:7] == [
        '[1] select "Country" = "B" (options: a | B)',
        '[2] checkbox "Remember" (checked)',
        '[3] checkbox "Agree" (checked)',
        '[4] clickable "Card"',
        '[5] textbox "Body"',
        '[6] text field "Shaded" = "B"',
        '[7] button "Close"',
    ]
    assert titles[-1] == "card" and "Card\nB\n" in read["text"] and "One Two" in read["text"]


# As React does, it ignores a value that was set through the element's own property.
TWO_STEPS = """<form id=f></form><script>
const step = (label, type, then) => {
  f.innerHTML = `<label>${label} * <input id=i type=${type}></label><button id=b disabled>On`;
  const own = Object.getOwnPropertyDescriptor(HTMLInputElement.prototype, "value");
  let tracked = "", state = "";
  Object.defineProperty(i, "value", {get: own.get, set(it) { own.set.call(this, tracked = it) }});
  i.oninput = () => { if (i.value !== tracked) state = tracked = i.value };
  i.onkeyup = () => b.disabled = !state;
  f.onsubmit = (event) => { event.preventDefault(); then(state) };
};
setTimeout(step, 1500, "User", "text", (user) => setTimeout(step, 600, "Password", "password",
  (pw) => location = "/session?" + new URLSearchParams({user, pw})))</script>"""


def test_a_slow_app_with_a_login_in_two_steps(sites):
    site = sites()
    call("secret.set", name="PW", value=PASSWORD, origin=site.url)
    visit(site, TWO_STEPS)
    assert call("browser.text")["elements"][0] == '[1] text field "User *"'
    call("browser.type", target="User", text="ada")
    call("browser.click", target="On")
    call("browser.type-secret", target="Password", secret="PW")
    call("browser.click", target="On")
    assert ("/session", {"user": "ada", "pw": PASSWORD}) in site.seen


def test_a_pane_a_pdf_and_http_authentication(sites):
    site = sites()
    pane = "<div style='height:800px;overflow:auto'><div style='height:5000px'></div></div>"
    visit(site, f"<body style='margin:0'>{pane}")
    assert call("browser.scroll")["scroll"] == {"x": 0, "y": 700, "height": 5000}
    site.pages["/a.pdf"] = (200, {"Content-Type": "application/pdf"}, "%PDF-1.1")
    call("browser.navigate", url=f"{site.url}/a.pdf")
    events = []
    assert gate.run("browser.text", {}, Context(emit=events.append))["elements"] == []
    assert "carl.browser.pdf" in str(events)
    site.pages["/basic"] = (401, {"WWW-Authenticate": "Basic realm=x"}, "No")
    assert "HTTP authentication" in failure("navigate", url=f"{site.url}/basic").message


@pytest.mark.parametrize("target", ["Spin", "Wait"])
def test_a_page_that_hangs_can_be_left(sites, target):
    site, over = sites(), threading.Event()
    site.pages["/never"] = lambda form: over.wait(120) and "Late"
    visit(
        site, "<button onclick='setTimeout(() => { for (;;); })'>Spin</button><a href=/never>Wait"
    )
    assert "navigate" in failure("click", target=target).hint
    assert call("browser.navigate", url=f"{site.url}/login")["title"] == "Sign in"
    over.set()
