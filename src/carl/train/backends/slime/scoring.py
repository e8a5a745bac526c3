"""CARL's end of the rollout bridge: a step's prompts, and the advantages of what was sampled.

slime gives no entropies, so each token's surprisal, -ln p, stands in for one. Its mean estimates
the mean entropy, but token by token it is far noisier. So `phi` stays null, and what is worked out
from surprisals is named an estimate.
"""

import copy
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeInt

from carl.engine.types import Completion
from carl.evals.evaluate import trace_of
from carl.evals.scorers import Attempt
from carl.train.backends.job import Job
from carl.train.coherence_reward import CoherenceReward
from carl.train.groups import Group, mean_entropy, of_replies, of_traces
from carl.train.methods.grpo import GOLD_ROWS
from carl.train.progress import StageProgress
from carl.train.rewards import Rewards, advantages
from carl.train.trainer import batch_and_seed
from carl_core.coherence import diversity
from carl_core.errors import CarlError
from carl_core.hashing import derive_seed
from carl_core.redaction import excerpt


class Sampled(BaseModel, allow_inf_nan=False):
    tokens: list[NonNegativeInt] = Field(min_length=1)
    logprobs: list[Annotated[float, Field(le=1e-3)]]
    stopped: bool


@dataclass(frozen=True)
class Scored:
    scores: list[dict[str, Any]]
    """For slime."""
    metrics: dict[str, Any]
    completions: list[list[dict[str, float | None]]]
    sample: dict[str, Any]
    warning: tuple[str, str] | None
    state: StageProgress
    """After this step. If slime is asynchronous, the next is scored before this one is saved."""


class Scoring:
    def __init__(self, job: Job, index: int, vocabulary: int) -> None:
        plan, stage = job.plan, job.plan.stages[index]
        self._job, self._index, self._stage, self._vocabulary = job, index, stage, vocabulary
        self._encoder = plan.encoder
        scorers = [plan.scorers[name] for name in stage.rewards or []]
        self._rewards = Rewards(scorers, stage.reward_weights)
        self._best = self._rewards.best if stage.best_reward is None else stage.best_reward
        self._gold = self._reward_gold()
        self.state = StageProgress()

    def _reward_gold(self) -> list[float]:
        """A reward that is broken fails here, before any GPU is taken."""
        attempts = [
            Attempt(self._encoder.shown(row), reply, self._encoder.chat.reply(reply))
            for row in self._job.plan.rows(self._stage)[:GOLD_ROWS]
            if (reply := row.taught.reply) and self._best is None
            for _ in range(self._stage.group_size)
        ]
        totals = self._rewards(attempts, 0)[0] if attempts else []
        return [total for total in totals if total is not None]

    def requests(self, step: int, *, seeded: bool) -> list[dict[str, Any]]:
        """For SGLang's /generate. Every setting is given, so that none is the model's own."""
        stage, chat = self._stage, self._encoder.chat
        rows, seed = batch_and_seed(self._job.plan, self._index, step)
        prompts = [each for row in rows for each in [self._encoder.prompt(row)] * stage.group_size]
        settings = {"temperature": stage.temperature, "top_p": 1.0, "top_k": -1}
        return [
            {
                "input_ids": [*prompt],
                "return_logprob": True,
                "sampling_params": {
                    **settings,
                    "max_new_tokens": min(stage.max_new_tokens or 1, chat.context - len(prompt)),
                    "stop_token_ids": chat.stop_ids,
                    "no_stop_trim": True,
                    **({"sampling_seed": derive_seed(seed, at) % 2**31} if seeded else {}),
                },
            }
            for at, prompt in enumerate(prompts)
        ]

    def score(self, step: int, sampled: list[Sampled]) -> Scored:
        stage, size, state = self._stage, self._stage.group_size, self.state
        rows = batch_and_seed(self._job.plan, self._index, step)[0]
        completions = self._completions(sampled, len(rows) * size)
        attempts = [
            Attempt(self._encoder.shown(rows[at // size]), self._text(each), each.tokens)
            for at, each in enumerate(completions)
        ]
        rewards, parts = self._reward(attempts, step)
        spans = (slice(at, at + size) for at in range(0, len(attempts), size))
        groups = [self._group(completions[span], rewards[span]) for span in spans]
        coherence = CoherenceReward(stage.coherence, state.ramp)
        metrics: dict[str, Any] = {**_measure(groups), "rewards": parts, "ramp": coherence.ramp}
        missing, estimated = metrics["missing_rewards"] / len(attempts), metrics["estimates"]
        state.health.check_missing(missing)
        gains = [gain for group in groups for gain in self._advantages(group, coherence)]

        coherence.observe(metrics["reward"], estimated["crystallizations"], estimated["kuramoto_r"])
        estimated["phase"] = state.ramp.phase
        state.health.note_rewards([each for each in rewards if each is not None] + self._gold)
        signs = {key: metrics[key] or 0.0 for key in ("tied", "diversity", "reward")}
        signs |= {"phi": estimated["phi"], "missing": missing}
        warning = state.health.observe(signs, self._best)
        texts = [*map(self._text, completions)]
        return Scored(
            [{"text": text, "advantage": gain} for text, gain in zip(texts, gains, strict=True)],
            metrics,
            [*map(Group.facts, groups)],
            {
                "prompt": excerpt(attempts[0].row.prompt[-1]["content"], 200),
                "completion": excerpt(texts[0], 400),
                "reward": rewards[0],
            },
            warning,
            copy.deepcopy(state),
        )

    def _text(self, completion: Completion) -> str:
        return self._encoder.chat.text(completion.tokens)

    def _completions(self, sampled: list[Sampled], wanted: int) -> list[Completion]:
        if len(sampled) != wanted or not all(
            len(it.tokens) == len(it.logprobs) and max(it.tokens) < self._vocabulary
            for it in sampled
        ):
            raise CarlError(
                "carl.backend.failed",
                "slime's completions don't fit the step's prompts, or the model's vocabulary.",
                f"What it printed is in {self._job.folder}.",
            )
        return [
            Completion(it.tokens, it.logprobs, [-each for each in it.logprobs], stopped=it.stopped)
            for it in sampled
        ]

    def _reward(
        self, attempts: list[Attempt], step: int
    ) -> tuple[list[float | None], dict[str, float]]:
        """Ctrl-C also ends a reward's child processes, and slime will still train on this step."""
        progress, is_stopping = self._job.progress, self._job.journal.stop_requested
        number, was_stopping = progress.step - progress.current.step + step, is_stopping()
        try:
            found = self._rewards(attempts, number)
            if is_stopping() == was_stopping:
                return found
        except CarlError:
            if is_stopping() == was_stopping:
                raise
        return self._rewards(attempts, number)

    def _group(self, completions: list[Completion], rewards: list[float | None]) -> Group:
        traces = [trace_of(each, self._vocabulary) for each in completions]
        return Group(completions, traces, diversity([it.tokens for it in completions]), rewards)

    def _advantages(self, group: Group, coherence: CoherenceReward) -> list[float]:
        task = advantages(group.rewards, scale=self._stage.scale_rewards)
        best = self.state.health.highest if self._best is None else self._best
        bonus = advantages(coherence.bonuses(group.traces, group.diversities, group.rewards, best))
        return [a + b for a, b in zip(task, bonus, strict=True)]


def _measure(groups: list[Group]) -> dict[str, Any]:
    return of_replies(groups) | {"surprisal": mean_entropy(groups), "estimates": of_traces(groups)}
