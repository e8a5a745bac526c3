"""The JSON Schema of carl.yaml, with each key's docstring and the short ways to write it."""

import ast
import inspect
import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any, get_args

from pydantic import BaseModel, BeforeValidator

from carl.train.config import SHORTHANDS
from carl.train.schema import Config
from scripts.references.markdown import Unfit

Json = dict[str, Any]


def blocks_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for inner in get_args(annotation):
        yield from blocks_in(inner)


def _every(block: type[BaseModel]) -> Iterator[type[BaseModel]]:
    yield block
    for declared in block.model_fields.values():
        for inner in blocks_in(declared.annotation):
            yield from _every(inner)


@cache
def _docstrings(block: type[BaseModel]) -> dict[str, str]:
    """pydantic can read them too, but would then do so at each start of the product."""
    module = ast.parse(inspect.getsource(inspect.getmodule(block) or block))
    (own,) = (
        it for it in module.body if isinstance(it, ast.ClassDef) and it.name == block.__name__
    )
    bases = (_docstrings(it) for it in block.__bases__ if it is not BaseModel)
    found = {key: text for base in bases for key, text in base.items()}
    for pair in pairwise(own.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=key)), ast.Expr(ast.Constant(value=str(text))):
                found[key] = text
    return found


def about(block: type[BaseModel], key: str) -> tuple[str, str]:
    """Its meaning, and its default if that is told in words."""
    if not (text := _docstrings(block).get(key)):
        raise Unfit(f"{block.__module__}: {block.__name__}.{key} needs a docstring.")
    meaning, _, default = (" ".join(it.split()) for it in text.partition("Default:"))
    field = block.model_fields[key]
    if default and not field.default_factory and field.default is not None:
        raise Unfit(f"{block.__name__}.{key} has a default, so its docstring mustn't tell one.")
    return meaning, default.removesuffix(".")


def declared() -> dict[str, Json]:
    """As pydantic has each block, by its name."""
    root = Config.model_json_schema()
    return {**root.pop("$defs"), Config.__name__: root}


def json_schema() -> Json:
    blocks = declared()
    for block in dict.fromkeys(_every(Config)):
        whole = blocks[block.__name__]
        whole["properties"] = {key: _key(block, key, blocks) for key in block.model_fields}
        for noise in ("title", "description"):
            whole.pop(noise, None)
    root = blocks.pop(Config.__name__)
    # Flags may stand in for the keys that a run needs.
    for whole in (root, blocks["Model"], blocks["Data"]):
        del whole["required"]
    blocks.pop("Controls", None)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **root, "$defs": blocks}


def _key(block: type[BaseModel], key: str, blocks: dict[str, Json]) -> Json:
    found, field = dict(blocks[block.__name__]["properties"][key]), block.model_fields[key]
    found.pop("title", None)
    default = {"default": found.pop("default")} if "default" in found else {}
    ways = found.get("anyOf", [found])
    if key in SHORTHANDS:
        (inner,) = blocks_in(field.annotation)
        ways += [blocks[inner.__name__]["properties"][SHORTHANDS[key]]]
    if any(isinstance(each, BeforeValidator) for each in field.metadata):
        for listed in [each for each in ways if each.get("type") == "array"]:
            is_block = "$ref" in listed["items"]
            one = {"type": "string"} if is_block else listed["items"]
            listed["items"] = {"anyOf": [listed["items"], one]} if is_block else one
            ways += [one]
    if block is Config and {"type": "null"} not in ways:
        ways += [{"type": "null"}]
    meaning, told = about(block, key)
    said = re.sub(
        r"\[([^]]*)\]\([^)]*\)", r"\1", f"{meaning} Default: {told}." if told else meaning
    )
    return {"description": said, **default, **({"anyOf": ways} if ways[1:] else ways[0])}
