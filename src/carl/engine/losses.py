"""The losses. Each leaves its gradient on the policy's weights and returns what to log.

SFT and GRPO sum over tokens and divide by the tokens of the whole step; DPO does so with pairs. So
the gradient doesn't depend on how the batch is cut.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from carl.engine.policy import Policy
from carl.engine.types import Example, GrpoOptions, Pair, Rollout


def sft(policy: Policy, examples: Sequence[Example]) -> dict[str, float]:
    tokens = sum(len(example.targets) for example in examples)
    return {"loss": policy.backward(examples, lambda logprobs, _: -logprobs.sum() / tokens)}


def dpo_reference(policy: Policy, pairs: Sequence[Pair]) -> list[Tensor]:
    """Call this while the policy has the reference's weights."""
    return policy.group_logprobs([pair.examples for pair in pairs])


def dpo(
    policy: Policy, pairs: Sequence[Pair], reference: Sequence[Tensor], beta: float
) -> dict[str, float]:
    """Rafailov et al.'s sigmoid loss. A reward is beta times a log-ratio to the reference."""
    notes: list[Tensor] = []

    def loss(logprobs: Tensor, index: int) -> Tensor:
        split = sum(len(example.targets) for example in pairs[index].chosen)
        # Subtracting before summing keeps the digits that two long sums would lose.
        rewards = beta * (logprobs - reference[index])
        chosen, rejected = rewards[:split].sum(), rewards[split:].sum()
        margin = chosen - rejected
        facts = [chosen, rejected, margin, (margin > 0).float(), -logprobs[:split].mean()]
        notes.append(torch.stack(facts).detach())
        return -logsigmoid(margin) / len(pairs)

    value = policy.backward_groups([pair.examples for pair in pairs], loss)
    names = ("chosen_reward", "rejected_reward", "margin", "accuracy", "chosen_loss")
    return {"loss": value} | dict(zip(names, torch.stack(notes).mean(0).tolist(), strict=True))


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
