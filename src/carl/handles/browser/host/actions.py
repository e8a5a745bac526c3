"""One request, done on the page. The reply says where the page then is."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from playwright.async_api import Error

from carl.handles.browser.host import hanging, keyboard, reading, targets
from carl.handles.browser.host.keyboard import holding
from carl.handles.browser.host.tab import Tab
from carl.handles.browser.host.targets import Target
from carl_core.errors import CarlError, InputError

Reply = dict[str, Any]
_SCHEMES = ("http:", "https:", "about:blank", "blob:", "chrome-error:")
_READ_AGAIN = "Read the page again, and try once more."
_SCROLLED = """() => {
  const last = self[Symbol.for("carl.pane")];
  const it = last?.scrollHeight ? last : document.scrollingElement ?? document.documentElement;
  return {x: it.scrollLeft, y: it.scrollTop, height: it.scrollHeight};
}"""
# Playwright's own message quotes the page and what was typed, cut where it can't be masked.
_CAUSES = {
    "intercepts pointer events": ("Something lies over that element.", "Close that first."),
    "not enabled": ("That element is disabled.", "Do what the page wants first."),
    "not editable": ("That field is read-only.", "Choose another."),
    "not visible": ("That element can't be seen.", _READ_AGAIN),
    "is not an <input>": ("That is no field.", "Click it, or give a field's number."),
    "cannot be filled": ("That kind of field takes no text.", "Click it."),
    "Malformed value": ("That field wants another form of value.", "A date is 2031-04-05."),
    "Cannot type text": ("That field takes only a number.", "Give one."),
    "crashed": ("The page crashed.", "Close it, and open it again."),
    "Timeout": ("The page didn't respond in time.", _READ_AGAIN),
}


async def perform(tab: Tab, request: dict[str, Any]) -> Reply:
    do, tab.network.operation = request.pop("do"), request.pop("operation")
    tab.confirm = request.pop("confirm", False)
    tab.network.review()
    try:
        await (hanging.stop if do in ("go", "travel") else hanging.check)(tab.page)
        await _stay_on_the_web(tab)
        reply = await _ACTIONS[do](tab, **request) or {}
        if do not in ("text", "drawn", "screenshot"):
            await tab.settle()
            await hanging.check(tab.page)
        if do == "scroll":
            where = await tab.page.evaluate(_SCROLLED)
            reply["scroll"] = {key: round(each) for key, each in where.items()}
        return {**reply, "title": await tab.page.title(), "url": tab.page.url}
    except Error as error:
        cause = next((told for sign, told in _CAUSES.items() if sign in error.message), None)
        told = cause or ("The page changed meanwhile, or can't do that.", _READ_AGAIN)
        raise CarlError("carl.browser.failed", *told) from None
    finally:
        tab.confirm = False


async def _stay_on_the_web(tab: Tab) -> None:
    """Chromium keeps a page from going to file:, chrome: or data:. This doesn't rely on it."""
    if tab.page.url and not tab.page.url.startswith(_SCHEMES):
        await tab.page.goto("about:blank")


async def go(tab: Tab, url: str, private: list[str], admitted: str) -> Reply:
    tab.network.private = {*private}
    tab.network.admitted.add(admitted)
    if ":~:" in url:
        tab.secrets.forbid("an address can't search its text", "Leave out the part from :~: on.")
    return await _loaded(tab, tab.page.goto(url, wait_until="domcontentloaded"))


async def travel(tab: Tab, way: str) -> Reply:
    page, before = tab.page, tab.page.url
    step = {"back": page.go_back, "forward": page.go_forward, "reload": page.reload}[way]
    if (reply := await _loaded(tab, step(wait_until="domcontentloaded"))) or way == "reload":
        return reply
    if way == "back" and len(tab.windows) > 1 and page.url == before:
        await page.close()
    elif page.url in (before, "about:blank"):
        if page.url != before:
            await page.go_forward(wait_until="domcontentloaded")
        raise InputError(
            "carl.browser.no_history", f"There is no page to go {way} to.", "Give a URL."
        )
    return reply


async def _loaded(tab: Tab, loading: Awaitable[Any]) -> Reply:
    try:
        response = await loading
    except Error as error:
        # Chromium's page about the failure would otherwise cut short the next navigation.
        await tab.settle()
        if fault := tab.faults.pop(tab.heading_for, None) or tab.faults.pop("a download", None):
            raise fault from None
        if "ERR_INVALID_AUTH_CREDENTIALS" in error.message:
            raise CarlError(
                "carl.url.failed",
                "The site asks for HTTP authentication, which a page can't give.",
                "Use the site's login form, if it has one.",
            ) from None
        code = re.search(r"net::ERR_[A-Z_0-9]+", error.message)
        raise CarlError(
            "carl.url.failed",
            f"The page didn't load: {code[0] if code else 'it took too long, or was cut short'}.",
            "Check the URL and the network.",
        ) from None
    return {"status": response.status} if response else {}


async def click(
    tab: Tab, target: Target | None, button: str = "left", count: int = 1, held: Sequence[str] = ()
) -> None:
    if button != "left":
        tab.secrets.forbid("only the left button works, since the others paste", "Use that.")
    if isinstance(target, int | str):
        _, element = await targets.find(tab, target)
        await element.click(no_wait_after=True)
        return
    await move(tab, target)
    async with holding(tab, held):
        await tab.page.mouse.click(*tab.cursor, button=button, click_count=count)


async def move(tab: Tab, to: list[int] | None) -> Reply:
    if to:
        await tab.page.mouse.move(*to)
        tab.cursor = to
    return {"cursor": tab.cursor}


async def button(tab: Tab, down: bool, at: list[int] | None) -> None:
    if down:
        tab.secrets.forbid("nothing is dragged, which could move part of it", "Click instead.")
    await move(tab, at)
    tab.is_dragging = down
    await (tab.page.mouse.down() if down else tab.page.mouse.up())


async def drag(tab: Tab, start: list[int] | None, to: list[int], held: Sequence[str]) -> None:
    async with holding(tab, held):
        await button(tab, True, start)
        await tab.page.mouse.move(*to, steps=10)
        await button(tab, False, to)


async def scroll(tab: Tab, target: Target | None, by: list[int], held: Sequence[str] = ()) -> None:
    if isinstance(target, int | str):
        await (await targets.find(tab, target))[1].hover(force=True)
    else:
        await move(tab, target or tab.cursor)
    async with holding(tab, held):
        await tab.page.mouse.wheel(*by)


async def wait(tab: Tab, seconds: float) -> None:
    await asyncio.sleep(seconds)


async def secret(tab: Tab, **given: Any) -> None:
    # A button that was left down would drag it.
    if tab.is_dragging:
        await button(tab, False, None)
    await keyboard.secret(tab, **given)


_ACTIONS: dict[str, Callable[..., Awaitable[Reply | None]]] = {
    **{each.__name__: each for each in (go, travel, click, move, button, drag, scroll, wait)},
    "type": keyboard.type_text,
    "secret": secret,
    "keys": keyboard.keys,
    "text": reading.text,
    "drawn": reading.drawn,
    "screenshot": reading.screenshot,
}
