"""The losses. Each leaves its gradient on the policy's weights and returns what to log.

SFT and GRPO sum over tokens and divide by the tokens of the whole step; DPO does so with pairs. So
the gradient doesn't depend on how the batch is cut.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from carl.engine.policy import Policy
from carl.engine.shares import divide
from carl.engine.types import Example, GrpoOptions, Pair, Rollout


def sft(policy: Policy, examples: Sequence[Example]) -> dict[str, float]:
    tokens = sum(len(example.targets) for example in examples)
    return _added(policy.spread(_sft, examples, policy.shares(examples), tokens))


def _sft(policy: Policy, examples: Sequence[Example], tokens: int) -> dict[str, float]:
    return {"loss": policy.backward(examples, lambda logprobs, _: -logprobs.sum() / tokens)}


def dpo_reference(policy: Policy, pairs: Sequence[Pair]) -> list[Tensor]:
    """Call this while the policy has the reference's weights."""
    return policy.spread_each(_dpo_reference, pairs, _pair_shares(policy, pairs))


def _dpo_reference(policy: Policy, pairs: Sequence[Pair]) -> list[Tensor]:
    return [each.cpu() for each in policy.group_logprobs([pair.examples for pair in pairs])]


def _pair_shares(policy: Policy, pairs: Sequence[Pair]) -> list[list[int]]:
    rest = [sum(len(example.targets) for example in pair.rejected) for pair in pairs]
    return divide([pair.chosen[0].tokens for pair in pairs], policy.team.size, rest)


def dpo(
    policy: Policy, pairs: Sequence[Pair], reference: Sequence[Tensor], beta: float
) -> dict[str, float]:
    """Rafailov et al.'s sigmoid loss. A reward is beta times a log-ratio to the reference."""
    items = list(zip(pairs, reference, strict=True))
    return _added(policy.spread(_dpo, items, _pair_shares(policy, pairs), beta, len(pairs)))


def _dpo(
    policy: Policy, items: Sequence[tuple[Pair, Tensor]], beta: float, count: int
) -> dict[str, float]:
    notes: list[Tensor] = []

    def loss(logprobs: Tensor, index: int) -> Tensor:
        pair, reference = items[index]
        split = sum(len(example.targets) for example in pair.chosen)
        # Subtracting before summing keeps the digits that two long sums would lose.
        rewards = beta * (logprobs - reference.to(logprobs.device))
        chosen, rejected = rewards[:split].sum(), rewards[split:].sum()
        margin = chosen - rejected
        facts = [chosen, rejected, margin, (margin > 0).float(), -logprobs[:split].mean()]
        notes.append(torch.stack(facts).detach())
        return -logsigmoid(margin) / count

    value = policy.backward_groups([pair.examples for pair, _ in items], loss)
    names = ("chosen_reward", "rejected_reward", "margin", "accuracy", "chosen_loss")
    means = torch.stack(notes).sum(0) / count
    return {"loss": value} | dict(zip(names, means.tolist(), strict=True))


def grpo(
    policy: Policy,
    rollouts: Sequence[Rollout],
    options: GrpoOptions,
    reference: Sequence[Sequence[float]] | None = None,
) -> dict[str, float]:
    """`reference` holds the reference policy's log-probabilities, and is needed with KL on."""
    tokens = sum(len(rollout.completion.tokens) for rollout in rollouts)
    anchored = zip(rollouts, reference or [()] * len(rollouts), strict=True)
    # Without KL, an advantage of 0 gives a gradient of 0. Those tokens still count in the divisor.
    kept = [(each, anchors) for each, anchors in anchored if options.kl or any(each.advantages)]
    if not kept:
        return {"loss": 0.0}
    # Shared out only now, so that no process is left idle for having sampled the tied groups.
    shares = policy.shares([rollout.example for rollout, _ in kept])
    sums = _added(policy.spread(_grpo, kept, shares, options, tokens))
    trained = sum(len(rollout.completion.tokens) for rollout, _ in kept)
    return {name: total if name == "loss" else total / trained for name, total in sums.items()}


def _grpo(
    policy: Policy,
    items: Sequence[tuple[Rollout, Sequence[float]]],
    options: GrpoOptions,
    tokens: int,
) -> dict[str, float]:
    def flat(rows: Iterable[Sequence[float]]) -> Tensor:
        return torch.tensor([value for row in rows for value in row], device=policy.device)

    kept = [rollout for rollout, _ in items]
    advantages = flat(rollout.advantages for rollout in kept)
    sampled = flat(rollout.completion.sampler_logprobs for rollout in kept)
    anchors = flat(each for _, each in items)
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
            # Two passes round differently, and Adam would make a step of that noise alone.
            log_ratio = (logprobs.detach() if policy.is_its_reference else anchors[at]) - logprobs
            # Schulman's k3 estimate, which is never negative.
            divergence = log_ratio.expm1() - log_ratio
            note("kl", divergence)
            gains = gains - options.kl * divergence
        return -gains.sum() / tokens

    value = policy.backward([rollout.example for rollout in kept], loss, options.temperature)
    return {"loss": value} | {name: float(total) for name, total in sums.items()}


def _added(parts: Sequence[dict[str, float]]) -> dict[str, float]:
    return {name: sum(part[name] for part in parts) for name in parts[0]}
