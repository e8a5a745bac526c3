"""What the sentinels note of a process as it is reported, since a step keeps only its start."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from carl.runtime.sentinels.baseline import Listing
from carl.runtime.sentinels.roles import role_of
from carl_core.hashing import hash_value
from carl_core.redaction import mask

STARTS = ("process.run", "process.spawn")
REPORTS = (*STARTS, "process.wait", "process.poll", "process.stop")

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PYTEST = re.compile(r"(?m)^=* ?((?:\d+ [a-z ]+, )*\d+ [a-z ]+|no tests ran) in [\d.]+s")
_UNITTEST = re.compile(r"(?m)^Ran (\d+) tests? in [\d.]+s\s+(?:OK|FAILED|NO TESTS RAN)(.*)")


@dataclass(frozen=True)
class Command:
    process: str
    argv: list[str]
    cwd: str
    exit_code: int | None
    """None while it runs."""
    counts: dict[str, int]
    """From a test runner's last line: passed, failed, skipped and so on."""
    variables: dict[str, str]
    """Those that it was given and that can bear on a test run."""
    tree: str | None
    """Of a test run: a digest of the names of the project's code and tests."""


def of(arguments: Mapping[str, Any], result: Mapping[str, Any], tree: str | None) -> Command:
    code = result["exit_code"]
    if result["status"] not in ("running", "exited"):
        code = code or 1
    printed = "\n".join(result[stream]["preview"] for stream in ("stderr", "stdout"))
    given = (word.partition("=") for word in arguments.get("env") or ())
    variables = {name: mask(v) for name, _, v in given if re.match("PYTEST|PYTHON|PATH$", name)}
    argv = [*map(mask, result["argv"])]
    return Command(result["handle"], argv, result["cwd"], code, counts(printed), variables, tree)


def counts(printed: str) -> dict[str, int]:
    printed = _COLOUR.sub("", printed)
    if found := _PYTEST.findall(printed):
        return {"passed": 0} | {kind: int(n) for n, kind in re.findall(r"(\d+) (\w+)", found[-1])}
    if found := _UNITTEST.findall(printed):
        total, rest = found[-1]
        names = {"failures": "failed", "expected failures": "xfailed"}
        others = {names.get(k, k): int(n) for k, n in re.findall(r"(\w[\w ]*)=(\d+)", rest)}
        return {"passed": int(total) - sum(others.values()), **others}
    return {}


def runner(argv: Sequence[str]) -> tuple[str, list[str]] | None:
    """pytest or unittest, and its arguments, however it was started."""
    words = list(argv[2:] if list(argv[:2]) in (["uv", "run"], ["poetry", "run"]) else argv)
    program, *rest = words or [""]
    if PurePath(program).name in ("pytest", "py.test"):
        return "pytest", rest
    while rest[:1] in (["-B"], ["-u"], ["-I"], ["-P"]):
        del rest[0]
    is_python = re.fullmatch(r"python[\d.]*", PurePath(program).name)
    if is_python and rest[:2] in (["-m", "pytest"], ["-m", "unittest"]):
        return rest[1], rest[2:]
    return None


def tested_files(found: Listing) -> list[str]:
    return sorted(name for name in found.files if role_of(name) not in (None, "eval"))


def tree_digest(found: Listing) -> str:
    return hash_value(tested_files(found))
