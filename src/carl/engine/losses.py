"""The losses. Each leaves its gradient on the policy's weights and returns what to log.

Every loss is a sum over tokens, divided by the tokens of the whole step. So the gradient doesn't
depend on how the batch is cut, and a long answer's tokens count as much as a short one's.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from carl.engine.policy import Policy
from carl.engine.types import Example, GrpoOptions, Rollout


def sft(policy: Policy, examples: Sequence[Example]) -> dict[str, float]:
    tokens = sum(len(example.targets) for example in examples)
    return {"loss": policy.backward(examples, lambda logprobs, _: -logprobs.sum() / tokens)}


def grpo(
    policy: Policy,
    rollouts: Sequence[Rollout],
    options: GrpoOptions,
    reference: Sequence[Sequence[float]] | None = None,
) -> dict[str, float]:
    """`reference` holds the reference policy's log-probabilities, and is needed with KL on."""
    tokens = sum(len(rollout.completion.tokens) for rollout in rollouts)
    # Without KL, an advantage of 0 gives a gradient of 0. Those tokens still count in the divisor.
    kept = [rollout for rollout in rollouts if rollout.advantage or options.kl]
    if not kept:
        return {"loss": 0.0}

    def flat(rows: Iterable[Sequence[float]]) -> Tensor:
        return torch.tensor([value for row in rows for value in row], device=policy.device)

    advantages = flat([rollout.advantage] * len(rollout.completion.tokens) for rollout in kept)
    sampled = flat(rollout.completion.sampler_logprobs for rollout in kept)
    anchors = flat(reference or ())
    sums: dict[str, Tensor | float] = {}

    def note(name: str, values: Tensor) -> None:
        sums[name] = sums.get(name, 0.0) + values.detach().sum()

    def loss(logprobs: Tensor, at: Tensor) -> Tensor:
        note("sampler_gap", (logprobs - sampled[at]).abs())
        if options.clip is None:
            # Its value is 1 and its gradient is the log-probability's.
            gains = (logprobs - logprobs.detach()).exp() * advantages[at]
        else:
            ratio = (logprobs - sampled[at]).exp()
            unclipped = ratio * advantages[at]
            clipped = ratio.clamp(1 - options.clip, 1 + options.clip) * advantages[at]
            note("clipped", clipped < unclipped)
            gains = torch.minimum(unclipped, clipped)
        if options.kl:
            # Schulman's k3 estimate, which is never negative.
            log_ratio = anchors[at] - logprobs
            divergence = log_ratio.expm1() - log_ratio
            note("kl", divergence)
            gains = gains - options.kl * divergence
        return -gains.sum() / tokens

    value = policy.backward([rollout.example for rollout in kept], loss, options.temperature)
    return {"loss": value} | {name: float(total) / len(sampled) for name, total in sums.items()}
