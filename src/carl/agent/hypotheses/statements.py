"""Plain statements, read without a model. One with a word that isn't understood is refused."""

import re
from collections.abc import Callable

from carl.agent.hypotheses import predictions
from carl.agent.hypotheses.predictions import HUNDREDTHS, NUMBER
from carl.evals.scorers import LOWER_IS_BETTER
from carl.train.keys import key_for, scaled
from carl.train.proposals.advice import Prediction
from carl.train.proposals.experiment import Settled
from carl_core.errors import InputError

_NAMES = {
    "learning_rate": r"learning[ _-]rate|lr",
    "rank": r"(?:lora )?rank",
    "alpha": r"(?:lora )?alpha",
    "dropout": r"(?:lora )?dropout",
    "batch_size": r"batch(?:[ _-]size)?",
    "group_size": r"group[ _-]size",
    "weight_decay": r"weight[ _-]decay",
    "max_length": r"max(?:imum)?[ _-]length",
    "warmup": r"warm-?up(?: steps)?",
    "epochs": r"epochs?",
    "steps": r"(?:training )?steps",
    **{name: name for name in ("temperature", "beta", "kl", "seed")},
}
_FACTORS = {r"halv(?:e|es|ing)|half": 0.5, r"doubl(?:e|es|ing)|twice": 2, r"tripl(?:e|es|ing)": 3}
_NAME, _FACTOR = "|".join(_NAMES.values()), "|".join(_FACTORS)
_N = rf"(?<![\w.,-]){NUMBER}(?![\w%]|[.,]\d)"
_VERB = r"(?:rais|increas|lower|reduc|decreas|cutt?|dropp?|chang|sett?)(?:e|ing)? (?:the )?"
_AMOUNT = rf"(?:at least |about |over |above |under |below )?({NUMBER}) ?({HUNDREDTHS})?(?!\w)"
_UP = r"(?:rais|increas|improv|boost|lift|push|bring|tak)(?:e|es|s)?"
_DOWN = r"(?:lower|reduc|cut|drop|decreas|improv|bring)(?:e|es|s)?"
_GOOD = rf"(?:{_UP} (?:the )?(?:held-out )?(accuracy|score)|{_DOWN} (?:the )?(?:held-out )?(loss))"
_REACH = r"(?:reach|reaches|hit|hits|gets?|gives?|scores?|achieves?)(?: to)?(?: an?)?"
_MEASURE = r"(accuracy|score|loss)"
_CLAIMS = (
    ("score", rf"{_GOOD}(?: up| down)?(?: from \S+)? (?:to|above|past|below|under) {_AMOUNT}"),
    ("gain", rf"{_GOOD} by {_AMOUNT}"),
    (
        "gain",
        rf"(?:gains?|adds?|wins?|(?:helps?|improves?) by) {_AMOUNT}(?: (?:of|in) {_MEASURE})?",
    ),
    ("score", rf"{_REACH}(?: {_MEASURE}(?: of| to)?)? {_AMOUNT}(?: {_MEASURE})?"),
    ("score", rf"{_MEASURE} (?:will |should )?(?:reach(?:es)?|hits?|be|of) {_AMOUNT}"),
    ("gain", rf"(?:{_GOOD}|helps?|(?:is|be|do|does) better)(?=\W*$)"),
)
_FILLER = frozenset(
    re.findall(
        r"\w+",
        """a an and the of with for will would should i we think expect that it if use using try
        trying train training model my lora set setting going switching to then just only""",
    )
)
_QUALIFIED = re.compile(
    r",\d| (more|better|higher|lower|less|worse|over|than|against|vs|versus|compared|on|of)\b"
)
_DOUBT = re.compile(
    r"\b(not|no|never|cannot|fails?|hardly|barely|at most|less than)\b|n['\u2019]t\b"
)


def prediction(statement: str, scorer: str, by: str) -> Prediction | None:
    return _claim(_plain(statement), scorer, by)[0]


def _plain(statement: str) -> str:
    return " ".join(statement.lower().split())


def _claim(text: str, scorer: str, by: str) -> tuple[Prediction | None, str]:
    """With the text that is left."""
    for metric, pattern in () if _DOUBT.search(text) else _CLAIMS:
        if not (found := re.search(rf"\b{pattern}", text)):
            continue
        parts = [each for each in found.groups() if each]
        # With no number, the claim is that there is some gain.
        number = next((each for each in parts if re.fullmatch(NUMBER, each)), "0")
        unit = next((each for each in parts if re.fullmatch(HUNDREDTHS, each)), None)
        measure = next((each for each in parts if re.fullmatch(_MEASURE, each)), None)
        # "gives 2 epochs" and "gets 3 points" name no score.
        if metric == "score" and not measure and unit not in ("%", "percent"):
            continue
        # A prediction is a bound on the good side, and is about the usual comparison.
        bad_side = (
            "over|above" if metric == "score" and scorer in LOWER_IS_BETTER else "under|below"
        )
        if re.search(rf"\b({bad_side})\b", found[0]) or _QUALIFIED.match(text, found.end()):
            continue
        claim = predictions.checked(metric, number, unit, measure, scorer, by)
        return claim, f"{text[: found.start()]} {text[found.end() :]}"
    return None, text


def assignments(statement: str, start: Settled) -> list[str]:
    text, found = _claim(_plain(statement), start.scorer, "person")[1], list[str]()

    def take(pattern: str, meaning: Callable[..., list[str]]) -> None:
        nonlocal text
        for match in re.finditer(rf"\b(?:{pattern})(?!\w)", text):
            found.extend(meaning(*match.groups()))
        text = re.sub(rf"\b(?:{pattern})(?!\w)", " ", text)

    def times(factor: str, name: str) -> list[str]:
        by = next((by for words, by in _FACTORS.items() if re.fullmatch(words, factor)), None)
        if not (made := scaled(start.keys, _named(name), by or float(factor.rstrip("x")))):
            raise unclear(f"This training has no {name} to scale.")
        return made

    def equal(name: str, number: str) -> list[str]:
        return [f"{key_for(_named(name))}={number}"]

    old = rf"(?: (?:instead of|rather than) {_N})?"
    take(rf"({_FACTOR}|{NUMBER}x) as long", lambda factor: times(factor, "steps"))
    take(rf"({_FACTOR}|{NUMBER}x) (?:as many |the )?(?:number of )?({_NAME})", times)
    take(rf"({_N}) (warm-?up steps|epochs?|(?:training )?steps){old}", lambda n, it: equal(it, n))
    take(rf"(?:{_VERB})?({_NAME})(?: from {_N})?(?: of | to | ?= ?| )({_N}){old}", equal)
    take(r"(cosine|linear|constant) schedule", lambda kind: [f"training.schedule={kind}"])
    unknown = [word for word in re.findall(r"\w+(?:[-.]\w+)*", text) if word not in _FILLER]
    if not found:
        raise unclear("Without a chat model, CARL can't tell which setting that changes.")
    if unknown:
        raise unclear(f"Without a chat model, CARL can't read '{' '.join(unknown[:6])}' there.")
    return found


def _named(words: str) -> str:
    return next(name for name, pattern in _NAMES.items() if re.fullmatch(pattern, words))


def unclear(message: str) -> InputError:
    return InputError(
        "carl.hypothesis.unclear",
        message,
        'Say it as in "rank 32 will raise accuracy to 90%", or pass the values: '
        "--set model.lora.rank=32 --predict score=0.9.",
    )
