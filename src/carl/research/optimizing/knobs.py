"""What can be changed, and which values are worth a try on this machine."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from carl.research.optimizing.record import Profile
from carl.train.keys import written
from carl.train.schema import Config
from carl_core.errors import InputError, nearest

BUDGET, DTYPE, THREADS = "training.token_budget", "model.dtype", "training.threads"
COMPILE, CHECKPOINTING = "training.compile", "training.gradient_checkpointing"
KNOBS = {key.partition(".")[2]: key for key in (BUDGET, DTYPE, THREADS, COMPILE, CHECKPOINTING)}
"""In the order that they are tried."""
LEAST_BUDGET = 64
_SYNONYMS = {"checkpointing": CHECKPOINTING, "compilation": COMPILE}

Values = Mapping[str, Any]
Asked = dict[str, list[Any]]
"""The keys to try, each with the values that the user gave for it, if any."""


@dataclass(frozen=True)
class Change:
    key: str
    values: Values = field(default_factory=dict)
    pointless: str | None = None
    """Why it isn't tried."""

    @property
    def name(self) -> str:
        return " ".join(assignments(self.values)) or self.key


def assignments(values: Values) -> list[str]:
    return [f"{key}={written(value)}" for key, value in values.items()]


def changed(config: Config, values: Values) -> Config:
    config = config.model_copy(deep=True)
    for key, value in values.items():
        block, _, name = key.partition(".")
        setattr(getattr(config, block), name, value)
    return config


def value_of(config: Config, key: str) -> Any:
    block, _, name = key.partition(".")
    return getattr(getattr(config, block), name)


def parse_only(words: Sequence[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    names = KNOBS | _SYNONYMS | {key: key for key in KNOBS.values()}
    for word in (each for given in words for each in given.split(",")):
        name, equals, value = (part.strip() for part in word.partition("="))
        if not (key := names.get(name.replace("-", "_"))):
            close = f"Did you mean {slip}? " if (slip := nearest(name, KNOBS)) else ""
            hint = f"{close}Choose from {', '.join(KNOBS)}; a value may follow, as in threads=4."
            raise InputError("carl.usage.invalid", f"--only: '{name}' can't be tried.", hint)
        found.setdefault(key, []).extend([value] * bool(equals))
    return {key: found.get(key, []) for key in KNOBS.values() if key in found or not found}


def in_effect(config: Config, profile: Profile) -> dict[str, Any]:
    """What the starting config runs with, whether it says so or leaves it to the engine."""
    chosen = {BUDGET: profile.token_budget, DTYPE: profile.dtype, THREADS: profile.threads}
    return chosen | {key: bool(value_of(config, key)) for key in (COMPILE, CHECKPOINTING)}


def changes(
    key: str, given: list[Any], now: Values, profile: Profile, too_large: int | None = None
) -> Iterator[Change]:
    """`too_large` is a token budget that ran out of memory."""
    if given:
        for value in dict.fromkeys(given):
            yield Change(key, {key: value}, "It is so already." if value == now[key] else None)
    elif key == BUDGET:
        yield from _budgets(now[key], profile)
    elif key == THREADS:
        yield from _threads(now[key], profile)
    elif key == DTYPE and now[key] == "bfloat16" and profile.device.startswith("cuda"):
        yield Change(key, pointless="It is bfloat16 already, which is this GPU's faster type.")
    elif key == DTYPE:
        yield Change(key, {key: "float32" if now[key] == "bfloat16" else "bfloat16"})
    elif key == CHECKPOINTING and too_large and not now[key]:
        # It costs time by itself, and can only pay through the room that it makes.
        yield Change(key, {key: True, BUDGET: too_large})
    else:
        yield Change(key, {key: not now[key]})


def _budgets(now: int, profile: Profile) -> Iterator[Change]:
    most = max(stage.step_tokens for stage in profile.stages)
    larger = {BUDGET: max(2 * now, profile.fitting_token_budget)}
    # The budget also bounds how many completions are sampled at once.
    fits = most <= now and all(stage.method != "grpo" for stage in profile.stages)
    why = f"The longest batch, of {most} tokens, fits in the budget of {now} already."
    yield Change(BUDGET, larger, why if fits else None)
    if (smaller := 1 << (min(now, most) - 1).bit_length() >> 1) >= LEAST_BUDGET:
        yield Change(BUDGET, {BUDGET: smaller})


def _threads(now: int, profile: Profile) -> Iterator[Change]:
    if profile.device != "cpu":
        yield Change(THREADS, pointless=f"The work is done on {profile.device}, not by threads.")
        return
    counts = {profile.cores, max(1, profile.cores // 2)} - {now}
    yield from (Change(THREADS, {THREADS: count}) for count in sorted(counts, reverse=True))
    if not counts:
        yield Change(THREADS, pointless="There is one core, and one thread on it.")
