"""`carl project init`, and the sample project."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from carl.runtime import gate, trust
from carl.runtime.operation import About, Context, Use, operation
from carl.runtime.project import CONFIG_NAME, find_project
from carl_core.errors import InputError
from carl_core.files import write_text
from carl_core.paths import real

STARTER = """\
# This file makes the folder a CARL project. `carl env` fills it in from a few answers.
# To write it yourself, only these two keys are needed:
#
# model:
#   base: HuggingFaceTB/SmolLM2-135M-Instruct
# data:
#   train: rows.csv
"""


def is_starter(file: Path) -> bool:
    """Nobody has changed it, so replacing it loses nothing."""
    small = file.is_file() and file.stat().st_size == len(STARTER)
    return small and file.read_bytes() == STARTER.encode()


def located(context: Context, folder: str) -> Path:
    return real(context.cwd / Path(folder).expanduser())


def _effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    yield Use("write", located(context, arguments["folder"]) / CONFIG_NAME)


@operation(_effects)
def init_project(
    context: Context,
    folder: Annotated[str, About("It is made if need be.", positional=True)] = ".",
) -> dict[str, Any]:
    place = located(context, folder)
    from_nothing = check_place(place)
    if created := not os.path.lexists(place / CONFIG_NAME):
        place.mkdir(parents=True, exist_ok=True)
        write_text(place / CONFIG_NAME, STARTER)
    _trust_if(from_nothing, context, place)
    around = find_project(place.parent)
    return {
        "folder": str(place),
        "created": created,
        "trusted": trust.is_trusted(place),
        "inside": around and str(around),
    }


def make_sample(context: Context, place: Path) -> bool:
    """False if it is there already."""
    from_nothing = check_place(place)
    if all((place / name).is_file() for name in (CONFIG_NAME, "tickets.csv", "held-out.csv")):
        return False
    gate.run("demo", {"copy_to": str(place)}, context)
    _trust_if(from_nothing, context, place)
    return True


def check_place(place: Path) -> bool:
    """Whether there is nothing there yet. It raises if a project can't be."""
    if real(Path.home()).is_relative_to(place):
        raise InputError(
            "carl.project.home",
            f"{place} holds your whole home, so it can't be a project.",
            "Name a folder for it: `carl project init my-project`.",
        )
    nearest = next(each for each in (place, *place.parents) if os.path.lexists(each))
    if not nearest.is_dir():
        raise InputError("carl.usage.invalid", f"{nearest} is not a folder.", "Give another name.")
    if (place / CONFIG_NAME).is_dir():
        raise InputError("carl.usage.invalid", f"{place / CONFIG_NAME} is a folder.", "Rename it.")
    return not (place.exists() and any(place.iterdir()))


def _trust_if(from_nothing: bool, context: Context, place: Path) -> None:
    if from_nothing and not context.principal.is_agent:
        trust.acknowledge(place)
