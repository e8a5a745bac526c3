"""Replacing personal data in everything that a row holds."""

import json
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from carl.data.curation.items import Flow, Item, Stage, row_by_row
from carl.data.curation.schema import Redact
from carl.data.rows import Message, Row
from carl_core.personal import Found, Kind, find, mark, replaced

MOST_ECHOES = 256
"""Values that are looked for again in the rest of a row. This keeps a huge row's time linear."""
ANSWER_CHANGED = "its answer was redacted"


def redacting(settings: Redact, stage: Stage, columns: dict[str, str]) -> Flow:
    totals = stage.facts["redactions"] = dict.fromkeys(settings.kinds, 0)

    def visit(item: Item, row: Row) -> None:
        item.row, counts = redact(row, settings.kinds, columns)
        for kind, count in counts.items():
            totals[kind] += count
            item.redactions[kind] = item.redactions.get(kind, 0) + count
        if item.row.chosen and item.row.chosen == item.row.rejected:
            stage.remove(item, "a pair whose answers are the same once redacted")
        elif item.row.answer != row.answer:
            stage.note(item, ANSWER_CHANGED)

    return row_by_row(visit)


def redact(
    row: Row, kinds: Collection[Kind], columns: dict[str, str]
) -> tuple[Row, dict[Kind, int]]:
    """The row, and how many different values of each kind it held."""
    redactor = _Redactor(kinds)
    clean = redactor.row(row, columns)
    if not redactor.values:
        return row, {}
    # A date given as a birthday in one turn is still one where the reply repeats it bare.
    redactor.echoes = dict(list(redactor.values.items())[:MOST_ECHOES])
    clean = redactor.row(clean, columns)
    return clean, dict(sorted(Counter(redactor.values.values()).items()))


class _Redactor:
    def __init__(self, kinds: Collection[Kind]) -> None:
        self._kinds = kinds
        self.values: dict[str, Kind] = {}
        self.echoes: dict[str, Kind] = {}

    def row(self, row: Row, columns: dict[str, str]) -> Row:
        asked = row.prompt[-1]["content"] if row.prompt else ""
        return replace(
            row,
            messages=self._turns(row.messages, columns.get("prompt", "")),
            chosen=self._turns(row.chosen, asked) or (),
            rejected=self._turns(row.rejected, asked) or (),
            answer=self._value(row.answer, asked),
            text=self._value(row.text, ""),
            tools=self._value(row.tools, ""),
            columns=self._value(row.columns, ""),
        )

    def _turns(self, turns: Sequence[Message], lead: str) -> list[Message]:
        """Each turn is read after the one before, which may have asked for a date of birth."""
        clean = []
        for turn in turns:
            clean.append(
                {
                    key: value
                    if key == "role"
                    else self._value(value, lead if key == "content" else key)
                    for key, value in turn.items()
                }
            )
            lead = turn["content"]
        return clean

    def _value(self, value: Any, lead: str) -> Any:
        if isinstance(value, str):
            return self._text(value, lead)
        if isinstance(value, list):
            return [self._value(inner, lead) for inner in value]
        if isinstance(value, dict):
            clean: dict[str, Any] = {}
            for key, inner in value.items():
                name = self._plain(str(key), "")
                name = f"{name} {len(clean) + 1}" if name in clean else name
                clean[name] = self._value(inner, _as_words(str(key)))
            return clean
        if value is None or isinstance(value, bool):
            return value
        # A spreadsheet keeps a phone or card number as a number.
        spelt = str(value).removesuffix(".0")
        return value if (clean_text := self._plain(spelt, lead)) == spelt else clean_text

    def _text(self, text: str, lead: str) -> str:
        """JSON inside a string, such as a tool's arguments, is still JSON afterwards."""
        if not (text.lstrip()[:1] in ("{", "[") and text.rstrip()[-1] in "}]"):
            return self._plain(text, lead)
        try:
            parsed = json.loads(text)
            clean = self._value(parsed, lead)
        except (ValueError, RecursionError):
            return self._plain(text, lead)
        # A key given twice hides its first value from the parser, so the text is read too.
        if clean == parsed:
            return self._plain(text, lead)
        return json.dumps(clean, ensure_ascii=False).encode(errors="backslashreplace").decode()

    def _plain(self, text: str, lead: str) -> str:
        if self.echoes:
            for value, kind in self.echoes.items():
                if value in text:
                    alone = rf"(?<![A-Za-z0-9]){re.escape(value)}(?![A-Za-z0-9])"
                    text = re.sub(alone, mark(kind), text)
            return text
        found: list[Found] = find(text, self._kinds, lead)
        self.values |= {text[each.start : each.end]: each.kind for each in found}
        return replaced(text, found) if found else text


def _as_words(key: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|_|\d+$", " ", key)
