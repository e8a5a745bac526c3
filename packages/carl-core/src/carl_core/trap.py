"""When GRPO has stopped learning, for the trainer that watches and the reader of a log."""

WINDOW = 5
HIGH_PHI = 0.8
MOSTLY_TIED = 0.9
LOW_DIVERSITY = 0.2
WELL_SHORT = 0.7
"""Of the way from the worst reward to the best."""
TIED_STEPS = 8

TRAP = "carl.train.coherence_trap"
TRAP_ADVICE = (
    "Try a lower training.learning_rate, an SFT stage first (--method cascade), a higher "
    "training.temperature, or training.kl: 0.05."
)


def is_uniform(phi: float, tied: float, diversity: float) -> bool:
    """Sure of itself, with nothing to tell its completions apart. A solved task looks so too."""
    return phi >= HIGH_PHI and tied >= MOSTLY_TIED and diversity <= LOW_DIVERSITY


def is_short(reward: float, lowest: float, best: float, share: float = WELL_SHORT) -> bool:
    worst = min(0.0, lowest)
    # A reward that has never moved off its floor is taken to have a higher value somewhere.
    return best <= worst or reward < worst + share * (best - worst)
