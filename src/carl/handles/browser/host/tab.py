"""What is known of a page: its windows, what they asked for, and what they were refused."""

import asyncio
import time
from base64 import b64decode
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from playwright.async_api import Error

from carl.handles.browser import link
from carl.handles.browser.host.network import Network
from carl.handles.browser.host.secrecy import Secrets, guarded
from carl.handles.secrets.origins import origin_of
from carl.runtime.principal import Principal
from carl_core.errors import CarlError, Refused

MOST_TOLD, MOST_WINDOWS = 10, 5
QUIET, LONGEST_SETTLING, LOADING = 0.15, 3, 30
"""Seconds."""
# Chromium's own menu is in no screenshot, and offers to save, paste and inspect.
_NO_MENU = "addEventListener('contextmenu', (event) => event.preventDefault())"
# In an app, it is a pane that scrolls and not the document.
_NOTE_SCROLLING = (
    "addEventListener('scroll', (it) => self[Symbol.for('carl.pane')] = it.target, true)"
)

Ref = tuple[Any, Any, int]
"""A frame, its list of elements, and a place in that."""


class Tab:
    def __init__(self, principal: Principal, project: str) -> None:
        self.network = Network(principal, Path(project), self.refused)
        self.secrets = Secrets()
        self.windows: list[Any] = []
        self.refs: list[Ref] = []
        """Of the last reading."""
        self.cursor = [0, 0]
        self.confirm = self.is_lost = self.is_dragging = False
        self.warnings: list[CarlError] = []
        self.faults: dict[str, CarlError] = {}
        """By host, since the last result."""
        self.heading_for = ""
        self._dialogs: list[dict[str, str]] = []
        self._told = 0
        self._pending: set[Any] = set()
        self._stirred = 0.0
        self._secure: deque[str] = deque(maxlen=2000)

    @property
    def page(self) -> Any:
        """A popup is in front until it closes."""
        if not self.windows:
            self.is_lost = True
            raise CarlError("carl.browser.ended", "The page closed itself.", "Open it again.")
        return self.windows[-1]

    async def attach(self, browser: Any, context: Any) -> None:
        browser.on("disconnected", lambda _: setattr(self, "is_lost", True))
        # Unlike Playwright's routes, this sees each hop of a redirect, and workers' requests.
        self._devtools = await browser.new_browser_cdp_session()
        self._devtools.on("Fetch.requestPaused", self._screen)
        await self._devtools.send("Fetch.enable")
        context.set_default_timeout(5000)
        context.set_default_navigation_timeout(LOADING * 1000)
        context.on("page", self._opened)
        context.on("dialog", self._answer)
        context.on("request", self._began)
        context.on("requestfinished", self._ended)
        context.on("requestfailed", self._ended)
        await context.add_init_script(f"{_NO_MENU};{_NOTE_SCROLLING}")
        await context.new_page()

    def refused(self, what: str, error: CarlError) -> None:
        if len(self.faults) < 1000:
            self.faults[what] = error

    def news(self) -> dict[str, Any]:
        blocked = [
            {"what": what, "code": it.code, "why": f"{it.message} {it.hint}"}
            for what, it in self.faults.items()
        ]
        reached = [*self.network.reached][self._told :][: 3 * MOST_TOLD]
        news = {"blocked": blocked[:MOST_TOLD], "dialogs": self._dialogs, "reached": reached}
        warnings = [*map(link.as_fault, self.warnings)]
        self.faults, self._dialogs, self.warnings = {}, [], []
        self._told += len(reached)
        return {**news, "warnings": warnings}

    async def settle(self) -> None:
        """Until what an action set off is over, so that the result says where it led."""
        began = self._stirred = time.monotonic()
        while self._pending or time.monotonic() - self._stirred < QUIET:
            loading = any(each.is_navigation_request() for each in self._pending)
            if time.monotonic() - began > (LOADING / 2 if loading else LONGEST_SETTLING):
                break
            await asyncio.sleep(0.02)
        # A stream never ends, and must not slow every later action.
        self._pending.clear()
        with suppress(Error):
            await self.page.wait_for_load_state("domcontentloaded", timeout=LONGEST_SETTLING * 1000)

    def _began(self, request: Any) -> None:
        self._pending.add(request)
        if request.is_navigation_request():
            self.heading_for = urlsplit(request.url).hostname or ""

    def _ended(self, request: Any) -> None:
        self._pending.discard(request)
        self._stirred = time.monotonic()

    def _opened(self, page: Any) -> None:
        if len(self.windows) >= MOST_WINDOWS:
            self.refused("a popup", _never(f"A page may have {MOST_WINDOWS} windows."))
            self._closing = asyncio.ensure_future(page.close())
            return
        self.windows.append(page)
        self._stirred = time.monotonic()
        page.on("close", lambda _: self.windows.remove(page))
        page.on("download", lambda _: self.refused("a download", _NO_DOWNLOAD))
        page.on("filechooser", lambda _: self.refused("an upload", _never("No file is given.")))

    async def _answer(self, dialog: Any) -> None:
        yes = self.confirm or dialog.type in ("alert", "beforeunload")
        told = {"kind": dialog.type, "message": dialog.message, "answer": "OK" if yes else "Cancel"}
        self._dialogs = [*self._dialogs, told][:MOST_TOLD]
        # Its page may have gone.
        with suppress(Error):
            await (dialog.accept() if yes else dialog.dismiss())

    async def _screen(self, paused: dict[str, Any]) -> None:
        which, url = {"requestId": paused["requestId"]}, paused["request"]["url"]
        if url.startswith("https:"):
            self._secure.append(paused["requestId"])
        fault = self._objection(paused)
        # The request may have been given up meanwhile.
        with suppress(Error):
            if fault is None:
                await self._devtools.send("Fetch.continueRequest", which)
                return
            self.refused(urlsplit(url).hostname or url.partition(":")[0], fault)
            await self._devtools.send("Fetch.failRequest", which | {"errorReason": "Aborted"})

    def _objection(self, paused: dict[str, Any]) -> CarlError | None:
        request = paused["request"]
        if request["url"].startswith("file:"):
            return _never("Only http and https are opened.")
        if request["url"].startswith("http:") and paused.get("redirectedRequestId") in self._secure:
            return Refused(
                "carl.url.downgraded",
                "It redirects from https to plain http.",
                "If you trust that, open the http URL itself.",
            )
        if self.secrets:
            body = (b64decode(it.get("bytes", "")) for it in request.get("postDataEntries", ()))
            sent = [
                request["url"],
                *request["headers"].values(),
                b"".join(body).decode(errors="replace"),
            ]
            if self.secrets.would_leave("\0".join(sent), origin_of(request["url"])):
                return guarded(
                    "The request holds a secret that belongs to another origin.",
                    "The person must do this themselves.",
                )
        return None


def _never(message: str) -> Refused:
    return Refused("carl.browser.blocked", message, "Do without it, or ask the person.")


_NO_DOWNLOAD = Refused(
    "carl.browser.blocked", "A page saves no file.", "`carl handle open URL` downloads one."
)
