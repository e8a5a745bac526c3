"""How files say "don't learn from this", "this needs a picture" and "a model wrote this"."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from carl.data.rows import MODEL_WRITTEN
from carl.data.values import name_key, unpacked

BAD_EXAMPLE = "marked as a bad example"
NO_WEIGHT = "a weight of 0"
NOT_TEXT = "content that isn't text"

LABELS = ("label", "kto_tag", "desirable", "is_good", "is_correct", "correct", "thumbs_up")
FLAGS = ("bad", "is_bad", "bad_example", "rejected", "is_rejected")
WEIGHTS = ("weight", "sample_weight", "loss_weight")
MEDIA = frozenset(
    f"{kind}{ending}"
    for kind in ("image", "img", "video", "audio")
    for ending in ("", "s", "_url", "_urls", "_path", "_paths", "_file", "_base64")
)
MARKS = MEDIA | {*LABELS, *FLAGS, *WEIGHTS}
MOSTLY = 0.75

# OpenAI, Axolotl, ms-swift and torchtune each have a word for a turn that is only context.
_TRAINS = ("weight", "train", "training", "loss", "loss_mask", "step_loss_mask")
_MASKS = ("mask", "masked")
_FALSE = ("false", "no", "falsch", "faux", "falso")
_TRUE = ("true", "yes", "wahr", "vrai", "verdadero")
_BAD = ("bad", "undesirable", "rejected", "incorrect", "wrong", "thumbs_down")
_GOOD = ("good", "desirable", "chosen", "accepted", "correct", "right", "ok", "thumbs_up")
_EMPTY = ("", "[]", "{}", "null", "none", "nan", "n/a", "na", "no", "false", "0")


def _word(value: Any) -> str:
    return "" if value is None or isinstance(value, dict | list) else str(value).strip().casefold()


def _number(value: Any) -> float | None:
    try:
        return float(_word(value).replace(",", "."))
    except ValueError:
        return None


def _is_off(value: Any) -> bool:
    number = _number(value)
    return _word(value) in _FALSE if number is None else number <= 0


def _is_on(value: Any) -> bool:
    return _word(value) in _TRUE or _number(value) == 1


def _is_present(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_present, value.values() if isinstance(value, dict) else value))
    return _word(value) not in _EMPTY


def is_masked(turn: Mapping[str, Any]) -> bool:
    return any(_is_off(turn[key]) for key in _TRAINS if key in turn) or any(
        _is_on(turn[key]) for key in _MASKS if key in turn
    )


def has_media(value: Mapping[str, Any]) -> bool:
    return any(_is_present(value[key]) for key in MEDIA.intersection(value))


def writer(record: Mapping[str, Any]) -> dict[str, Any] | None:
    """The mark that `carl data augment` leaves. In a table it is JSON text.

    A user's own column of that name is no mark, or their file's split would move.
    """
    mark = unpacked(record.get(MODEL_WRITTEN))
    return mark if isinstance(mark, dict) and mark.get("format") and mark.get("by") else None


def names_a_class(labelled: Iterable[tuple[Any, str | None]]) -> bool:
    """Whether a column of labels sorts rows into classes, going by some labels and their replies.

    If it does, then a 0 or a "no" in it is a class like any other, and not a verdict on the reply.
    """
    seen = Counter((_word(label), reply) for label, reply in labelled if _word(label))
    labels = {label for label, _ in seen}
    verdicts = {x for x in labels if x in _FALSE + _TRUE + _BAD + _GOOD or _number(x) in (-1, 0, 1)}
    if not labels or labels != verdicts:
        # A stray word such as "unsure" doesn't make classes of the rest. Another number does.
        judged = sum(count for (label, _), count in seen.items() if label in verdicts)
        stray_words = all(_number(label) is None for label in labels - verdicts)
        mostly_verdicts = stray_words and judged >= MOSTLY * seen.total()
        return not mostly_verdicts and "false" not in labels
    if all(label == _word(reply).rstrip(".") for label, reply in seen):
        return True
    # One reply for each label, over and over: `negative` is 0 and `positive` is 1.
    numbered = all(_number(label) is not None for label in labels)
    return numbered and len(seen) == len(labels) > 1 and min(seen.values()) >= 3


def is_against(label: Any) -> bool:
    return _is_off(label) or _word(label) in _BAD


def objection(name: str, value: Any, *, is_class: bool) -> str | None:
    """Why this value, in a column that is no part of the row, rules the row out."""
    key = name_key(name)
    if key in MEDIA:
        return NOT_TEXT if _is_present(value) else None
    if key in WEIGHTS:
        return NO_WEIGHT if _is_off(value) else None
    if key in FLAGS:
        return BAD_EXAMPLE if _is_on(value) else None
    return BAD_EXAMPLE if not is_class and is_against(value) else None
