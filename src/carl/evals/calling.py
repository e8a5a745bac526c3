"""Calling the user's code with the arguments that it asks for."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any


def call_with(function: Callable[..., Any], offered: Mapping[str, Any]) -> Any:
    """It may be `async`."""
    if offered:
        parameters = inspect.signature(function).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            offered = {name: value for name, value in offered.items() if name in parameters}
    returned = function(**offered)
    if not inspect.iscoroutine(returned):
        return returned
    # In a thread of its own, since the caller's may already run a loop, as a notebook's does.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, returned).result()
