"""Reading a recipe and the flags that override it, and writing it back in full."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

from carl.data.columns import PARTS, parse_columns
from carl.data.curation.language import known_languages
from carl.data.curation.schema import Recipe
from carl.data.sources import is_remote, locate
from carl.runtime.manual import page
from carl.runtime.validation import Schema, invalid, where
from carl.runtime.yaml_file import Document, KeyPath, read_yaml
from carl_core.errors import nearest
from carl_core.paths import located, real

SCHEMA = Schema(
    Recipe,
    f"{page('curation.md')} describes every key.",
    how_to_give={
        "version": "Start the recipe with `version: 1`.",
        "input": "Pass --input, or set it in the recipe.",
        "output": "Pass --output, or set it in the recipe.",
        "steps": "`carl data curate NEW.yaml --init --input FILE` writes a recipe to start from.",
    },
    synonyms={"file": "against", "eval": "against", "on": "part", "field": "part"},
)


def load_recipe(file: Path, flags: Mapping[str, str | None], cwd: Path) -> Recipe:
    """The recipe, with its paths made absolute."""
    document = read_yaml(file)
    if not isinstance(document.value, dict):
        raise invalid(f"{file} is not a set of keys.", SCHEMA.how_to_give["steps"])
    for key, value in flags.items():
        if value is not None:
            document.value[key] = parse_columns(value) if key == "columns" else value
            kept = {at: origin for at, origin in document.origins.items() if at[:1] != (key,)}
            document.origins = kept | {(key,): f"--{key}"}
    recipe, folder = SCHEMA.validate(document), real(file).parent
    _check_parts(recipe.columns, document, ("columns",))
    recipe.input = locate(recipe.input, cwd if flags["input"] else folder)
    recipe.output = str(located(recipe.output, cwd if flags["output"] else folder))
    for at, step in enumerate(recipe.steps):
        if overlap := step.eval_overlap:
            _check_parts(overlap.columns or {}, document, ("steps", at, step.name, "columns"))
            overlap.against = [locate(source, folder) for source in overlap.against]
        if step.language:
            _check_languages(step.language.keep, document, ("steps", at, step.name, "keep"))
        if semantic := step.semantic_dedup:
            local = located(semantic.model, folder)
            if semantic.model[0] in "./~" or local.is_dir():
                semantic.model = str(local)
    return recipe


def _check_parts(columns: Mapping[str, object], document: Document, path: KeyPath) -> None:
    for part in columns:
        if part not in PARTS:
            raise invalid(
                f"{where(document, (*path, part))}a row has no part '{part}'. "
                f"Did you mean '{nearest(part, PARTS, cutoff=0)}'?",
                f"The parts are: {', '.join(PARTS)}.",
            )


def _check_languages(codes: list[str], document: Document, path: KeyPath) -> None:
    for code in codes:
        if code not in (known := known_languages()):
            raise invalid(
                f"{where(document, path)}'{code}' is not the code of a language that CARL knows.",
                f"The codes are: {', '.join(known)}.",
            )


def relative(source: str, folder: Path) -> str:
    """A spelling that means `source` in a recipe in `folder`, and can't be taken for a Hub name."""
    if is_remote(source) or Path(source).anchor != folder.anchor:
        return source
    path = Path(os.path.relpath(source, folder)).as_posix()
    return path if path.startswith(".") or "/" not in path else f"./{path}"


def resolved(recipe: Recipe, spell: Callable[[str], str]) -> dict[str, Any]:
    """Every key with its value, and each path as `spell` gives it."""
    values = recipe.model_dump(mode="json")
    values |= {"input": spell(recipe.input), "output": spell(recipe.output)}
    values["steps"] = [{step.name: step.settings.model_dump(mode="json")} for step in recipe.steps]
    for step in values["steps"]:
        if overlap := step.get("eval_overlap"):
            overlap["against"] = [*map(spell, overlap["against"])]
        if semantic := step.get("semantic_dedup"):
            semantic["model"] = spell(semantic["model"])
    return values


def as_yaml(values: Any) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, default_flow_style=False)
