"""The model's answers in order, and where their phase turns crystalline."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

from carl.data.encoding import Encoder
from carl.data.rows import Row
from carl.engine.types import Example, Sampling
from carl.evals.evaluate import trace_of
from carl_core.coherence import Phase, Trace

if TYPE_CHECKING:
    from carl.engine.policy import Policy

AT_ONCE = 64


@dataclass(frozen=True)
class Answer:
    row: Row
    example: Example
    text: str
    trace: Trace


def answer(
    rows: Sequence[Row],
    policy: "Policy",
    encoder: Encoder,
    limit: int,
    on_progress: Callable[[int], None],
) -> list[Answer]:
    answers = []
    for start in range(0, len(rows), AT_ONCE):
        on_progress(start)
        some = rows[start : start + AT_ONCE]
        prompts = [encoder.prompt(row) for row in some]
        completions = policy.sample(prompts, Sampling(limit))
        answers += [
            Answer(
                row,
                Example.of(prompt, completion.tokens),
                encoder.chat.text(completion.tokens),
                trace_of(completion, policy.vocabulary),
            )
            for row, prompt, completion in zip(some, prompts, completions, strict=True)
        ]
    return answers


def stretches(phases: Sequence[Phase], skipped: Collection[int]) -> list[list[int]]:
    """For each turn, the places of the crystalline answers that begin there.

    Before the first answer there is no phase, so a crystalline first answer is a turn. Real
    answers are nearly always crystalline, and otherwise there would hardly ever be one.
    """
    places = (at for at in range(len(phases)) if at not in skipped)
    runs = groupby(places, key=lambda at: phases[at])
    return [[*stretch] for phase, stretch in runs if phase == "crystalline"]
