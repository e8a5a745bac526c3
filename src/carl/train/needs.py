"""What it takes to plan or train a config, for an operation to declare."""

from collections.abc import Iterator
from pathlib import Path

from carl.data.sources import reading
from carl.evals import lineage
from carl.evals.user_scorer import split_reference
from carl.runtime import uses
from carl.runtime.models import ancestry
from carl.runtime.operation import Use
from carl.train.schema import Config


def data_uses(config: Config) -> Iterator[Use]:
    """Enough for `plan.outline`."""
    models = (config.model.base, config.model.start_adapter)
    return reading(*(each for each in config.sources() if each not in models))


def plan_uses(config: Config, cwd: Path) -> Iterator[Use]:
    yield from reading(*config.sources())
    yield from lineage.reads(ancestry(cwd, config.model.base, config.model.start_adapter))
    for reference in filter(None, map(split_reference, config.scorer_names())):
        yield from uses.running(reference[0])
