"""Everything that can be settled before the model loads: rows, splits and the resolved config."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from carl.data.dataset import Dataset
from carl.data.encoding import Encoder
from carl.evals import measures
from carl.evals.environments.environment import Environment
from carl.evals.environments.episodes import try_opening
from carl.evals.exam import Exam
from carl.evals.making import Means, make_scorer
from carl.evals.scorers import LIKELIHOODS
from carl.runtime.extras import require_extra
from carl.runtime.models import ADAPTER_CONFIG
from carl.runtime.operation import Context
from carl.runtime.validation import invalid
from carl.train import defaults, dev_scores, sets
from carl.train.backends import finding, support
from carl.train.fitting import fit_training_rows
from carl.train.plan import Plan, environment_of
from carl.train.resonants.pinning import pin
from carl.train.rewarding import choose_scorers, rewards_of
from carl.train.schema import Config, Controls, Lora, Stage
from carl_core.errors import InputError

if TYPE_CHECKING:
    from carl.engine.chat import Chat


def outline(
    given: Config, poll: Callable[[], None], *, whole_mix: bool = False
) -> tuple[Config, list[Stage], dict[str, Dataset]]:
    """What follows from the data alone. It loads no model, and runs none of the user's code."""
    config = given.model_copy(deep=True)
    load = sets.Loader(config, poll)
    train = load(config.data.train)
    config.name = config.name or re.sub(r"\s+", "-", Path(train.name).stem)
    config.training.method = defaults.method_for(config, train.rows)
    stages = defaults.stages_of(config, pairs=any(row.chosen for row in train.rows))
    support.refuse_unsupported(finding.find(config.training.backend), config, stages)
    gathered = sets.gather(config, stages, train, load, whole_mix=whole_mix)
    choose_scorers(config, stages, gathered | {"train": train})
    return config, stages, gathered


def make_plan(given: Config, context: Context) -> Plan:
    poll = context.poll
    config, stages, gathered = outline(given, poll, whole_mix=True)
    means = Means(context, config.eval.pattern, config.eval.judge)
    scorers = {
        name: make_scorer(name, means)
        for name in _scorers_used(config, stages)
        if name not in LIKELIHOODS
    }
    played = [each for stage in stages if (each := environment_of(stage, scorers))]
    if played and not given.eval.scorer:
        # A model that is taught to play would be cut off at its first move by any other scorer.
        config.eval.scorer = next(name for name in scorers if scorers[name] is played[-1])
    for stage in stages:
        pin(stage.coherence, context)

    # Only now, so that a mistake in the config or the data is reported without waiting for torch.
    require_extra("train")
    if config.model.quantize:
        require_extra("quantize")
    chat = _open_chat(config)
    encoder = Encoder(chat, _settle_system_prompt(config, played, gathered.values()))
    plan = Plan(config, stages, gathered, scorers, encoder)
    _resolve_lora(config)
    fit_training_rows(plan, poll)
    _resolve_stages(plan)
    for stage in stages:
        if environment := plan.environment(stage):
            try_opening(environment, plan.rows(stage)[0], plan.encoder)
    _set_exams(plan, means)
    for name, rows in plan.sets.items():
        if count := rows.model_written:
            note = f"Model-written: {count} of the {len(rows.rows)} {name} rows, in {rows.name}."
            plan.sets[name] = replace(rows, notes=[*rows.notes, note])
    dev_scores.refuse_within_a_stage(plan)
    plan.backend.check(plan)
    return plan


def _settle_system_prompt(
    config: Config, played: list[Environment], loaded: Iterable[Dataset]
) -> str | None:
    """An environment's own is given in every stage, so that SFT prepares for what GRPO asks."""
    settings, theirs = config.preprocessing, {each.system_prompt for each in played}
    if settings.system_prompt or len(theirs) != 1:
        return settings.system_prompt
    (shared,) = theirs
    # Whatever scores the run later goes by its config. But there, it would displace a column.
    if shared and not any("system" in each.columns for each in loaded):
        settings.system_prompt = shared
    return shared


def _open_chat(config: Config) -> "Chat":
    from carl.engine.chat import Chat

    model, settings = config.model, config.preprocessing
    if Path(model.base, ADAPTER_CONFIG).is_file() or re.fullmatch("last|[0-9a-f]{10}", model.base):
        raise invalid(
            f"model.base is '{model.base}', which names a run or an adapter, not a whole model.",
            "To train it further, give its base as the model, and its folder as "
            "model.start_adapter. `carl run show RUN` shows both.",
        )
    chat = Chat(_existing(model.base), model.revision, saved=model.start_adapter)
    settings.chat_template = chat.choose_template(settings.chat_template, lora=bool(model.lora))
    return chat


def _existing(name: str) -> str:
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise InputError(
            "carl.model.unavailable", f"There is no folder {name}.", "Give a folder or a Hub id."
        )
    return name


def _scorers_used(config: Config, stages: list[Stage]) -> list[str]:
    measured = sets.evaluates(config) or sets.validates(stages)
    return rewards_of(stages) + ([str(config.eval.scorer)] if measured else [])


def _resolve_lora(config: Config) -> None:
    from carl.engine.adapters import adapter_settings

    lora, adapter = config.model.lora, config.model.start_adapter
    if lora and adapter:
        own = adapter_settings(_existing(adapter))
        theirs = Lora(rank=own.rank, alpha=own.alpha, dropout=own.dropout)
        for key in lora.model_fields_set:
            if getattr(lora, key) != getattr(theirs, key):
                raise invalid(
                    f"model.lora.{key} can't differ from that of model.start_adapter.",
                    "Remove it: the adapter goes on training with its own settings.",
                )
        config.model.lora = theirs
    elif lora:
        lora.alpha = lora.alpha or 2 * lora.rank
        if lora.targets:
            _try_targets(config.model.base, config.model.revision, lora)


def _try_targets(base: str, revision: str | None, lora: Lora) -> None:
    """On the model without its weights, so that a wrong name leaves no failed run behind."""
    from carl.engine import types
    from carl.engine.adapters import add_adapter
    from carl.engine.deltas.checkpoint import skeleton
    from carl.engine.deltas.files import Place

    add_adapter(skeleton(Place(base, revision)), types.Lora(**lora.model_dump()), revision)


def _resolve_stages(plan: Plan) -> None:
    config = plan.config
    taught = any(stage.method in ("sft", "orpo") for stage in plan.stages)
    brief = taught or rewards_of(plan.stages) == ["exact"]
    for stage in plan.stages:
        rows = plan.rows(stage)
        defaults.fill_controls(stage, len(rows), lora=config.model.lora is not None)
        if not stage.max_new_tokens:
            fitting = measures.reply_room(rows, plan.encoder)
            # A row's last reply says nothing of how long an earlier move may be.
            is_known = brief and not plan.environment(stage)
            stage.max_new_tokens = fitting if is_known else max(fitting, measures.OPEN_ENDED_TOKENS)
    if config.training.method == "cascade":
        config.training.stages = plan.stages
    else:
        resolved = {name: getattr(plan.stages[0], name) for name in Controls.model_fields}
        config.training = config.training.model_copy(update=resolved | {"stages": None})


def _set_exams(plan: Plan, means: Means) -> None:
    settings, scorer = plan.config.eval, str(plan.config.eval.scorer)
    if not settings.max_new_tokens:
        room = measures.eval_room(
            scorer, measures.reply_room(plan.sets["train"].rows, plan.encoder)
        )
        settings.max_new_tokens = max(room, plan.stages[-1].max_new_tokens or 0)
    measure = plan.scorers.get(scorer, scorer)
    for name in ("test", "dev"):
        if name in plan.sets:
            plan.exams[name] = Exam(plan.sets[name], plan.encoder, measure, settings.max_new_tokens)
    if retain := settings.retain:
        if retain.system_prompt is None:
            retain.system_prompt = plan.config.preprocessing.system_prompt
        rows, encoder = plan.sets["retain"], Encoder(plan.encoder.chat, retain.system_prompt)
        own = measures.scorer_for(rows.rows) if rows.rows else None
        retain.scorer = retain.scorer or own or scorer
        retain.pattern = retain.pattern or settings.pattern
        theirs = replace(means, pattern=retain.pattern)
        exam = Exam.of(rows, encoder, retain.scorer, theirs, retain.max_new_tokens)
        plan.exams["retain"], retain.max_new_tokens = exam, exam.max_new_tokens
    for name, exam in plan.exams.items():
        plan.exams[name] = exam.fitted(name, means.context.poll)
        plan.sets[name] = plan.exams[name].dataset
