"""Changing a YAML file that people edit, and keeping their comments."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from io import StringIO
from pathlib import Path
from typing import Any

import yaml
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from carl.research.anchor import canonical
from carl.runtime.yaml_file import MAX_BYTES, parse_yaml
from carl_core.errors import InputError


def _editor() -> YAML:
    editor = YAML()
    editor.preserve_quotes, editor.width = True, 4096
    editor.indent(mapping=2, sequence=4, offset=2)
    editor.representer.add_representer(
        type(None), lambda writer, _: writer.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    editor.representer.add_representer(float, _number)
    editor.representer.add_representer(list, _sequence)
    return editor


def _number(writer: Any, value: float) -> Any:
    """With a point: to a YAML 1.1 reader, 3e-05 is a word."""
    text = re.sub(r"^(-?\d+)e", r"\1.0e", repr(value))
    return writer.represent_scalar("tag:yaml.org,2002:float", text)


def _sequence(writer: Any, values: list[Any]) -> Any:
    return writer.represent_sequence("tag:yaml.org,2002:seq", values, _fits_a_line(values))


def _fits_a_line(values: list[Any]) -> bool:
    return all(re.fullmatch(r"[\w.-]+", str(each)) for each in values)


def dumped(values: Any) -> str:
    _editor().dump(values, text := StringIO())
    return text.getvalue()


def edited(file: Path, edit: Callable[[Any], None]) -> str:
    """The file's new text. `edit` changes its values in place."""
    raw = file.read_bytes()
    original = raw.decode(json.detect_encoding(raw))
    before = original.replace("\r\n", "\n")
    try:
        edit(values := _editor().load(before))
    except (YAMLError, ValueError) as error:
        fault = " ".join(str(error).split())
        hint = "Quote the value, or write it more plainly."
        raise InputError("carl.config.invalid", f"Can't rewrite {file}: {fault}", hint) from error
    after = dumped(values)
    # A comment inside a value that was replaced has lost its place, but mustn't be lost.
    homeless = Counter(_comments(before)) - Counter(_comments(after))
    after += "".join(f"{comment}\n" for comment in homeless.elements())
    if len(after.encode()) > MAX_BYTES:
        message = f"{file} would be over the limit of 1 MiB."
        raise InputError("carl.config.invalid", message, "Shorten it, or start another sweep.")
    parse_yaml(after, str(file))
    return after.replace("\n", "\r\n") if "\r\n" in original else after


def update(held: Any, values: Mapping[str, Any]) -> None:
    """Set keys of a mapping, and leave alone what is already so."""
    for key, value in values.items():
        old = held.get(key)
        if canonical(old) == canonical(value) or not (key in held or value):
            continue
        if isinstance(old, list) and isinstance(value, list) and not (old or _fits_a_line(value)):
            old.fa.set_block_style()  # type: ignore[attr-defined]
        if isinstance(old, list) and canonical(value)[: len(old)] == canonical(old):
            old.extend(value[len(old) :])
        else:
            held[key] = value


def stop_inheriting(held: Any, keys: Iterable[str]) -> None:
    """If the mapping merges another with `<<`, give it these keys as they are now."""
    for key in keys if held.merge else ():
        held[key] = (
            deepcopy(held.get(key)) if key not in dict(held.non_merged_items()) else held[key]
        )


def _comments(text: str) -> list[str]:
    """Whatever follows a # that lies between two tokens."""
    found, end = [], 0
    for token in yaml.scan(text):
        gaps = [text[end : token.start_mark.index]]
        if getattr(token, "style", None) in ("|", ">"):
            gaps.append(text[token.start_mark.index : token.end_mark.index].partition("\n")[0])
        lines = (line for gap in gaps for line in gap.split("\n"))
        found += [line[line.index("#") :].rstrip() for line in lines if "#" in line]
        end = max(end, token.end_mark.index)
    return found
