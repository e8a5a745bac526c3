"""One SKILL.md: YAML front matter, then Markdown."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from carl.agent.files.decoding import SAMPLE, encoding_of, masked, with_newlines
from carl.agent.files.walking import is_sensitive
from carl.handles.data.safe_files import open_regular
from carl.runtime.yaml_file import parse_yaml
from carl_core.errors import CarlError, InputError, Refused
from carl_core.paths import real
from carl_core.redaction import excerpt

FILE = "SKILL.md"
LARGEST = 256 * 1024
LONGEST_NAME = 64
LONGEST_DESCRIPTION = 1024
_NAME = re.compile(r"[^\W_]+(-[^\W_]+)*")
_FRONT_MATTER = re.compile(r"(\s*)---[ \t]*\n(.*?)^(?:---|\.\.\.)[ \t]*$", re.DOTALL | re.MULTILINE)
_UNQUOTED = re.compile(r"^(description:[ \t]+)([^\s\"'|>].*(?:\n[ \t]+.*)*)", re.MULTILINE)
_FORM = "Start it with `---`, `name: NAME`, `description: TEXT` and `---`, each on its own line."

Warn = Callable[[CarlError], None]


@dataclass(frozen=True)
class Skill:
    name: str
    description: str
    body: str
    scope: str
    """`built-in`, `user` or `project`."""
    folder: Path


def file_in(folder: Path, name: str) -> Path:
    """With its links followed, which may lead anywhere in the skill."""
    path = real(folder / name)
    if not path.is_relative_to(folder):
        message = f"{folder / name} leads out of the skill's folder."
        raise Refused("carl.skill.outside", message, "Put the file itself in the skill.")
    if is_sensitive(path.relative_to(folder).parts):
        message = f"{folder / name} may hold keys, and is never loaded."
        raise Refused("carl.skill.sensitive", message, "Keep keys in `carl secret`.")
    return path


def read(folder: Path, called: str, scope: str, warn: Warn) -> Skill:
    """`folder` has had its links followed, and `called` is its name as it was found."""
    name = _file_name(folder)
    file, text = folder / name, _text(file_in(folder, name))
    if not (found := _FRONT_MATTER.match(text)):
        fault = "isn't closed by `---`" if text.lstrip().startswith("---") else "is missing"
        raise _invalid(f"{file}: its front matter {fault}.", _FORM)
    # With blank lines for what came before it, an error names the line in the file.
    fields = _fields("\n" * (found[1].count("\n") + 1) + found[2], file)
    name, description = (_field(fields, key, file) for key in ("name", "description"))
    if not (_NAME.fullmatch(name) and name == name.lower() and len(name) <= LONGEST_NAME):
        raise _invalid(
            f"{file}: '{excerpt(name, 80)}' can't be a skill's name.",
            f"Use up to {LONGEST_NAME} lower-case letters, digits and single hyphens between them.",
        )
    if not (body := text[found.end() :].strip()):
        raise _invalid(f"{file} has no instructions.", "Write them below the front matter.")
    if name != called:
        warn(_invalid(f"{file} is loaded as '{name}'.", "Give its folder the same name."))
    if len(description) > LONGEST_DESCRIPTION:
        fault = f"its description is cut at {LONGEST_DESCRIPTION:,} characters"
        warn(_invalid(f"{file}: {fault}.", "Move the rest below the front matter."))
    return Skill(name, masked(description)[:LONGEST_DESCRIPTION], masked(body), scope, folder)


def _file_name(folder: Path) -> str:
    names = sorted(each.name for each in folder.iterdir())
    if found := [name for name in names if name.casefold() == FILE.casefold()]:
        return found[0]
    near = next((name for name in names if name.lower().startswith("skill")), None)
    raise _invalid(f"{folder} has no {FILE}.", f"Rename {near}." if near else "Write one there.")


def _text(file: Path) -> str:
    with open_regular(file) as opened:
        data = opened.read(LARGEST + 1)
    if len(data) > LARGEST:
        raise _invalid(f"{file} is over {LARGEST >> 10} KiB.", "Move details to files beside it.")
    encoding = encoding_of(data[:SAMPLE], str(file))
    return with_newlines(data[len(encoding.mark) :].decode(encoding.name, "replace"))


def _fields(front_matter: str, file: Path) -> dict[str, Any]:
    # Other agents take `description: Use when: ...` as it is meant, so such skills are common.
    def quoted(found: re.Match[str]) -> str:
        return found[1] + "'" + found[2].replace("'", "''") + "'"

    # Pasted from a web page, it has no-break spaces, which YAML takes for part of a word.
    plain = front_matter.replace("\N{NO-BREAK SPACE}", " ")
    fields = parse_yaml(_UNQUOTED.sub(quoted, plain), str(file)).value
    if not isinstance(fields, dict):
        raise _invalid(f"{file}: its front matter has no keys.", _FORM)
    return fields


def _field(fields: dict[str, Any], key: str, file: Path) -> str:
    value = fields.get(key)
    if not (isinstance(value, str) and value.strip()):
        raise _invalid(f"{file}: its front matter needs `{key}`, as text.", _FORM)
    return " ".join(value.split())


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.skill.invalid", message, hint)
