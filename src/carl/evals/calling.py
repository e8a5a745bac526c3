"""Calling the user's code with the arguments that it asks for."""

import asyncio
import atexit
import inspect
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_own = threading.local()


def call_with(function: Callable[..., Any], offered: Mapping[str, Any]) -> Any:
    """It may be `async`."""
    if offered:
        parameters = inspect.signature(function).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            offered = {name: value for name, value in offered.items() if name in parameters}
    returned = function(**offered)
    if not inspect.iscoroutine(returned):
        return returned
    # One loop for every call, since a connection that one opens can't be used from another.
    # It has a thread of its own, since the caller's may already run a loop, as a notebook's does.
    if not hasattr(_own, "loop"):
        _own.loop, _own.thread = asyncio.new_event_loop(), ThreadPoolExecutor(1)
        atexit.register(_own.loop.close)
    return _own.thread.submit(_own.loop.run_until_complete, returned).result()
