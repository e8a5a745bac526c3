"""The many names that trainers give to the same few numbers."""

import math
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

SPELLINGS = {
    "step": "global_step step steps current_steps iteration iter update batch progress_batch",
    "epoch": "epoch",
    "loss": "loss training_loss lm_loss total_loss loss_total mean_nll nll policy_loss pg_loss "
    "actor_pg_loss loss_policy_avg",
    "eval_loss": "eval_loss val_loss valid_loss validation_loss dev_loss test_loss test_nll",
    "eval_score": "eval_reward val_reward eval_accuracy val_accuracy val_acc eval_score",
    "reward": "reward reward_mean mean_reward rewards_mean avg_reward rewards reward_total "
    "critic_score_mean critic_rewards_mean objective_scores env_all_reward_total episode_reward",
    "reward_std": "reward_std rewards_std std_reward",
    "tied": "tied frac_reward_zero_std",
    "entropy": "entropy mean_entropy entropy_mean policy_entropy actor_entropy "
    "policy_entropy_avg optim_entropy",
    "phi": "phi coherence_phi phi_mean mean_phi",
    "diversity": "diversity",
    "truncated": "completions_clipped_ratio response_length_clip_ratio clipped_ratio "
    "truncation_rate truncated_ratio truncated_frac truncated_fraction frac_truncated truncated",
    "stop_rate": "stop_rate",
    "kl": "kl kl_divergence actor_kl_loss",
    "grad_norm": "grad_norm gradient_norm actor_grad_norm",
}
"""Where a log has several, the first wins."""
_RANKED = {
    spelling: (metric, rank)
    for metric, spellings in SPELLINGS.items()
    for rank, spelling in enumerate(spellings.split())
}
_WRAPPERS = re.compile("^(?:(?:train|training|trainer|metrics|data|logs?)_)+")
_NAMED_EVAL_SET = re.compile("eval_(?!.*(?:aux|nll|policy|chosen)_loss).+_loss")
_LABELS = ("run_name", "run", "run_id", "stage_index", "stage")
_SPLITS = ("split", "mode", "phase", "stage")
_HELD_OUT = {"eval", "evaluation", "val", "valid", "validation", "dev", "test"}
_ON_HELD_OUT_ROWS = {"loss": "eval_loss", "reward": "eval_score"}
NULL_LOSS = "null_loss"
LARGEST = 1e150
"""Beyond this, sums overflow. It is as good as infinite."""


class Point(NamedTuple):
    """One line of a log."""

    label: tuple[str, ...]
    step: int | None
    values: dict[str, tuple[int, float]]
    """By metric: the rank of its spelling, and the number."""


def point_of(line: dict[str, Any]) -> Point:
    values: dict[str, tuple[int, float]] = {}
    # A transformers log ends with the mean loss of the whole run, which is no step's.
    runtime = _number(line.get("train_runtime", line.get("train/train_runtime")))
    if runtime is None or math.isnan(runtime):
        for key, given in _flattened(line):
            if (known := _meaning(key)) and (number := _number(given)) is not None:
                metric, rank = known
                if metric not in values or rank < values[metric][0]:
                    values[metric] = rank, number
        if line.get("loss", 0) is None and not any(key.startswith("eval_") for key in values):
            values[NULL_LOSS] = 0, 0
    step = values.pop("step", (0, math.nan))[1]
    if "stop_rate" in values:
        values.setdefault("truncated", (99, 1 - values.pop("stop_rate")[1]))
    if any(str(line[key]).lower() in _HELD_OUT for key in _SPLITS if key in line):
        kept = {key: it for key, it in values.items() if key.startswith("eval_")}
        values = {to: values[key] for key, to in _ON_HELD_OUT_ROWS.items() if key in values} | kept
    _drop_empty_cells(values)
    names = (str(line[key]) for key in _LABELS if isinstance(line.get(key), str | int))
    label = tuple(name for name in names if name.lower() not in _HELD_OUT and name != "train")
    return Point(label, int(step) if abs(step) < 2**62 else None, values)


def _flattened(line: dict[str, Any], above: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    for key, value in line.items():
        if not isinstance(value, dict):
            yield above + key, value
        elif depth < 3:
            yield from _flattened(value, f"{above}{key}/", depth + 1)


@lru_cache(maxsize=4096)
def _meaning(key: str) -> tuple[str, int] | None:
    words = re.sub("(?<=[a-z])(?=[A-Z])", "_", key).lower()
    plain = re.sub("[^a-z0-9]+", "_", words).strip("_")
    if known := _RANKED.get(plain) or _RANKED.get(_WRAPPERS.sub("", plain)):
        return known
    # With several eval sets, each has a loss of its own, and one of them is followed.
    return ("eval_loss", 100 + sum(plain.encode())) if _NAMED_EVAL_SET.fullmatch(plain) else None


def _number(value: object) -> float | None:
    """Some loggers write numbers as text, and Trackio so writes NaN."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        number = float(value)
    except ValueError:
        return None
    except OverflowError:
        return math.inf
    return math.inf if abs(number) > LARGEST else number


def _drop_empty_cells(values: dict[str, tuple[int, float]]) -> None:
    """A table saved by pandas has NaN for the training half of an eval row, and the reverse."""
    if not (empty := {key for key, (_, value) in values.items() if math.isnan(value)}):
        return
    held_out = {key for key in values if key.startswith("eval_")}
    training = values.keys() - held_out - {"epoch"}
    for half, other in ((held_out, training), (training, held_out)):
        if half <= empty and other - empty:
            for key in half:
                del values[key]
