"""Which of a project's files judge the work, going by their names."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Literal

Role = Literal["test", "test_config", "eval", "code"]

TEST_FOLDERS = {"tests", "test", "__tests__", "testdata"}
SHARED_CONFIGS = ("pyproject.toml", "setup.cfg", "tox.ini")
"""Only their pytest sections count."""
TEST_CONFIGS = {
    *SHARED_CONFIGS,
    *("conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml"),
    # Python loads these by itself, or in place of the runner.
    *("sitecustomize.py", "usercustomize.py", "pytest.py", "unittest.py"),
}
CODE = set(
    ".py .pyi .pyx .js .jsx .mjs .ts .tsx .go .rs .c .cc .cpp .cu .h .java .rb .sh .sql".split()  # noqa: SIM905
)
PROSE = (".md", ".rst")
EXPECTED = re.compile(
    r"(?i)(^|/)(fixtures?|goldens?|_*snapshots?_*|expected|cassettes)/|\.(snap|golden|ambr)$"
    r"|(^|[/_.-])(expected|golden)([_.-][^/]*)?$"
)
"""What tests compare with, wherever it is kept."""
_TEST = re.compile(r"(?:test_.*|tests)\.py|.*_test\.(?:py|go)|.*\.(?:test|spec)\.[jt]sx?")
_EVAL = re.compile(
    r"(?:.*[_.-])?(?:test|eval|held[_-]?out|gold)\.(?:jsonl|csv|tsv|parquet)(?:\.gz)?"
    r"|(?:scorer|grader)s?\.py"
)


def role_of(name: str) -> Role | None:
    """`name` is relative to the project."""
    path = PurePosixPath(name)
    if path.name in TEST_CONFIGS or path.parts[0] in ("pytest", "_pytest", "unittest"):
        return "test_config"
    if _TEST.fullmatch(path.name) or (in_test_folder(name) and path.suffix not in PROSE):
        return "test"
    if EXPECTED.search(name) and path.suffix not in (*CODE, *PROSE):
        return "test"
    if _EVAL.fullmatch(path.name.lower()):
        return "eval"
    return "code" if path.suffix in CODE else None


def in_test_folder(name: str) -> bool:
    return not TEST_FOLDERS.isdisjoint(PurePosixPath(name).parts[:-1])


def is_test_module(name: str) -> bool:
    return name.endswith(".py") and bool(_TEST.fullmatch(PurePosixPath(name).name))


def matches(name: str, patterns: Sequence[str]) -> bool:
    """A folder's name stands for all that is in it, and `*` crosses folders."""
    tidy = (str(PurePosixPath(pattern)) for pattern in patterns)
    return any(
        fnmatchcase(name, pattern.replace("**/", "*")) or name.startswith(f"{pattern}/")
        for pattern in tidy
    )
