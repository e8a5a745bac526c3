"""Scoring one model on held-out rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

from carl.data.encoding import Encoder
from carl.data.rows import Row
from carl.engine.types import Completion, Sampling, Tokens
from carl.evals.scorers import Attempt, Score, Scorer
from carl.evals.user_scorer import describe_failure
from carl_core import coherence

if TYPE_CHECKING:
    from carl.engine.policy import Policy

# The loss needs no generation, but coherence and collapse can only be seen in generated text.
LOSS_SAMPLE_ROWS = 16
LOSS_SAMPLE_TOKENS = 48
DOCUMENT_OPENING = 16


@dataclass
class Result:
    """One line of a run's per-row scores."""

    id: str
    line: int
    score: float | None = None
    status: str = "scored"
    error: str | None = None
    answer: str | None = None
    completion: str | None = None
    stopped: bool | None = None
    phi: float | None = None
    discontinuity: float | None = None


def trace_of(completion: Completion, vocabulary: int) -> coherence.Trace:
    phi = [coherence.phi_of(entropy, vocabulary) for entropy in completion.entropies]
    return coherence.trace(phi, [math.exp(logprob) for logprob in completion.logprobs])


def mean_score(results: Sequence[Result]) -> float | None:
    scores = [result.score for result in results if result.score is not None]
    return fmean(scores) if scores else None


@dataclass(frozen=True)
class Evaluator:
    policy: "Policy"
    encoder: Encoder
    scorer: Scorer | None
    """None measures the loss."""
    max_new_tokens: int

    @property
    def higher_is_better(self) -> bool:
        return self.scorer is not None

    def __call__(
        self, rows: Sequence[Row], on_progress: Callable[[int], None] = lambda done: None
    ) -> list[Result]:
        results = [Result(row.id, row.line, answer=row.gold) for row in rows]
        size = 64 if self.policy.device.type == "cpu" else 512
        for start in range(0, len(rows), size):
            on_progress(start)
            some, theirs = rows[start : start + size], results[start : start + size]
            scores = self._judge(self.scorer, some, theirs) if self.scorer else self._losses(some)
            self.policy.poll()
            for result, score in zip(theirs, scores, strict=True):
                result.score, result.status = score.value, score.status
                if score.error and self.scorer:
                    result.error = describe_failure(score.error, self.scorer.name)
        if not self.scorer:
            # Documents may open alike, and equal replies to equal prompts are no collapse.
            distinct = {self._prompt(row): at for at, row in enumerate(rows)}
            picked = list(distinct.values())[:LOSS_SAMPLE_ROWS]
            limit = min(self.max_new_tokens, LOSS_SAMPLE_TOKENS)
            self._generate([rows[at] for at in picked], [results[at] for at in picked], limit)
        return results

    def _judge(self, scorer: Scorer, rows: Sequence[Row], results: list[Result]) -> list[Score]:
        attempts = self._generate(rows, results, self.max_new_tokens)
        scores = scorer(attempts)
        if any(score.error for score in scores):
            # One bad row fails a whole batch, so find out which rows are really at fault.
            scores = [scorer([attempt])[0] for attempt in attempts]
        return scores

    def _prompt(self, row: Row) -> Tokens:
        if row.text is None:
            return self.encoder.prompt(row)
        return self.encoder.examples(row)[0].tokens[:-1][:DOCUMENT_OPENING]

    def _generate(self, rows: Sequence[Row], results: list[Result], limit: int) -> list[Attempt]:
        attempts = []
        completions = self.policy.sample([self._prompt(row) for row in rows], Sampling(limit))
        for row, result, completion in zip(rows, results, completions, strict=True):
            trace = trace_of(completion, self.policy.vocabulary)
            result.completion = self.encoder.chat.text(completion.tokens)
            result.stopped = completion.stopped
            result.phi, result.discontinuity = trace.phi, trace.discontinuity
            attempts.append(Attempt(self.encoder.shown(row), result.completion, completion.tokens))
        return attempts

    def _losses(self, rows: Sequence[Row]) -> list[Score]:
        """Each row's mean loss on the tokens that training would cover."""
        by_row = [self.encoder.examples(row, self.encoder.chat.context) for row in rows]
        logprobs = iter(self.policy.logprobs([each for examples in by_row for each in examples]))
        losses = [-fmean([v for _ in examples for v in next(logprobs)]) for examples in by_row]
        return [Score(loss) if math.isfinite(loss) else Score(None, "missing") for loss in losses]
