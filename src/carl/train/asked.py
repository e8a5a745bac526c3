"""The config, the run or the proposal that the arguments of `carl train` ask for."""

from collections.abc import Mapping
from typing import Any

from carl.data.columns import parse_columns
from carl.runtime import registry
from carl.runtime.operation import Context
from carl.runtime.runs import CONFIG, Run
from carl.train.config import Override, config_file, load_config, parse_set
from carl.train.proposals import taking
from carl.train.proposals.store import Proposal
from carl.train.schema import Config
from carl_core.errors import InputError

_HOW_IT_RUNS = ("token_budget", "attention", "processes", "strategy", "max_usd", "max_minutes")
_OF_A_SERVER = ("server", "port", "wait", "reset", "timeout")
_OF_VLLM = ("url", "timeout", "group_port", "gpu_memory_utilization", "sleep")
_OF_A_BACKEND = (*_OF_A_SERVER, *(f"vllm.{key}" for key in _OF_VLLM))
SAFE_ON_RESUME: tuple[str, ...] = (
    *(f"training.{key}" for key in _HOW_IT_RUNS),
    *(f"training.backend_options.{key}" for key in _OF_A_BACKEND),
)
_OF_TRAINING = ("backend", "processes", "strategy", "max_usd", "max_minutes")


def config_and_run(context: Context, arguments: Mapping[str, Any]) -> tuple[Config, Run | None]:
    """The config that the arguments ask for, and the run that they resume, if any."""
    overrides = overrides_of(arguments)
    if proposal := proposal_of(context, arguments):
        return taking.config_of(proposal, context, arguments["settings"]), None
    if arguments["resume"] is None:
        return load_config(
            config_file(context.cwd, arguments["config"]), overrides, context.cwd
        ), None
    if refused := _changing_flags(arguments):
        raise InputError(
            "carl.usage.invalid",
            f"{refused[0]} can't be used with --resume: a run keeps the config that it began with.",
            f"Only training.{', '.join(_HOW_IT_RUNS)} and where a backend finds its server"
            " may be set. For anything else, start a new run.",
        )
    run = registry.find(context.cwd, arguments["resume"], context.warn_of, trained=True)
    registry.check_resumable(run)
    config = load_config(run.path / CONFIG, overrides, context.cwd)
    if config.preprocessing.chat_template == "auto":
        # Its config is from before this key, when the model's own template was always used.
        config.preprocessing.chat_template = "model"
    return config, run


def proposal_of(context: Context, arguments: Mapping[str, Any]) -> Proposal | None:
    if not arguments["from_queue"] and arguments["proposal"] is None:
        return None
    if refused := _changing_flags(arguments) + ["--resume"] * (arguments["resume"] is not None):
        raise InputError(
            "carl.usage.invalid",
            f"{refused[0]} can't be used with --from-queue: a proposal is trained as it stands.",
            "Leave another with `carl queue propose RUN --set KEY=VALUE --reason TEXT`.",
        )
    return taking.chosen(context, arguments["proposal"])


def _changing_flags(arguments: Mapping[str, Any]) -> list[str]:
    flags = [flag for key, _, flag in overrides_of(arguments) if key not in SAFE_ON_RESUME]
    return flags + ["--config"] * bool(arguments["config"])


def overrides_of(arguments: Mapping[str, Any]) -> list[Override]:
    keys = {"model": "model.base", "data": "data.train", "method": "training.method"}
    keys |= {flag: f"training.{flag}" for flag in _OF_TRAINING}
    overrides: list[Override] = [
        (key, str(arguments[flag]), f"--{flag.replace('_', '-')}")
        for flag, key in keys.items()
        if arguments[flag] is not None
    ]
    if arguments["columns"] is not None:
        overrides.append(("data.columns", parse_columns(arguments["columns"]), "--columns"))
    return overrides + [parse_set(assignment) for assignment in arguments["settings"]]
