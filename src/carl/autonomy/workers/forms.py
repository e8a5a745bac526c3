"""A form is the tool with which a model ends its task. What it fills in is checked first."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from carl.llm.types import Tool
from carl_core.steps import SchemaError

Filled = dict[str, Any]


class Fields(BaseModel):
    # A small model adds keys of its own, and sends them again however it is told off.
    model_config = ConfigDict(extra="ignore", str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: Any) -> Any:
        """Models fill what they mean to leave out with null, or with nothing."""
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value not in (None, "")}


@dataclass(frozen=True)
class Form:
    name: str
    description: str
    fields: type[Fields]
    fault: Callable[[Any], str | None] = lambda filled: None
    """Of one whose types are right."""

    @property
    def tool(self) -> Tool:
        schema = self.fields.model_json_schema()
        return Tool(self.name, self.description, _plain(schema, schema.get("$defs", {})))

    def check(self, given: Filled) -> None:
        try:
            fault = self.fault(self.fields.model_validate(given))
        except ValidationError as error:
            found = error.errors(include_input=False)[:5]
            fault = "; ".join(f"{'.'.join(map(str, it['loc']))}: {it['msg']}" for it in found) + "."
        if fault:
            raise SchemaError("carl.tool.bad_arguments", fault, f"Call {self.name} again.")

    def read(self, accepted: str) -> Filled:
        return self.fields.model_validate(json.loads(accepted)).model_dump()


def _plain(schema: Any, shared: dict[str, Any]) -> Any:
    """Small models, and some servers, follow neither a reference nor a union with null."""
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _plain(shared[schema["$ref"].rpartition("/")[2]], shared)
    kept = ("type", "description", "enum", "required", "items")
    plain = {key: _plain(schema[key], shared) for key in kept if key in schema}
    if "properties" in schema:
        plain["properties"] = {k: _plain(it, shared) for k, it in schema["properties"].items()}
    return _plain(schema["anyOf"][0], shared) | plain if "anyOf" in schema else plain
