"""A page as text, and as a picture in which every secret is covered."""

import asyncio
import re
import time
from base64 import b64encode
from bisect import bisect_left, bisect_right
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

from playwright.async_api import Error

from carl.handles.browser.computer import HEIGHT, WIDTH
from carl.handles.browser.host.secrecy import Secrets, guarded
from carl.handles.browser.host.tab import LONGEST_SETTLING, Ref, Tab
from carl_core.errors import CarlError

READ = Path(__file__).with_name("read.js").read_text(encoding="utf-8")
TRIES = 3
_PDF_VIEWER = "chrome-extension:"
# Returns how many it covered that weren't yet. Each becomes a grey box with no text in it.
_COVER = """({holders, sealed}, places) => {
  const covered = (window[Symbol.for("carl.covered")] ??= new Map());
  const look = {transition: "none", animation: "none", filter: "contrast(0)", background: "gray",
    "-webkit-text-fill-color": "transparent", "-webkit-text-stroke-width": "0",
    "text-shadow": "none"};
  let count = 0;
  for (const el of new Set([...sealed, ...places.map((at) => holders[at])])) {
    if (!el || (covered.has(el) && el.style.filter === look.filter)) continue;
    if (!covered.has(el)) covered.set(el, el.style.cssText);
    for (const [name, value] of Object.entries(look))
      el.style.setProperty(name, value, "important");
    count++;
  }
  return count;
}"""
_UNCOVER = """() => {
  const covered = window[Symbol.for("carl.covered")];
  covered?.forEach((before, el) => { el.style.cssText = before; });
  covered?.clear();
}"""


def frames(tab: Tab) -> list[Any]:
    """One that has no address has no document yet, and would be waited for."""
    return [each for each in tab.page.frames if each.url and not each.is_detached()]


async def text(tab: Tab) -> dict[str, Any]:
    deadline = time.monotonic() + LONGEST_SETTLING
    while True:
        found, refs = await read(tab)
        stale, tab.refs = tab.refs, refs
        await release(stale)
        # An app is often blank until its script has drawn it.
        if found["text"] or refs or time.monotonic() > deadline:
            break
        await asyncio.sleep(0.2)
    if any(each.url.startswith(_PDF_VIEWER) for each in frames(tab)):
        hint = "Take a screenshot, or get the file with `carl handle open URL`."
        tab.warnings.append(CarlError("carl.browser.pdf", "A PDF's text is not read.", hint))
    return found


async def release(refs: list[Ref]) -> None:
    for each in {found for _, found, _ in refs}:
        with suppress(Error):
            await each.dispose()


async def read(tab: Tab) -> tuple[dict[str, Any], list[Ref]]:
    texts, elements, cut, refs = [], [], False, []
    for frame in frames(tab):
        if frame.url.startswith(_PDF_VIEWER):
            continue
        try:
            if frame.parent_frame and not await (await frame.frame_element()).is_visible():
                continue
            found = await frame.evaluate_handle(READ, False)
            seen = await found.evaluate("(it) => [it.pieces.join(''), it.elements, it.cut]")
        except Error:
            if not frame.parent_frame:
                raise
            # A frame came or went, as advertisements do.
            cut = True
            continue
        texts.append(seen[0])
        elements += seen[1]
        cut = cut or seen[2]
        refs += [(frame, found, at) for at in range(len(seen[1]))]
        if not seen[1]:
            await release([(frame, found, 0)])
    lines = (line.rstrip() for line in "\n".join(texts).split("\n"))
    whole = "\n".join(re.sub(r"^ (?! )", "", line) for line in lines if line)
    return {"text": whole, "elements": elements, "cut": cut}, refs


async def drawn(tab: Tab) -> dict[str, Any]:
    """Every word that a picture could show, for the caller to look for stored secrets in."""
    texts = []
    for frame in frames(tab):
        # A frame may come or go.
        with suppress(Error):
            texts.append(await frame.evaluate(f"() => ({READ})(true).pieces.join('')"))
    return {"drawn": "\n".join(texts)}


async def screenshot(
    tab: Tab, stored: list[str], region: list[int] | None = None
) -> dict[str, Any]:
    secrets = tab.secrets.along_with(stored)
    if not secrets:
        return {"png": await _picture(tab, region), "covered": 0}
    try:
        covered = await _cover(tab, secrets)
        for _ in range(TRIES):
            picture = await _picture(tab, region)
            # The page may have shown it anew meanwhile.
            if not (more := await _cover(tab, secrets)):
                return {"png": picture, "covered": covered}
            covered += more
    finally:
        for frame in frames(tab):
            with suppress(Error):
                await frame.evaluate(_UNCOVER)
    raise _cannot_cover()


async def _cover(tab: Tab, secrets: Secrets) -> int:
    count = 0
    for frame in frames(tab):
        found = await frame.evaluate_handle(READ, True)
        pieces, cut = await found.evaluate("(it) => [it.pieces, it.cut]")
        if cut:
            raise _cannot_cover()
        ends = [*accumulate(map(len, pieces))]
        places = [
            at
            for start, end in secrets.spans("".join(pieces))
            for at in range(bisect_right(ends, start), bisect_left(ends, end) + 1)
            if pieces[at].strip()
        ]
        count += await found.evaluate(_COVER, places)
        await found.dispose()
    return count


async def _picture(tab: Tab, region: list[int] | None) -> str:
    if region is None:
        return b64encode(await tab.page.screenshot(timeout=20_000)).decode()
    left, top, right, bottom = region
    width, height = right - left, bottom - top
    devtools = await tab.page.context.new_cdp_session(tab.page)
    try:
        # Only this way is it drawn anew at the larger size. It measures from the document's corner.
        seen = (await devtools.send("Page.getLayoutMetrics"))["cssVisualViewport"]
        clip = {
            "x": seen["pageX"] + left,
            "y": seen["pageY"] + top,
            "width": width,
            "height": height,
        }
        scale = min(WIDTH / width, HEIGHT / height, 8)
        taken = await devtools.send("Page.captureScreenshot", {"clip": clip | {"scale": scale}})
    finally:
        await devtools.detach()
        # That ends the emulation of the screen's size, which Playwright sends only if it changes.
        for extra in (1, 0):
            await tab.page.set_viewport_size({"width": WIDTH, "height": HEIGHT + extra})
    return str(taken["data"])


def _cannot_cover() -> Exception:
    return guarded(
        "This page is too large or changes too fast for its secret to be covered.",
        "Read it with `carl browser text`.",
    )
