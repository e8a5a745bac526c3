"""YAML as people mean it. Every scalar but null stays text, and the schema says what it is.

So `name: no` is the word, and `3e-5` can be a float. Each key remembers its line.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from carl_core.errors import InputError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
NULLS = ("", "~", "null", "Null", "NULL")

KeyPath = tuple[str | int, ...]


@dataclass
class Document:
    value: Any = None
    origins: dict[KeyPath, str] = field(default_factory=dict)
    """Where each key was written, such as `carl.yaml, line 4`."""

    def origin(self, path: KeyPath) -> str | None:
        """Where `path`, or the nearest key around it, was written."""
        around = (path[:length] for length in range(len(path), -1, -1))
        return next((self.origins[key] for key in around if key in self.origins), None)


def read_yaml(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(
            "carl.config.unreadable", f"Can't read {path}: {error.strerror}.", "Check the path."
        ) from error
    if len(content) > MAX_BYTES:
        raise _invalid(f"{path} is over the limit of 1 MiB.", "Keep data in a file of its own.")
    return parse_yaml(content, str(path))


def parse_yaml(content: str | bytes, name: str) -> Document:
    try:
        return _Builder(yaml.parse(content, Loader=yaml.SafeLoader), name).document()
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise _invalid(
            f"{name}{line}: {error.problem}.",
            "Indent with spaces, close every bracket, and quote text that holds ': ' or ' #'.",
        ) from error
    except yaml.YAMLError as error:
        raise _invalid(f"{name} isn't readable text: {error}", "Save it as UTF-8.") from error


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.config.invalid", message, hint)


class _Builder:
    def __init__(self, events: Iterator[Any], name: str) -> None:
        self._events = events
        self._name = name
        self._origins: dict[KeyPath, str] = {(): name}
        self._anchors: dict[str, Any] = {}
        self._size = 0

    def document(self) -> Document:
        values: list[Any] = []
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                if values:
                    raise _invalid(f"{self._at(event)}: a second document.", "Remove the '---'.")
                values.append(self._value(next(self._events), ()))
        return Document(values[0] if values else None, self._origins)

    def _at(self, event: Any) -> str:
        return f"{self._name}, line {event.start_mark.line + 1}"

    def _value(self, event: Any, path: KeyPath) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _invalid(
                    f"{self._at(event)}: *{event.anchor} refers to nothing above it.",
                    "Define the anchor first, or quote the text.",
                )
            return self._copy(self._anchors[event.anchor], len(path), event)
        self._count(len(getattr(event, "value", "")), len(path), event)
        value: Any
        if isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(path)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._sequence(path)
        else:
            value = None if event.style is None and event.value in NULLS else event.value
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _sequence(self, path: KeyPath) -> list[Any]:
        items: list[Any] = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            self._origins[(*path, len(items))] = self._at(event)
            items.append(self._value(event, (*path, len(items))))
        return items

    def _mapping(self, path: KeyPath) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise _invalid(f"{self._at(event)}: a key must be a word.", "Quote the text.")
            key = (*path, event.value)
            if event.value in mapping:
                raise _invalid(
                    f"{self._at(event)}: '{event.value}' is given twice "
                    f"(first at {self._origins[key]}).",
                    "Keep one of them.",
                )
            self._origins[key] = self._at(event)
            self._count(len(event.value), len(path), event)
            mapping[event.value] = self._value(next(self._events), key)
        return {**mapping.pop("<<"), **mapping} if isinstance(mapping.get("<<"), dict) else mapping

    def _copy(self, value: Any, depth: int, event: Any) -> Any:
        """Expand an alias, counting what it adds."""
        self._count(len(value) if isinstance(value, str) else 0, depth, event)
        if isinstance(value, dict):
            return {
                self._copy(key, depth, event): self._copy(item, depth + 1, event)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._copy(item, depth + 1, event) for item in value]
        return value

    def _count(self, characters: int, depth: int, event: Any) -> None:
        self._size += characters + 1
        if depth > MAX_DEPTH:
            raise _invalid(
                f"{self._at(event)}: nested past the limit of {MAX_DEPTH} levels.", "Flatten it."
            )
        if self._size > MAX_BYTES:
            raise _invalid(
                f"{self._at(event)}: aliases expand past the limit of 1 MiB.", "Use fewer aliases."
            )
