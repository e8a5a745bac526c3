"""Finding the element that is meant: by its number, a point, a selector or its label."""

import asyncio
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from playwright.async_api import Error

from carl.handles.browser.host.reading import frames, read, release
from carl.handles.browser.host.tab import Ref, Tab
from carl_core.errors import InputError

Target = int | list[int] | str
SEARCH_SECONDS = 2
_PLAIN = re.compile(
    r"(?:[\w\s#.>-]|\[(?:id|name|type|role|for)=(?:[\w-]+|\"[\w-]+\"|'[\w-]+')\])+", re.ASCII
)
_INNERMOST = """(point) => {
  const inner = (root) => point ? root.elementFromPoint(...point) : root.activeElement;
  let el = inner(document);
  for (let next; el?.shadowRoot && (next = inner(el.shadowRoot)) && next !== el; ) el = next;
  return el;
}"""
_INSET = """(el) => {
  const box = el.getBoundingClientRect();
  return [box.left + el.clientLeft, box.top + el.clientTop];
}"""
_AGAIN = "Read the page again with `carl browser text`, and give a number from that."


async def find(tab: Tab, target: Target) -> tuple[Any, Any]:
    """A frame, and an element of it."""
    if isinstance(target, list):
        return await innermost(tab, target)
    if isinstance(target, int):
        return await _numbered(tab, target)
    deadline = time.monotonic() + SEARCH_SECONDS
    while not (found := await _matching(tab, target)) and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError("carl.browser.ambiguous", f"{len(found)} elements match that.", _AGAIN)
    if not _PLAIN.fullmatch(target):
        tab.secrets.forbid("a selector may only name a tag, id, class, name or type", _AGAIN)
    raise _missing("Nothing that can be seen on the page matches that.")


async def innermost(tab: Tab, point: list[int] | None = None) -> tuple[Any, Any]:
    """What is at a point, or else has the focus, through frames and shadow roots."""
    frame = tab.page.main_frame
    while True:
        if not (element := (await frame.evaluate_handle(_INNERMOST, point)).as_element()):
            raise _missing("There is nothing there.")
        if not (inner := await element.content_frame()):
            return frame, element
        if point:
            left, top = await element.evaluate(_INSET)
            point = [point[0] - left, point[1] - top]
        frame = inner


async def _numbered(tab: Tab, number: int) -> tuple[Any, Any]:
    if not 1 <= number <= len(tab.refs):
        raise _missing(f"There is no element {number}.")
    if found := await _element(tab, tab.refs[number - 1]):
        return found
    raise _missing(f"Element {number} is no longer on the page.")


async def _element(tab: Tab, ref: Ref) -> tuple[Any, Any] | None:
    frame, found, at = ref
    # Its document may be gone.
    with suppress(Error):
        kept = await found.evaluate_handle(
            "(it, at) => it.nodes[at].isConnected && it.nodes[at]", at
        )
        if (element := kept.as_element()) and frame.page == tab.page:
            return frame, element
    return None


async def _matching(tab: Tab, words: str) -> list[tuple[Any, Any]]:
    """The name that `text` shows comes first, and one that is nearly it last."""
    refs: list[Ref] = []
    names = []
    # The page may be on its way to another.
    with suppress(Error):
        seen, refs = await read(tab)
        names = [" ".join(each["name"].split()) for each in seen["elements"]]
    try:
        if names.count(words) == 1:
            near = [refs[names.index(words)]]
        elif found := await _located(tab, words):
            return found
        else:
            near = [it for it, name in zip(refs, names, strict=True) if _bare(name) == _bare(words)]
        return [element for each in near if (element := await _element(tab, each))]
    finally:
        await release(refs)


def _bare(name: str) -> str:
    return name.casefold().strip(" *:") or name


async def _located(tab: Tab, words: str) -> list[tuple[Any, Any]]:
    ways: list[Callable[[Any], Any]] = [
        lambda frame: frame.get_by_label(words, exact=True),
        lambda frame: frame.get_by_placeholder(words, exact=True),
        lambda frame: frame.get_by_role("button", name=words, exact=True),
        lambda frame: frame.get_by_role("link", name=words, exact=True),
    ]
    # Otherwise `[value^=a]`, and whether it matched, would spell out a secret.
    if not tab.secrets:
        ways.append(lambda frame: frame.locator(words))
    elif _PLAIN.fullmatch(words):
        ways.append(lambda frame: frame.locator(f"css={words}"))
    ways.append(lambda frame: frame.get_by_text(words, exact=True))
    for way in ways:
        found = []
        for frame in frames(tab):
            # The words may be no selector at all.
            with suppress(Error):
                elements = await way(frame).filter(visible=True).element_handles()
                found += [(await each.owner_frame(), each) for each in elements]
        if found:
            return found
    return []


def _missing(message: str) -> InputError:
    return InputError("carl.browser.no_element", message, _AGAIN)
