"""Checking a YAML document against a schema, with errors that name the line and nearest key."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from carl.runtime.yaml_file import Document, KeyPath
from carl_core.errors import InputError, nearest
from carl_core.redaction import excerpt

Root = TypeVar("Root", bound=BaseModel)


def invalid(message: str, hint: str | None) -> InputError:
    return InputError("carl.config.invalid", message, hint)


def where(document: Document, path: KeyPath) -> str:
    """The start of a message about the key at `path`."""
    origin = document.origin(path)
    return f"{origin}: " if origin else ""


def keys(block: type[BaseModel]) -> Iterator[tuple[str, ...]]:
    """The path of every key, without places in lists."""
    for name, declared in block.model_fields.items():
        yield (name,)
        if inner := _block_in(declared.annotation):
            yield from ((name, *rest) for rest in keys(inner))


def _block_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_block_in, get_args(annotation))), None)


@dataclass(frozen=True)
class Schema(Generic[Root]):
    root: type[Root]
    manual: str
    """The hint for a wrong value: where the keys are described."""
    how_to_give: Mapping[str, str] = field(default_factory=dict)
    """The hint for each required key, by its dotted name."""
    synonyms: Mapping[str, str] = field(default_factory=dict)
    """What other tools call a key, and what it is called here."""

    def validate(self, document: Document) -> Root:
        try:
            return self.root.model_validate(document.value)
        except ValidationError as error:
            # A misspelt key explains a missing one, so it is reported first.
            first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
            raise self._explain(first, document) from error
        except UnicodeEncodeError as error:
            # pydantic can't report a fault whose message quotes half of a surrogate pair.
            half = ascii(error.object[error.start])
            message = f"{where(document, ())}a value holds {half}, which is no character."
            raise invalid(message, "Take it out, or write the whole character.") from error

    def _explain(self, error: Any, document: Document) -> InputError:
        path: KeyPath = tuple(error["loc"])
        key, at = ".".join(map(str, path)) or "the file", where(document, path)
        if error["type"] == "extra_forbidden":
            suggestion = f"Did you mean '{self._meant(path)}'?"
            return invalid(f"{at}unknown key '{key}'. {suggestion}", self._valid_keys(path))
        if error["type"] == "missing":
            return invalid(f"{at}{key} is required.", self.how_to_give.get(key, "Add it."))
        if error["type"] == "value_error":
            return invalid(f"{at}{key} {error['ctx']['error']}.", self.manual)
        if error["type"] == "model_type":
            return invalid(f"{at}{key} should be a set of keys.", self._valid_keys((*path, "")))
        wanted = error["msg"].removeprefix("Input ").partition(", unable")[0]
        given = "null" if error["input"] is None else excerpt(repr(error["input"]), 80)
        return invalid(f"{at}{key} {wanted}, not {given}.", self.manual)

    def _siblings(self, path: KeyPath) -> list[str]:
        parent = tuple(part for part in path[:-1] if isinstance(part, str))
        return [key[-1] for key in keys(self.root) if key[:-1] == parent]

    def _valid_keys(self, path: KeyPath) -> str:
        return f"The keys here are: {', '.join(self._siblings(path))}."

    def _meant(self, path: KeyPath) -> str | None:
        word, siblings = self.synonyms.get(str(path[-1]), str(path[-1])), self._siblings(path)
        elsewhere = sorted((key for key in keys(self.root) if key[-1] == word), key=len)
        if elsewhere and word not in siblings:
            return ".".join(elsewhere[0])
        return nearest(word, siblings, cutoff=0)
