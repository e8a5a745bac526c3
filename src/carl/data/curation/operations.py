"""`carl data curate`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from carl.data.sources import locate, reading
from carl.runtime.extras import require_extra
from carl.runtime.operation import About, ColumnNames, Context, Device, Use, operation
from carl.runtime.settings import setting
from carl_core.errors import InputError
from carl_core.paths import real

if TYPE_CHECKING:
    from carl.data.curation.schema import Recipe

DEFAULT_RECIPE = "recipe.yaml"
OVERRIDES = ("input", "output", "columns")


def _effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    file = _recipe_file(context, arguments["recipe"])
    if arguments["init"]:
        yield Use("write", file)
        yield from reading(arguments["input"] and locate(arguments["input"], context.cwd))
        return
    yield Use("read", file)
    recipe = _load(context, arguments)
    yield from reading(*recipe.sources(), *recipe.models())
    yield from (Use("write", Path(recipe.output, name)) for name in ("", "README.md"))


@operation(_effects, stops_safely=True)
def curate(
    context: Context,
    recipe: Annotated[
        str, About("The recipe, a YAML file.", metavar="RECIPE", positional=True)
    ] = DEFAULT_RECIPE,
    input: Annotated[
        str | None, About("The rows to curate, in place of the recipe's.", metavar="FILE")
    ] = None,
    output: Annotated[
        str | None, About("The folder to write, in place of the recipe's.", metavar="FOLDER")
    ] = None,
    columns: ColumnNames = None,
    init: Annotated[bool, About("Don't curate; write a recipe for --input to start from.")] = False,
    device: Device = None,
) -> dict[str, Any]:
    flags = {"input": input, "output": output, "columns": columns}
    # These imports wait, so that --help and the message about the extra work without it.
    require_extra("curate")
    if init:
        from carl.data.curation.starter import write_starter

        file = _recipe_file(context, recipe)
        write_starter(file, flags, context.cwd)
        return {"status": "created", "recipe": str(real(file))}
    from carl.data.curation.pipeline import run_recipe

    loaded = _load(context, flags | {"recipe": recipe})
    if loaded.models():
        require_extra("train")
    return run_recipe(loaded, setting("device", context.cwd, device), context)


def _recipe_file(context: Context, given: str) -> Path:
    file = context.cwd / Path(given).expanduser()
    if file.suffix.lower() not in (".yaml", ".yml"):
        raise InputError(
            "carl.usage.invalid",
            f"{given} is not a recipe, whose name ends in .yaml.",
            f"If it is your data, start with `carl data curate --init --input {given}`.",
        )
    return file


def _load(context: Context, arguments: Mapping[str, Any]) -> "Recipe":
    require_extra("curate")
    from carl.data.curation.recipe import load_recipe

    file = _recipe_file(context, arguments["recipe"])
    if not file.exists():
        raise InputError(
            "carl.config.unreadable",
            f"There is no recipe {file}.",
            "Write one to start from with `carl data curate --init --input FILE`.",
        )
    return load_recipe(file, {key: arguments[key] for key in OVERRIDES}, context.cwd)
