"""A claim or requirements, from a file or from inline text."""

import codecs
import json
import re
from pathlib import Path
from typing import Any

import yaml

from carl.runtime import texts
from carl.runtime.manual import page
from carl.runtime.sentinels.formats import checked_schema, reason, strict_json
from carl.runtime.sentinels.schema import Claim, Requirements
from carl.runtime.validation import Root, Schema
from carl.runtime.yaml_file import MAX_BYTES, Document, parse_yaml
from carl_core.errors import InputError
from carl_core.paths import real

MANUAL = f"{page('sentinels.md')} describes every key."
CLAIM = Schema(Claim, MANUAL, {"done": "Say `done: true`, or `done: false` if the task isn't."})
REQUIREMENTS = Schema(Requirements, MANUAL, synonyms={"schema": "json_schema"})
PIPED_MARKS = ("\ufeff", "\udcff\udcfe", "\udcfe\udcff")
"""How a byte order mark arrives from stdin."""
FREE_FORM = ("json_schema", "values", "arguments")
"""No model says what type these hold, so YAML's own reading of them is used."""


def file_of(given: str, cwd: Path) -> Path | None:
    """None if `given` is the document itself."""
    if given.startswith(PIPED_MARKS):
        return None
    if given.lstrip().startswith("{") or "\n" in given or ": " in given:
        return None
    if not given or "\0" in given:
        raise InputError("carl.usage.invalid", "That is not a file's name.", MANUAL)
    return located(given, cwd)


def located(name: str, folder: Path) -> Path:
    return real(folder / name)


def read_claim(given: str, cwd: Path) -> Claim:
    return _read(CLAIM, given, cwd, "carl.claim.invalid", (*FREE_FORM, "output"))


def read_requirements(given: str, cwd: Path) -> Requirements:
    required = _read(REQUIREMENTS, given, cwd, "carl.claim.invalid_requirements", FREE_FORM)
    file = file_of(given, cwd)
    for shape in filter(None, (required.output, *required.files)):
        if isinstance(shape.json_schema, str):
            # Kept with the requirements, so that the agent can't loosen it.
            path = located(shape.json_schema, file.parent if file else cwd)
            shape.json_schema = _document(_text(path), str(path), None).value
        if shape.json_schema is not None:
            checked_schema(shape.json_schema)
    return required


def _read(schema: Schema[Root], given: str, cwd: Path, code: str, free: tuple[str, ...]) -> Root:
    file = file_of(given, cwd)
    try:
        text, name = (_text(file), str(file)) if file else (_piped(given), "the text")
        return schema.validate(_document(text, name, free))
    except InputError as error:
        raise InputError(code, error.message, error.hint) from error


def _text(file: Path) -> str:
    if not file.is_file():
        raise InputError("carl.config.unreadable", f"There is no file {file}.", "Check the path.")
    with file.open("rb") as opened:
        content = opened.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise _invalid(f"{file} is over the limit of 1 MiB.", "Name large outputs as files.")
    return _decoded(content, str(file))


def _piped(given: str) -> str:
    try:
        content = given.encode(errors="surrogateescape")
    except UnicodeError as error:
        raise _invalid("The text isn't readable.", "Give it as UTF-8.") from error
    # The reader of stdin drops a last newline, which in UTF-16 is half a character.
    halved = content.startswith(codecs.BOM_UTF16_BE) and len(content) % 2
    return _decoded(content + b"\n" * halved, "The text")


def _decoded(content: bytes, name: str) -> str:
    unreadable = _invalid(f"{name} isn't readable text.", "Save it as UTF-8.")
    try:
        text = texts.decoded(content)
    except UnicodeError as error:
        raise unreadable from error
    if re.search(r"[\x00-\x08\x0e-\x1f]", text):
        raise unreadable
    return text


def _document(text: str, name: str, free: tuple[str, ...] | None) -> Document:
    """With no `free`, all of it is free-form."""
    if len(text) > MAX_BYTES:
        raise _invalid(f"{name} is over the limit of 1 MiB.", "Name large outputs as files.")
    fault: Exception | None = None
    try:
        return Document(strict_json(text), {(): name})
    except (ValueError, RecursionError) as error:
        fault = error
    if name.endswith(".json"):
        raise _invalid(f"{name} isn't JSON: {fault}.", "Mend it, or give it as YAML.")
    document = parse_yaml(text, name)
    try:
        typed = json.loads(json.dumps(yaml.safe_load(text), default=str, skipkeys=True))
    except (yaml.YAMLError, ValueError) as error:
        raise _invalid(f"{name} isn't plain YAML: {reason(error)}.", "Quote that value.") from error
    document.value = typed if free is None else _grafted(document.value, typed, free)
    return document


def _grafted(plain: Any, typed: Any, free: tuple[str, ...]) -> Any:
    if isinstance(plain, dict) and isinstance(typed, dict):
        return {
            key: typed.get(key) if key in free else _grafted(value, typed.get(key), free)
            for key, value in plain.items()
        }
    if isinstance(plain, list) and isinstance(typed, list):
        return [_grafted(*pair, free) for pair in zip(plain, typed, strict=True)]
    return plain


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.config.invalid", message, hint)
