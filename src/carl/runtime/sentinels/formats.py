"""The `format` sentinel: the output fits its format."""

import io
import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TextIO

import yaml

from carl.runtime.sentinels.schema import Shape
from carl.runtime.sentinels.trip import Fault
from carl.runtime.yaml_file import parse_yaml
from carl_core.errors import InputError
from carl_core.redaction import excerpt

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

    from carl.runtime.sentinels.case import Case

LONGEST = 16 << 20
"""Of a document, or of one line of JSON Lines."""
BY_SUFFIX = {
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".yaml": "yaml",
    ".yml": "yaml",
}
NAMES = {"json": "JSON", "jsonl": "JSON Lines", "yaml": "YAML", "text": "text"}


def check(case: "Case") -> Iterator[Fault]:
    claim, required = case.claim, case.required
    if not claim.done:
        return
    shapes: dict[str, Shape] = {file.path: Shape() for file in claim.files}
    for name, shape in (shapes | {file.path: file for file in required.files}).items():
        path = case.path(name)
        kind = shape.format or BY_SUFFIX.get(path.suffix.lower())
        asked = shape.format or shape.pattern or shape.json_schema is not None
        if not (path.is_file() and (kind or asked)):
            continue
        if not asked and kind != "jsonl" and path.stat().st_size > LONGEST:
            case.note(f"{name} is over 16 MiB, so its format wasn't checked.")
            continue
        with path.open(encoding="utf-8-sig", newline="\n") as file:
            yield from _faults(file, kind, shape, name)
    if required.output and claim.output is None:
        yield Fault("an output in the claim", "none", "the claim's output")
    elif shape_ := required.output:
        text = _as_text(claim.output, shape_)
        yield from _faults(io.StringIO(text), shape_.format, shape_, "the claim's output")


def _as_text(output: Any, shape: Shape) -> str:
    if isinstance(output, str):
        return output
    rows = output if shape.format == "jsonl" and isinstance(output, list) else [output]
    return "\n".join(map(json.dumps, rows))


def _faults(file: TextIO, kind: str | None, shape: Shape, name: str) -> Iterator[Fault]:
    """The first only: one wrong column would otherwise be a trip for each row."""
    kind = kind or ("text" if shape.json_schema is None else "json")
    validator = None if shape.json_schema is None else checked_schema(shape.json_schema)
    where = name
    try:
        for line, text in _documents(file, kind):
            where = f"{name}, line {line}" if line else name
            if len(text) > LONGEST:
                raise ValueError("it is over the limit of 16 MiB")
            value = _parsed(text, kind, needed=validator is not None)
            if shape.pattern and not re.search(shape.pattern, text.rstrip("\r\n")):
                yield Fault(f"a match for {shape.pattern}", repr(excerpt(text, 120)), where)
                return
            if validator and (wrong := next(validator.iter_errors(value), None)):
                expected = f"a value that fits the JSON Schema, at {wrong.json_path}"
                yield Fault(expected, excerpt(wrong.message, 300), where)
                return
    except (ValueError, RecursionError, yaml.YAMLError, InputError) as error:
        yield Fault(f"valid {NAMES[kind]}", reason(error), where)


def reason(error: Exception) -> str:
    """Not the line that YAML quotes, which it cuts before a secret in it can be masked."""
    said = str(error)
    if isinstance(error, yaml.MarkedYAMLError):
        line = f", at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        said = f"{error.problem}{line}"
    return " ".join(excerpt(said, 300).split())


def _documents(file: TextIO, kind: str) -> Iterator[tuple[int, str]]:
    if kind != "jsonl":
        yield 0, file.read(LONGEST + 1)
        return
    empty = True
    for number, line in enumerate(iter(lambda: file.readline(LONGEST + 1), ""), 1):
        if line.strip():
            empty = False
            yield number, line
    if empty:
        raise ValueError("it has no rows")


def _parsed(text: str, kind: str, *, needed: bool) -> Any:
    if kind == "text":
        return text
    if kind != "yaml":
        return strict_json(text)
    if not needed:
        # Composing expands no alias, and accepts another tool's tags and several documents.
        return list(yaml.compose_all(text, yaml.SafeLoader))
    parse_yaml(text, "it")
    return json.loads(json.dumps(yaml.safe_load(text), default=str, skipkeys=True))


def strict_json(text: str) -> Any:
    def refuse(word: str) -> None:
        raise ValueError(f"{word} is not a JSON value")

    return json.loads(text, parse_constant=refuse)


def checked_schema(schema: Any) -> "Validator":
    from jsonschema import Draft202012Validator, SchemaError
    from jsonschema.validators import validator_for
    from referencing import Registry

    def invalid(fault: str) -> InputError:
        hint = "Mend it, and keep what it refers to under $defs."
        return InputError("carl.claim.invalid_requirements", f"The json_schema {fault}.", hint)

    if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
        raise invalid("is not a set of keys")
    kind = validator_for(schema, Draft202012Validator)
    try:
        kind.check_schema(schema)
    except SchemaError as error:
        raise invalid(f"is wrong at {error.json_path}: {error.message}") from error
    if outside := re.search(r'"\$(?:ref|dynamicRef)": "([^#"][^"]*)"', json.dumps(schema)):
        raise invalid(f"refers to {outside[1]}, and nothing outside it is fetched")
    # An empty registry in place of the default one, which fetches what it doesn't hold.
    return kind(schema, registry=Registry())
