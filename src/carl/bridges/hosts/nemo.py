"""Operations as a function group of NeMo Agent Toolkit, which loads this by its entry point."""

import json
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from nat.plugin_api import FunctionGroup, FunctionGroupBaseConfig, register_function_group
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, create_model

from carl.bridges import guests
from carl.bridges.hosts import identity, offering
from carl.bridges.hosts.identity import Agent, invalid

GROUP = "carl"


class CarlConfig(FunctionGroupBaseConfig, name="carl"):  # type: ignore[misc, call-arg]
    """CARL's operations, run as an agent through its gate."""

    model_config = ConfigDict(extra="forbid")

    can: list[str] = Field(min_length=1, description="Operations, such as data.check or 'run.*'.")
    name: str = Field("nemo", description="The agent's name.")
    project: Path = Field(Path(), description="The folder that it is bound to.")
    session: str | None = Field(None, description="Whose allowance and chain it shares.")
    minutes: float = Field(identity.DAY, description="How long its identity lasts at most.")
    _agent: Agent | None = PrivateAttr(None)
    """From `install`. A group in YAML has an identity for as long as its workflow is built."""


async def _group(config: CarlConfig, builder: Any) -> AsyncIterator[Any]:
    with ExitStack() as stack:
        folder = config.project.expanduser().absolute()
        agent = config._agent or stack.enter_context(
            identity.issued(config.name, config.can, folder, config.session, config.minutes)
        )
        group = FunctionGroup(config=config)
        for offer in offering.offers(agent, config.can):
            _add(group, agent, offer)
        yield group


register_function_group(config_type=CarlConfig)(_group)


def _add(group: Any, agent: Agent, offer: guests.Offer) -> None:
    schema = _schema(offer)

    async def call(given: Any) -> str:
        arguments = given.model_dump(by_alias=True, exclude_unset=True)
        return (await offering.acall(agent, offer, arguments)).text

    def from_json(text: str) -> Any:
        """A workflow's input is text."""
        return schema.model_validate(json.loads(text))

    # The toolkit reads types from annotations, and this one is made only now.
    call.__annotations__["given"] = from_json.__annotations__["return"] = schema
    group.add_function(
        offer.name, call, input_schema=schema, description=offer.description, converters=[from_json]
    )


def _schema(offer: guests.Offer) -> type[BaseModel]:
    """It tells the model of each type, and leaves the check to the gate, whose no is a reply."""

    def describe(schema: dict[str, Any]) -> None:
        schema.update(json.loads(json.dumps(offer.schema)))

    fields: dict[str, Any] = {
        name + "_" * hasattr(BaseModel, name): (
            Any,
            Field(None, alias=name, description=about["description"], json_schema_extra=about),
        )
        for name, about in offer.schema["properties"].items()
    }
    config = ConfigDict(extra="allow", protected_namespaces=(), json_schema_extra=describe)
    return create_model(offer.name, __config__=config, **fields)


def is_installed(config: Any) -> bool:
    return any(isinstance(each, CarlConfig) for each in config.function_groups.values())


@contextmanager
def offered(config: Any, agent: Agent, can: Sequence[str]) -> Iterator[None]:
    if GROUP in config.function_groups or GROUP in config.functions:
        raise invalid(f"The config has something named {GROUP} already.", "Rename that one.")
    offering.offers(agent, can)
    group = CarlConfig(can=[*can], name=agent.name)
    group._agent = agent
    try:
        config.function_groups[GROUP] = group
        yield
    finally:
        config.function_groups.pop(GROUP, None)
