"""Which operations a connection is offered, and each as an MCP tool."""

from collections.abc import Sequence

from mcp_types import Tool, ToolAnnotations

from carl.bridges import guests
from carl.bridges.mcp import effects
from carl.runtime.access import tokens
from carl.runtime.index import OPERATIONS
from carl.runtime.operation import Effect

PRESENCE = "carl.presence.self"
USUAL = (
    *("train", "data.*", "eval.run", "eval.score", "eval.compare", "eval.failures", "run.*"),
    *("env", "observe", "infer", "export", "doctor", "handle.open", "handle.read"),
    *("approval.list", "allowance.list", "identity.show"),
)
"""The main job. A host has its own file tools, and a model chooses badly among two hundred."""
_WITH_TRAIN = ("run.wait", "run.show", "run.stop")


def wanted(patterns: Sequence[str]) -> list[str]:
    names = {*tokens.expand(patterns or USUAL), "presence"}
    names |= {*_WITH_TRAIN} if "train" in names else set()
    return [it for it in sorted(names - {*guests.NOT_FOR_GUESTS}) if OPERATIONS[it].for_agents]


def described(operation: str, at_most: frozenset[Effect]) -> Tool:
    offer = guests.offer(operation)
    return Tool(
        name=offer.name,
        description=offer.description,
        input_schema=offer.schema,
        annotations=ToolAnnotations.model_validate(effects.hints(operation, at_most)),
        _meta={"carl/operation": operation, "carl/effects": sorted(at_most)},
    )


def own_presence() -> Tool:
    tool = described("presence", effects.READS)
    tool.input_schema["properties"].pop("chain")
    said = "Show how coherent this connection's recent calls are, and which were denied."
    return tool.model_copy(update={"name": PRESENCE, "description": said})
