"""What `carl genome import` was pointed at, and its base. Nothing here needs torch or the Hub."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from carl.genome.artifact import located
from carl.genome.foundry import card
from carl.runtime import models, uses
from carl.runtime.models import ADAPTER_CONFIG, ModelSource
from carl.runtime.operation import Context, Use
from carl.runtime.runs import RECORD, Run
from carl_core.errors import InputError
from carl_core.paths import real


def find(context: Context, reference: str) -> ModelSource:
    """Unless it is a run's, its `base` is where its own files are."""
    folder = real(context.cwd / Path(reference).expanduser())
    is_a_runs = folder.name == "adapter" and (folder.parent / RECORD).is_file()
    if reference and (folder / ADAPTER_CONFIG).is_file() and not is_a_runs:
        return ModelSource(str(folder), str(folder))
    return models.find_model(context.cwd, reference, lambda damage: None)


def makers(context: Context, source: ModelSource) -> list[Run]:
    """The runs that it descends from, its own first."""
    return models.ancestry(context.cwd, source.adapter or source.base)


def reading(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    reference = arguments["source"]
    folder = context.cwd / Path(reference).expanduser()
    if reference != "last" and folder.is_dir():
        yield from uses.reading(folder)
    elif models.names_a_run(reference):
        yield uses.of_run(context, reference, trained=True)
    elif reference[0] in "./~":
        yield Use("read", folder)
    source = find(context, reference)
    yield from uses.reading(source.base, source.adapter)
    yield from (Use("read", run.path) for run in makers(context, source))
    if arguments["base"]:
        yield from uses.reading(located(arguments["base"], context.cwd))
    elif not source.is_remote and (named := named_base(context, source, Path(source.base))):
        yield from uses.reading(located(named[0], context.cwd))


def named_base(
    context: Context, source: ModelSource, folder: Path
) -> tuple[str, str | None] | None:
    """The model that it says it came from, and the revision."""
    if not source.run and (folder / ADAPTER_CONFIG).is_file():
        settings = adapter_settings(source.name, folder)
        name, revision = (settings.get(key) for key in ("base_model_name_or_path", "revision"))
        if isinstance(name, str) and name.strip():
            return name.strip(), revision if isinstance(revision, str) else None
    if runs := makers(context, source):
        start = models.started_from(runs[0])
        return start.base, start.revision
    return (name, None) if (name := card.read(folder).base) else None


def adapter_settings(name: str, folder: Path) -> dict[str, Any]:
    try:
        return {**json.loads((folder / ADAPTER_CONFIG).read_bytes())}
    except (OSError, ValueError, TypeError, RecursionError) as error:
        message = f"Can't read the {ADAPTER_CONFIG} of '{name}': {error}."
        raise InputError("carl.adapter.unavailable", message, "Mend it.") from error


def base_of(
    context: Context, arguments: Mapping[str, Any], named: tuple[str, str | None] | None
) -> tuple[str, str | None]:
    hint = "Give the folder or the Hub id of the model that it was tuned from, with --base."
    if not (arguments["base"] or named):
        message = f"'{arguments['source']}' doesn't say which model is its base."
        raise InputError("carl.genome.no_provenance", message, hint)
    said, revision = named or ("", None)
    name = located(arguments["base"] or said, context.cwd)
    # A Hub repository names its base only once it has been fetched.
    for use in uses.reading(name):
        context.require(use)
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise InputError("carl.model.unavailable", f"There is no folder {name}.", hint)
    return name, arguments["base_revision"] or (revision if name == said else None)
