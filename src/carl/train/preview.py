"""What a run will do, for whoever is asked to approve it, and for a dry run."""

from collections.abc import Callable, Iterator
from typing import Any

import yaml

from carl.runtime.operation import Context, Use
from carl.runtime.runs import Run, is_out
from carl.train import defaults, sets
from carl.train.compute import sending
from carl.train.compute.target import Target
from carl.train.needs import data_uses
from carl.train.plan import Plan
from carl.train.planning import outline
from carl.train.schema import Config
from carl.train.spending import Quote
from carl_core.errors import CarlError, InputError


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


def elsewhere(
    target: Target, config: Config, run: Run | None, allowed: Callable[[Use], bool]
) -> Iterator[str]:
    if run and is_out(run.read()):
        yield f"# It takes up its job at {target.address}."
        return
    yield f"# Its model, data and code go to {target.address}, to be trained there."
    if target.paid and all(map(allowed, target.uses())):
        try:
            quote = target.quote(config, run)
            yield from (f"# {line}" for line in (quote.lines() if quote else ()))
        except CarlError as error:
            yield f"# The price isn't known: {error.message}"


def quote_for(plan: Plan, run: Run | None, target: Target | None) -> Quote | None:
    return target.quote(plan.config, run) if target else plan.backend.quote(plan, run)


def with_terms(
    result: dict[str, Any], plan: Plan, run: Run | None, target: Target | None, device: str | None
) -> dict[str, Any]:
    """A dry run's result, with the price and what would be sent."""
    try:
        quote = quote_for(plan, run, target)
        objection: CarlError | None = quote.objection() if quote else None
    except CarlError as error:
        quote, objection = None, error
    if objection:
        message = f"{objection.message} {objection.hint or ''}".strip()
        plan.warnings.append({"code": objection.code, "message": message})
    job = sending.described(target, plan, run, device, quote) if target else None
    lines = [f"Sends: {each}" for each in job["uploads"]] if job else []
    if job:
        lines.append(f"To {job['address']}: {job['bytes'] / 1e6:.1f} MB, with CARL's own source")
    return result | {
        "summary": [*result["summary"], *lines, *(quote.lines() if quote else ())],
        "warnings": plan.warnings,
        "compute": job,
        "price": quote.described() if quote else None,
    }
