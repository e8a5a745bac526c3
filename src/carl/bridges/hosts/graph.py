"""Operations as langchain-core tools, in the list that LangGraph's ToolNode and a model take."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from langchain_core.tools import BaseTool, ToolException
from pydantic import PrivateAttr

from carl.bridges import guests
from carl.bridges.hosts import offering
from carl.bridges.hosts.identity import Agent, invalid


class _Operation(BaseTool):
    # Private, so that no tracer that serialises the tool gets the token.
    _agent: Agent = PrivateAttr()
    _offer: guests.Offer = PrivateAttr()

    def _to_args_and_kwargs(self, tool_input: Any, tool_call_id: Any) -> Any:
        """Whole, for the gate to check. As keywords, `config` would be taken for LangChain's."""
        return (), {"given": tool_input if isinstance(tool_input, dict) else {"": tool_input}}

    def _run(self, given: dict[str, Any]) -> str:
        return _text(offering.call(self._agent, self._offer, given))

    async def _arun(self, given: dict[str, Any]) -> str:
        return _text(await offering.acall(self._agent, self._offer, given))


def _text(reply: guests.Reply) -> str:
    if reply.error:
        raise ToolException(reply.text)
    return reply.text


def _tool(agent: Agent, offer: guests.Offer) -> _Operation:
    tool = _Operation(
        name=f"carl_{offer.name}",
        description=offer.description,
        args_schema=offer.schema,
        handle_tool_error=True,
    )
    tool._agent, tool._offer = agent, offer
    return tool


def is_installed(tools: list[Any]) -> bool:
    for each in tools:
        if not (isinstance(each, BaseTool | dict) or callable(each)):
            fault = f"The list holds a {type(each).__name__}, which is no tool."
            raise invalid(fault, "Give the list that you would give to ToolNode. It may be empty.")
    return any(isinstance(each, _Operation) for each in tools)


@contextmanager
def offered(tools: list[Any], agent: Agent, can: Sequence[str]) -> Iterator[None]:
    ours = [_tool(agent, each) for each in offering.offers(agent, can)]
    theirs = {getattr(it, "name", None) or getattr(it, "__name__", None) for it in tools}
    if taken := [each.name for each in ours if each.name in theirs]:
        raise invalid(f"The list has a tool named {taken[0]} already.", "Rename that one.")
    try:
        tools.extend(ours)
        yield
    finally:
        tools[:] = [each for each in tools if not isinstance(each, _Operation)]
