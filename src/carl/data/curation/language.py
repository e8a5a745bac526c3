"""The language filter."""

import re
from functools import cache
from typing import Any

from carl.data.curation.items import Flow, Item, Stage, row_by_row, texts
from carl.data.curation.schema import Language, Part
from carl.data.rows import Row

SAMPLE_CHARACTERS = 4000
NOT_A_LANGUAGE = "zxx"
LEAD = 10
"""How many times likelier than the wanted languages another must be. Close kin are confused."""
UNDECIDED = "language undecided"

_NOT_PROSE = re.compile(r"```.*?(?:```|\Z)|https?://\S+|\[[A-Z_]+\]", re.DOTALL)


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier  # type: ignore[import-untyped]

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def known_languages() -> list[str]:
    return sorted(set(_identifier().labels) - {NOT_A_LANGUAGE})


def _language_of(text: str, settings: Language) -> str | None:
    prose = _NOT_PROSE.sub(" ", text)[:SAMPLE_CHARACTERS]
    ranked: list[tuple[str, float]] = _identifier().rank(prose)
    best, confidence = ranked[0]
    wanted = sum(chance for language, chance in ranked if language in settings.keep)
    if best == NOT_A_LANGUAGE or confidence < settings.min_confidence:
        return None
    return best if best in settings.keep or confidence >= LEAD * wanted else None


def by_language(settings: Language, stage: Stage) -> Flow:
    # Judged together, a long English reply would hide a French question.
    parts: list[Part] = ["prompt", "reply"] if settings.part == "all" else [settings.part]

    def visit(item: Item, row: Row) -> None:
        sides = dict.fromkeys("\n".join(texts(row, part)) for part in parts)
        found = [code for side in sides if (code := _language_of(side, settings))]
        if other := next((code for code in found if code not in settings.keep), None):
            stage.remove(item, f"in another language ({other})")
        elif not found and settings.undecided == "drop":
            stage.remove(item, UNDECIDED)
        elif not found:
            stage.note(item, UNDECIDED)

    return row_by_row(visit)
