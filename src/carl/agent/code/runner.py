"""The project's Python, its test command, and the variables that lead them to the copy's code."""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from carl.agent.code.store import Copy
from carl.agent.code.survey import is_environment
from carl.runtime.sentinels.baseline import text_of
from carl.runtime.sentinels.roles import is_test_module
from carl_core.errors import InputError

USUAL_ENVIRONMENTS = (".venv", "venv")
_SCRIPTS = ("run_tests.sh", "test.sh", "scripts/test.sh")
_BY_FILE = (
    ("Makefile", r"(?m)^test *:", "make test"),
    ("Makefile", r"(?m)^check *:", "make check"),
    ("package.json", r'"test"\s*:', "npm test"),
    ("Cargo.toml", ".", "cargo test"),
    ("go.mod", ".", "go test ./..."),
)


def lent_now(copy: Copy) -> list[str]:
    """An environment that was made after the copy counts too."""
    later = (name for name in USUAL_ENVIRONMENTS if is_environment(Path(copy.project, name)))
    names = dict.fromkeys([*(n for n in later if not (copy.files / n).exists()), *copy.lent])
    return [name for name in names if os.path.lexists(Path(copy.project, name))]


def python_of(copy: Copy) -> Path:
    """The project's own, or the active one; or else whichever other has pytest."""
    own = filter(is_environment, (Path(copy.project, n) for n in lent_now(copy) if "/" not in n))
    active = (Path(it) for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if (it := os.environ.get(name)))
    pythons = (folder / "bin" / "python" for folder in (*own, *active))
    if found := next(filter(shutil.which, pythons), None):
        return found
    others = [Path(each) for each in (sys.executable, shutil.which("python3")) if each]
    return next(filter(has_pytest, others), others[0])


def has_pytest(python: Path) -> bool:
    """Nothing is run to find out, since no one has yet allowed that."""
    prefix = python.parent.parent
    config = text_of(prefix / "pyvenv.cfg")
    if re.search(r"(?mi)^include-system-site-packages *= *true", config):
        home = re.search(r"(?m)^home *= *(.*)", config)
        if home and Path(home[1], "pytest").exists():
            return True
    return (python.parent / "pytest").exists() or any(prefix.glob("lib/python3*/*-packages/pytest"))


def default_command(copy: Copy, names: list[str]) -> list[str]:
    """A runner comes before `make test`, which often installs things and may hide the counts."""
    if modules := [PurePosixPath(name) for name in names if is_test_module(name)]:
        python = python_of(copy)
        if "manage.py" in names and not has_pytest(python):
            return [python.name, "manage.py", "test"]
        if has_pytest(python):
            return [python.name, "-m", "pytest", "-q", "--tb=short"]
        # unittest enters no folder that isn't a package, unless it starts there.
        top = os.path.commonpath([each.parent for each in modules])
        start = ["-s", top] if top and f"{top}/__init__.py" not in names else []
        return [python.name, "-m", "unittest", "discover", *start]
    for name, pattern, command in _BY_FILE:
        if re.search(pattern, text_of(copy.files / name)):
            return command.split()
    if script := next((each for each in _SCRIPTS if each in names), None):
        return ["bash", script]
    raise InputError(
        "carl.code.no_tests",
        "The copy has no tests that CARL can find.",
        "Write some, such as tests/test_NAME.py, or give the command: `code test -- COMMAND`.",
    )


def variables(copy: Copy, root: Path) -> dict[str, str]:
    """`root` is where the tests find the copy. It comes before any install of the project."""
    python = python_of(copy)
    folders = dict.fromkeys([".", *_sources(copy), *_editable(copy, python.parent.parent)])
    programs = [str(python.parent), *os.get_exec_path(), str(Path(sys.executable).parent)]
    return {
        "PATH": os.pathsep.join(dict.fromkeys(programs)),
        "PYTHONPATH": os.pathsep.join(str(root / folder) for folder in folders),
        "PYTHONDONTWRITEBYTECODE": "1",
        # The tests get another home, and rustup's cargo looks there for its toolchain.
        "RUSTUP_HOME": os.environ.get("RUSTUP_HOME") or str(Path.home() / ".rustup"),
    }


def _sources(copy: Copy) -> list[str]:
    """Unless src/ is itself a package, or would hide a module of Python's own."""
    held = {each.stem for each in (copy.files / "src").glob("*")}
    return ["src"] if held and held.isdisjoint({"__init__", *sys.stdlib_module_names}) else []


def _editable(copy: Copy, prefix: Path) -> Iterator[str]:
    """The project's folders that an editable install imports from."""
    within = re.escape(copy.project) + r"/([^\n'\"]+)"
    for packages in prefix.glob("lib/python3*/site-packages"):
        for file in sorted(packages.glob("*.pth")):
            yield from re.findall(f"(?m)^{within}$", text_of(file))
        for file in sorted(packages.glob("_*editable*.py")):
            # A finder maps each package's name to the package's own folder.
            mapped = re.findall(rf"['\"](\w+)['\"][:,] *['\"]{within}", text_of(file))
            paths = ((name, PurePosixPath(it.removesuffix("/__init__.py"))) for name, it in mapped)
            yield from (str(path.parent) for name, path in paths if path.stem == name)
