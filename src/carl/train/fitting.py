"""Dropping the training rows that don't fit the model or its rewards."""

from collections.abc import Callable
from functools import partial

from carl.data.dataset import Dataset
from carl.data.rows import BadRow, Row
from carl.data.splits import some_of
from carl.evals import measures
from carl.evals.exam import keeping_enough
from carl.train import defaults, sets
from carl.train.plan import Plan
from carl.train.rewarding import rewards_of
from carl.train.schema import Stage


def fit_training_rows(plan: Plan, poll: Callable[[], None]) -> None:
    settings, encoder = plan.config.preprocessing, plan.encoder
    limit = min(settings.max_length or encoder.chat.context, encoder.chat.context)
    cut = limit if settings.overlong == "truncate" else None
    longest = 2

    def check(stages: list[Stage], row: Row) -> None:
        nonlocal longest
        poll()
        for name in rewards_of(stages):
            measures.check_gold(row, plan.scorers[name])
        methods = {stage.method for stage in stages}
        examples = encoder.examples(row, cut) if "sft" in methods else []
        examples += encoder.pair(row, cut).examples if methods & {*defaults.PAIRED} else []
        judged = encoder.judged(row, cut) if "kto" in methods else []
        examples += [example for reply, _ in judged for example in reply]
        lengths = [len(example.tokens) for example in examples]
        lengths += [len(encoder.prompt(row)) + 1] if "grpo" in methods else []
        if max(lengths, default=0) > limit:
            raise BadRow(f"being over {limit} tokens")
        longest = max([longest, *lengths])

    for name, dataset in plan.sets.items():
        users = [
            stage
            for stage in plan.stages
            if name in (sets.set_name(stage, plan.stages), sets.bad_name(stage, plan.stages))
        ]
        if users:
            plan.sets[name] = keeping_enough(dataset, partial(check, users), name)
    if "mix" in plan.sets:
        fits = partial(check, [stage for stage in plan.stages if not stage.data])
        plan.sets["mix"] = _fitted_mix(plan, fits)
    settings.max_length = limit if settings.max_length else longest


def _fitted_mix(plan: Plan, check: Callable[[Row], None]) -> Dataset:
    """Another row stands in for one that doesn't fit, so that the share holds."""
    mix = plan.sets["mix"]
    if count := sets.mix_wanted(plan.config, plan.sets["train"]):
        return keeping_enough(some_of(mix, count, check), lambda row: None, "mix")
    return keeping_enough(mix, check, "mix")
