"""One model's pass over a task: Inspect's log of it, as a run's rows."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from statistics import fmean
from typing import Any

from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.log import EvalLog, EvalSample

from carl.data.rows import Message, Row
from carl.engine.types import Completion
from carl.evals.evaluate import PROMPT_KEPT, Result, note_coherence
from carl.evals.inspecting import scores
from carl.evals.inspecting.conversation import turns_of
from carl.evals.inspecting.provider import Served
from carl.evals.inspecting.scores import Column
from carl_core.redaction import mask, mask_all


@dataclass
class Sitting:
    task: Task
    samples: Mapping[str, Sample]
    log: EvalLog

    @property
    def epochs(self) -> int:
        return self.log.eval.config.epochs or 1

    @cached_property
    def tries(self) -> dict[str, list[EvalSample]]:
        """Each row's epochs, in order."""
        by_id = defaultdict(list)
        for each in sorted(self.log.samples or (), key=lambda each: each.epoch):
            by_id[str(each.id)].append(each)
        return {row: by_id[str(sample.id)] for row, sample in self.samples.items()}

    @cached_property
    def columns(self) -> list[Column]:
        return scores.columns([each for tries in self.tries.values() for each in tries])

    def reduced(self, row: str, column: Column) -> scores.Reduced:
        reducer = next(iter(self.task.epochs_reducer or ()), None)
        return scores.reduce(self.tries[row], self.epochs, column, reducer)

    def means(self) -> dict[str, float]:
        found = {
            str(column): [self.reduced(row, column).score for row in self.samples]
            for column in self.columns
        }
        known = {name: [s for s in each if s is not None] for name, each in found.items()}
        return {name: fmean(each) for name, each in known.items() if each}

    def results(self, column: Column, served: Served) -> Iterator[Result]:
        for line, (row, sample) in enumerate(self.samples.items(), 1):
            result, tries = Result(row, line), self.tries[row]
            result.score, result.status, result.error = self.reduced(row, column)
            targets = [sample.target] if isinstance(sample.target, str) else sample.target
            result.answer = " | ".join(targets) or None
            result.prompt = _asked(sample)[-1]["content"][-PROMPT_KEPT:]
            given = [_value(each, column) for each in tries]
            result.details = {"sample_id": sample.id, "values": mask_all(given)}
            if tries:
                _describe_replies(result, tries[0], served)
            yield result

    def prompts(self, row: str) -> list[Row]:
        """As the dataset has it, and as the model first saw it, after the task's templates."""
        shown = [call.input for each in self.tries[row][:1] for call in _calls(each)[:1]]
        return [Row(0, turns) for turns in (_asked(self.samples[row]), *map(turns_of, shown))]

    def gradings(self, column: Column) -> Iterator[str | None]:
        """The id of each reply that the scorer got from a model."""
        for sample in self.log.samples or ():
            scorer = None
            for event in sample.events:
                if event.event == "span_begin" and event.type == "scorer":
                    scorer = event.name
                if scorer == column.scorer and event.event == "model":
                    yield event.output.response_id


def _asked(sample: Sample) -> list[Message]:
    if isinstance(sample.input, str):
        return [{"role": "user", "content": sample.input}]
    return turns_of(sample.input) or [{"role": "user", "content": ""}]


def _value(sample: EvalSample, column: Column) -> Any:
    score = (sample.scores or {}).get(column.scorer)
    return score.value if score else None


def _calls(sample: EvalSample) -> list[Any]:
    """The solver's calls to a model, and not the scorers'."""
    solving = takewhile(
        lambda event: not (event.event == "span_begin" and event.name == "scorers"), sample.events
    )
    return [event for event in solving if event.event == "model"]


def _describe_replies(result: Result, sample: EvalSample, served: Served) -> None:
    ids = (call.output.response_id for call in _calls(sample))
    if not (replies := [served.replies[id] for id in ids if id in served.replies]):
        return
    chat, vocabulary = served.batcher.chat, served.batcher.policy.vocabulary
    note_coherence(result, Completion.joined(replies), chat, vocabulary)
    said = "\n".join(chat.text(each.tokens) for each in replies)
    result.completion = mask(said)
    if result.completion != said:
        # A secret that is split into tokens can't be masked.
        result.pieces = result.phis = None
    if len(replies) > 1:
        opening = len([*takewhile(lambda each: each.source != "generate", sample.messages)])
        result.transcript = mask_all(turns_of(sample.messages[opening:])) or None
