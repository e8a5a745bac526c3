"""A page whose script never ends, or whose server never answers."""

import asyncio
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from playwright.async_api import Error

from carl.handles.browser import link

PATIENCE, GLANCE = 15, 2
"""Seconds."""
_sessions: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


async def check(page: Any) -> None:
    """It stops nothing, since a slow form may still be on its way."""
    if not await _answers(page, PATIENCE):
        raise link.stuck()


async def stop(page: Any) -> None:
    """Before the page is left, which a busy one would not allow."""
    for command in ("Page.stopLoading", "Runtime.terminateExecution"):
        if await _answers(page, GLANCE):
            return
        # If this doesn't help, the navigation fails and says so.
        with suppress(Error, TimeoutError):
            if page in _sessions:
                await asyncio.wait_for(_sessions[page].send(command), GLANCE)
    await _answers(page, GLANCE)


async def _answers(page: Any, seconds: float) -> bool:
    try:
        # An error is an answer too, which the action will meet.
        with suppress(Error):
            async with asyncio.timeout(seconds):
                if page not in _sessions:
                    # Now, since a page that is already busy takes no new session.
                    _sessions[page] = await page.context.new_cdp_session(page)
                await page.evaluate("1")
    except TimeoutError:
        return False
    return True
