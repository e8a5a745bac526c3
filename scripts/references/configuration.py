"""docs/configuration.md: every key of carl.yaml, and every setting."""

from collections.abc import Iterable, Iterator

from pydantic import BaseModel

from carl.runtime.settings import SETTINGS
from carl.runtime.validation import keys
from carl.train.config import SHORTHANDS
from carl.train.keys import _ONLY_FOR
from carl.train.schema import Columns, Config, Controls, Training
from scripts.references.keys import Json, about, blocks_in, declared
from scripts.references.markdown import literal, plain, table

_HEADER = ("key", "type", "default", "meaning")
_TYPES = {"string": "text", "integer": "integer", "number": "number", "boolean": "boolean"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def names() -> set[str]:
    return {
        *(f"key {'.'.join(path)}" for path in keys(Config)),
        *(f"setting {name}" for name in SETTINGS),
    }


def blocks() -> Iterator[str]:
    schemas = declared()

    def listing(block: type[BaseModel], some: Iterable[str] = ()) -> str:
        return table(_HEADER, _rows(schemas, block, [*some] or block.model_fields))

    inner = {key: [*blocks_in(it.annotation)] for key, it in Config.model_fields.items()}
    yield listing(Config, (key for key in inner if not inner[key]))
    for key, block in ((key, block) for key, found in inner.items() for block in found):
        yield f"## {key}"
        yield about(Config, key)[0]
        if block is not Training:
            yield listing(block)
            continue
        yield listing(block, _own(block))
        yield "A stage may override these:"
        yield listing(block, (it for it in Controls.model_fields if it not in _ONLY_FOR["grpo"]))
        yield "And these, for [GRPO](training.md#grpo):"
        yield listing(block, (it for it in Controls.model_fields if it in _ONLY_FOR["grpo"]))
    yield "## columns"
    yield (
        "Each key names the column that holds that part of a row. One that is left out is "
        "[detected](data.md#columns), and `null` says that there is none."
    )
    yield table(
        ["key", "holds"], ([f"`{it}`", about(Columns, it)[0]] for it in Columns.model_fields)
    )
    yield "## Settings"
    yield (
        "Settings describe the machine, and are no part of `carl.yaml`. Set one with "
        "[`carl config set`](setup.md#settings), or with its variable."
    )
    yield table(
        ["setting", "variable", "default", "meaning"],
        (
            [
                f"`{name}`",
                f"`CARL_{name.upper()}`",
                it.default and f"`{it.default}`",
                plain(it.help),
            ]
            for name, it in SETTINGS.items()
        ),
    )


def _own(block: type[BaseModel]) -> list[str]:
    shared = Controls.model_fields if issubclass(block, Controls) else {}
    return [key for key in block.model_fields if key not in shared]


def _rows(
    schemas: dict[str, Json], block: type[BaseModel], some: Iterable[str], prefix: str = ""
) -> Iterator[list[str]]:
    for key in some:
        schema, field = schemas[block.__name__]["properties"][key], block.model_fields[key]
        (meaning, told), kind = about(block, key), _type(schema)
        if key in SHORTHANDS:
            kind = f"block, or its `{SHORTHANDS[key]}` alone"
        default = "required" if field.is_required() else told or _default(schema.get("default"))
        yield [f"`{prefix}{key}`", kind, default, meaning]
        for inner in (each for each in blocks_in(field.annotation) if each is not Columns):
            place = "N." * kind.startswith("list")
            yield from _rows(schemas, inner, _own(inner), f"{prefix}{key}.{place}")


def _default(value: object) -> str:
    return "" if value is None else literal(value)


def _type(schema: Json) -> str:
    if ways := schema.get("anyOf"):
        return " or ".join(_type(each) for each in ways if each != {"type": "null"})
    if "$ref" in schema:
        return "[columns](#columns)" if schema["$ref"].endswith("/Columns") else "block"
    if choices := schema.get("enum") or ("const" in schema and [schema["const"]]):
        return ", ".join(map(literal, choices))
    if "prefixItems" in schema:
        return f"list of {len(schema['prefixItems'])}, each {_type(schema['prefixItems'][0])}"
    if "items" in schema:
        return f"list, each {_type(schema['items'])}"
    if schema["type"] == "object":
        return "mapping"
    bounds = (f"{sign} {literal(schema[key])}" for key, sign in _BOUNDS.items() if key in schema)
    return f"{_TYPES[schema['type']]} {', '.join(bounds)}".strip()
