"""What a run will do, for whoever is asked to approve it."""

from collections.abc import Callable, Iterator

import yaml

from carl.runtime.operation import Context, Use
from carl.train import defaults, sets
from carl.train.needs import data_uses
from carl.train.plan import outline
from carl.train.schema import Config
from carl_core.errors import InputError


def described(config: Config, context: Context, allowed: Callable[[Use], bool]) -> str:
    given = config.model_dump(mode="json", exclude_unset=True)
    blocks = {key: value for key, value in given.items() if value != {}}
    lines = yaml.safe_dump(blocks, sort_keys=False, allow_unicode=True).splitlines()
    if all(map(allowed, data_uses(config))):
        try:
            lines += [f"# {each}" for each in _from_the_data(config, context)]
        except InputError as error:
            lines.append(f"# As it stands, this will fail: {error.message}")
    return "\n".join(lines)


def _from_the_data(given: Config, context: Context) -> Iterator[str]:
    config, stages, rows = outline(given, context.poll)
    lora = config.model.lora
    counts = ", ".join(f"{len(each.rows)} {name}" for name, each in rows.items())
    yield f"Rows, before any are dropped for their length: {counts}"
    for stage in stages:
        count = len(sets.rows_for(stage, stages, rows))
        defaults.fill_controls(stage, count, lora=lora is not None)
        length = f"{defaults.steps_of(stage, count)} steps of {stage.batch_size} rows"
        rewards = f", reward {' + '.join(stage.rewards or [])}" * (stage.method == "grpo")
        yield f"{stage.method.upper()}: {length}, learning rate {stage.learning_rate:g}{rewards}"
    yield "Trains all weights" if lora is None else "Trains a LoRA adapter"
    if "test" in rows:
        yield f"Eval: scorer {config.eval.scorer}, gate {config.eval.gate or 'not set'}"
