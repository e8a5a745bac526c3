"""Writes what Tab offers, from the operations. Run it after changing a flag or a config key."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import get_origin

from carl.cli import outline
from carl.cli.completing.table import FILE, Slot
from carl.runtime.index import OPERATIONS
from carl.runtime.operation import Parameter
from carl.runtime.validation import keys
from carl.train.schema import Config
from carl_core.files import write_text

_CHOICE = r"[a-z][a-z0-9_-]*(?=[,;.](?: |$)| or |$)"
_CHOICES = re.compile(rf"(?:^|: |[Oo]ne of |also |from )({_CHOICE}(?:(?:, | or ){_CHOICE})+)")
_LISTED_BY = {"PROVIDER": "ask", "SCORER": "eval.score"}
"""Many commands take these, and the help of one lists the choices."""
_RUN = re.compile(r"^(?:A|The)(?: \w+)? run\b|^Runs\b| or (?:a )?run\.")
_PATH = re.compile(r"\b(?:files?|folder|an adapter|JSON Lines)\b")
_PATH_NAMES = {"file", "folder", "path", "data", "recipe", "prompts", "argv", "command", "scorer"}


def _slots(parameters: list[Parameter]) -> Iterator[Slot]:
    described = ""
    for each in parameters:
        about = each.about
        described = described if about.help.startswith("The same.") else about.help
        flag, summary = outline.flag(each), re.split(r"(?<=\.) (?=[A-Z`'])", about.help)[0]
        if each.type in (bool, bool | None):
            yield Slot(flag, summary)
            continue
        place = ("", "") if about.positional else (flag, summary)
        yield Slot(*place, [*_takes(each, described)], _choices(each))


def _choices(parameter: Parameter) -> list[str]:
    if re.fullmatch(r"[a-z]+(\|[a-z]+)+", metavar := parameter.about.metavar or ""):
        return metavar.split("|")
    if command := _LISTED_BY.get(metavar):
        parameter = next(it for it in outline.parameters(command) if it.about.metavar == metavar)
    listed = _CHOICES.findall(re.sub(r" \(.*?\)", "", parameter.about.help))
    return [choice for it in listed for choice in re.split(", | or ", it)]


def _takes(parameter: Parameter, described: str) -> Iterator[str]:
    metavar = parameter.about.metavar
    yield "value"
    if get_origin(parameter.type) is Sequence:
        yield "many"
    if parameter.type in (int, float, int | None, float | None):
        return
    names = {*(metavar or parameter.name).lower().split("|")}
    if names & _PATH_NAMES or (metavar not in ("TEXT", "GLOB") and _PATH.search(described)):
        yield "paths"
    if runs := metavar == "RUN" or _RUN.search(described):
        yield "runs"
    if runs or "`last`" in described:
        yield "last"
    if parameter.name == "settings":
        yield "keys"


def table() -> str:
    """JSON with a line for each flag, so that a change is a small diff."""
    paths = [*keys(Config)]
    # A list's items are reached by their number.
    leaves = [it for it in paths if not any(other[:-1] == it for other in paths)]
    settable = [".".join(it) for it in leaves if "stages" not in it[:-1]]
    commands = []
    for name in [*outline.DOORS, *OPERATIONS]:
        lines = ",".join(f"\n  {json.dumps(it)}" for it in _slots(outline.parameters(name)))
        commands.append(f'"{name}": [{lines}]')
    listed = ",\n".join(commands)
    return f'{{"keys": {json.dumps(settable, indent=2)},\n"commands": {{\n{listed}\n}}}}\n'


if __name__ == "__main__":
    write_text(FILE, table())
