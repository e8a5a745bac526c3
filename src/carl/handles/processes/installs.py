"""What has to be in sight for a program to start."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import carl_core

MOST_LINKS = 40
SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store", "/sys/devices/system")
# The rest of /etc can hold passwords, and root could read them.
ETC = (
    "alternatives", "fonts", "group", "host.conf", "hosts", "ld.so.cache", "ld.so.conf",
    "ld.so.conf.d", "locale.alias", "localtime", "mime.types", "nsswitch.conf", "os-release",
    "passwd", "pki/ca-trust", "protocols", "services", "ssl/certs", "ssl/openssl.cnf", "timezone",
)  # fmt: skip
PYTHON_PARTS = ("bin", "include", "lib", "lib64", "pyvenv.cfg", "share/zoneinfo")
PYENV_PARTS = ("bin", "libexec", "plugins", "pyenv.d", "shims", "version", "versions")


def system() -> list[Path]:
    paths = [*map(Path, SYSTEM), *(Path("/etc", name) for name in ETC)]
    paths += [*Path("/etc").glob("python3*"), *Path("/etc").glob("java-*")]
    return [path for path in paths if path.exists()]


def carls_sources() -> list[Path]:
    """The folders that CARL is imported from. A file added to one would run as CARL."""
    # Importing `carl` itself would reach, by its lazy names, into the engine.
    return [Path(__file__).parents[3], Path(carl_core.__path__[0]).parent]


def carls_own() -> list[Path]:
    return [Path(sys.prefix), Path(sys.base_prefix), *carls_sources()]


def links_on_the_way(path: Path) -> dict[Path, Path]:
    """Each symbolic link that is followed to reach `path`, and what it says."""
    links: dict[Path, Path] = {}
    reached, left = Path("/"), list(path.parts)
    for _ in range(MOST_LINKS):
        while left and not (reached / left[0]).is_symlink():
            part = left.pop(0)
            reached = reached.parent if part == ".." else reached / part
        if not left:
            break
        link = reached / left.pop(0)
        links[link] = link.readlink()
        left[:0] = links[link].parts
    return links


def python_behind(programs: Path) -> Iterator[Path]:
    """If this folder of programs is a Python's, a venv's or pyenv's, the parts that those need."""
    with suppress(PermissionError, RuntimeError):
        yield from _parts(programs.resolve().parent)
        for name in ("python", "python3"):
            if (python := programs / name).is_file() and python.is_symlink():
                yield from _parts(python.resolve().parent.parent)
        if (config := programs.parent / "pyvenv.cfg").is_file():
            with config.open(errors="replace") as file:
                lines = [line.partition("=") for line in file.read(1 << 16).splitlines()]
            for key, _, home in lines:
                if key.strip() == "home" and Path(home.strip()).is_absolute() and "\0" not in home:
                    yield from _parts(Path(home.strip()).parent)


def _parts(prefix: Path) -> Iterator[Path]:
    names: tuple[str, ...] = ()
    if (prefix / "pyvenv.cfg").is_file() or any(prefix.glob("lib/python3*/os.py")):
        names = PYTHON_PARTS
    elif (prefix / "shims").is_dir() and (prefix / "versions").is_dir():
        names = PYENV_PARTS
    for part in (prefix / name for name in names):
        # A made-up venv mustn't bring other folders into sight by linking to them.
        if part.exists() and part.resolve().is_relative_to(prefix.resolve()):
            yield part
