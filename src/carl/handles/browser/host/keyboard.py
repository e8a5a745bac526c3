"""Text, keys and secrets. A field that holds a secret can be replaced, but never edited."""

import asyncio
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from playwright.async_api import Error

from carl.handles.browser.host import targets
from carl.handles.browser.host.secrecy import guarded
from carl.handles.browser.host.tab import Tab
from carl.handles.browser.host.targets import Target
from carl.handles.secrets.origins import origin_of
from carl_core.errors import InputError, Refused

_LEAVING = (["Enter"], ["Tab"], ["Shift", "Tab"], ["Escape"])
_ABOUT = """(el) => {
  const attribute = (it, name) => Element.prototype.getAttribute.call(it, name);
  const buttons = [...el.getRootNode().querySelectorAll("[formaction]")]
    .filter((it) => it.form === el.form).map((it) => attribute(it, "formaction"));
  const actions = el.form ? [attribute(el.form, "action"), ...buttons] : [];
  return {
    tag: el.localName,
    type: el.localName === "input" ? el.type : "",
    text: String(el.isContentEditable ? el.innerText : el.value ?? ""),
    sealed: Boolean(el[Symbol.for("carl.sealed")] && el.value),
    locked: Boolean(el.disabled || el.readOnly),
    origin: self.origin,
    posts_to: actions.filter(Boolean).map((it) => URL.parse(it, el.baseURI)?.href ?? ""),
  };
}"""
# No key is pressed, so it can't land wherever the focus has gone. An element's handle dies with
# its document, so it can't land on a page that has taken this one's place.
_SET = """(el, [value, origin]) => {
  el.focus();
  if (!el.isConnected || (origin && location.origin !== origin)) return false;
  el[Symbol.for("carl.sealed")] = Boolean(origin);
  const kind = el.localName === "input" ? HTMLInputElement : HTMLTextAreaElement;
  if (el.isContentEditable) el.textContent = value;
  else Object.getOwnPropertyDescriptor(kind.prototype, "value").set.call(el, value);
  el.dispatchEvent(new InputEvent("input", {bubbles: true, composed: true}));
  el.dispatchEvent(new KeyboardEvent("keyup", {bubbles: true, composed: true}));
  el.dispatchEvent(new Event("change", {bubbles: true}));
  return true;
}"""


async def type_text(tab: Tab, target: Target | None, text: str, submit: bool = False) -> None:
    if target is None:
        await _at_the_caret(tab, text)
        return
    _, element = await targets.find(tab, target)
    about = await element.evaluate(_ABOUT)
    if about["tag"] == "select":
        await _choose(element, text)
    else:
        if _holds_secret(tab, about):
            await element.evaluate(_SET, ["", None])
        await element.fill(text)
        # Many forms check a field only when a key comes up. The text may have led to another page.
        with suppress(Error):
            await element.dispatch_event("keyup")
    if submit:
        await keys(tab, [["Enter"]])


async def _choose(element: Any, text: str) -> None:
    options = await element.evaluate("(el) => [...el.options].map((it) => [it.label, it.value])")
    labels, values = ([each[part] for each in options] for part in (0, 1))
    wanted = " ".join(text.split())
    # What is seen comes first: one option's value may be another's label.
    matches = (
        at
        for names in (labels, values)
        for fold in (str, str.casefold)
        for at, name in enumerate(names)
        if fold(" ".join(name.split())) == fold(wanted)
    )
    if (at := next(matches, None)) is None:
        raise InputError(
            "carl.browser.no_element",
            "That list has no such option.",
            "The page's text lists them.",
        )
    await element.select_option(index=at)


async def _at_the_caret(tab: Tab, text: str) -> None:
    for piece in filter(None, re.split(r"([\n\t])", text.replace("\r\n", "\n"))):
        if piece in ("\n", "\t"):
            await keys(tab, [["Enter" if piece == "\n" else "Tab"]])
        elif tab.secrets or len(piece) > 500:
            # All at once, since a page may move the focus after any key.
            await _check_focus(tab)
            await tab.page.keyboard.insert_text(piece)
        else:
            await tab.page.keyboard.type(piece)


async def secret(tab: Tab, target: Target, origin: str, value: str, submit: bool) -> None:
    frame, element = await targets.find(tab, target)
    about = await element.evaluate(_ABOUT)
    # The frame's address is the browser's word. The page's own only tells of a sandboxed frame.
    found = origin_of(frame.url)
    if found != origin or about["origin"] != origin:
        where = found if found and found != origin else "a frame with no origin of its own"
        raise _wrong_origin(f"The secret belongs to {origin}, and that field is on {where}.")
    for address in about["posts_to"]:
        if (to := origin_of(address)) != origin and not address.startswith("javascript:"):
            raise _wrong_origin(f"The secret belongs to {origin}, and that form is sent to {to}.")
    kinds = ("password", "text", "email", "tel", "search", "url", "number")
    if about["locked"] or not (about["tag"] == "textarea" or about["type"] in kinds):
        raise InputError(
            "carl.browser.not_a_field",
            "That is no field that can be typed in.",
            "Give the number of one, from `carl browser text`.",
        )
    tab.secrets.add(value, origin)
    if not await element.evaluate(_SET, [value, origin]):
        raise _wrong_origin("The page took the field away before the secret was typed.")
    if submit:
        await element.press("Enter")


async def keys(
    tab: Tab, chords: list[list[str]], target: Target | None = None, seconds: float = 0
) -> None:
    if target is not None:
        await (await targets.find(tab, target))[1].focus()
    for chord in chords:
        if chord not in _LEAVING:
            if _is_clipboard(chord):
                tab.secrets.forbid("nothing is copied or pasted", "Type the text instead.")
            await _check_focus(tab)
        async with holding(tab, chord):
            await asyncio.sleep(seconds / len(chords))
        if tab.secrets and chord in _LEAVING:
            # The focus takes a moment to reach another frame or page, where it is checked next.
            await tab.settle()


@asynccontextmanager
async def holding(tab: Tab, held: Sequence[str]) -> AsyncIterator[None]:
    keyboard = tab.page.keyboard
    try:
        for key in held:
            await keyboard.down(key)
        yield
    finally:
        for key in reversed(held):
            # The key may have closed its window.
            with suppress(Error):
                await keyboard.up(key)


def _is_clipboard(chord: list[str]) -> bool:
    pressed = {key.lower() for key in chord}
    by_letter = pressed & {"control", "meta"} and pressed & {"c", "x", "v", "y"}
    return bool(
        by_letter or pressed & {"insert", "contextmenu", "f10"} or pressed >= {"shift", "delete"}
    )


async def _check_focus(tab: Tab) -> None:
    if tab.secrets:
        _, element = await targets.innermost(tab)
        if _holds_secret(tab, await element.evaluate(_ABOUT)):
            raise guarded(
                "The field that has the focus holds a secret, so it can't be edited.",
                "Press Enter or Tab, or replace all of it with `carl browser type`.",
            )


def _holds_secret(tab: Tab, about: dict[str, Any]) -> bool:
    return bool(about["sealed"] or tab.secrets.spans(about["text"]))


def _wrong_origin(message: str) -> Refused:
    return Refused(
        "carl.secret.wrong_origin",
        message,
        "Nothing was typed. Go to the secret's own site, or tell the person.",
    )
