"""Which scorer judges a run and which rewards each stage, where the config leaves that to us."""

from collections.abc import Iterable

from carl.data.dataset import Dataset
from carl.evals import measures
from carl.evals.scorers import CODE, LIKELIHOODS, LOG_LOSS, LOSS, PREFERENCE
from carl.runtime.validation import invalid
from carl.train import defaults, sets
from carl.train.backends import finding
from carl.train.schema import Config, Stage


def rewards_of(stages: Iterable[Stage]) -> list[str]:
    return [name for stage in stages if stage.method == "grpo" for name in stage.rewards or []]


def choose_scorers(config: Config, stages: list[Stage], loaded: dict[str, Dataset]) -> None:
    from_data = measures.scorer_for(loaded["train"].rows)
    paired = all(row.chosen for row in loaded.get("test", loaded["train"]).rows)
    prefers = any(stage.method in defaults.WITH_BETA for stage in stages)
    if from_data == PREFERENCE and not (paired and prefers):
        from_data = LOSS
    # The loss on gold replies says little about a model that was trained toward a reward.
    from_rewards = rewards_of(stages)[:1] if from_data in (None, *LIKELIHOODS) else []
    # However short a program or its tests are, they are no label to be matched.
    from_rewards = [CODE] if CODE in rewards_of(stages) else from_rewards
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
