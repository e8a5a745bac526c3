"""`carl completion`: the script that makes a shell ask CARL what Tab offers."""

import os
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from carl.runtime.operation import About, Context, Effect, operation
from carl.runtime.project import user_state
from carl_core.errors import InputError
from carl_core.files import write_text

SHELLS = ("bash", "zsh", "fish")
SCRIPTS = Path(__file__).with_name("shells")


def _effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Effect]:
    # What a shell loads at its start runs as the person.
    yield "govern" if arguments["install"] else "read"


@operation(_effects, unrecorded=("script",))
def completion(
    context: Context,
    shell: Annotated[
        str | None, About("bash, zsh or fish. By default, $SHELL.", positional=True)
    ] = None,
    install: Annotated[bool, About("Set it up for new shells, and don't print it.")] = False,
) -> dict[str, Any]:
    name = Path(os.environ.get("SHELL", "")).name if shell is None else shell
    if name not in SHELLS:
        raise InputError(
            "carl.usage.invalid",
            f"There is no completion for '{name}'." if name else "Which shell is it for?",
            "Name bash, zsh or fish, as in `carl completion zsh --install`.",
        )
    script = (SCRIPTS / f"carl.{name}").read_text(encoding="utf-8")
    result = {"shell": name, "script": script, "file": None, "loaded_by": None}
    if not install:
        return result
    file, startup = _places(name)
    file.parent.mkdir(parents=True, exist_ok=True)
    write_text(file, script)
    if startup:
        _load_from(startup, file)
    return result | {"file": str(file), "loaded_by": startup and str(startup)}


def _places(shell: str) -> tuple[Path, Path | None]:
    """Where the script goes, and the file that must load it. Fish finds its own."""
    if shell == "fish":
        config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        return config / "fish" / "completions" / "carl.fish", None
    folder = Path((shell == "zsh" and os.environ.get("ZDOTDIR")) or Path.home())
    return user_state() / "completion" / f"carl.{shell}", folder / f".{shell}rc"


def _load_from(startup: Path, file: Path) -> None:
    quoted = shlex.quote(str(file))
    line = os.fsencode(f"[ ! -f {quoted} ] || . {quoted}  # carl completion")
    # Appended and not replaced: it is often a link into a repository, and in any encoding.
    with startup.open("a+b") as opened:
        opened.seek(0)
        if line not in (present := opened.read()).splitlines():
            opened.write(b"\n" * bool(present) + line + b"\n")
