"""Whose model a judge is. Models of one maker tend to share their blind spots."""

import re
from collections.abc import Iterator

from carl.evals.judging.settings import Judge, Member

_MAKERS = {
    "anthropic": "claude|sonnet|opus|haiku",
    "openai": r"(?:chat|distil)?gpt|o\d|codex",
    "google": r"gemini|\w*gemma|flan",
    "meta": r"(?:code)?llama",
    "qwen": r"(?:code)?qwen|qwq",
    "mistral": r"\w*stral|mixtral|pixtral",
    "deepseek": "deepseek",
    "granite": "granite",
    "smollm": "smol",
    "phi": "phi",
    "grok": "grok",
    "cohere": "command|aya",
    "glm": "(?:chat)?glm",
    "kimi": "kimi|moonshot",
}
_KNOWN = re.compile(
    "(?<![a-z])(?:" + "|".join(f"(?P<{maker}>{names})" for maker, names in _MAKERS.items()) + ")"
)


def family_of(member: Member) -> str:
    """By the model's name, since one provider may serve every maker's models."""
    if member.family:
        return member.family.lower()
    name = member.model.lower().rstrip("/").rpartition("/")[2]
    if known := _KNOWN.search(name):
        return str(known.lastgroup)
    return opening[0] if (opening := re.match("[a-z]+", name)) else name


def cautions(settings: Judge) -> Iterator[tuple[str, str]]:
    families = {*map(family_of, settings.models)}
    if len(settings.models) == 1:
        yield (
            "carl.judge.only_one",
            "There is only one judge, so its mistakes can't be outvoted and agreement can't be "
            "measured. Use three, of different families.",
        )
    elif len(families) == 1:
        yield (
            "carl.judge.one_family",
            f"All the judges are of one family ({families.pop()}), so they may agree by sharing "
            "a mistake. Add a model from another maker.",
        )
