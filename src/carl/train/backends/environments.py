"""A tool whose pins clash with CARL's has a Python of its own. Looking for it runs nothing."""

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit

from carl.runtime import settings
from carl.runtime.access.places import project_of
from carl.runtime.operation import UNCONFINED, Context, Use
from carl.runtime.project import user_state
from carl.train.backends.backend import Availability
from carl_core.errors import CarlError
from carl_core.installed import text_of
from carl_core.paths import real

FORMAT, RECORD = 1, "environment.json"


@dataclass(frozen=True)
class Environment:
    python: Path
    """With its links kept: a virtual environment's Python is a link out of it."""
    named_by: str | None = None
    """The variable or the settings file, if the user chose it."""

    def program(self, name: str) -> Path:
        return self.python.with_name(name)

    def version_of(self, distribution: str) -> str | None:
        found = self._distribution(distribution)
        return found.version if found and "Version" in found.metadata else None

    def has(self, distribution: str, file: str) -> bool:
        found = self._distribution(distribution)
        return bool(found and Path(str(found.locate_file(file))).exists())

    def packages_of(self, distribution: str) -> list[str]:
        found = self._distribution(distribution)
        return ((found and found.read_text("top_level.txt")) or "").split()

    def checkouts(self) -> Iterator[Path]:
        """The folders outside it that editable installs point to."""
        named = (Path(it) for site in _sites(self.python.parent.parent) for it in _linked(site))
        return (each for each in named if each.is_absolute() and each.is_dir())

    def _distribution(self, name: str) -> metadata.Distribution | None:
        own = self.python == Path(sys.executable)
        path = sys.path if own else [*map(str, _sites(self.python.parent.parent))]
        return next(iter(metadata.distributions(name=name, path=path)), None)


@dataclass(frozen=True)
class Tool:
    """A backend that has one names it `tool`, and `carl backends --install` then knows of it."""

    name: str
    distribution: str
    pins: tuple[str, ...] = ()
    """What pip is given. With none, CARL can't make the environment, and the user names one."""
    module: str | None = None
    """It must import in a new environment: pip can finish, and leave libraries that clash."""
    quiet: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The variables that turn its telemetry off."""

    @property
    def variable(self) -> str:
        return f"CARL_{re.sub('[^A-Z0-9]', '_', self.name.upper())}_PYTHON"

    @property
    def home(self) -> Path:
        return user_state() / "environments" / self.name

    @property
    def how(self) -> str:
        if self.pins:
            return f"carl backends --install {self.name}"
        return f"Install it in an environment of its own, and set {self.variable} to that Python."

    def named(self, cwd: Path | None = None) -> Environment | None:
        if (key := f"{self.name}_python") in settings.SETTINGS:
            value, origin = settings.with_origin(key, cwd or Path.cwd())
        else:
            value, origin = os.environ.get(self.variable, ""), self.variable
        # Unlike Path's, it takes the home of a user who doesn't exist for a missing file.
        whole = os.path.expanduser(value)  # noqa: PTH111
        return Environment(Path(whole).absolute(), origin) if value else None

    def made(self) -> Environment | None:
        """The one that CARL made, if that was with today's pins. The record is written last."""
        try:
            record = json.loads(text_of(self.home / RECORD))
            current = (record["format"], record["pins"]) == (FORMAT, [*self.pins])
            found = Environment(self.home / record["folder"] / "bin" / "python")
        except (ValueError, KeyError, TypeError):
            return None
        whole = _runs(found.python) and found.version_of(self.distribution)
        return found if current and whole else None

    def require(self, cwd: Path | None = None) -> Environment:
        """The one that the user names, else the one that CARL made, else CARL's own."""
        if named := self.named(cwd):
            if _runs(named.python) and named.version_of(self.distribution):
                return named
            fault = f"has no {self.distribution}" if _runs(named.python) else "is not a program"
            raise CarlError(
                "carl.backend.unavailable",
                f"{named.named_by} names {named.python}, which {fault}.",
                f"Name bin/python of an environment that has {self.distribution}, or unset it.",
            )
        if found := self.made():
            return found
        if (beside := Environment(Path(sys.executable))).version_of(self.distribution):
            return beside
        stale = (self.home / RECORD).exists()
        fault = "'s environment is damaged or out of date" if stale else " is not installed"
        raise CarlError("carl.backend.unavailable", f"{self.name}{fault}.", self.how)

    def availability(self, cwd: Path | None = None) -> Availability:
        try:
            found = self.require(cwd)
        except CarlError as error:
            return Availability(False, error.message.rstrip("."), error.hint)
        version, detail = found.version_of(self.distribution), f"installed for {found.python}"
        prefix = f"{self.distribution}=="
        pinned = next((it.removeprefix(prefix) for it in self.pins if it.startswith(prefix)), None)
        if pinned and pinned != version:
            detail += f"; CARL was checked with {pinned}"
        return Availability(True, detail, version=version)

    def uses(self, context: Context) -> Iterator[Use]:
        """One that CARL made counts as CARL's own code: no agent can write there."""
        if named := self.named(context.cwd):
            yield Use("exec", named.python.parent)
            if real(named.python.parent).is_relative_to(real(project_of(context))):
                # Whoever can write in the project can put any code into it.
                yield UNCONFINED


def _runs(python: Path) -> bool:
    return os.access(python, os.X_OK) and python.is_file()


def _linked(site: Path) -> Iterator[str]:
    for file in site.glob("*.pth"):
        yield from (line.strip() for line in text_of(file).splitlines() if line.startswith("/"))
    for file in site.glob("*.dist-info/direct_url.json"):
        if (origin := json.loads(file.read_bytes())).get("dir_info", {}).get("editable"):
            yield unquote(urlsplit(origin["url"]).path)


def _sites(prefix: Path) -> list[Path]:
    """Of a virtual environment, a conda environment or a system's Python."""
    prefixes = [prefix]
    lines = (line.partition("=") for line in text_of(prefix / "pyvenv.cfg").splitlines())
    config = {key.strip(): value.strip() for key, _, value in lines}
    if config.get("include-system-site-packages") == "true" and config.get("home"):
        prefixes.append(Path(config["home"]).parent)
    patterns = ("local/lib/python3*/*-packages", "lib*/python3*/*-packages")
    return [site for each in prefixes for it in patterns for site in sorted(each.glob(it))]
