"""Settings describe the machine, not the experiment: flag, then environment, project and user."""

import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from carl.runtime.project import find_project, user_state
from carl.runtime.trust import is_trusted
from carl_core.errors import InputError

FILE_NAME = "settings.toml"


class Setting(NamedTuple):
    help: str
    default: str = ""
    pattern: str = ".*"
    wanted: str = "text"
    needs_trust: bool = True
    """A project's value counts only if its folder is trusted."""


_AMOUNT = r"\$?(\d{1,9}(\.\d{0,6})?|\.\d{1,6})", "an amount of dollars, such as 2.50"
_PYTHON = r"[/~].*", "the whole path of a Python"
SETTINGS = {
    "device": Setting("auto, cpu, mps, cuda or cuda:N.", "auto", needs_trust=False),
    "provider": Setting("Who answers in chat. By default, whichever has a key."),
    "chat_model": Setting("The provider's name for the model."),
    "base_url": Setting("The provider's address.", "", r"https?://[^\s@]+", "an http(s) URL"),
    "context_window": Setting("The chat model's, in tokens.", "", r"[1-9]\d{2,8}", "100 or more"),
    "input_price": Setting("Dollars for a million input tokens.", "", *_AMOUNT),
    "output_price": Setting("Dollars for a million output tokens.", "", *_AMOUNT),
    "max_budget_usd": Setting("The most that one chat session may cost.", "", *_AMOUNT),
    "tool_timeout": Setting(
        "Seconds that a tool may be silent.",
        "600",
        r"(?=.*[1-9])\d{1,7}(\.\d+)?",
        "a number of seconds above 0",
    ),
    "computer_use": Setting(
        "Whether the agent works the browser by mouse and keys.", "off", "on|off", "on or off"
    ),
    "note_budget_usd": Setting("The most that one sticky note may cost.", "5", *_AMOUNT),
    "note_minutes": Setting(
        "The longest that one sticky note is worked on.",
        "240",
        r"(?=.*[1-9])\d{1,5}(\.\d+)?",
        "a number of minutes above 0",
    ),
    "x402_daily_cap_usd": Setting("The most that the wallet pays in 24 hours.", "0", *_AMOUNT),
    "x402_session_cap_usd": Setting(
        "The most that the wallet pays in one chat, note or command.", "0", *_AMOUNT
    ),
    "repl_heartbeat": Setting("Whether the REPL works the queue.", "on", "on|off", "on or off"),
    "org_memory": Setting("A shared folder, for memories of the org scope."),
    "persona": Setting(
        "Use the library as this agent does.", "", r"[A-Za-z0-9][\w.-]{0,63}", "an agent's name"
    ),
    "embedding_model": Setting("The sentence encoder that recall uses, if not the default."),
    "axolotl_python": Setting("The Python that has axolotl, if CARL didn't make it.", "", *_PYTHON),
    "unsloth_python": Setting("The Python that has unsloth, if CARL didn't make it.", "", *_PYTHON),
    "tinker_prices": Setting(
        "Dollars for a million prefill, sample and train tokens, as on Tinker's price list.",
        "",
        r"\s*([^\s=,]+=(\d{1,6}(\.\d{1,6})?/){2}\d{1,6}(\.\d{1,6})?(\s*,\s*|\s*$))+",
        "MODEL=PREFILL/SAMPLE/TRAIN, with commas between models",
    ),
    "slime_python": Setting("The Python that has slime.", "", *_PYTHON),
    "skypilot_python": Setting("The Python that has SkyPilot, if not CARL's.", "", *_PYTHON),
}


def setting(name: str, cwd: Path, flag: str | None = None) -> str:
    """Empty if it isn't set and has no default."""
    return with_origin(name, cwd, flag)[0]


def with_origin(name: str, cwd: Path, flag: str | None = None) -> tuple[str, str]:
    """The value, and what gave it: a flag, a variable, a file or `default`."""
    variable = f"CARL_{name.upper()}"
    given = {f"--{name.replace('_', '-')}": flag, variable: os.environ.get(variable)}
    for origin, value in given.items():
        if value:
            return checked(name, value, origin), origin
    return stored(name, cwd)


def stored(name: str, cwd: Path) -> tuple[str, str]:
    """The same, whatever the environment says."""
    for file in _files(cwd, needs_trust=SETTINGS[name].needs_trust):
        if name in (values := read(file)):
            return checked(name, str(values[name]), str(file)), str(file)
    return SETTINGS[name].default, "default"


def checked(name: str, value: str, origin: str) -> str:
    if not re.fullmatch(SETTINGS[name].pattern, value):
        # The value isn't quoted: it may be a URL with a password.
        raise InputError(
            "carl.settings.invalid",
            f"{origin}: {name} must be {SETTINGS[name].wanted}.",
            SETTINGS[name].help,
        )
    return value


def _files(cwd: Path, *, needs_trust: bool) -> Iterator[Path]:
    project = find_project(cwd)
    while project:
        file = project / ".carl" / FILE_NAME
        if file.is_file() and (not needs_trust or is_trusted(project)):
            yield file
        # Or an agent could shed a project's cap by writing a carl.yaml in a subfolder.
        project = find_project(project.parent) if needs_trust and project.parents else None
    yield user_state() / FILE_NAME


def read(path: Path) -> dict[str, object]:
    if not path.is_file():
        return {}
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(
            "carl.settings.invalid", f"{path}: {error}", 'Write one setting a line: device = "cpu"'
        ) from error
    if unknown := sorted(values.keys() - SETTINGS.keys()):
        raise InputError(
            "carl.settings.invalid",
            f"{path}: unknown setting '{unknown[0]}'.",
            f"The settings are: {', '.join(SETTINGS)}.",
        )
    return values
