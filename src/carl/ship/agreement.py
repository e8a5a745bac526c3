"""Does an export behave as the trained model does?"""

import math
from collections.abc import Collection, Sequence
from statistics import fmean
from typing import Any

from carl.engine.export.types import Reference, Reloaded, Replay, Scores

TOLERANCES = {
    "f32": 0.001,
    "f16": 0.02,
    "bf16": 0.15,
    "q8_0": 0.25,
    "q6_k": 0.4,
    "q5_k_m": 0.6,
    "q4_k_m": 1.0,
}
"""The mean gap between log-probabilities, in nats, that a precision's rounding may cause."""
LLAMA_CPP_TOLERANCE = 0.01
"""Its kernels look some functions up in half-precision tables, even for float32 weights."""
WORST_CASE = 10
"""No single gap may be more than this many tolerances."""
NEAR_TIE = 2
"""A reply may take another token only where that was within this many tolerances of the best."""
NO_EFFECT = 1e-4
_FIGURES = ("prompts", "tokens", "mean_gap", "max_gap", "tolerance", "base_gap", "same_replies")


def unmeasured(status: str, reason: str) -> dict[str, Any]:
    return {"status": status, "program": None, **dict.fromkeys(_FIGURES), "reasons": [reason]}


def judge(
    references: Sequence[Reference], export: Reloaded, stop_ids: Collection[int], tolerance: float
) -> dict[str, Any]:
    """The reasons quote no prompt or reply, because they are stored with the export."""
    pairs = list(zip(references, export.replays, strict=True))
    gaps = [gap for ours, theirs in pairs for gap in _gaps(ours.scores, theirs.scores)]
    untrained = [gap for each in references for gap in _gaps(each.scores, each.untrained or [])]
    mean, base = fmean(gaps), fmean(untrained) if untrained else None
    reasons = []
    if count := sum(ours.prompt != theirs.prompt for ours, theirs in pairs):
        reasons.append(
            f"Its chat template and tokenizer turn {count} of {len(pairs)} prompts into other "
            "tokens than the model was taught."
        )
    if mean > tolerance or max(gaps) > WORST_CASE * tolerance:
        reasons.append(
            f"Its log-probabilities are off by {mean:.2g} on average and {max(gaps):.2g} at worst, "
            f"where {tolerance:g} and {WORST_CASE * tolerance:g} are allowed."
        )
    if base is not None and base > NO_EFFECT and mean > base / 2:
        reasons.append(
            f"It can't be told from the untrained model: it is {mean:.2g} from the trained one, "
            f"and training moved the model by only {base:.2g}."
        )
    if count := sum(_departure(*pair) > NEAR_TIE * tolerance for pair in pairs):
        reasons.append(f"{count} of {len(pairs)} greedy replies differ, and not at a near tie.")
    if missing := sorted(set(stop_ids) - export.stop_ids):
        reasons.append(f"It doesn't stop at token {missing[0]}, as the trained model does.")
    return {
        "status": "failed" if reasons else "passed",
        "program": export.program,
        "prompts": len(pairs),
        "tokens": sum(len(each.reply) for each in references),
        "mean_gap": mean,
        "max_gap": max(gaps),
        "tolerance": tolerance,
        "base_gap": base,
        "same_replies": sum(ours.reply == theirs.reply for ours, theirs in pairs),
        "reasons": reasons,
    }


def _gaps(ours: Scores, theirs: Scores) -> list[float]:
    gaps = [
        abs(value - other[token])
        for watched, other in zip(ours, theirs, strict=False)
        for token, value in watched.items()
    ]
    # NaN would pass every comparison.
    return [math.inf if math.isnan(gap) else gap for gap in gaps]


def _departure(ours: Reference, theirs: Replay) -> float:
    """How far below its own choice the trained model put the export's first different token."""
    for wanted, taken, scores in zip(ours.reply, theirs.reply, ours.scores, strict=False):
        if wanted != taken:
            return scores[wanted] - scores.get(taken, min(scores.values()))
    return 0.0 if len(ours.reply) == len(theirs.reply) else math.inf
