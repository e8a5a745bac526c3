"""A kept row as a record that trains as it did, and gives reward functions what it gave them."""

from collections.abc import Collection, Mapping
from typing import Any

from carl.data.columns import USUAL_NAMES, assign
from carl.data.marks import MARKS
from carl.data.rows import Row
from carl.data.values import as_text, name_key

RENAMED = "source_"


class Records:
    def __init__(self, columns: Mapping[str, str], keep: Collection[str] | None) -> None:
        """`columns` is what the input's parts were read from."""
        self._columns = columns
        self._keep = None if keep is None else {*map(name_key, keep)}
        self.seen: set[str] = set()
        self.renamed: dict[str, str] = {}
        self.model_written = 0

    def of(self, row: Row) -> dict[str, Any]:
        self.seen.update(map(name_key, row.columns))
        self.model_written += bool(row.model_written)
        body = _as_strings(row) if _is_strings(row) else row.canonical()
        # A reward function may want the worked solution, of which the row's answer is the end.
        if row.answer and as_text(written := row.columns.get(self._columns.get("answer", ""))):
            body["answer"] = written
        extra = {
            name: value
            for name, value in row.columns.items()
            if self._keep is None or name_key(name) in self._keep
        }
        while misread := self._misread(body, extra, row):
            value = extra.pop(misread)
            if not self._is_in_the_body(misread):
                name = RENAMED + misread
                while name in row.columns:
                    name = RENAMED + name
                extra[self.renamed.setdefault(misread, name)] = value
        record = body | extra
        if "completion" in body:
            others = {name: value for name, value in record.items() if name != "completion"}
            parts = assign(others, {})
            if as_text(others.get(parts.get("completion", "answer"))) == row.reply:
                return others
        return record

    def _misread(self, body: dict[str, Any], extra: dict[str, Any], row: Row) -> str | None:
        """A column that would change the row when the record is read back."""
        parts = assign(extra | body, {})
        if row.reply is not None:
            parts.pop("completion", None)
        for name in extra:
            key = name_key(name)
            was_a_part = name in self._columns.values()
            if key in body or name in parts.values() or (key in MARKS and was_a_part):
                return name
        return None

    def _is_in_the_body(self, name: str) -> bool:
        return name in self._columns.values() and name_key(name) in USUAL_NAMES


def _is_strings(row: Row) -> bool:
    """Reward functions are given messages if the file had messages, and otherwise strings."""
    roles = [turn["role"] for turn in row.prompt]
    plain = all(turn.keys() == {"role", "content"} for turn in row.messages)
    return not row.conversational and plain and roles in (["user"], ["system", "user"])


def _as_strings(row: Row) -> dict[str, Any]:
    *system, question = row.prompt
    head = {"system": system[0]["content"]} if system else {}
    reply = {} if row.reply is None else {"completion": row.reply}
    rest = {name: value for name, value in row.canonical().items() if name != "messages"}
    return {**head, "prompt": question["content"], **reply, **rest}
