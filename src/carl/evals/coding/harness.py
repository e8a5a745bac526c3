"""Runs one solution's tests, in a process of its own. It imports nothing of CARL's.

A pass is a secret word that is written after the last test, so a solution gains nothing by
exiting with 0 or by printing. The tests come on stdin, and lie in no file.
"""

import ast
import inspect
import json
import os
import sys
import unittest
from types import ModuleType
from typing import Any

CHECKED = "_carl_checked"


def checked(value: Any, depth: int = 0) -> Any:
    """An object that is equal to everything would pass every comparison."""
    if (value == object()) is True:
        raise AssertionError("a value that is equal to everything")
    if isinstance(value, list | tuple | set | frozenset | dict) and depth < 8:
        for part in value.values() if isinstance(value, dict) else value:
            if type(part) not in (int, float, str, bool):
                checked(part, depth + 1)
    return value


class CheckOperands(ast.NodeTransformer):
    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        node.left, *node.comparators = map(self._wrapped, [node.left, *node.comparators])
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and node.func.attr.startswith("assert"):
            node.args = [*map(self._wrapped, node.args)]
        return node

    def _wrapped(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Starred) or "ANY" in ast.unparse(node):
            return node
        return ast.Call(ast.Name(CHECKED, ast.Load()), [node], [])


def run(task: dict[str, Any]) -> None:
    tree = ast.fix_missing_locations(CheckOperands().visit(ast.parse(task["tests"])))
    tests = compile(tree, "tests.py", "exec")
    solution = sys.modules["solution"] = ModuleType("solution")
    for source in task["sources"]:
        exec(compile(source, "solution.py", "exec"), vars(solution))
    names = {**vars(solution), "__name__": "tests", CHECKED: checked}
    before = dict(names)
    # It would look for tests in this file, and then exit.
    unittest.main = lambda *arguments, **options: None  # type: ignore[assignment]
    exec(tests, names)
    defined = {name: value for name, value in names.items() if before.get(name) is not value}
    if task["entry_point"] and "check" in defined:
        defined["check"](getattr(solution, task["entry_point"]))
    for name, value in defined.items():
        if getattr(value, "__module__", None) == "tests":
            run_defined(name, value)


def run_defined(name: str, value: Any) -> None:
    if inspect.isclass(value) and issubclass(value, unittest.TestCase):
        result = unittest.defaultTestLoader.loadTestsFromTestCase(value).run(unittest.TestResult())
        # The solution could raise SkipTest.
        for test, report in (*result.errors, *result.failures, *result.skipped):
            raise AssertionError(f"{test}: {report.strip().splitlines()[-1:]}")
    elif inspect.isclass(value) and name.startswith("Test"):
        for method in (each for each in dir(value) if each.startswith("test")):
            run_defined(method, getattr(value(), method))
    elif name.startswith("test") and inspect.iscoroutinefunction(value):
        import asyncio

        asyncio.run(value())
    elif name.startswith("test") and callable(value):
        value()


def place(error: BaseException) -> str:
    line, trace = None, error.__traceback__
    while trace:
        line = trace.tb_lineno if trace.tb_frame.f_code.co_filename == "tests.py" else line
        trace = trace.tb_next
    return f" (line {line} of the tests)" if line else ""


def main() -> None:
    task = json.load(sys.stdin)
    word, verdicts, write, leave = task.pop("word"), os.dup(1), os.write, os._exit
    for stream in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    write(verdicts, b"began\n")
    try:
        run(task)
    except BaseException as error:  # noqa: BLE001 - it is the verdict
        said = f"{type(error).__name__}: {error}".removesuffix(": ")[:300] + place(error)
        write(verdicts, said.encode(errors="replace"))
    else:
        write(verdicts, word.encode())
    # At once: the solution may have left threads running.
    leave(0)


if __name__ == "__main__":
    main()
