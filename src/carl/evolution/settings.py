"""What an evolution was asked to do. It is stored, so that a resume does the same."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from carl.evolution import record
from carl.evolution.purse import Purse
from carl.evolution.targets.target import Kind, Target
from carl.llm import choosing
from carl.runtime.access.allowances import parse_dollars
from carl.runtime.access.places import project_of
from carl.runtime.operation import Context, Use
from carl.train.config import config_file
from carl_core.errors import InputError
from carl_core.paths import real

Settings = dict[str, Any]

_USUAL: dict[Kind, Settings] = {
    "task": {"max_calls": 2000, "dev_rows": 64, "test_rows": 500, "batch": 8},
    # Each of these calls carries a whole conversation, or is a whole task.
    "agent": {"max_calls": 400, "dev_rows": 24, "test_rows": 60, "batch": 4},
}
_ALWAYS: Settings = {"max_usd": "5", "patience": 8, "seed": 0}
_LEAST = {
    "max_calls": 1,
    "dev_rows": 2,
    "test_rows": 10,
    "batch": 1,
    "patience": 1,
    "max_length": 1,
}
_OF_AN_AGENT = ("examples", "tasks", "no_suite", "provider")
_MAY_CHANGE = ("max_calls", "max_usd", "proposer", "canary", "device")


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)


def _flag(name: str) -> str:
    return "--task" if name == "tasks" else f"--{name.replace('_', '-')}"


def _passed(given: Mapping[str, Any]) -> Settings:
    flags = {name: it for name, it in given.items() if name not in ("context", "resume", "dry_run")}
    return {name: it for name, it in flags.items() if it is not False and it not in (None, (), [])}


def kind_of(settings: Settings) -> Kind:
    return "task" if settings["config"] else "agent"


def from_flags(context: Context, given: Mapping[str, Any]) -> Settings:
    settings = _resumed(context, given) if given["resume"] is not None else _new(context, given)
    for name, least in _LEAST.items():
        if settings[name] is not None and settings[name] < least:
            raise _invalid(f"{_flag(name)} can't be {settings[name]}.", f"Give {least} or more.")
    settings["max_usd"] = f"{parse_dollars(settings['max_usd'], '--max-usd'):f}"
    if settings["canary"] is not None:
        from carl.evolution.deploying import flow

        flow.check_canary(settings["canary"])
    choice = proposer_of(context, settings)
    return settings | {"proposer": ":".join(filter(None, [choice.provider, choice.model]))}


def _new(context: Context, given: Mapping[str, Any]) -> Settings:
    passed, project = _passed(given), project_of(context)
    target, config = given["target"], given["config"]
    if target is not None and config is not None:
        raise _invalid("--config and --target each name a prompt.", "Give one of them.")
    if target and target.startswith("config:"):
        config, target = str(project / target.removeprefix("config:")), None
    file = None if target is not None else _config(context, config)
    if file and (strays := [_flag(name) for name in _OF_AN_AGENT if name in passed]):
        message = (
            f"{strays[0]} is for the agent's prompts, and a config has its own data and model."
        )
        raise _invalid(message, "Leave it out, or name a prompt with --target.")
    if file and not file.is_relative_to(project):
        message = f"{file} is outside this project, {project}."
        raise _invalid(message, "Run the command in its folder: a prompt belongs to a project.")
    examples = given["examples"] and str(real(context.cwd / Path(given["examples"]).expanduser()))
    stored = {name: given[name] for name in given if name not in ("context", "resume", "dry_run")}
    return (
        stored
        | _ALWAYS
        | _USUAL["task" if file else "agent"]
        | passed
        | {
            "config": file and str(file),
            "target": f"config:{file.relative_to(project)}" if file else target,
            "examples": examples or None,
            "tasks": [*given["tasks"]],
            "folder": str(real(context.cwd)),
        }
    )


def _config(context: Context, given: str | None) -> Path:
    if not (file := config_file(context.cwd, given)):
        raise InputError(
            "carl.config.invalid",
            "There is no carl.yaml here, whose system prompt could be evolved.",
            "Pass --config FILE, or --target with one of `carl evolve targets`.",
        )
    return real(file)


def _resumed(context: Context, given: Mapping[str, Any]) -> Settings:
    passed = _passed(given)
    if fixed := [_flag(name) for name in passed if name not in _MAY_CHANGE]:
        allowed = ", ".join(map(_flag, _MAY_CHANGE))
        raise _invalid(f"{fixed[0]} can't change on a resume.", f"Only these can: {allowed}.")
    if given["dry_run"]:
        raise _invalid("--dry-run is for a new evolution.", "`carl evolve show` shows an old one.")
    found = record.find(context, given["resume"]).read()
    if found["project"] != str(project_of(context)):
        message = f"Evolution {found['run_id']} belongs to {found['project']}."
        raise _invalid(message, "Resume it from that folder.")
    return dict(found["settings"]) | passed


def proposer_of(context: Context, settings: Settings) -> choosing.Choice:
    if settings["proposer"]:
        return choosing.named(context, settings["proposer"], "--proposer")
    if not (choice := choosing.choose(context)):
        raise InputError(
            "carl.llm.no_provider",
            "A chat model proposes the new prompts, and none is set up.",
            "Run `carl init`, or pass --proposer PROVIDER:MODEL. `local` needs no account.",
        )
    return choice


def target_uses(context: Context, settings: Settings) -> Iterator[Use]:
    if kind_of(settings) == "task":
        from carl.evolution.targets import task

        return task.uses(context, settings)
    from carl.evolution.targets.agent import opening

    return opening.uses(context, settings)


def open_target(context: Context, settings: Settings, purse: Purse, folder: Path) -> Target:
    if kind_of(settings) == "task":
        from carl.evolution.targets.task import Task

        return Task(context, settings, purse, folder)
    from carl.evolution.targets.agent import opening

    return opening.open_target(context, settings, purse, folder)
