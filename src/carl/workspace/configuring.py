"""`carl config show` and `set`."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from carl.llm.choosing import PROVIDERS
from carl.runtime import settings, trust
from carl.runtime.operation import About, Context, Use, operation
from carl.runtime.project import find_project
from carl.workspace import settings_file
from carl_core import redaction
from carl_core.errors import CarlError, InputError, nearest
from carl_core.paths import real

OF_A_PROVIDER = ("chat_model", "base_url", "context_window", "input_price", "output_price")
_NAME_OF_A_KEY = re.compile(r"(?i)key|token(?!s)|secret|passw|credential")
# One long run of letters and digits is a key. A model's name or a path has breaks in it.
_RANDOM = re.compile(r"(?=[A-Za-z]*\d)[A-Za-z0-9]{32,}")


def reading_settings(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    yield Use("read")
    if project := find_project(context.cwd):
        yield Use("read", settings_file.of_project(project))


@operation(reading_settings, exit_code=lambda shown: 2 if shown["problems"] else 0)
def show_config(context: Context) -> dict[str, Any]:
    found: dict[str, dict[str, str | None]] = {}
    problems = {}
    for name in settings.SETTINGS:
        try:
            value, origin = settings.with_origin(name, context.cwd)
            found[name] = {"value": (value and checked(name, value, origin)) or None}
            found[name]["origin"] = origin
        except InputError as error:
            found[name] = {"value": None, "origin": None}
            problems[error.message] = error.to_dict()
    project = find_project(context.cwd)
    file = project and settings_file.of_project(project)
    ignored = project and file and file.is_file() and not trust.is_trusted(project)
    shown: dict[str, Any] = redaction.mask_all(
        {
            "settings": found,
            "user_file": str(settings_file.of_user()),
            "project_file": file and str(file),
            "project_file_ignored": bool(ignored),
            "problems": [*problems.values()],
        }
    )
    return shown


def checked(name: str, value: str, origin: str) -> str:
    settings.checked(name, value, origin)
    if name == "provider" and value not in PROVIDERS:
        guess = f"Did you mean {close}? " if (close := nearest(value.lower(), PROVIDERS)) else ""
        hint = f"{guess}Choose from {', '.join(PROVIDERS)}."
        raise _invalid(f"{origin}: there is no provider '{redaction.excerpt(value, 40)}'.", hint)
    if name == "device" and not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]{1,3})?", value):
        message = f"{origin}: there is no device '{redaction.excerpt(value, 40)}'."
        raise _invalid(message, f"Choose {settings.SETTINGS[name].help}")
    if name == "base_url":
        try:
            if not urlsplit(value).hostname or urlsplit(value).port == 0:
                raise ValueError("it names no host and port")
        except ValueError as error:
            raise _invalid(f"{origin}: base_url: {error}.", "Write http://HOST:PORT/v1.") from None
    return value


def refuse_key(name: str, value: str) -> None:
    """Call it while declaring effects, before anything is recorded."""
    named = name not in settings.SETTINGS and _NAME_OF_A_KEY.search(name)
    in_url = re.search(r"://[^/\s]*@|://\S*\?\S*=", value)
    if not (named or in_url or redaction.spans(value) or _RANDOM.fullmatch(value)):
        return
    if len(value) >= redaction.SHORTEST:
        redaction.remember(value)
    raise InputError(
        "carl.settings.secret",
        "That looks like a key or a password, and settings are plain text.",
        "Store it with `carl secret set ANTHROPIC_API_KEY`, or under its own name. "
        "If it is a key, it is now in your shell's history.",
    )


def _set_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    yield Use("govern")
    name, equals, joined = arguments["name"].partition("=")
    if value := joined if equals else arguments["value"]:
        refuse_key(name, value)
    yield Use("write", _file(context, arguments["project"]) if arguments["project"] else None)


@operation(_set_effects)
def set_config(
    context: Context,
    name: Annotated[
        str, About(f"One of: {', '.join(settings.SETTINGS)}.", metavar="KEY", positional=True)
    ],
    value: Annotated[str | None, About("Its new value.", positional=True)] = None,
    project: Annotated[bool, About("For this project only, in .carl/settings.toml.")] = False,
    unset: Annotated[bool, About("Remove the setting.")] = False,
) -> dict[str, Any]:
    if value is None and "=" in name:
        name, _, value = name.partition("=")
    file, value = _file(context, project), (value or "").strip() or None
    if not (unset and name in settings_file.parsed(file)):
        name = _known(name)
    if unset == (value is not None):
        raise InputError(
            "carl.usage.invalid",
            "Give either a value or --unset.",
            f"Try `carl config set {name} VALUE`, or `carl config set {name} --unset`.",
        )
    if value and name == "org_memory":
        value = str(real(context.cwd / Path(value).expanduser()))
    with settings_file.locked():
        # Only a folder that is trusted as it stands: this edit vouches for nothing else in it.
        folder = trust.folder_of(context.cwd)
        trusted = project and trust.standing(folder) == "trusted"
        before = settings_file.parsed(file).unwrap()
        settings_file.change(file, {name: value and checked(name, value, "Not changed")})
        if trusted:
            trust.acknowledge(folder)
    if name == "provider" and before.get(name, value) != value:
        _warn_of_leftovers(context, [each for each in OF_A_PROVIDER if each in before])
    if value:
        warn_if_not_in_force(context, name, file)
    return {"name": name, "value": value, "file": str(file)}


def _known(name: str) -> str:
    if (plain := name.lower().replace("-", "_")) in settings.SETTINGS:
        return plain
    if "." in name:
        hint = "A training key goes in carl.yaml, or in `carl train --set KEY=VALUE`."
    else:
        guess = f"Did you mean {close}? " if (close := nearest(plain, settings.SETTINGS)) else ""
        hint = f"{guess}The settings are: {', '.join(settings.SETTINGS)}."
    raise _invalid(f"There is no setting '{redaction.excerpt(name, 40)}'.", hint)


def _file(context: Context, of_project: bool) -> Path:
    if not of_project:
        return settings_file.of_user()
    if not (project := find_project(context.cwd)):
        raise InputError(
            "carl.project.missing",
            f"{context.cwd} is not in a project.",
            "Run `carl project init`, or leave out --project.",
        )
    if not real(file := settings_file.of_project(project)).is_relative_to(project):
        raise _invalid(f"{file} leads out of the project.", "Remove the link, or edit its target.")
    return file


def _warn_of_leftovers(context: Context, names: list[str]) -> None:
    if names:
        message = f"The file still has {', '.join(names)}, set for the provider before."
        hint = f"`carl config set {names[0]} --unset` removes one."
        context.warn_of(CarlError("carl.settings.leftover", message, hint))


def warn_if_not_in_force(context: Context, name: str, file: Path) -> None:
    try:
        origin = settings.with_origin(name, context.cwd)[1]
    except InputError as error:
        context.warn_of(error)
        return
    if origin == str(file):
        return
    if origin in os.environ or file == settings_file.of_user():
        message, hint = f"{name} is saved, but {origin} sets it too, and wins here.", None
    else:
        message = f"{name} is saved, but is ignored until this folder is trusted."
        hint = "`carl trust acknowledge` trusts it."
    context.warn_of(CarlError("carl.settings.overridden", message, hint))


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.settings.invalid", message, hint)
