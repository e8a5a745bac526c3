"""`carl export`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from carl.runtime.models import EXPORT_RECORD, ModelSource, find_model
from carl.runtime.operation import About, Context, Device, Use, operation
from carl.runtime.settings import setting
from carl.ship import destination
from carl.ship.choices import Format, LlamaCpp, Precision, default_folder, effects_of, settle
from carl_core.files import atomic_path
from carl_core.paths import real


class _Rejected(Exception):
    """Leaves the atomic write without finishing it."""


def _exit_code(result: dict[str, Any]) -> int:
    return 3 if result["verification"]["status"] == "failed" else 0


def _folder(context: Context, source: ModelSource, kind: str | None, output: str | None) -> Path:
    return real(context.cwd / Path(output or default_folder(source, kind)).expanduser())


def _effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    yield from effects_of(context, arguments)
    source = find_model(context.cwd, arguments["run"], lambda error: None)
    folder = _folder(context, source, arguments["format"], arguments["output"])
    yield from (Use("write", folder), Use("write", folder / EXPORT_RECORD))


@operation(_effects, exit_code=_exit_code)
def export(
    context: Context,
    run: Annotated[
        str, About("A run, an adapter or a model.", metavar="RUN", positional=True)
    ] = "last",
    format: Format = None,
    output: Annotated[
        str | None, About("A new folder. By default, NAME-FORMAT.", metavar="FOLDER")
    ] = None,
    precision: Precision = None,
    overwrite: Annotated[bool, About("Replace an earlier export in that folder.")] = False,
    no_verify: Annotated[bool, About("Don't reload the export and check it.")] = False,
    llama_cpp: LlamaCpp = None,
    device: Device = None,
) -> dict[str, Any]:
    source = find_model(context.cwd, run, context.warn_of)
    choices = settle(context, source, format, precision, llama_cpp)
    folder = _folder(context, source, format, output)
    destination.check(folder, context.cwd, overwrite=overwrite)
    from carl.ship.building import Builder

    builder = Builder(choices, context, setting("device", context.cwd, device))
    if source.run and source.run.read()["status"] == "gate_failed":
        builder.warn("carl.export.gate_failed", f"Run {source.run.id} failed its eval gate.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        with atomic_path(folder) as scratch:
            scratch.mkdir()
            result = builder.build(scratch, verify=not no_verify)
            if _exit_code(result):
                raise _Rejected
            # Something may have been put there in the meantime.
            destination.check(folder, context.cwd, overwrite=overwrite)
    except _Rejected:
        return result | {"output": None, "warnings": builder.warnings}
    return result | {"output": str(folder), "warnings": builder.warnings}
