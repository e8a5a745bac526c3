"""What is worth a warning in a plan that can still be carried out."""

from collections.abc import Iterator

from carl.train.plan import Plan
from carl.train.schema import Config
from carl_core.comparison import MIN_ROWS


def cautions(given: Config, plan: Plan) -> Iterator[tuple[str, str]]:
    """Codes and messages. `given` is the config as the user wrote it."""
    for name, rows in plan.sets.items():
        if rows.dropped:
            yield (
                "carl.data.dropped",
                f"Dropped {name} rows of {rows.name}: {rows.describe_drops()}.",
            )
    if "test" in plan.sets and (count := len(plan.sets["test"].rows)) < MIN_ROWS:
        yield (
            "carl.eval.few_rows",
            (
                f"There are {count} test rows and a verdict needs {MIN_ROWS}, so this run can't be "
                "shown to be better. Add rows, or raise data.eval_fraction."
            ),
        )
    if not plan.encoder.chat.has_own_template:
        yield (
            "carl.model.no_template",
            (
                "The model has no chat template, so a plain 'User: ... Assistant:' one is used. "
                "It is saved with the result."
            ),
        )
    for stage in plan.stages:
        if stage.warmup >= plan.steps(stage):
            yield (
                "carl.config.long_warmup",
                (
                    f"A warm-up of {stage.warmup:g} outlasts the {plan.steps(stage)} steps of "
                    f"{stage.method.upper()}, so the learning rate is never reached."
                ),
            )
    for what in _unused(given, plan):
        yield "carl.config.unused", f"Not used: {what}."


def _unused(given: Config, plan: Plan) -> Iterator[str]:
    training = given.training
    if training.stages and plan.config.training.method != "cascade":
        yield "training.stages, since the method is not cascade"
    if all(stage.method != "grpo" for stage in plan.stages):
        is_set = {
            "rewards": training.rewards,
            "kl": training.kl,
            "coherence": training.coherence.kind != "none",
        }
        yield from (
            f"training.{key}, since there is no GRPO stage" for key in is_set if is_set[key]
        )
    if given.data.dev and "dev" not in plan.sets:
        yield "data.dev, since training.eval_every is not set"
    if given.eval.pattern and "regex" not in plan.scorers:
        yield "eval.pattern, since no scorer or reward is regex"
