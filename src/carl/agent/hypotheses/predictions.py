"""A prediction: a number that a run's interval can bear out or rule out."""

import math
import re

from carl.evals.scorers import LIKELIHOODS, LOSS, LOWER_IS_BETTER, PASS_FAIL
from carl.train.proposals.advice import Prediction
from carl_core.errors import InputError

NUMBER = r"(?:\d+(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?"
HUNDREDTHS = r"%|percentage points?|percent|points?|pts?|pp"
FORMS = (
    "score=0.9 or score=90% (the held-out score), gain=0.03 (over the same training without the "
    "change), or lift=0.1 (over the untrained model)"
)
_WRITTEN = re.compile(rf"(?:(\w+) ?[=:] ?)?([-+]?{NUMBER}) ?({HUNDREDTHS})?", re.IGNORECASE)


def parse(text: str, scorer: str, by: str) -> Prediction:
    found = _WRITTEN.fullmatch(text.strip())
    name = (found[1] or "score").lower() if found else None
    if not found or name not in ("score", "gain", "lift", "accuracy", LOSS, scorer):
        raise _invalid(f"'{text}' is not a prediction.")
    metric = name if name in ("gain", "lift") else "score"
    return checked(metric, found[2], found[3], name, scorer, by)


def checked(
    metric: str, number: str, unit: str | None, measure: str | None, scorer: str, by: str
) -> Prediction:
    """`measure` is what the prediction says that it is about."""
    value = round(float(number) / 100, 12) if unit else float(number)
    is_share = scorer not in LIKELIHOODS
    falls = scorer in LOWER_IS_BETTER
    if (measure == LOSS and not falls) or (measure == "accuracy" and not is_share):
        raise _invalid(f"The prediction is about {measure}, but the scorer is {scorer}.")
    if unit and not is_share:
        raise _invalid(f"The scorer is {scorer}, which is not measured in points or percent.")
    if not math.isfinite(value) or (falls and metric == "score" and value <= 0):
        raise _invalid(f"{number} is not a possible {metric} by {scorer}.")
    if scorer in PASS_FAIL and not (0 < value <= 1 if metric == "score" else abs(value) <= 1):
        raise _invalid(f"A score by {scorer} is from 0 to 1, so {value:g} can't be its {metric}.")
    return Prediction(metric, value, by)


def _invalid(message: str) -> InputError:
    return InputError("carl.hypothesis.bad_prediction", message, f"--predict takes {FORMS}.")
