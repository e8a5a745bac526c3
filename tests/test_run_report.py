"""`carl run report`. The slow tests open the page in Chromium."""

import html
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest

from carl_core.errors import Refused
from tests.stored_runs import grpo, results, sft, store

HOSTILE = (
    "</title></style></bdi>\"'><script>window.ran=1</script><img src=x.png onerror='window.ran=1'>"
    "<link rel=stylesheet href=x.css><iframe src=x.html></iframe><!-- &lt; \u202eRTL\x1b[2J"
)
WRONG, RIGHT = [0] * 20, [1] * 20


def page_of(carl, run, *flags):
    done = carl("run", "report", run.id, *flags, "--json")
    assert done.code == 0, done.out
    return Path(done.json["output"]).read_text(encoding="utf-8")


def words(page):
    return html.unescape(re.sub(r"<style>.*</style>|<[^>]*>", "", page, flags=re.DOTALL))


def listed(page):
    """The numbers of the rows under each heading."""
    parts = (words(part) for part in page.split("<h3>"))
    found = {re.match(r"\D*", part)[0]: re.findall(r"question (\d+)", part) for part in parts}
    return {title.strip(): list(map(int, rows)) for title, rows in found.items() if rows}


def hostile_run():
    said = {"prompt": HOSTILE, "answer": HOSTILE, "completion": HOSTILE, "error": HOSTILE}
    turn = {"role": HOSTILE, "content": HOSTILE, "tool_calls": [{"name": HOSTILE}]}
    pieces = ["<", "script>window.ran=1</", "script>", HOSTILE, "\ud800", "W" * 500]
    after = results(RIGHT, "new", **said, pieces=pieces, phis=[0.1, 0.65, 0.8, 0.99, 1, 1])
    for each in after:
        each.transcript, each.details = [turn], {HOSTILE: [HOSTILE]}
    return store(
        results(WRONG, "old", **said, pieces=None),
        after,
        history=[*sft(3, 2), *grpo([0.5, 0.6]), {"stage": HOSTILE, "loss": 1}],
        scorer=HOSTILE,
        config={"preprocessing": {"system_prompt": HOSTILE}, HOSTILE: 1},
        name=HOSTILE,
        model=HOSTILE,
        warnings=[{"code": "x", "message": HOSTILE}],
    )


def test_the_verdict_comes_first_then_curves_then_rows(carl):
    before, after = [1, 1, 0] + [0] * 27, [0, 1, 0] + [1] * 27
    warning = {"code": "carl.x", "message": "Mind the gap."}
    history = sft(3, None, 1) + grpo([0.9 - 0.5**at / 4 for at in range(9)])
    store(before, after, history=history, retain=(RIGHT, [0] * 9 + [1] * 11), warnings=[warning])
    found = carl("run", "report", "--rows", "30", "--json").json
    assert found["rows"] == {"total": 30, "fixed": 27, "broken": 1, "shown": 30}
    page = Path(found["output"]).read_text()
    expected = [
        *("A gain, but not a pass", "from 6.7% to 93.3%", "The gain is +86.7 points (95% interval"),
        *("The gate failed", "On the retain rows the model is worse", "Mind the gap."),
        *("SFT loss", "1 step with no finite value", "Reward", "Holds: q_hat is 0.500"),
        *("27 fixed", "1 broken", "2 unchanged", "under 0.6", "question 0?"),
    ]
    places = [words(page).index(each) for each in expected]
    assert places == sorted(places)
    assert listed(page) == {
        "Broken": [0],
        "Broken among the retain rows": [*range(9)],
        "Fixed": [*range(3, 30)],
        "Still wrong": [2],
        "Least sure": [1],
    }
    assert '<span class="p0" title="0.50">new</span><span class="p3" title="0.95"> reply0' in page


def test_a_loss_that_fell_is_an_improvement_and_the_largest_come_first(carl):
    run = store([2.0] * 12, [2.5, 1.9, 1.0, 1.5, *[1.95] * 8], scorer="loss")
    page = page_of(carl, run, "--rows", "2")
    assert listed(page)["Worsened"] == [0]
    assert listed(page)["Improved the largest"] == [2, 3]
    assert "the largest 2 of 11 rows" in page and "Lower is better" in page


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"before": WRONG, "after": RIGHT}, "<h2>Better</h2>"),
        ({"before": RIGHT, "after": WRONG}, "<h2>Worse</h2>"),
        ({"before": [0.3], "after": [0.7]}, "Not shown to be better"),
        ({"before": WRONG, "after": [None] * 20}, "No held-out row has a score"),
        ({"before": WRONG, "status": "running"}, "Only the starting model has been scored"),
        ({"status": "failed", "failure": {"message": "The loss is NaN."}}, "The loss is NaN."),
        ({"history": sft(1.0)}, "was not scored on held-out rows"),
        ({"before": WRONG, "after": RIGHT, "older": True}, '"whole p1">new reply'),
    ],
)
def test_every_kind_of_run_has_a_page(carl, given, said):
    assert said in page_of(carl, store(**given))


def test_text_makes_no_element_and_no_attribute(carl):
    seen = set()

    class Elements(HTMLParser):
        def handle_starttag(self, tag, attributes):
            seen.update([tag, *(name for name, _ in attributes)])

    Elements().feed(page := page_of(carl, hostile_run()))
    assert not seen & {"script", "img", "link", "iframe", "src", "onerror"}
    assert "\u202e" not in page and "\x1b" not in page
    assert "<script>window.ran=1</script>" in words(page) and r"\u202eRTL" in words(page)


def test_a_secret_is_masked_even_across_tokens(carl, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", secret := "swordfish-in-a-report")
    said = {"pieces": ["It is", " sword", "fish-in-", "a-report.", " Bye"], "phis": [1] * 5}
    details = {"why": secret, "api_key": "swordless"}
    after = results(RIGHT, "new", prompt="x" * 990 + secret, details=details, **said)
    config = {"preprocessing": {"system_prompt": secret}, "judge": {"api_key": "swordless"}}
    page = page_of(carl, store(WRONG, after, config=config, name=secret))
    assert "It is [secret]. Bye" in words(page)
    assert "sword" not in page and "fish" not in page


def test_with_no_rows_it_quotes_none(carl):
    page = page_of(carl, store(WRONG, RIGHT), "--rows", "0")
    assert "question" not in page and "reply0" not in page and "20 fixed" in words(page)
    assert carl("run", "report", "--rows", "-1").code == 2


def test_it_replaces_only_its_own_untouched_page(carl, scratch):
    other, run = store(), store(WRONG, RIGHT)
    assert "To share it without them" in carl("run", "report", "--output", "out/").out
    page = scratch / "out" / f"report-{run.id}.html"
    assert carl("run", "report", "--output", "out", "--json").json["replaced"]
    assert carl("run", "report", other.id, "--output", page).code == 2

    page.write_text(edited := page.read_text().replace("Better", "Much better"))
    (scratch / "link.html").symlink_to(page)
    (scratch / "rows.csv").write_text("mine")
    for flags in ([page], ["link.html"], ["rows.csv", "--overwrite"]):
        refused = carl("run", "report", "--output", *flags, "--json")
        assert (refused.code, refused.error["code"]) == (2, "carl.report.exists")
    assert (page.read_text(), (scratch / "rows.csv").read_text()) == (edited, "mine")
    assert "Much" not in page_of(carl, run, "--output", page, "--overwrite")


def test_an_agent_writes_only_in_its_project(agent, scratch):
    run, bot = store(WRONG, RIGHT), agent()
    assert Path(bot.call("run.report")["output"]).parent == scratch
    (scratch / "out").symlink_to(scratch.parent)
    for output in ("../x.html", "out", str(run.path)):
        with pytest.raises(Refused):
            bot.call("run.report", output=output)
    assert not [*scratch.parent.glob("*.html"), *run.path.glob("*.html")]


@pytest.mark.slow
def test_a_huge_run_makes_a_small_page_that_says_what_it_left_out(carl):
    count = 100_000
    after = results([at % 4 > 0 for at in range(count)], "new")
    # The least sure, so that it is shown.
    after[1].pieces, after[1].phis, after[1].phi = ["word "] * 50_000, [0.5] * 50_000, 0.01
    losses = [50 if at == 77_777 else 1 for at in range(count)]
    page = page_of(carl, store([at % 2 for at in range(count)], after, history=sft(*losses)))
    assert len(page) < 100_000
    for said in ("a sample of 12 of 25,000 rows", "shows 30 of 100,000", "49,700 more tokens"):
        assert said in words(page)
    top, level = (min(map(float, re.findall(r",([\d.]+)", it))) for it in points(page))
    assert top < 50 < level, "the one spike is in the band, far above the mean"


def points(page):
    return re.findall(r'points="([^"]*)"', page)


@pytest.fixture
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with playwright.sync_playwright() as driver:
        launched = driver.chromium.launch(executable_path=chromium, args=[*quiet, "--no-first-run"])
        yield launched
        launched.close()


def opened(browser, file, **settings):
    """The tab, and all that it asks for or complains of."""
    tab, seen = browser.new_page(**settings), []
    tab.on("request", lambda request: request.url == file.as_uri() or seen.append(request.url))
    tab.on("console", lambda message: seen.append(message.text))
    tab.goto(file.as_uri(), wait_until="networkidle")
    return tab, seen


@pytest.mark.slow
def test_in_a_browser_no_script_runs_and_nothing_is_fetched(carl, browser, scratch):
    page, file = page_of(carl, hostile_run()), scratch / "page.html"
    unguarded = re.sub(r'<meta http-equiv="Content-Security-Policy"[^>]*>', "", page)
    assert unguarded != page
    # The escaping holds with the policy and without it.
    for version in (page, unguarded):
        file.write_text(version)
        tab, seen = opened(browser, file)
        assert (tab.evaluate("window.ran"), seen) == (None, [])
        assert tab.locator("script, img, link, iframe").count() == 0
        for place in ("h1", ".prompt", ".reply", ".warnings", "#recipe"):
            assert "<script>window.ran=1</script>" in tab.locator(place).first.text_content()
    # And the policy holds without the escaping, which shows that this text would have run.
    for version, ran in ((page, None), (unguarded, 1)):
        file.write_text(version.replace("<main>", f"<main>{HOSTILE}-->"))
        tab, seen = opened(browser, file)
        assert tab.evaluate("window.ran") == ran and seen


@pytest.mark.slow
def test_it_reads_on_a_phone_in_the_dark_in_print_and_without_colour(carl, browser):
    file = Path(carl("run", "report", hostile_run().id, "--json").json["output"])
    tab, _ = opened(browser, file, viewport={"width": 320, "height": 640}, color_scheme="dark")

    def style(selector, name, part=None):
        script = "(it, [name, part]) => getComputedStyle(it, part)[name]"
        return tab.locator(selector).first.evaluate(script, [name, part])

    tab.evaluate("document.querySelectorAll('details').forEach(it => it.open = true)")
    assert tab.evaluate("document.documentElement.scrollWidth") == 320
    for name in ("backgroundColor", "borderBottomStyle"):
        assert len({style(f".reply [title].p{band}", name) for band in range(4)}) == 4
    assert style(".reply [title]", "content", "::after") == "none"
    tab.check("#values")
    assert style(".reply [title]", "content", "::after") == '"0.10"'
    assert style("body", "backgroundColor") != "rgb(255, 255, 255)"
    tab.emulate_media(media="print")
    assert style("body", "backgroundColor") == "rgb(255, 255, 255)"
