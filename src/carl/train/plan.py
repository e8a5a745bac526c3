"""Everything that can be settled before the model loads: rows, splits and the resolved config."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from carl.data.dataset import Dataset
from carl.data.encoding import Encoder
from carl.data.rows import BadRow, Row
from carl.data.splits import some_of
from carl.evals import measures
from carl.evals.environments.environment import Environment
from carl.evals.environments.episodes import try_opening
from carl.evals.exam import Exam, describe_rows, keeping_enough
from carl.evals.making import Means, make_scorer
from carl.evals.scorers import CODE, LIKELIHOODS, LOG_LOSS, LOSS, PREFERENCE, Scorer
from carl.runtime.extras import require_extra
from carl.runtime.models import ADAPTER_CONFIG
from carl.runtime.operation import Context
from carl.runtime.validation import invalid
from carl.train import defaults, dev_scores, sets
from carl.train.backends import Backend, finding, support
from carl.train.resonants.pinning import pin
from carl.train.schema import Config, Controls, Lora, Stage
from carl_core.errors import InputError
from carl_core.hashing import hash_file

if TYPE_CHECKING:
    from carl.engine.chat import Chat


@dataclass
class Plan:
    config: Config
    """Resolved: planning it again gives the same plan."""
    stages: list[Stage]
    sets: dict[str, Dataset]
    """`train`; and, where the run has them, `mix`, `bad`, `test`, `dev`, `retain`, a stage's."""
    scorers: dict[str, Scorer]
    encoder: Encoder
    exams: dict[str, Exam] = field(default_factory=dict)
    """How each held-out set is scored."""
    warnings: list[dict[str, str]] = field(default_factory=list)

    @property
    def backend(self) -> Backend:
        """A new one each time, so that no run's model outlives it in a plan."""
        return finding.find(self.config.training.backend)

    def rows(self, stage: Stage) -> list[Row]:
        return self._rows[next(at for at, each in enumerate(self.stages) if each is stage)]

    @cached_property
    def _rows(self) -> list[list[Row]]:
        """Every step asks, so the mix is joined on once: after the rows have been fitted."""
        return [sets.rows_for(stage, self.stages, self.sets) for stage in self.stages]

    def environment(self, stage: Stage) -> Environment | None:
        return _environment_of(stage, self.scorers)

    def steps(self, stage: Stage) -> int:
        return defaults.steps_of(stage, len(self.rows(stage)))

    @property
    def retain_margin(self) -> float | None:
        settings, retain = self.config.eval, self.config.eval.retain
        return settings.retain_margin(same_scorer=bool(retain and retain.scorer == settings.scorer))

    @property
    def total_steps(self) -> int:
        return sum(map(self.steps, self.stages))

    def describe_data(self) -> dict[str, Any]:
        data = self.config.data
        described = {name: describe_rows(dataset) for name, dataset in self.sets.items()}
        if data.eval_ids:
            digest = hash_file(Path(data.eval_ids))
            described["test"]["ids"] = {"path": data.eval_ids, "sha256": digest}
        for name, dataset in self.sets.items():
            if count := dataset.model_written:
                described[name]["model_written"] = count
        shares = dict.fromkeys(["train", "bad"], data.train_fraction)
        for name, share in (shares | {"mix": data.mix.share if data.mix else None}).items():
            if share and name in self.sets:
                # No prompt that hashes lower was trained on.
                keys = (row.prompt_key for row in self.sets[name].rows)
                described[name]["lowest_prompt_key"] = min(keys, default="")
        return described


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
    played = [each for stage in stages if (each := _environment_of(stage, scorers))]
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
    _fit_training_rows(plan, poll)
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


def _rewards(stages: Iterable[Stage]) -> list[str]:
    return [name for stage in stages if stage.method == "grpo" for name in stage.rewards or []]


def _environment_of(stage: Stage, scorers: dict[str, Scorer]) -> Environment | None:
    found = [it for name in _rewards([stage]) if isinstance(it := scorers[name], Environment)]
    if len(found) > 1:
        raise invalid(
            f"{' and '.join(each.name for each in found)} are both environments.",
            "A stage plays one. Give the other a stage of its own.",
        )
    return next(iter(found), None)


def _scorers_used(config: Config, stages: list[Stage]) -> list[str]:
    measured = sets.evaluates(config) or sets.validates(stages)
    return _rewards(stages) + ([str(config.eval.scorer)] if measured else [])


def choose_scorers(config: Config, stages: list[Stage], loaded: dict[str, Dataset]) -> None:
    from_data = measures.scorer_for(loaded["train"].rows)
    paired = all(row.chosen for row in loaded.get("test", loaded["train"]).rows)
    prefers = any(stage.method in defaults.WITH_BETA for stage in stages)
    if from_data == PREFERENCE and not (paired and prefers):
        from_data = LOSS
    # The loss on gold replies says little about a model that was trained toward a reward.
    from_rewards = _rewards(stages)[:1] if from_data in (None, *LIKELIHOODS) else []
    # However short a program or its tests are, they are no label to be matched.
    from_rewards = [CODE] if CODE in _rewards(stages) else from_rewards
    config.eval.scorer = config.eval.scorer or next(iter(from_rewards), from_data) or LOSS
    # A log loss is no reward, but its labels are answers that can be checked.
    reward = from_data if config.eval.scorer == LOG_LOSS else config.eval.scorer
    scores_itself = finding.find(config.training.backend).scores_itself
    for stage in stages:
        rows = loaded[sets.set_name(stage, stages)]
        if stage.method == "grpo" and not scores_itself:
            own = measures.scorer_for(rows.rows) if stage.data and rows.rows else None
            defaults.fill_rewards(stage, reward if own in (None, *LIKELIHOODS) else own)
        elif rows.rows and not any(row.rejected for row in sets.rows_for(stage, stages, loaded)):
            _do_without_rejected(stage, rows)


def _do_without_rejected(stage: Stage, rows: Dataset) -> None:
    pairs = "Name them with --columns chosen=A,rejected=B, or give the stage its own `data`."
    if stage.method in defaults.PAIRED:
        message = f"{stage.method.upper()} needs preference pairs, and {rows.name} has none."
        raise invalid(message, pairs)
    if stage.method == "kto":
        raise invalid(
            f"KTO needs bad replies as well as good ones, and {rows.name} gives none to train on.",
            "Mark them with `label: false`, or name pairs with --columns chosen=A,rejected=B.",
        )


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


def _fit_training_rows(plan: Plan, poll: Callable[[], None]) -> None:
    settings, encoder = plan.config.preprocessing, plan.encoder
    limit = min(settings.max_length or encoder.chat.context, encoder.chat.context)
    cut = limit if settings.overlong == "truncate" else None
    longest = 2

    def check(stages: list[Stage], row: Row) -> None:
        nonlocal longest
        poll()
        for name in _rewards(stages):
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


def _resolve_stages(plan: Plan) -> None:
    config = plan.config
    taught = any(stage.method in ("sft", "orpo") for stage in plan.stages)
    brief = taught or _rewards(plan.stages) == ["exact"]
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
