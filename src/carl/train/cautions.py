"""What is worth a warning in a plan that can still be carried out."""

from collections.abc import Iterator

from carl.data.doubts import DOUBTFUL
from carl.evals.environments.environment import Environment
from carl.evals.judging import families
from carl.evals.judging.panel import Panel
from carl.evals.measures import doubt_about_gold
from carl.evals.scorers import JUDGE, BuiltIn
from carl.train import defaults, sets
from carl.train.plan import Plan
from carl.train.resonants import pinning
from carl.train.schema import Config
from carl_core.comparison import MARGIN, MIN_ROWS, compare


def cautions(given: Config, plan: Plan) -> Iterator[tuple[str, str]]:
    """Codes and messages. `given` is the config as the user wrote it."""
    for name, rows in plan.sets.items():
        if rows.dropped:
            yield (
                "carl.data.dropped",
                f"Dropped {name} rows of {rows.name}: {rows.describe_drops()}.",
            )
    doubts = dict.fromkeys(doubt for rows in plan.sets.values() for doubt in rows.doubts)
    yield from ((DOUBTFUL, doubt) for doubt in doubts)
    for name, exam in plan.exams.items():
        if count := exam.dataset.model_written:
            yield (
                "carl.eval.model_written",
                (
                    f"{count} of the {len(exam.rows)} {name} rows are model-written, so a gain on "
                    f"them may not hold on real ones. Take them out of {exam.dataset.name}."
                ),
            )
    if short := _mix_is_too_small(plan):
        yield "carl.data.mix_short", short
    if "test" in plan.sets and (count := len(plan.sets["test"].rows)) < MIN_ROWS:
        more = "list more in data.eval_ids" if given.data.eval_ids else "raise data.eval_fraction"
        yield (
            "carl.eval.few_rows",
            (
                f"There are {count} test rows and a verdict needs {MIN_ROWS}, so this run can't be "
                f"shown to be better. Add rows, or {more}."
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
    elif (given.preprocessing.chat_template, plan.config.preprocessing.chat_template) == (
        "auto",
        "plain",
    ):
        yield (
            "carl.model.untrained_tokens",
            (
                "This model was never taught the token that ends a turn in its chat template, and "
                "LoRA can't teach it. So a plain 'User: ... Assistant:' template is used, and "
                "saved with the result. `preprocessing.chat_template: model` insists on its own."
            ),
        )
    yield from (("carl.eval.gold_fails", doubt) for doubt in _doubts(plan))
    if unplayed := _episodes_go_unplayed(plan):
        yield "carl.eval.no_episodes", unplayed
    for panel in panels_of(plan)[:1]:
        yield from families.cautions(panel.settings)
    if hopeless := _retain_is_too_small(plan):
        yield "carl.eval.few_rows", hopeless
    for stage in plan.stages:
        if stage.warmup >= plan.steps(stage):
            yield (
                "carl.config.long_warmup",
                (
                    f"A warm-up of {stage.warmup:g} outlasts the {plan.steps(stage)} steps of "
                    f"{stage.method.upper()}, so the learning rate is never reached."
                ),
            )
    yield from pinning.doubts(plan.stages)
    for what in _unused(given, plan):
        yield "carl.config.unused", f"Not used: {what}."


def panels_of(plan: Plan) -> list[Panel]:
    measures = [*plan.scorers.values(), *(exam.measure for exam in plan.exams.values())]
    return [*dict.fromkeys(each for each in measures if isinstance(each, Panel))]


def _doubts(plan: Plan) -> Iterator[str]:
    exams = [plan.exams[name] for name in ("test", "retain") if name in plan.exams]
    found = [exam.doubt() for exam in exams]
    for stage in plan.stages:
        # A user's own reward is tried on gold replies when its stage is built, in whole groups.
        for name in stage.rewards or [] if stage.method == "grpo" else []:
            if isinstance(scorer := plan.scorers[name], BuiltIn):
                found.append(doubt_about_gold(plan.rows(stage), plan.encoder, scorer))
    yield from dict.fromkeys(filter(None, found))


def _episodes_go_unplayed(plan: Plan) -> str | None:
    exam, environment = plan.exams.get("test"), plan.environment(plan.stages[-1])
    if not exam or not environment or isinstance(exam.measure, str | Environment):
        return None
    return (
        f"Training plays {environment.name}, but {exam.scorer_name} scores only the first reply "
        "to a held-out row, even if that is a call. Remove eval.scorer to score whole episodes."
    )


def _mix_is_too_small(plan: Plan) -> str | None:
    train, mix = plan.sets["train"], plan.sets.get("mix")
    wanted = sets.mix_wanted(plan.config, train)
    if not mix or not wanted or (count := len(mix.rows)) >= wanted:
        return None
    return (
        f"data.mix.share takes {wanted} rows, and {mix.name} has {count} to give. All are used, "
        f"and make {count / (count + len(train.rows)):.1%} of the training rows."
    )


def _retain_is_too_small(plan: Plan) -> str | None:
    """Whether even a model that hasn't changed could not be shown to be no worse."""
    exam, margin = plan.exams.get("retain"), plan.retain_margin
    if not exam or not isinstance(exam.measure, BuiltIn):
        return None
    margin, same = MARGIN if margin is None else margin, [1] * len(exam.rows)
    if compare(same, same).no_worse(margin):
        return None
    return (
        f"With {len(same)} retain rows, even unchanged answers can't be shown to be within "
        f"{margin:g} of the starting model's. Add rows, or raise eval.retain.margin."
    )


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
    if training.beta and all(stage.method not in defaults.WITH_BETA for stage in plan.stages):
        yield "training.beta, since there is no DPO stage (GRPO's KL weight is training.kl)"
    if all(stage.data for stage in plan.stages):
        unused = "data.train" + " and data.mix" * bool(given.data.mix)
        yield f"the training rows of {unused}, since every stage has data of its own"
    if given.data.eval_columns and not (given.data.eval or given.data.dev):
        yield "data.eval_columns, since the held-out rows are split from data.train"
    if given.data.dev and "dev" not in plan.sets:
        yield "data.dev, since training.eval_every is not set"
    if given.eval.judge and JUDGE not in plan.config.scorer_names():
        yield "eval.judge, since no scorer or reward is judge"
    if given.eval.pattern and "regex" not in plan.config.scorer_names():
        yield "eval.pattern, since no scorer or reward is regex"
