"""A step's rows and learning rate. Both follow from its number, which makes resuming exact."""

import math
import random
from functools import lru_cache

from carl.train.schema import Stage
from carl_core.hashing import derive_seed


def batch_indices(rows: int, batch_size: int, step: int, seed: int) -> list[int]:
    """Steps count from 0. An epoch is every row once, in an order of its own."""
    epoch, batch = divmod(step, math.ceil(rows / batch_size))
    return _order(rows, derive_seed(seed, epoch))[batch * batch_size : (batch + 1) * batch_size]


@lru_cache(maxsize=1)
def _order(rows: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(rows), rows)


def learning_rate(stage: Stage, step: int, steps: int) -> float:
    """Never 0 at either end, so no step is wasted. A warm-up under 1 is a share of the steps."""
    assert stage.learning_rate is not None
    warmup = math.ceil(round(stage.warmup * steps if stage.warmup < 1 else stage.warmup, 6))
    if step < warmup:
        return stage.learning_rate * (step + 1) / (warmup + 1)
    done = (step - warmup) / (steps - warmup)
    shapes = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return stage.learning_rate * shapes[stage.schedule]
