"""A row's tests, and the program in a completion."""

import ast
import math
import re
import textwrap
import warnings
from dataclasses import dataclass
from typing import Any

from carl.data.rows import Row
from carl.data.values import name_key
from carl.evals.scorers import THOUGHT_END, UnusableGold

TEST_COLUMNS = ("tests", "test", "test_list")
SETUP_COLUMNS = ("test_imports", "test_setup_code")
USUAL_SECONDS, MOST_SECONDS = 5, 600
_FENCE = re.compile(
    r"^[ \t]*```[ \t]*(\w*)[^\n]*\n(.*?)(?:^[ \t]*```|\Z)", re.DOTALL | re.MULTILINE
)
_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


@dataclass(frozen=True)
class Task:
    tests: str
    entry_point: str | None
    seconds: int
    """Of CPU time, so that a busy machine changes no score."""
    stub: str
    """The prompt, where it is Python that the completion goes on from."""

    @classmethod
    def of(cls, row: Row) -> "Task":
        columns = {name_key(name): value for name, value in row.columns.items()}
        given = _own_tests(row) or row.gold
        if not given:
            raise UnusableGold("a lack of tests")
        setup = (_source(columns.get(name_key(name))) for name in SETUP_COLUMNS)
        tests = "\n".join(filter(None, [*setup, _fenced(given) or given]))
        entry_point = str(columns.get(name_key("entry_point")) or "") or None
        _require_a_check(tests, entry_point)
        prompt = row.prompt[-1]["content"] if row.prompt and entry_point else ""
        return cls(tests, entry_point, _seconds(columns.get("timeout")), prompt)

    def program(self, completion: str) -> tuple[str, ...] | None:
        """The sources to run in order. None if there is no Python in it."""
        said = completion.rpartition(THOUGHT_END)[2]
        code = _fenced(said) or said
        stub = self.stub if parsed(self.stub) else ""
        if stub and not re.search(rf"\bdef\s+{re.escape(str(self.entry_point))}\b", code):
            whole = f"{stub.rstrip()}\n{code}"
            return (whole,) if parsed(whole) else None
        # The stub comes first for its imports.
        return (stub, code) if parsed(code := textwrap.dedent(code)) else None


def has_solution(row: Row) -> bool:
    """Whether it has a reply that isn't itself the tests."""
    return bool(row.taught.reply) and bool(_own_tests(row) or row.gold != row.taught.reply)


def _own_tests(row: Row) -> str | None:
    columns = {name_key(name): value for name, value in row.columns.items()}
    return next(filter(None, (_source(columns.get(name_key(it))) for it in TEST_COLUMNS)), None)


def parsed(source: str) -> list[ast.stmt]:
    """Empty if it isn't Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []


def _fenced(text: str) -> str | None:
    """The last block that defines something, since an example of its use often follows it."""
    blocks = [
        code
        for language, code in _FENCE.findall(text)
        if language.lower() in ("", "py", "python", "python3")
    ]
    defining = [
        code
        for code in blocks
        if any(isinstance(node, _DEFINITIONS) for node in parsed(textwrap.dedent(code)))
    ]
    return defining[-1] if defining else next(iter(blocks), None)


def _source(value: Any) -> str | None:
    # A spreadsheet holds a list as text.
    if isinstance(value, str) and value.lstrip().startswith("["):
        match parsed(value.strip()):
            case [ast.Expr(ast.List(items))] if all(isinstance(i, ast.Constant) for i in items):
                value = [*map(ast.literal_eval, items)]
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return "\n".join(value)
    if value is None or isinstance(value, str):
        return value and value.strip()
    raise UnusableGold("tests that are not text")


def _require_a_check(tests: str, entry_point: str | None) -> None:
    """Tests that can't fail would give every completion full marks."""
    if not (statements := parsed(tests)):
        raise UnusableGold("tests that are not Python")
    loaded = {
        node.id for each in statements for node in ast.walk(each) if isinstance(node, ast.Name)
    }

    def runs(statement: ast.stmt) -> bool:
        if not isinstance(statement, _DEFINITIONS):
            return True
        name = statement.name
        if isinstance(statement, ast.ClassDef):
            return name.startswith("Test") or bool(statement.bases) or name in loaded
        if name.startswith("test") and name not in loaded and statement.args.args:
            raise UnusableGold("a test that takes fixtures or parameters")
        return name.startswith("test") or name in loaded or (name == "check" and bool(entry_point))

    if not any(_checks(node) for each in [*filter(runs, statements)] for node in ast.walk(each)):
        raise UnusableGold("tests that check nothing")


def _checks(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return bool(re.match("assert|raises|fail", ast.unparse(node.func).rpartition(".")[2]))
    return isinstance(node, ast.Assert | ast.Raise)


def _seconds(given: Any) -> int:
    try:
        seconds = USUAL_SECONDS if given in (None, "") else float(given)
    except (TypeError, ValueError):
        seconds = math.nan
    if not 0 < seconds <= MOST_SECONDS:
        raise UnusableGold(f"a timeout that is not a number of seconds up to {MOST_SECONDS}")
    return math.ceil(seconds)
