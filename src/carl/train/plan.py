"""Everything that can be settled before the model loads: rows, splits and the resolved config."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from carl.data.dataset import Dataset, load_dataset
from carl.data.encoding import Encoder
from carl.data.rows import BadRow, Row
from carl.data.splits import split_off, without_overlap
from carl.evals.scorers import LOSS, Attempt, BuiltIn, Scorer
from carl.evals.user_scorer import load_scorer
from carl.runtime.extras import require_extra
from carl.train import defaults
from carl.train.config import invalid
from carl.train.schema import Config, Controls, Lora, Stage
from carl_core.errors import InputError
from carl_core.hashing import hash_value

MOST_SPLIT_TEST = 500
MOST_SPLIT_DEV = 200
ROWS_FOR_LENGTHS = 2000
LEAST_KEPT = 0.1


@dataclass
class Plan:
    config: Config
    """Resolved: planning it again gives the same plan."""
    stages: list[Stage]
    sets: dict[str, Dataset]
    """`train`, and `test` and `dev` where the run has them."""
    scorers: dict[str, Scorer]
    encoder: Encoder
    warnings: list[dict[str, str]] = field(default_factory=list)

    def steps(self, stage: Stage) -> int:
        return defaults.steps_of(stage, len(self.sets["train"].rows))

    @property
    def total_steps(self) -> int:
        return sum(map(self.steps, self.stages))

    def describe_data(self) -> dict[str, Any]:
        return {
            name: {
                "path": dataset.source,
                "sha256": dataset.sha256,
                "columns": dataset.columns,
                "rows": len(dataset.rows),
                "dropped": len(dataset.dropped),
                "rows_hash": hash_value(sorted(row.id for row in dataset.rows)),
            }
            for name, dataset in self.sets.items()
        }


def make_plan(given: Config, poll: Callable[[], None]) -> Plan:
    config = given.model_copy(deep=True)
    columns = config.data.columns.model_dump()
    if config.preprocessing.system_prompt:
        # A column that happens to be called `system` must not displace it.
        columns.setdefault("system", None)
    train = load_dataset(config.data.train, columns, poll)
    config.name = config.name or re.sub(r"\s+", "-", Path(train.source).stem)
    config.training.method = defaults.method_for(config, train.rows)
    stages = defaults.stages_of(config)
    _choose_scorers(config, stages, train)
    scorers = {
        name: load_scorer(name, config.eval.pattern)
        for name in _scorers_used(config, stages)
        if name != LOSS
    }
    sets = _hold_out(config, stages, train, lambda path: load_dataset(path, columns, poll))

    # Only now, so that a mistake in the config or the data is reported without waiting for torch.
    require_extra("train")
    from carl.engine.chat import Chat

    chat = Chat(_existing(config.model.base), config.model.revision)
    plan = Plan(config, stages, sets, scorers, Encoder(chat, config.preprocessing.system_prompt))
    _resolve_lora(config)
    _fit_training_rows(plan, poll)
    _fit_held_out_rows(plan, poll)
    _resolve_stages(plan)
    return plan


def _existing(name: str) -> str:
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise InputError(
            "carl.model.unavailable", f"There is no folder {name}.", "Give a folder or a Hub id."
        )
    return name


def _evaluates(config: Config) -> bool:
    return config.eval.gate != "none" or config.data.eval is not None


def _validates(stages: Iterable[Stage]) -> bool:
    return any(stage.eval_every or stage.keep_best or stage.early_stopping for stage in stages)


def _rewards(stages: Iterable[Stage]) -> list[str]:
    return [name for stage in stages if stage.method == "grpo" for name in stage.rewards or []]


def _scorers_used(config: Config, stages: list[Stage]) -> list[str]:
    measures = _evaluates(config) or _validates(stages)
    return _rewards(stages) + ([str(config.eval.scorer)] if measures else [])


def _choose_scorers(config: Config, stages: list[Stage], train: Dataset) -> None:
    from_data = defaults.scorer_for(train.rows)
    # The loss on gold replies says little about a model that was trained toward a reward.
    from_rewards = _rewards(stages)[:1] if from_data in (None, LOSS) else []
    config.eval.scorer = config.eval.scorer or next(iter(from_rewards), from_data) or LOSS
    for stage in stages:
        if stage.method == "grpo":
            defaults.fill_rewards(stage, config.eval.scorer)


def _hold_out(
    config: Config, stages: list[Stage], train: Dataset, load: Callable[[str], Dataset]
) -> dict[str, Dataset]:
    data, held = config.data, {}
    if data.eval:
        held["test"] = load(data.eval)
    elif _evaluates(config):
        train, held["test"] = split_off(train, data.eval_fraction, MOST_SPLIT_TEST)
    if _validates(stages) and data.dev:
        tested = held["test"].rows if held else []
        held["dev"] = without_overlap(load(data.dev), tested, "the test data")
    elif _validates(stages):
        train, held["dev"] = split_off(train, data.dev_fraction, MOST_SPLIT_DEV)
    # After a split too: a held-out turn may lie inside a longer conversation that is trained on.
    held = {name: without_overlap(held[name], train.rows, "the training data") for name in held}
    if config.preprocessing.dedup == "exact":
        train = train.without_duplicates()
    # A repeated row is not new evidence, and would narrow the interval for nothing.
    return {"train": train} | {name: rows.without_duplicates() for name, rows in held.items()}


def _resolve_lora(config: Config) -> None:
    from carl.engine.loading import adapter_settings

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


def _check_gold(row: Row, scorers: Iterable[Scorer]) -> None:
    for scorer in scorers:
        if isinstance(scorer, BuiltIn) and (error := scorer([Attempt(row, "")])[0].error):
            raise BadRow(f"{error}, which the {scorer.name} scorer needs")


def _fit_training_rows(plan: Plan, poll: Callable[[], None]) -> None:
    settings, encoder = plan.config.preprocessing, plan.encoder
    limit = min(settings.max_length or encoder.chat.context, encoder.chat.context)
    methods = {stage.method for stage in plan.stages}
    rewards = [plan.scorers[name] for name in _rewards(plan.stages)]
    longest = 2

    def check(row: Row) -> None:
        nonlocal longest
        poll()
        _check_gold(row, rewards)
        lengths = [len(encoder.prompt(row)) + 1] if "grpo" in methods else []
        if "sft" in methods:
            cut = limit if settings.overlong == "truncate" else None
            lengths += [len(example.tokens) for example in encoder.examples(row, cut)]
        if max(lengths) > limit:
            raise BadRow(f"being over {limit} tokens")
        longest = max(longest, *lengths)

    _keep(plan, "train", check)
    settings.max_length = limit if settings.max_length else longest


def _fit_held_out_rows(plan: Plan, poll: Callable[[], None]) -> None:
    """Only the model's context limits these, so `max_length` never changes the test set."""
    encoder, scorer = plan.encoder, plan.scorers.get(str(plan.config.eval.scorer))

    def check(row: Row) -> None:
        poll()
        if scorer is None:
            encoder.examples(row, encoder.chat.context)
        else:
            _check_gold(row, [scorer])
        if (scorer or row.text is None) and len(encoder.prompt(row)) >= encoder.chat.context:
            raise BadRow(f"a prompt over the model's {encoder.chat.context} tokens")

    for name in plan.sets.keys() - {"train"}:
        _keep(plan, name, check)


def _keep(plan: Plan, name: str, check: Callable[[Row], None]) -> None:
    before = len(plan.sets[name].rows)
    dataset = plan.sets[name] = plan.sets[name].keeping(check)
    if len(dataset.rows) <= LEAST_KEPT * before:
        raise InputError(
            "carl.data.too_few_rows",
            f"{len(dataset.rows) or 'No'} {name} rows are left from {dataset.name}. "
            f"Dropped: {dataset.describe_drops()}.",
            "Mend those rows, or check --columns, the scorer and preprocessing.max_length.",
        )


def _resolve_stages(plan: Plan) -> None:
    config, rows = plan.config, plan.sets["train"].rows
    replies = islice(filter(None, (row.reply for row in rows)), ROWS_FOR_LENGTHS)
    fitting = defaults.new_tokens_for([len(plan.encoder.chat.reply(reply)) for reply in replies])
    roomy = max(fitting, defaults.OPEN_ENDED_TOKENS)
    # Only under `exact` is a reply that is longer than the gold one sure to be wrong.
    taught = any(stage.method == "sft" for stage in plan.stages)
    brief = taught or _rewards(plan.stages) == ["exact"]
    for stage in plan.stages:
        defaults.fill_controls(stage, len(rows), lora=config.model.lora is not None)
        stage.max_new_tokens = stage.max_new_tokens or (fitting if brief else roomy)
    # The starting model was never taught to be brief. Cutting it short would fake a gain.
    room = fitting if config.eval.scorer in ("exact", LOSS) else roomy
    assert plan.stages[-1].max_new_tokens
    room = max(room, plan.stages[-1].max_new_tokens)
    config.eval.max_new_tokens = config.eval.max_new_tokens or room
    if config.training.method == "cascade":
        config.training.stages = plan.stages
    else:
        resolved = {name: getattr(plan.stages[0], name) for name in Controls.model_fields}
        config.training = config.training.model_copy(update=resolved | {"stages": None})
