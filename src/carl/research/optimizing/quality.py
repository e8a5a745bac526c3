"""Whether a change is no worse: two trained models, compared on the dev rows.

Right-or-wrong scores need some 140 rows to show that two models are within two points, even if they
agree on every one. So where a smooth measure says the same thing, it decides.
"""

import math
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from carl.data.rows import BadRow
from carl.engine.hardware import using_threads
from carl.engine.opening import open_policy
from carl.engine.policy import Policy
from carl.evals import measures, paired
from carl.evals.exam import Exam
from carl.evals.scorers import JUDGE, LOSS, PREFERENCE, BuiltIn
from carl.research.optimizing.record import Trained
from carl.research.running import Runner
from carl.runtime.models import trained_by
from carl.runtime.runs import HISTORY, Run
from carl.train.plan import Plan
from carl_core.comparison import MIN_ROWS
from carl_core.files import read_lines
from carl_core.hashing import hash_file, hash_value

OWN = "scorer"
SENTINEL = "the judges' sentinel"
PROBABILITY = "probability of the right reply"
LEAST_PROBABILITY = 0.2
"""A model that never gives the gold reply word for word can't lose two points of that."""
ROUNDING = 0.01
"""Of the margin."""

Scores = list[float | None]


def assess(run: Run, plan: Plan, runner: Runner) -> Trained:
    exam, source = plan.exams["dev"], trained_by(run)
    with using_threads(plan.config.training.threads):
        policy = open_policy(source, plan.encoder.chat, runner.device)
        policy.poll = runner.context.poll
        results = exam.evaluator(policy)(exam.rows)
        scores = {OWN: [result.score for result in results]}
        if exam.scorer_name == JUDGE:
            scores[SENTINEL] = [(result.details or {}).get("sentinel") for result in results]
        if not isinstance(exam.measure, str):
            scores |= _likelihoods(exam, policy)
    if exam.measure == PREFERENCE:
        # The logistic function of the log-odds, in a form that can't overflow.
        scores[PROBABILITY] = [
            None if it is None else (1 + math.tanh(it / 2)) / 2 for it in scores[OWN]
        ]
    weights = sorted(Path(source.adapter or source.base).glob("*.safetensors"))
    return Trained(
        scores=scores,
        fingerprint=hash_value([*map(hash_file, weights), str(policy.dtype)]),
        train_seconds=sum(line["step_seconds"] for line in read_lines(run.path / HISTORY)[0]),
    )


def _likelihoods(exam: Exam, policy: Policy) -> dict[str, Scores]:
    """Of the rows that have a gold reply."""
    rows = []
    for row in exam.rows:
        try:
            measures.check_measurable(row, exam.encoder, LOSS)
        except BadRow:
            continue
        rows.append(row)
    if len(rows) < max(MIN_ROWS, len(exam.rows) / 2):
        return {}
    results = replace(exam, measure=LOSS, max_new_tokens=1).evaluator(policy)(rows)
    return {
        LOSS: [it.score for it in results],
        PROBABILITY: [
            None if it.score is None else math.exp(-it.score * (it.tokens or 0)) for it in results
        ],
    }


def _deciding(plan: Plan, baseline: Trained) -> str:
    """It is chosen from the starting config alone, so no change can pick its own judge."""
    measure, scores = plan.exams["dev"].measure, baseline.scores
    if measure == PREFERENCE:
        return PROBABILITY if plan.config.eval.margin is None else OWN
    # Judges never decide alone.
    own = SENTINEL if SENTINEL in scores else OWN
    if LOSS not in scores:
        return own
    likely = fmean(it or 0 for it in scores[PROBABILITY]) >= LEAST_PROBABILITY
    if likely and isinstance(measure, BuiltIn):
        return PROBABILITY
    # The loss on gold replies says little about a model that was trained toward a reward.
    return LOSS if plan.stages[-1].method == "sft" else own


def compared(plan: Plan, baseline: Trained, candidate: Trained) -> dict[str, Any]:
    """A comparison, with its `measure`. The config's scorer, and its sentinel, can say no."""
    own = (_on(it, plan, baseline, candidate) for it in (OWN, SENTINEL) if it in baseline.scores)
    against = (
        it for it in own if it["unscored"] or (it["verdict"] == "worse" and not it["no_worse"])
    )
    found = next(against, None) or _on(_deciding(plan, baseline), plan, baseline, candidate)
    return found | {"train_seconds": [baseline.train_seconds, candidate.train_seconds]}


def _on(name: str, plan: Plan, baseline: Trained, candidate: Trained) -> dict[str, Any]:
    exam, before, after = plan.exams["dev"], baseline.scores[name], candidate.scores[name]
    higher = exam.higher_is_better if name == OWN else name != LOSS
    pairs = paired.scored_by_both(before, after)
    margin = None if name == LOSS else plan.config.eval.margin
    found = paired.describe(pairs, higher_is_better=higher, margin=margin)
    unscored = sum(each is not None for each in before) - len(pairs)
    # The interval takes equal scores for ties on a coarse scale, and allows for what those hide.
    smooth = name not in (OWN, SENTINEL) or isinstance(exam.measure, str)
    still = len(pairs) >= MIN_ROWS and smooth
    still = still and all(abs(a - b) <= ROUNDING * found["margin"] for a, b in pairs)
    same = still or baseline.fingerprint == candidate.fingerprint
    if pairs:
        within = paired.describe(pairs, higher_is_better=higher, min_gain=-found["margin"])
        found["rows_needed"] = None if same or found["no_worse"] else within["rows_needed"]
    return found | {
        "measure": exam.scorer_name if name == OWN else name,
        "same": same,
        "unscored": unscored,
        "no_worse": (same or found["no_worse"]) and not unscored,
    }
