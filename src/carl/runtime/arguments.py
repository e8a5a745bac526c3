"""An operation's arguments, checked against its declaration."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from carl.runtime.operation import Operation, Parameter
from carl_core.errors import InputError
from carl_core.steps import SchemaError

_WANTED = {str: "text", bool: "true or false", int: "a whole number", float: "a number"}


def complete(name: str, operation: Operation, given: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument, each of its declared type."""
    parameters = {each.name: each for each in operation.parameters}
    problems = [f"takes no argument '{key}'" for key in given if key not in parameters]
    values = {}
    for key, parameter in parameters.items():
        value = parameter.default if given.get(key) is None else given[key]
        if parameter.required and value is parameter.default:
            problems.append(f"needs '{key}'")
            continue
        try:
            values[key] = None if value is None else _as(_kind(parameter), value)
        except TypeError as wanted:
            problems.append(f"takes {wanted} as '{key}', not {type(value).__name__}")
    if problems:
        raise SchemaError(
            "carl.usage.invalid",
            f"'{name}' {' and '.join(problems)}.",
            f"Its arguments are: {', '.join(parameters)}.",
        )
    return values


def without_secrets(operation: Operation, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What may be recorded. Where there is a secret, it may also have come under a wrong name."""
    parameters = operation.parameters
    if not any(each.about.secret for each in parameters):
        return dict(arguments)
    return {p.name: arguments.get(p.name) for p in parameters if not p.about.secret}


def chosen(operation: Operation, arguments: Mapping[str, Any]) -> list[str]:
    """The names of those that differ from their defaults."""
    defaults: dict[str, Any] = {
        p.name: [] if p.default == () else p.default for p in operation.parameters
    }
    return [name for name, value in arguments.items() if value != defaults[name]]


@contextmanager
def blaming_odd_text(arguments: Mapping[str, Any]) -> Iterator[None]:
    """Some text is fine in a prompt, but makes Python raise where it names a file or a record."""
    try:
        yield
    except (ValueError, RuntimeError) as error:
        for name, value in arguments.items():
            for text in value if isinstance(value, list) else [value]:
                if isinstance(text, str) and (fault := _oddity(text, error)):
                    raise InputError(
                        "carl.usage.invalid", f"The argument '{name}' {fault}.", "Correct it."
                    ) from error
        raise


def _oddity(text: str, error: Exception) -> str | None:
    if "\0" in text and "null" in str(error):
        return "holds a NUL character"
    if re.search("[\ud800-\udfff]", text) and isinstance(error, ValueError):
        return "is not valid UTF-8"
    if "~" in text and "home directory" in str(error):
        return "starts a path with ~ and the name of no user"
    return None


def _kind(parameter: Parameter) -> Any:
    if get_origin(parameter.type) not in (Union, UnionType):
        return parameter.type
    kinds = [each for each in get_args(parameter.type) if each is not NoneType]
    return kinds[0] if len(kinds) == 1 else object


def _as(kind: Any, value: Any) -> Any:
    """A path or a number may stand for text, and 0 or 1 for a flag."""
    number = isinstance(value, Real) and not isinstance(value, bool)
    if get_origin(kind) in (Sequence, list):
        if isinstance(value, str | bytes | Mapping) or not hasattr(value, "__iter__"):
            raise TypeError("a list")
        return [_as(get_args(kind)[0], each) for each in value]
    if kind is str and (isinstance(value, str | os.PathLike) or number):
        return str(value)
    if kind is bool and isinstance(value, int) and value in (0, 1):
        return bool(value)
    if kind is int and number and value % 1 == 0:
        return int(value)
    if kind is float and number:
        return value if isinstance(value, int) else float(value)
    if kind in _WANTED:
        raise TypeError(_WANTED[kind])
    return value
