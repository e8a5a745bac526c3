"""Refusing what a backend can't honour. Accepting it and doing something else would be worse."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from pydantic import BaseModel

from carl.runtime.manual import page
from carl.runtime.validation import Schema
from carl.runtime.yaml_file import Document
from carl.train import launcher
from carl.train.backends.backend import Backend, Options
from carl.train.schema import Coherence, Config, Controls, Stage
from carl_core.errors import CarlError, InputError

Own = TypeVar("Own", bound=Options)

BASIC = frozenset(
    {
        *("model.base", "model.lora.rank", "model.lora.alpha"),
        *("training.steps", "training.epochs", "training.batch_size", "training.learning_rate"),
        *("training.seed", "training.beta", "training.rewards", "training.max_new_tokens"),
        # These are CARL's own work, whoever trains.
        *("training.method", "training.stages", "training.log_to", "training.eval_every"),
        *("training.max_usd", "training.max_minutes"),
        *("training.backend", "training.backend_options"),
    }
)
ALL_WEIGHTS = "model.lora: null"
"""Named in `honours` by a backend that can train without an adapter."""
OF_GRPO = (
    *("group_size", "temperature", "reward_weights", "best_reward", "kl", "scale_rewards"),
    *("clip", "iterations", "coherence", "trap_patience"),
)


def unsupported(backend: str, what: str, hint: str) -> InputError:
    return InputError("carl.config.unsupported", f"The {backend} backend can't {what}.", hint)


def options_of(kind: type[Own], config: Config) -> Own:
    given = Document()
    given.value = config.training.backend_options or {}
    schema = Schema(kind, f"{page('backends.md')} describes each backend's options.")
    try:
        return schema.validate(given)
    except InputError as error:
        error.message = f"training.backend_options of {config.training.backend}: {error.message}"
        if not kind.model_fields:
            error.message = f"The {config.training.backend} backend takes no backend_options."
            error.hint = "Remove training.backend_options."
        raise


def refuse_unsupported(backend: Backend, config: Config, stages: Sequence[Stage]) -> None:
    options_of(backend.options, config)
    for stage in stages:
        if stage.method not in backend.methods:
            from carl.train.backends.finding import able_to

            others = " or ".join(able_to(stage.method))
            does = ", ".join(backend.methods)
            hint = f"It does {does}. Try --backend {others}, or set training.backend."
            raise unsupported(backend.name, f"train with {stage.method.upper()}", hint)
    if launcher.processes() and backend.name != "native":
        hint = "Run `carl train` by itself, or use --backend native."
        raise unsupported(backend.name, "run under accelerate launch or torchrun", hint)
    known = BASIC | backend.honours
    if keys := [key for key in dict.fromkeys(changed_keys(config, stages)) if key not in known]:
        hint = f"Remove {'it' if len(keys) == 1 else 'them'}, or use --backend native."
        raise unsupported(backend.name, f"honour {', '.join(keys)}", hint)


def require_available(backend: Backend) -> None:
    if not (found := backend.availability()).ready:
        message = f"The {backend.name} backend can't run here: {found.detail}."
        raise CarlError("carl.backend.unavailable", message, found.how)


def changed_keys(config: Config, stages: Sequence[Stage]) -> Iterator[str]:
    """Those of `model` and `training` that differ from their defaults, and that a stage reads."""
    model, training = config.model, config.training
    yield from (f"model.{key}" for key in _changed(model) if key != "lora")
    yield from (
        (f"model.lora.{key}" for key in _changed(model.lora)) if model.lora else [ALL_WEIGHTS]
    )
    yield from (f"training.{key}" for key in _changed(training) if key not in Controls.model_fields)
    for stage in stages:
        for key in _changed(stage):
            idle = key in OF_GRPO and stage.method != "grpo"
            idle |= key == "coherence" and stage.coherence.kind == Coherence().kind
            if key in Controls.model_fields and not idle:
                yield f"training.{key}"


def _changed(block: BaseModel) -> Iterator[str]:
    for key, field in type(block).model_fields.items():
        value, default = getattr(block, key), field.get_default(call_default_factory=True)
        # `compile: false` asks for nothing.
        if value != default and not (value is False and default is None):
            yield key
