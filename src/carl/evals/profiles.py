"""What one model's held-out replies are like, apart from their scores."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from carl.data.rows import normalise
from carl.evals import labels
from carl.evals.evaluate import Result, mean_score
from carl.evals.scorers import LIKELIHOODS
from carl.runtime.runs import CANDIDATE
from carl_core.hashing import hash_file
from carl_core.redaction import mask
from carl_core.steps import Coherence

COLLAPSE_SHARE = 0.95
COLLAPSE_LEAST_ROWS = 5
MANY_CUT = 0.2


def profile(results: Sequence[Result]) -> dict[str, Any]:
    generated = [result for result in results if result.completion is not None]
    completions = [result.completion or "" for result in generated]
    text, share = commonest(completions)
    # As it was written, since a secret in another case can't be masked.
    spelt = next((each for each in completions if normalise(each) == text), "")
    statuses = Counter(result.status for result in results)
    losses = [result.chosen_loss for result in results if result.chosen_loss is not None]
    synchrony = [result.kuramoto_r for result in generated if result.kuramoto_r is not None]
    coherent = any(result.phi is not None for result in generated)
    forecasts = [(r.probabilities, r.label) for r in results if r.probabilities and r.label]
    return {
        "chosen_loss": fmean(losses) if losses else None,
        **labels.metrics(forecasts, pairs=bool(losses)),
        "phi": fmean(result.phi or 0 for result in generated) if coherent else None,
        "discontinuity": fmean(each.discontinuity or 0 for each in generated) if coherent else None,
        "kuramoto_r": fmean(synchrony) if synchrony else None,
        "stop_rate": fmean(bool(result.stopped) for result in generated),
        "unparsed": statuses["unparsed"],
        "errors": statuses["error"] + statuses["missing"],
        "commonest_completion": normalise(mask(spelt))[:80],
        "commonest_share": share,
        "collapsed": _collapsed(generated, text, share),
    }


def measured_coherence(run: dict[str, Any]) -> Coherence | None:
    """Of a run's replies to its held-out rows, for the step of the operation that made it."""
    result = run.get("gate") or run.get("evaluation")
    if not result:
        return None
    seen = result.get("after", result)
    return Coherence(
        seen["phi"],
        seen["kuramoto_r"],
        probe="held_out",
        input_digest=result.get("test_set"),
        output_digest=hash_file(Path(run["run_dir"]) / CANDIDATE),
    )


def cut_off_warning(profiles: dict[str, dict[str, Any]], scorer: str, limit: int) -> str | None:
    """`profiles` are keyed by the words that say which model each is of."""
    cut = {which: 1 - each["stop_rate"] for which, each in profiles.items()}
    if scorer in ("exact", *LIKELIHOODS) or max(cut.values()) <= MANY_CUT:
        return None
    shares = " and ".join(f"{share:.0%} of the replies{which}" for which, share in cut.items())
    return f"{shares} were cut off at {limit} tokens, which can change their scores."


def commonest(texts: Sequence[str]) -> tuple[str, float]:
    if not texts:
        return "", 0.0
    ((text, count),) = Counter(map(normalise, texts)).most_common(1)
    return text, count / len(texts)


def _collapsed(generated: Sequence[Result], text: str, share: float) -> bool:
    """One answer to nearly every prompt, where the right answers vary much more than that."""
    if len(generated) < COLLAPSE_LEAST_ROWS or share < COLLAPSE_SHARE:
        return False
    answers = [result.answer for result in generated if result.answer is not None]
    if not answers:
        # With no answers to go by, a reply that earns full marks everywhere is not a collapse.
        return mean_score(generated) != 1
    # A completion that was cut short is fairly compared only with the answers' openings.
    cut = None if any(result.stopped for result in generated) else len(text) or None
    return 1 - share < (1 - commonest([normalise(answer)[:cut] for answer in answers])[1]) / 4
