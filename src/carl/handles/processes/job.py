"""What to run, and within which limits."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from carl.runtime.principal import IDENTITY_VARIABLE
from carl_core.errors import InputError
from carl_core.redaction import excerpt

DEFAULT_SECONDS = 300.0
LONGEST_SECONDS = 30 * 86400
CODE_FILE = "main.py"


@dataclass(frozen=True)
class Limits:
    memory_mb: int | None = None
    cpu_seconds: int | None = None
    disk_mb: int | None = None
    processes: int | None = None

    def or_defaults(self, timeout: float) -> "Limits":
        return Limits(
            self.memory_mb or 4096,
            self.cpu_seconds or int(4 * timeout) + 1,
            self.disk_mb or 1024,
            self.processes or 256,
        )


@dataclass(frozen=True)
class StandIn:
    """A folder that the sandbox shows, writable, at the project's own path. It starts there.

    So whatever names the project by its path, such as an editable install, gets this instead.
    """

    folder: Path
    lent: Sequence[Path] = ()
    """The project's own files and folders that are still shown, read-only."""


@dataclass(frozen=True)
class Job:
    """Relative paths start at the context's folder."""

    argv: Sequence[str] = ()
    code: str | None = None
    """Saved as main.py. With no `argv`, it is what runs."""
    texts: Mapping[str, str] = field(default_factory=dict)
    """Files to write in the scratch folder, by name."""
    files: Sequence[str | Path] = ()
    """Files and folders to copy there."""
    stdin: str | None = None
    keep: Sequence[str] = ()
    """Patterns for the files to take back from there."""
    cwd: str | Path | None = None
    read: Sequence[str | Path] = ()
    write: Sequence[str | Path] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    secrets: Mapping[str, str] = field(default_factory=dict)
    """For each variable, the name or handle of its secret."""
    sandbox: bool | None = None
    """None: if an agent asks, or there is code or text to run."""
    timeout: float = DEFAULT_SECONDS
    limits: Limits = Limits()
    stand_in: StandIn | None = None
    shows_project: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.argv, str | bytes):
            raise shell_string(os.fsdecode(self.argv))
        if not (self.argv[0] if self.argv else self.code is not None):
            raise invalid("There is nothing to run.", "Try `carl process run -- python tool.py`.")
        if not 0 < self.timeout <= LONGEST_SECONDS:
            raise invalid(
                f"The timeout must be above 0 seconds and at most 30 days, not {self.timeout:g}.",
                "For ten minutes, give 600.",
            )
        for name, limit in asdict(self.limits).items():
            if limit is not None and not 0 < limit < 1 << 31:
                raise invalid(f"{name} can't be {limit}.", "Give a limit from 1 to 2 billion.")
        self._check_words()

    def _check_words(self) -> None:
        paths = [*self.texts, *self.files, *self.read, *self.write, self.cwd or ""]
        for word in [*self.argv, *self.env.values(), *map(str, paths)]:
            if not is_passable(word):
                raise invalid(
                    f"{excerpt(word, 80)!r} can't be passed on: it has a NUL or half a character.",
                    "Hand such data over in a file.",
                )
        for name in [*self.env, *self.secrets]:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or name == IDENTITY_VARIABLE:
                raise invalid(
                    f"'{name}' is not a variable that can be set.",
                    f"Use letters, digits and _. A process always keeps its {IDENTITY_VARIABLE}.",
                )
        for name in [*self.texts, *self.keep]:
            if not Path(name).parts or Path(name).is_absolute() or ".." in Path(name).parts:
                raise invalid(
                    f"'{name}' is not a name inside the scratch folder.",
                    "Give one such as result.json or out/a.txt.",
                )

    @property
    def written(self) -> dict[str, str]:
        return {**self.texts, **({} if self.code is None else {CODE_FILE: self.code})}


def is_passable(word: str) -> bool:
    try:
        return b"\0" not in os.fsencode(word)
    except UnicodeEncodeError:
        return False


def invalid(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)


def shell_string(command: str) -> InputError:
    return InputError(
        "carl.process.shell_string",
        f"{excerpt(command, 200)!r} is one string, and no shell will split it.",
        'Give each word apart: ["python", "tool.py"], or `carl process run -- python tool.py`.',
    )
