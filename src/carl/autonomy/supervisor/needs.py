"""The kinds of work without which a note isn't done. A model can add to them, and drop none."""

import re
from collections.abc import Iterable
from typing import Literal

from carl.autonomy.supervisor.ledgers import Milestone

Need = Literal["training", "better_model", "evaluation", "new_data", "speed", "code"]
_TRAINING = ("train", "research.sweep.execute", "research.tune")
CALLS = {
    "training": _TRAINING,
    "evaluation": ("eval.run", "eval.compare", "eval.score", "eval.failures", *_TRAINING),
    "new_data": ("data.curate", "data.convert", "data.augment"),
    "speed": ("optimize",),
    "code": ("code.diff",),
}
LASTING = ("training", "speed", "code")
"""Once a plan has had one, a later plan can't get out of a setback by leaving it out."""

_ORDER = r"(?:^|[.;:,!\n]\s*|\b(?:and|then|please|(?:can|could) you|want you to)\s+)"
_KNOBS = r"(lora|rank|learning.rate|lr|alpha|batch|epochs?|steps|hyper-?parameters?|settings)"
_VERBS = {
    "training": r"(re|post-?)?train(?![.\w/-]| (set|data|split|row|file|loss|and test))"
    rf"|fine-?\s?tune|teach|distil+|tune|sweep|find (the )?(best|optimal) (\w+ )?{_KNOBS}"
    r"|run (an? |the )?(sft|dpo|grpo|sweep|training)\b"
    r"|improve (my|the|our) (model|adapter)|make (my|the|our) (model|adapter) better",
    "evaluation": r"evaluate|benchmark",
    "new_data": r"curate|de-?dup|augment|clean (up )?(my |the |our )?(data|rows|\S+\.\w)",
    "speed": r"speed up (my |the )?training|make (my |the )?training faster",
}


def in_wording(text: str) -> list[str]:
    """Only a plain order counts: "why did the training fail?" asks for none."""
    lower = text.lower().strip()
    return [need for need, verbs in _VERBS.items() if re.search(f"{_ORDER}({verbs})", lower)]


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
