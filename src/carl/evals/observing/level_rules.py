"""Curves that go the wrong way: divergence and overfitting.

A move counts only if it is both large and well beyond the curve's own noise.
"""

import math
from collections.abc import Iterator
from statistics import fmean, median
from typing import NamedTuple

from carl.evals.observing.finding import Finding, number
from carl.evals.observing.history import Curve, Stage
from carl_core.curves import LEAST_LOSS, WINDOW, noise

BEYOND_NOISE = 5
"""Standard errors. The best of many windows is lucky, and neighbouring steps are alike."""
_NAMES = {
    "loss": "loss",
    "reward": "reward",
    "grad_norm": "gradient norm",
    "eval_loss": "held-out loss",
    "eval_score": "held-out score",
    "entropy": "entropy",
    "kl": "KL divergence",
}


class Climb(NamedTuple):
    """From a curve's lowest level to its last."""

    low: float
    step: int
    now: float


def divergence(stage: Stage, *, collapsed: bool) -> Iterator[Finding]:
    """A collapse is reason enough for a reward to fall."""
    fallen = [] if collapsed else [*_reward_lost(stage["reward"])]
    if evidence := [*_not_finite(stage)] or [*fallen, *_runaway(stage)]:
        yield Finding("divergence", " ".join(evidence[:2]))


def overfitting(stage: Stage) -> Iterator[Finding]:
    metric = "eval_loss" if stage["eval_loss"] else "eval_score"
    curve, sign = stage[metric], 1 if metric == "eval_loss" else -1
    values = [sign * each for each in curve.values]
    if len(values) < 2 or not stage[stage.measure]:
        return
    width = max(1, len(values) // 10)
    levels = [fmean(values[at : at + width]) for at in range(len(values) - width + 1)]
    at = min(range(len(levels)), key=levels.__getitem__)
    rise, step = levels[-1] - levels[at], curve.steps[at + width // 2]
    if rise <= _eval_noise(stage, metric, values, at, width):
        return
    training = stage[stage.measure]
    count = max(1, len(training) // 10)
    then, now = fmean(training.up_to(step)[-count:] or training.values[:1]), training.last(count)
    if (then - now if stage.is_rl else now - then) >= 0:
        return
    evidence = (
        f"The {_NAMES[metric]} was best near step {step}, at {number(sign * levels[at])}, and is "
        f"now {number(sign * levels[-1])}, while the training {stage.measure} went from "
        f"{number(then)} to {number(now)}."
    )
    if stage.kept_step is not None and stage.kept_step < stage.last_step:
        advice = f"The run kept the weights of step {stage.kept_step}, so fewer steps would do."
        yield Finding("overfitting", evidence, advice=advice)
    else:
        yield Finding("overfitting", evidence)


def _eval_noise(stage: Stage, metric: str, values: list[float], best: int, width: int) -> float:
    """The rise that chance would explain. A single worse score must show more."""
    size = abs(values[best])
    least = (0.1 if best >= len(values) - 2 else 0.04) * max(size, 0.25)
    if metric == "eval_score" and size <= 1:
        # As a share of so many rows, 100 where the log doesn't say.
        share = min(max(size, 0.1), 0.9)
        least = max(least, 2.5 * math.sqrt(2 * share * (1 - share) / (stage.dev_rows or 100)))
    if len(values) < 6:
        return least
    # Evaluations are far apart, so the slope between neighbours is taken out first.
    bends = [abs(a - 2 * b + c) for a, b, c in zip(values, values[1:], values[2:], strict=False)]
    return max(least, 4.5 * median(bends) / 1.65 / math.sqrt(width))


def _not_finite(stage: Stage) -> Iterator[str]:
    for metric in ("loss", "grad_norm", "eval_loss", "reward", "entropy", "kl"):
        curve, name = stage[metric], _NAMES[metric]
        since = curve.broken_since()
        # Loss scaling skips the odd step whose gradient overflows, and a reward may go missing.
        if len(since) >= (1 if metric.endswith("loss") else 3):
            yield f"The {name} has been NaN or infinite since step {since[0]}."
        elif curve.broken and metric == "loss":
            times = f"{len(curve.broken)} times, first" if len(curve.broken) > 1 else "once,"
            yield f"The loss was NaN or infinite {times} at step {curve.broken[0]}, and came back."


def _reward_lost(reward: Curve) -> Iterator[str]:
    size = max([0, *reward.values]) - min([0, *reward.values])
    for it in _climbs(reward, -1):
        # A reward that was only ever won by luck has nothing to lose.
        if it.now - it.low >= max(0.3 * size, 0.1):
            yield _moved("reward", "fell", it._replace(low=-it.low, now=-it.now))
            break


def _runaway(stage: Stage) -> Iterator[str]:
    if stage.is_rl:
        # For each: how many times its lowest level it must reach, and by how much it must rise.
        limits = {"kl": (10, 1.0), "entropy": (2, 2.0), "loss": (20, 10.0)}
    else:
        start = max(median(stage["loss"].values[:WINDOW] or [0]), LEAST_LOSS)
        for it in _climbs(stage["loss"]):
            # Against the start, but a large first loss must not hide a climb from near zero.
            if it.now - it.low >= max(0.25 * abs(it.low), min(0.2 * start, 0.75)):
                yield _moved("loss", "rose", it)
                break
        else:
            yield from _last_leap(stage["loss"])
        limits = {}
    for metric, (times, by) in limits.items():
        for it in _climbs(stage[metric]):
            if it.now >= times * it.low and it.now - it.low >= by and _ends_high(stage[metric]):
                yield _moved(metric, "rose", it)
                break
    # A step whose groups are all tied has no gradient, and says nothing of its usual size.
    norms = [each for each in stage["grad_norm"].values if each]
    if len(norms) >= 2 * WINDOW:
        usual = max(median(norms[:WINDOW]), median(norms[: len(norms) // 2]))
        if (now := median(norms[-WINDOW:])) >= 20 * usual:
            yield f"The gradient norm grew from about {number(usual)} to {number(now)}."


def _last_leap(loss: Curve) -> Iterator[str]:
    """A log often ends on the first step that blew up."""
    if len(loss) > 1 and (now := loss.values[-1]) >= 4 * max(*loss.values[:-1], LEAST_LOSS):
        before = number(loss.values[-2])
        yield f"The loss leapt from {before} to {number(now)} at step {loss.steps[-1]}, the last."


def _ends_high(curve: Curve) -> bool:
    return curve.last(3) > 2 * abs(median(curve.values[:WINDOW]))


def _moved(metric: str, verb: str, climb: Climb) -> str:
    return (
        f"The {_NAMES[metric]} {verb} from about {number(climb.low)} near step {climb.step} to "
        f"{number(climb.now)} at the end."
    )


def _climbs(curve: Curve, sign: int = 1) -> Iterator[Climb]:
    """Over wide windows for a drift, then narrow ones for a blow-up in the last few steps."""
    if len(curve) < WINDOW:
        return
    values = [sign * each for each in curve.values]
    wide = max(len(values) // 8, min(WINDOW, len(values) // 3), 2)
    starts = range(0, len(values) - 2 * wide + 1, max(1, wide // 2))
    # Rewards come in steps, such as 0 and 1, and their median would jump from one to the other.
    level = fmean if sign < 0 else median
    low, at = min((level(values[at : at + wide]), at) for at in starts)
    for width in dict.fromkeys((wide, min(wide, WINDOW), min(wide, 3))):
        now = level(values[-width:])
        # Without the last window, whose own leaps may be the very thing that is looked for.
        error = noise(values[:-width]) * math.sqrt(1 / wide + 1 / width)
        # There are more ways for a few steps to be unlucky.
        if now - low > BEYOND_NOISE * error * (1 if width == wide else 1.3):
            yield Climb(low, curve.steps[at + wide // 2], now)
