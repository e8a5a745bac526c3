"""Preference pairs, parted into a prompt and two replies. They part only between messages."""

import re
from typing import Any, NamedTuple

from carl.data.marks import NO_WEIGHT
from carl.data.messages import is_conversation, is_turn, said, to_turns
from carl.data.rows import BadRow, Message
from carl.data.values import as_text, unpacked

IDENTICAL = "chosen and rejected replies that are the same"
_DIFFERENT_PROMPTS = "chosen and rejected replies to different prompts"
_MESSAGES_OPENING = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")


class Parted(NamedTuple):
    prompt: list[Message]
    chosen: list[Message]
    rejected: list[Message]


def transcript(value: Any) -> list[Message] | None:
    """The turns of "Human: ... Assistant: ..." text, as in Anthropic's HH data."""
    text = as_text(value) if isinstance(value, str) else None
    if not text or not text.lstrip().startswith("Human:") or "\n\nAssistant:" not in text:
        return None
    _, *pieces = _SPEAKER.split(text)
    return [
        said("user" if speaker == "Human" else "assistant", words.strip())
        for speaker, words in zip(pieces[::2], pieces[1::2], strict=True)
    ]


def to_side(value: Any) -> list[Message]:
    inner = unpacked(value)
    if is_conversation(inner) or (is_turn(inner) and inner.keys() & {"content", "value"}):
        return to_turns(inner if isinstance(inner, list) else [inner])
    if value == [] or not (text := as_text(value)):
        return []
    if isinstance(inner, str) and _MESSAGES_OPENING.match(inner):
        raise BadRow("a list of messages that can't be read")
    return transcript(value) or [said("assistant", text)]


def part(stated: list[Message], chosen: list[Message], rejected: list[Message]) -> Parted:
    """`stated` is the prompt, if the row gives one. A side may repeat it, or only continue it."""
    if not chosen or not rejected:
        raise BadRow(f"no {'rejected' if chosen else 'chosen'} reply")
    good, bad = _whole(stated, chosen), _whole(stated, rejected)
    if not any(turn["role"] == "user" for turn in good):
        raise BadRow("a pair with no prompt, neither in a column nor as an opening message")
    shared = 0
    while shared < min(len(good), len(bad)) and _gist(good[shared]) == _gist(bad[shared]):
        shared += 1
    if shared == len(good) == len(bad):
        raise BadRow(IDENTICAL)
    while shared and good[shared - 1]["role"] == "assistant":
        if all(side[shared:] and side[shared]["role"] != "assistant" for side in (good, bad)):
            raise BadRow(_DIFFERENT_PROMPTS)
        shared -= 1
    parted = Parted(good[:shared], good[shared:], bad[shared:])
    for side in (parted.chosen, parted.rejected):
        if not side or side[-1]["role"] != "assistant":
            raise BadRow("a chosen or rejected side that doesn't end with a reply")
        if side[0]["role"] != "assistant":
            raise BadRow(_DIFFERENT_PROMPTS)
        if not (side[-1]["content"].strip() or side[-1].get("tool_calls")):
            raise BadRow("an empty reply")
    if all(turn.get("weight") == 0 for turn in parted.chosen if turn["role"] == "assistant"):
        raise BadRow(NO_WEIGHT)
    return parted


def _whole(stated: list[Message], side: list[Message]) -> list[Message]:
    if side[0]["role"] == "assistant" and (stated or len(side) == 1):
        return [*stated, *side]
    asked = [_gist(turn) for turn in stated if turn["role"] == "user"]
    own = [_gist(turn) for turn in side if turn["role"] == "user"]
    if len(asked) > 1 and own[: len(asked)] != asked:
        raise BadRow("a prompt that differs from the one inside chosen or rejected")
    # The side is a whole conversation. Only a system message may be missing from it.
    lacks_system = stated and stated[0]["role"] == "system" != side[0]["role"]
    return [stated[0], *side] if lacks_system else side


def _gist(turn: Message) -> tuple[Any, ...]:
    calls = [call["function"] for call in turn.get("tool_calls") or []]
    return turn["role"], turn["content"].strip(), turn.get("reasoning_content") or "", calls
