"""What `carl evolve` asks of the agent's side: its targets, their effects, and one of them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

from carl.agent.skills import library
from carl.autonomy.suite.task import Task
from carl.evolution.purse import Purse
from carl.evolution.record import reading
from carl.evolution.targets.agent import cases, tasks, texts
from carl.evolution.targets.agent.cases import Case
from carl.evolution.targets.agent.texts import Text
from carl.evolution.targets.target import Target
from carl.llm import choosing
from carl.runtime import registry
from carl.runtime import uses as needs
from carl.runtime.access.places import project_of
from carl.runtime.extras import require_extra
from carl.runtime.operation import UNCONFINED, Context, Use
from carl.runtime.runs import Run
from carl_core.comparison import MIN_ROWS
from carl_core.errors import CarlError, InputError, too_new
from carl_core.files import to_json, write_private
from carl_core.hashing import hash_value
from carl_core.paths import real

Settings = Mapping[str, Any]
Sides = dict[str, list[Case]]
EXAMPLES = "examples.json"
FORMAT = 1


def listed(context: Context) -> list[dict[str, Any]]:
    found = texts.every(context, context.warn_of).values()
    return [{"key": each.key, "about": each.about, "text": each.current} for each in found]


def uses(context: Context, settings: Settings) -> Iterator[Use]:
    yield Use("read")
    if (folder := project_of(context) / library.IN_A_PROJECT) == real(folder) and folder.exists():
        yield Use("read", folder, screened=True)
    text, choice = texts.named(context, settings["target"]), _choice(context, settings)
    yield from (text.use, *needs.reading(settings["examples"]), *choosing.uses(choice))
    if choice.may_cost:
        yield Use("spend", dollars=Decimal(settings["max_usd"]))
    if _tasks(text, settings):
        # Its agent works in a scratch state, where this policy doesn't reach.
        yield UNCONFINED


def open_target(context: Context, settings: Settings, purse: Purse, folder: Path) -> Target:
    from carl.evolution.targets.agent.scoring import AgentText

    text, choice = texts.named(context, settings["target"]), _choice(context, settings)
    file = folder / EXAMPLES
    if not file.exists():
        sides = _gathered(context, text, settings, choice)
        _require_enough(sides, text, settings)
        known = texts.every(context, context.warn_of).values()
        stored = {
            "format": FORMAT,
            "others": {it.key: it.current for it in known if _is_for_the_suite(it)},
            "sides": {side: [each.to_dict() for each in own] for side, own in sides.items()},
        }
        write_private(file, to_json(stored))
    # New trajectories add test examples, and the old ones stay among them.
    test_set = hash_value([str(project_of(context)), text.key, settings["examples"]])
    count_use = partial(registry.count_test_set_use, test_set, Run(folder))
    return AgentText(context, text, *_read(file), choice, purse, count_use)


def _is_for_the_suite(text: Text) -> bool:
    return text.key == tasks.CODE_SKILL or (not text.skill and text.current != text.written)


def _read(file: Path) -> tuple[dict[str, str], Sides]:
    with reading(file):
        stored = json.loads(file.read_bytes())
        if stored["format"] > FORMAT:
            raise too_new(str(file), stored["format"], FORMAT)
        sides = {side: [*map(Case.from_dict, stored["sides"][side])] for side in cases.SIDES}
        return stored["others"], sides


def _choice(context: Context, settings: Settings) -> choosing.Choice:
    return choosing.require(context, settings["provider"], settings["model"])


def _tasks(text: Text, settings: Settings) -> list[Task]:
    if settings["no_suite"] and settings["tasks"]:
        message = "--task names tasks of the suite, and --no-suite leaves it out."
        raise InputError("carl.usage.invalid", message, "Give one of them.")
    found = [] if settings["no_suite"] else tasks.playing_a_part(text.key, settings["tasks"])
    if settings["tasks"] and not found:
        others = ", ".join(each.name for each in tasks.playing_a_part(text.key, ()))
        hint = f"It does in {others}." if others else "It does in no task, so leave out --task."
        raise InputError("carl.usage.invalid", f"{text.key} plays no part in those tasks.", hint)
    return found


def _playable(context: Context, task: Task) -> bool:
    try:
        for extra in ("autonomy",) * task.is_note + task.extras:
            require_extra(extra)
    except CarlError as error:
        context.warn_of(
            CarlError(error.code, f"{task.name} is left out. {error.message}", error.hint)
        )
        return False
    return True


def _gathered(context: Context, text: Text, settings: Settings, choice: choosing.Choice) -> Sides:
    from carl.evolution.targets.agent import gathering

    suite = [each for each in _tasks(text, settings) if _playable(context, each)]
    most, seed = {"dev": settings["dev_rows"], "test": settings["test_rows"]}, settings["seed"]
    if file := settings["examples"]:
        return cases.chosen(gathering.from_file(context, text, Path(file)), suite, most, seed)
    anywhere = settings["provider"] or choice.provider == "local"
    found = gathering.from_records(context, text, None if anywhere else choice)
    return cases.chosen(found, suite, most, seed)


def _require_enough(sides: Mapping[str, Sequence[Case]], text: Text, settings: Settings) -> None:
    train, dev, test = (len(sides[side]) for side in cases.SIDES)
    if train and dev and test >= MIN_ROWS:
        return
    more = max(2 * (MIN_ROWS - test), 4)
    how = "Add to --examples" if settings["examples"] else "Record, or give with --examples,"
    hint = f"{how} about {more} more different requests in which the agent has it"
    if (settings["no_suite"] or settings["tasks"]) and tasks.playing_a_part(text.key, ()):
        hint += f", or leave out {'--no-suite' if settings['no_suite'] else '--task'}"
    raise InputError(
        "carl.data.too_few_rows",
        f"{text.key} has {train} examples to learn from, {dev} to rank by and {test} to test on. "
        f"It takes one of each, and under {MIN_ROWS} test examples no text can be shown better.",
        f"{hint}. Half of all requests are held out.",
    )
