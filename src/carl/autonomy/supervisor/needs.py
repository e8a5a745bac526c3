"""The kinds of work without which a note isn't done. A model can add to them, and drop none."""

import re
from collections.abc import Iterable
from typing import Literal

from carl.autonomy.supervisor.ledgers import Milestone

Need = Literal[
    "training", "comparing_settings", "better_model", "evaluation", "new_data", "speed", "code",
    "export", "upload",
]  # fmt: skip
_STUDIES = ("research.sweep.execute", "research.tune")
TRAINING = ("train", *_STUDIES)
CALLS = {
    "training": TRAINING,
    "comparing_settings": _STUDIES,
    "evaluation": ("eval.run", "eval.compare", "eval.score", "eval.failures", *TRAINING),
    "new_data": ("data.curate", "data.convert", "data.augment"),
    "speed": ("optimize",),
    "code": ("code.diff",),
    "export": ("export",),
    "upload": ("push",),
}
LASTING = ("training", "speed", "code", "export")
"""Once a plan has had one, a later plan can't get out of a setback by leaving it out."""

_LEADS = r"and|then|now|also|first|next|please|just|(can|could) you|(want|like|need)( you)? to"
_ORDER = rf"(^[\W\d]*|[,:]\s*|\b({_LEADS})\s+)"
_FORBIDDING = re.compile(r"\b(don.?t|do not|never|without|no need)\b.*?(?=\b(just|but|only)\b|$)")
_AS_A_NOUN = re.compile(r"\b(dev|test|eval|validation),? and train\b")
_KNOBS = r"(lora|rank|learning.rate|lr|alpha|batch|epochs?|steps|hyper-?parameters?|settings)"
_VERBS = {
    "training": r"(re|post-?)?train(?![.\w/-]| (set|data|split|row|file|loss|and test))"
    r"|fine-?\s?tune|teach (?!me|us)|distil+|tune|run (an? |the )?(sft|dpo|grpo|training)\b"
    r"|improve (my|the|our) (model|adapter)|make (my|the|our) (model|adapter) better",
    "comparing_settings": rf"(run an? )?sweep\b|find (the )?(best|optimal) (\w+ )?{_KNOBS}",
    "evaluation": r"evaluate|benchmark",
    "new_data": r"curate|de-?dup|augment|clean (up )?(my |the |our )?(data|rows|\S+\.\w)",
    "speed": r"speed up (my |the )?training|make (my |the )?training faster",
    "export": r"export (it|that|(my|the|our) (\w+ )?(model|adapter|run))\b",
}


def in_wording(text: str) -> list[str]:
    """Only a plain order counts: "why did the training fail?" asks for none."""
    sentences = re.split(r"[.;!?](?:\s|$)|\n", text.lower())
    orders = [_AS_A_NOUN.sub("", _FORBIDDING.sub("", each)) for each in sentences]
    return [
        need
        for need, verbs in _VERBS.items()
        if any(re.search(f"{_ORDER}({verbs})", each) for each in orders)
    ]


def met_by(milestones: Iterable[Milestone]) -> set[str]:
    met = set()
    for each in milestones:
        met |= {need for need, calls in CALLS.items() if {*calls} & {*each["calls"]}}
        met |= {"better_model"} if each["verdict"] == "better" else set()
    return met


def in_words(need: str) -> str:
    if need == "better_model":
        return "a milestone whose verdict is `better`"
    return f"a milestone that calls {' or '.join(CALLS[need])}"
