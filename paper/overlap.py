"""The ablation's score and reward. CARL loads this file as it would a user's."""

import re
from collections.abc import Callable
from statistics import fmean

from carl.train.coherence_reward import CoherenceReward, RampState
from carl.train.rewards import advantages
from carl.train.schema import Coherence
from carl_core.coherence import Trace, diversity

GROUP = 8
ITEM = re.compile(r"[a-z]+|\S")


def overlap(completion: str, answer: str) -> float:
    """Twice the longest common subsequence of words or digits, over the two lengths."""
    given, right = ITEM.findall(completion.lower()), ITEM.findall(answer)
    longest = [0] * (len(right) + 1)
    for item in given:
        before = longest.copy()
        for at, other in enumerate(right):
            matched = before[at] + 1 if item == other else 0
            longest[at + 1] = max(matched, longest[at], before[at + 1])
    return 2 * longest[-1] / (len(given) + len(right))


def reward(
    completions: list[str],
    completion_ids: list[list[int]],
    answer: list[str],
    log_metric: Callable[[str, float], None],
) -> list[float]:
    """`overlap`. It also logs what a run doesn't: the diversity bonus's size at a weight of 1."""
    rewards = [overlap(*pair) for pair in zip(completions, answer, strict=True)]
    settings = Coherence(kind="static", weight=0, diversity=1, ramp_steps=1)
    term = CoherenceReward(settings, RampState(ramped_steps=1))
    blank = [Trace(0, 0, 0, 0, 0, 0, 0)] * GROUP
    spans = [slice(at, at + GROUP) for at in range(0, len(rewards), GROUP)]
    groups = [term.bonuses(blank, diversity(completion_ids[at]), rewards[at], 1) for at in spans]
    log_metric("variety", fmean(abs(each) for group in groups for each in advantages(group)))
    return rewards
