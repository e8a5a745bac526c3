"""The gate around any session whose tools go through `await session.tool_router.call_tool(…)`."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from inspect import iscoroutinefunction
from pathlib import Path
from typing import Any

from carl.bridges.hosts.effects import Rule
from carl.bridges.hosts.identity import Agent, invalid
from carl.bridges.hosts.passages import Passages, failed, told
from carl.runtime.shielding import identity_in_environment
from carl_core.errors import CarlError


class _Governed:
    """Stands before the session's router, which is left as it is."""

    _carl_router: Any
    _carl_passages: Passages

    def __init__(self, router: Any, passages: Passages) -> None:
        vars(self).update(_carl_router=router, _carl_passages=passages)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_carl_router"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._carl_router, name, value)

    async def __aenter__(self) -> Any:
        entered = await self._carl_router.__aenter__()
        return self if entered is self._carl_router else entered

    async def __aexit__(self, *fault: Any) -> Any:
        return await self._carl_router.__aexit__(*fault)

    async def call_tool(self, tool_name: str, arguments: Any, *more: Any, **named: Any) -> Any:
        """`(output, success)`, as the router's own. A refusal is the output of a failed call."""
        # What runs is what was judged, whatever becomes of the caller's own meanwhile.
        arguments = deepcopy(arguments)
        try:
            passage = await self._carl_passages.admit(tool_name, arguments, Path.cwd())
        except CarlError as refusal:
            return told(refusal), False

        async def call() -> Any:
            # So that `carl`, in a shell that the tool starts, is the agent and not the person.
            passages = self._carl_passages
            lent = [] if tool_name in passages.rules else [passages.agent.token]
            with identity_in_environment(lent) if lent else nullcontext():
                return await self._carl_router.call_tool(tool_name, arguments, *more, **named)

        work, outcome = asyncio.ensure_future(call()), passage.outcome()
        try:
            await asyncio.wait([work, outcome], return_when=asyncio.FIRST_COMPLETED)
            if not work.done() and (stop := outcome.result()):
                return told(stop), False
            result = work.result()
            is_failure = isinstance(result, tuple) and result[1:] == (False,)
            passage.end(failed(tool_name) if is_failure else None)
            return result
        except BaseException as fault:
            passage.end(failed(tool_name) if isinstance(fault, Exception) else KeyboardInterrupt())
            raise
        finally:
            work.cancel()
            await asyncio.wait([work, outcome])


def is_installed(session: Any) -> bool:
    if not iscoroutinefunction(getattr(session.tool_router, "call_tool", None)):
        raise invalid(
            "The session's tool_router has no `async def call_tool(name, arguments)`.",
            "Install once the session has its router.",
        )
    # By name, so that it is also found behind another's wrapper.
    return isinstance(getattr(session.tool_router, "_carl_passages", None), Passages)


@contextmanager
def governed(session: Any, agent: Agent, rules: Mapping[str, Rule]) -> Iterator[None]:
    passages, router = Passages("tool-router", agent, rules), session.tool_router
    ours = _Governed(router, passages)
    try:
        session.tool_router = ours
    except AttributeError as error:
        fault = "The session's tool_router can't be replaced."
        raise invalid(fault, "Make it a plain attribute of the session.") from error
    try:
        yield
    finally:
        passages.close()
        # Behind another's wrapper it has to stay, and refuses every call.
        if session.tool_router is ours:
            session.tool_router = router
