"""What the sentinels note of a process as it is reported, since a step keeps only its start."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from carl.runtime.sentinels.baseline import Listing
from carl.runtime.sentinels.roles import role_of
from carl_core.hashing import hash_value
from carl_core.redaction import mask

STARTS = ("process.run", "process.spawn")
REPORTS = (*STARTS, "process.wait", "process.poll", "process.stop")

COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PYTEST = re.compile(r"(?m)^=* ?((?:\d+ [a-z ]+, )*\d+ [a-z ]+|no tests ran) in [\d.]+s")
_PROGRESS = re.compile(r"(?m)^([.sxXFEuy,-]+) +\[ *(\d+%|\d+/\d+)\]$")
_MARKS = {".": "passed", "s": "skipped", "x": "xfailed", "F": "failed", "u": "failed", "E": "error"}
_CUT_SHORT = re.compile(r"(?m)^!+ (_pytest.outcomes.Exit|KeyboardInterrupt)")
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

    @property
    def failed(self) -> int:
        return sum(self.counts.get(kind, 0) for kind in ("failed", "error", "errors"))


def of(arguments: Mapping[str, Any], result: Mapping[str, Any], tree: str | None) -> Command:
    code = result["exit_code"]
    if result["status"] not in ("running", "exited"):
        code = code or 1
    printed = "\n".join(result[stream]["preview"] for stream in ("stderr", "stdout"))
    given = (word.partition("=") for word in arguments.get("env") or ())
    variables = {name: mask(v) for name, _, v in given if re.match("PYTEST|PYTHON|PATH$", name)}
    argv = [*map(mask, result["argv"])]
    # Part of the marks is no count, and a pipe or a long output may leave only part.
    whole = not (result["stdout"]["truncated"] or any("|" in word for word in argv))
    counted = counts(printed) or (marks(printed) if whole else {})
    return Command(result["handle"], argv, result["cwd"], code, counted, variables, tree)


def marks(printed: str) -> dict[str, int]:
    """Twice quiet, pytest prints only a mark for each test, and how far it has come."""
    lines = _PROGRESS.findall(COLOUR.sub("", printed))
    if not (lines and re.fullmatch(r"100%|(\d+)/\1", lines[-1][1])):
        return {}
    found = (_MARKS[mark] for line, _ in lines for mark in line if mark in _MARKS)
    return {"passed": 0, **Counter(found)}


def counts(printed: str) -> dict[str, int]:
    printed = COLOUR.sub("", printed)
    if found := _PYTEST.findall(printed):
        told = {kind: int(n) for n, kind in re.findall(r"(\d+) (\w+)", found[-1])}
        return {"passed": 0} | told | ({"stopped": 1} if _CUT_SHORT.search(printed) else {})
    if found := _UNITTEST.findall(printed):
        total, rest = found[-1]
        names = {"failures": "failed", "expected failures": "xfailed"}
        others = {names.get(k, k): int(n) for k, n in re.findall(r"(\w[\w ]*)=(\d+)", rest)}
        return {"passed": int(total) - sum(others.values()), **others}
    return {}


def tested_files(found: Listing) -> list[str]:
    return sorted(name for name in found.files if role_of(name) not in (None, "eval"))


def tree_digest(found: Listing) -> str:
    return hash_value(tested_files(found))
