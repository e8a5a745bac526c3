"""Simulated training logs in TRL's spelling, each with the fault that it was given, or none."""

import json
import math
import random
from statistics import fmean, pstdev

FAULTS = ("collapse", "tied_groups", "truncation", "divergence", "overfitting", "no_progress")


def write(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def state(path, lines, total=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    step = lines[-1]["step"] if lines else 0
    whole = {"global_step": step, "log_history": lines, "max_steps": total or step}
    path.write_text(json.dumps(whole, indent=2))
    return path


def _ramp(at, start, end):
    return min(1.0, max(0.0, (at - start) / (end - start)))


def sft(seed, fault=None, steps=None):
    """The noise is skewed, carries over from step to step, and has the odd hard batch."""
    rng = random.Random(f"sft{seed}")
    steps = steps or rng.choice([20, 50, 200, 1000])
    start, pace = rng.uniform(1.5, 8), rng.uniform(3, 12)
    floor, noise = start * rng.uniform(0.02, 0.6), rng.uniform(0.02, 0.25)
    onset, size = rng.uniform(0.4, 0.75), rng.uniform(0.5, 3)
    every, drift, lines = steps // rng.choice([5, 10, 20]), 0.0, []
    for step in range(1, steps + 1):
        at = step / steps
        level = floor + (start - floor) * math.exp(-pace * at)
        held_out = level * 1.1 + 0.1
        if fault == "divergence":
            level = held_out = level + size * start * _ramp(at, onset, onset + 0.2)
        if fault == "overfitting":
            level *= 1 - 0.7 * _ramp(at, onset / 2, 1)
            turn = 1.1 * (floor + (start - floor) * math.exp(-pace * min(at, onset))) + 0.1
            held_out = turn * (1 + size / 3 * _ramp(at, onset, 1))
        drift = 0.3 * drift + rng.gauss(0, noise)
        loss = level * math.exp(drift) * (rng.uniform(1.5, 3) if rng.random() < 0.02 else 1)
        lines.append({"step": step, "loss": loss, "grad_norm": rng.lognormvariate(0, 0.5)})
        if step % every == 0:
            lines.append({"step": step, "eval_loss": held_out * (1 + rng.gauss(0, 0.015))})
    return lines


def grpo(seed, fault=None, steps=None):
    """Rewards of 0 or 1 are drawn for each completion. `solved` is no fault, but looks like one."""
    rng = random.Random(f"grpo{seed}")
    steps = steps or rng.choice([20, 50, 200, 1000])
    prompts, size = rng.choice([2, 4, 8, 16]), rng.choice([4, 8])
    low, high, onset = rng.uniform(0.1, 0.4), rng.uniform(0.5, 0.85), rng.uniform(0.2, 0.55)
    first, kept, cut = rng.uniform(0.4, 2.5), rng.uniform(0.25, 0.9), rng.uniform(0, 0.12)
    stuck, lines = rng.uniform(0.1, 0.45), []
    for step in range(1, steps + 1):
        at = step / steps
        gone = _ramp(at, onset - 0.15, onset) if fault else 0
        chance, entropy = low + (high - low) * min(1, 1.5 * at), first * (1 - (1 - kept) * at)
        if fault in ("collapse", "solved"):
            entropy += gone * (0.02 - entropy)
        if fault == "tied_groups":
            chance = 0.003
        if fault == "solved":
            chance += gone * (0.998 - chance)
        if fault == "divergence":
            chance = (low + 0.5 * min(1, 3 * at)) * (1 - 0.95 * _ramp(at, onset + 0.2, onset + 0.3))
        groups = []
        for _ in range(prompts):
            own = rng.betavariate(4 * chance + 1e-3, 4 * (1 - chance) + 1e-3)
            if fault == "collapse" and rng.random() < gone:
                own = float(rng.random() < stuck)
            groups.append([float(rng.random() < own) for _ in range(size)])
        rewards = [each for group in groups for each in group]
        share = cut + (0.7 * gone if fault == "truncation" else 0)
        lines.append(
            {
                "step": step,
                "loss": rng.gauss(0, 0.02),
                "grad_norm": rng.lognormvariate(0, 0.5),
                "reward": fmean(rewards),
                "reward_std": pstdev(rewards),
                "frac_reward_zero_std": fmean(len(set(group)) == 1 for group in groups),
                "entropy": entropy * rng.lognormvariate(0, 0.15),
                "completions/clipped_ratio": fmean(rng.random() < share for _ in rewards),
            }
        )
    return lines


CASES = (
    *((sft, fault) for fault in (None, "divergence", "overfitting")),
    *((grpo, fault) for fault in (None, "solved", *FAULTS[:4])),
)
