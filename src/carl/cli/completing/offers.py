"""The words that may come next. Nothing here writes, asks or imports an operation."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from carl.cli import outline
from carl.cli.completing.table import Slot, config_keys, slots
from carl.runtime.index import GROUPS, OPERATIONS

_EVERYWHERE = (
    Slot("--json", "Print one JSON value."),
    Slot("--debug", "Show tracebacks."),
    Slot("--help", "Show what it takes."),
)


class Offer(NamedTuple):
    word: str
    about: str = ""


class Next(NamedTuple):
    named: Sequence[Offer] = ()
    takes: Sequence[str] = ()
    """As `Slot.takes`: what has to be looked up."""
    flag: str = ""
    """The `--name=` at the start of the word, which the offers come after."""


def subcommands(group: str, *, lasting: bool) -> Next:
    """A `lasting` process has a use for every operation."""
    names = [*(name for name, it in OPERATIONS.items() if it.command or lasting), *GROUPS]
    inside = [name for name in names if name.rpartition(".")[0] == group]
    return Next([Offer(name.rpartition(".")[2], outline.summary(name)) for name in inside])


def within(command: str, before: Sequence[str], word: str) -> Next:
    """`before` is the words between the command and this one."""
    flags = {it.flag: it for it in [*slots(command), *_EVERYWHERE] if it.flag}
    waiting, given, ended = None, 0, False
    for each in before:
        if waiting:
            waiting = None
        elif ended or each == "-" or not each.startswith("-"):
            given += 1
        elif each == "--":
            ended = True
        elif each in flags and flags[each].takes:
            waiting = flags[each]
    if waiting:
        # After `--set data.train=`, there may be a path.
        return Next(takes=["paths"]) if "keys" in waiting.takes and "=" in word else _value(waiting)
    if ended or not word.startswith("-"):
        places = [it for it in slots(command) if not it.flag]
        if given < len(places) or (places and "many" in places[-1].takes):
            return _value(places[min(given, len(places) - 1)])
        if ended or word or places:
            return Next()
    flag, equals, _ = word.partition("=")
    if equals:
        return _value(flags.get(flag, Slot()))._replace(flag=f"{flag}=")
    return Next([Offer(it.flag, it.about) for it in flags.values()])


def _value(slot: Slot) -> Next:
    keys = [f"{key}=" for key in config_keys()] if "keys" in slot.takes else []
    last = [Offer("last", "The newest.")] if "last" in slot.takes else []
    return Next([*last, *map(Offer, [*slot.choices, *keys])], slot.takes)


def runs(cwd: Path) -> Iterator[Offer]:
    """From the folders alone, since the registry brings its index up to date as it reads."""
    from carl.runtime import registry
    from carl.runtime.project import find_project, runs_folder, user_state
    from carl.runtime.runs import RECORD, Run

    found = [Run(it.parent) for it in runs_folder(cwd).glob(f"*/{RECORD}")]
    if project := find_project(cwd):
        loose = (Run(it.parent) for it in user_state().glob(f"runs/*/{RECORD}"))
        found += [run for run in loose if run.began_in(project)]
    # `carl run list` is where a damaged one is reported.
    for run in registry.newest_first(found, lambda damage: None):
        yield Offer(run["run_id"], f"{run['name']}, {run['status']}")
