"""A row's tests."""

import ast
import builtins
import io
import json
import math
import re
import tokenize
from dataclasses import dataclass
from typing import Any

from carl.data.rows import Row
from carl.data.values import name_key
from carl.evals.coding import programs
from carl.evals.coding.programs import DEFINITIONS, parsed
from carl.evals.scorers import THOUGHT_END, UnusableGold

TEST_COLUMNS = ("tests", "test", "test_list")
SETUP_COLUMNS = ("test_imports", "test_setup_code")
COLUMNS = (*TEST_COLUMNS, *SETUP_COLUMNS, "entry_point", "timeout")
USUAL_SECONDS, MOST_SECONDS = 5, 600


@dataclass(frozen=True)
class Task:
    tests: str
    entry_point: str | None
    seconds: int
    """Of CPU time, so that a busy machine changes no score."""
    stub: str
    """The Python in the prompt that the completion may go on from."""
    asked_for: tuple[str, ...]
    """The names that the tests take from the program. It can't replace any other built-in one."""

    @classmethod
    def of(cls, row: Row) -> "Task":
        columns = {name_key(name): value for name, value in row.columns.items()}
        given = own_tests(row) or row.gold
        if not given:
            raise UnusableGold("a lack of tests")
        setup = (_source(columns.get(name)) for name in SETUP_COLUMNS)
        unfenced = [given] if parsed(given) else [*programs.blocks(given)] or [given]
        tests = "\n".join(filter(None, [*setup, *unfenced]))
        entry_point = str(columns.get("entry_point") or "").strip() or None
        _require_a_check(tests, entry_point)
        prompt = row.prompt[-1]["content"] if row.prompt else ""
        stub = programs.stub_in(prompt, entry_point) if entry_point else ""
        seconds = _seconds(columns.get("timeout"))
        return cls(tests, entry_point, seconds, stub, _asked_for(tests, entry_point, prompt))

    def program(self, completion: str) -> tuple[str, ...]:
        said = completion.rpartition(THOUGHT_END)[2]
        return programs.program(said, self.stub, self.entry_point)


def has_solution(row: Row) -> bool:
    """Whether it has a reply that isn't itself the tests."""
    return bool(row.taught.reply) and bool(own_tests(row) or row.gold != row.taught.reply)


def own_tests(row: Row) -> str | None:
    columns = {name_key(name): value for name, value in row.columns.items()}
    return next(filter(None, (_source(columns.get(name)) for name in TEST_COLUMNS)), None)


def untold_name(row: Row) -> str | None:
    """A function that the tests call, and whose name the model would have to guess."""
    task, shown = Task.of(row), "\n".join(turn["content"] for turn in row.prompt)
    calls = (it for it in ast.walk(ast.parse(task.tests)) if isinstance(it, ast.Call))
    called = {task.entry_point, *(ast.unparse(call.func) for call in calls)}
    untold = (name for name in task.asked_for if name in called and name not in vars(builtins))
    return next((name for name in untold if not re.search(rf"\b{re.escape(name)}\b", shown)), None)


def _asked_for(tests: str, entry_point: str | None, prompt: str) -> tuple[str, ...]:
    used, own = set(), {"__file__"}
    for node in ast.walk(ast.parse(tests)):
        match node:
            case ast.Name(name, ast.Load()):
                used.add(name)
            case ast.ImportFrom("solution", names):
                used |= {each.name for each in names}
            case ast.Import(names) | ast.ImportFrom(_, names):
                own |= {(each.asname or each.name).partition(".")[0] for each in names}
            case ast.Name(name) | ast.arg(name) | ast.ExceptHandler(_, str(name)):
                own.add(name)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                own.add(name)
    built_in = (used - own) & vars(builtins).keys()
    theirs = (used - own - built_in) | ({entry_point} if entry_point else set())
    # The task may be to write `sum`.
    named = {name for name in built_in if re.search(rf"(?:def |class |`){name}\b", prompt)}
    return tuple(sorted(theirs | named if theirs or "solution" in own else built_in))


def _source(value: Any) -> str | None:
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = _listed(value.strip())
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return "\n".join(value)
    if value is None or isinstance(value, str):
        return value and value.strip()
    raise UnusableGold("tests that are not text")


def _listed(cell: str) -> Any:
    """A table holds a list as JSON, as Python, or as NumPy prints it: with no commas."""
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        match parsed(cell):
            case [ast.Expr(ast.List(items))] if all(isinstance(i, ast.Constant) for i in items):
                tokens = tokenize.generate_tokens(io.StringIO(cell).readline)
                return [ast.literal_eval(it.string) for it in tokens if it.type == tokenize.STRING]
    return cell


def _require_a_check(tests: str, entry_point: str | None) -> None:
    """Tests that can't fail would give every completion full marks."""
    if not (statements := parsed(tests)):
        raise UnusableGold("tests that are not Python")
    loaded = {
        node.id for each in statements for node in ast.walk(each) if isinstance(node, ast.Name)
    }

    def is_test(node: ast.stmt, given: int) -> bool:
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            return False
        needs = len(node.args.args) - len(node.args.defaults) - given
        # `mock.patch` brings its own.
        needs -= sum("patch" in ast.unparse(each) for each in node.decorator_list)
        if node.name.startswith("test") and needs > 0 and node.name not in loaded:
            raise UnusableGold("a test that takes fixtures or parameters")
        return node.name.startswith("test")

    def runs(statement: ast.stmt) -> bool:
        if not isinstance(statement, DEFINITIONS):
            return True
        name = statement.name
        if isinstance(statement, ast.ClassDef):
            is_case = any("TestCase" in ast.unparse(each) for each in statement.bases)
            found = [is_test(it, 1) for it in statement.body if is_case or name.startswith("Test")]
            return any(found) or name in loaded
        return is_test(statement, 0) or name in loaded or (name == "check" and bool(entry_point))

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
