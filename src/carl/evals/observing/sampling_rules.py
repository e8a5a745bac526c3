"""The ways in which learning from rewards stops: collapse, tied groups and truncation."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from carl.evals.observing.finding import Finding, lately, number, span
from carl.evals.observing.history import Curve, Stage
from carl_core import trap
from carl_core.curves import noise

SOLVED = 0.9
"""Of the way from the worst reward to the best."""
OFTEN_CUT = 0.3
NEAR_ZERO = 0.25
"""A loss that is averaged by token is off zero when good answers are the shorter ones."""
CERTAIN, LOW = 0.1, 0.3
"""Entropies, in nats: one that leaves nothing to chance, and one that is low if it has fallen."""
USUAL_LOG_VOCABULARY = 11
"""To read a phi as an entropy. It is within a tenth for 25,000 to 150,000 tokens."""


@dataclass(frozen=True)
class Standing:
    """The latest rewards, against the best that there is."""

    reward: float
    lowest: float
    best: float
    known: bool
    """The best was given, or the rewards are shares."""
    words: str

    def is_short(self, share: float = trap.WELL_SHORT) -> bool:
        return trap.is_short(self.reward, self.lowest, self.best, share)


def standing(stage: Stage) -> Standing | None:
    if not (curve := stage["reward"]):
        return None
    now, lowest, highest = curve.last(lately(curve)), min(curve.values), max(curve.values)
    if (best := stage.best_reward) is not None:
        whence = f"of a possible {number(best)}"
    elif lowest >= 0 and highest <= 1:
        best, whence = 1, "(taking 1 as the best; --best-reward sets it)"
    else:
        whence = f"(the highest seen is {number(highest)}; --best-reward sets the best)"
    top = highest if best is None else best
    return Standing(now, lowest, top, best is not None, f"{number(now)} {whence}")


def stalls(stage: Stage) -> Iterator[Finding]:
    """Collapse has tied groups in it, so at most one of the two is said."""
    ties, stands = _ties(stage), standing(stage)
    tied = None
    if len(ties) >= trap.WINDOW:
        count = lately(ties, trap.TIED_STEPS)
        tied = ties.last(count)
    if stands and (found := _collapse(stage, ties, stands)):
        yield found
    elif (
        tied and tied >= trap.MOSTLY_TIED and ties.steps[-1] - ties.steps[0] >= trap.TIED_STEPS - 1
    ):
        evidence = f"Over {span(ties, count)}, {tied:.0%} of groups gave every completion the same"
        yield _tied_groups(stage, f"{evidence} reward, so they teach nothing.", stands)


def truncation(stage: Stage) -> Iterator[Finding]:
    curve = stage["truncated"]
    if len(curve) >= 3 and (share := curve.last(count := lately(curve))) >= OFTEN_CUT:
        yield Finding(
            "truncation",
            f"Over {span(curve, count)}, {share:.0%} of completions were cut off at the length "
            "limit, so the reward is judging unfinished answers.",
        )


def lacks_its_reward(stage: Stage) -> bool:
    """Whether its loss is like GRPO's. A likelihood's doesn't begin at zero or under it."""
    loss = stage["loss"].values
    if stage.is_rl or not loss:
        return False
    return min(loss[: 2 * trap.WINDOW]) <= 0 and fmean(map(abs, loss[:3])) < NEAR_ZERO


def early_signs(stage: Stage) -> Iterator[str]:
    """What is short of a finding, and would be wrong to pass over."""
    if (ties := _ties(stage)) and (tied := ties.last(lately(ties))) >= 0.5:
        yield f"Lately, {tied:.0%} of groups were tied, and those teach nothing."
    if stage["reward"] and (entropy := stage["entropy"]):
        early, now = entropy.first(2), entropy.last(3)
        if now < early / 3 and not _has_gained(stage["reward"]):
            yield f"Entropy fell from {number(early)} to {number(now)}, as before a collapse."


def loss_near_zero(stage: Stage) -> Iterator[Finding]:
    loss, sampled = stage["loss"], stage.is_rl or lacks_its_reward(stage)
    if sampled and loss and abs(mean := loss.last(lately(loss, 20))) < NEAR_ZERO:
        yield Finding(
            "grpo_loss_near_zero",
            f"A GRPO loss near zero is normal, and this one averages {number(mean)}. Advantages "
            "cancel within each group, whether or not the model is learning.",
            "note",
            "Watch the reward instead.",
        )


def _ties(stage: Stage) -> Curve:
    """Without a count of tied groups, a step with no spread, or no reward at all, has only such."""
    if stage["tied"]:
        return stage["tied"]
    found, spread = Curve(), stage["reward_std"]
    if not spread and stage["reward"] and min(stage["reward"].values) == 0:
        spread = stage["reward"]
    found.steps.extend(spread.steps)
    found.values.extend(float(value < 1e-6) for value in spread.values)
    return found


def _collapse(stage: Stage, ties: Curve, stands: Standing) -> Finding | None:
    reward, phi, diversity = stage["reward"], stage["phi"], stage["diversity"]
    # With no best to go by, a reward that has gained nothing may as well be stuck.
    in_vain = not stands.known and not _has_gained(reward)
    if not stage.trapped and (len(reward) < trap.WINDOW or not (stands.is_short() or in_vain)):
        return None
    count = lately(reward)
    tied = ties.last(count) if ties else 0.0
    signs = [f"{tied:.0%} of groups are tied"] * (tied >= 0.5)
    if phi and diversity:
        sure = stands.is_short() and trap.is_uniform(phi.last(count), tied, diversity.last(count))
        signs.insert(0, f"phi is {phi.last(count):.2f}, diversity {diversity.last(count):.2f}")
    elif len(entropy := stage["entropy"] or phi) >= trap.WINDOW:
        # It may still be falling, which a mean over many steps would hide.
        early, now = entropy.first(max(1, count // 2)), entropy.last(max(3, count // 2))
        name = "entropy" if stage["entropy"] else "phi"
        signs.insert(0, f"{name} went from {number(early)} to {number(now)}")
        if name == "phi":
            early, now = ((1 - each) * USUAL_LOG_VOCABULARY for each in (early, now))
        if tied >= trap.MOSTLY_TIED:
            sure = now <= min(2 * LOW, early / 4) or (now <= CERTAIN and stands.is_short())
        else:
            # A model that has learned something is expected to be surer.
            most = min(CERTAIN, early / 8) if _has_gained(reward) else min(LOW, early / 6)
            sure = now <= most and not _is_rising(reward)
    else:
        sure = False
    if not sure and not stage.trapped:
        return None
    return Finding(
        "collapse",
        f"The model has stopped exploring while its reward is only {stands.words}. Over "
        f"{span(reward, count)}: {'; '.join(signs)}.",
    )


def _has_gained(reward: Curve) -> bool:
    width = max(1, len(reward) // 10)
    rise = reward.last(lately(reward)) - reward.first(width)
    return rise > 2 * noise(reward.values) / math.sqrt(width)


def _is_rising(reward: Curve) -> bool:
    width = max(2, len(reward) // 4)
    rise = reward.last(width) - fmean(reward.values[-2 * width : -width])
    return rise > max(0.02, 2 * noise(reward.values) * (2 / width) ** 0.5)


def _tied_groups(stage: Stage, evidence: str, stands: Standing | None) -> Finding:
    if not stands:
        return Finding("tied_groups", evidence)
    evidence += f" The reward is {stands.words}."
    if stands.is_short(SOLVED):
        return Finding("tied_groups", evidence)
    if min(stage["reward"].values) == max(stage["reward"].values):
        advice = "It has never varied: use harder rows, or check that the reward can tell wrong."
        # After SFT, a task may well be solved from the first step.
        return Finding("tied_groups", evidence, "note" if stands.known else "problem", advice)
    if not stands.known:
        advice = "If that is the best, the task is solved: stop, or add harder rows. If it is not, "
        return Finding("tied_groups", evidence, advice=f"{advice}try a reward with partial credit.")
    advice = "That is a solved task, not a collapse: stop, or add harder rows."
    return Finding("tied_groups", evidence, "note", advice)
