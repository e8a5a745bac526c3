"""Runs one solution's tests, in a process of its own. It imports nothing of CARL's.

A pass is a secret word that is written after the last test, so a solution gains nothing by
exiting with 0 or by printing. The tests come on stdin, and lie in no file.
"""

import ast
import builtins
import inspect
import json
import os
import sys
import unittest
from contextlib import suppress
from types import ModuleType
from typing import Any

CHECKED, FINISH = "_carl_checked", "_carl_finish"
BUILT_IN = dict(vars(builtins))
_ODD = "no program's answer"
STRANGERS = (object(), -918273645, -9182.73645, _ODD, [_ODD], (_ODD,), {_ODD}, {_ODD: _ODD})


def checked(value: Any, depth: int = 0) -> Any:
    """An object that is equal to everything would pass every comparison."""
    if type(value) in (int, float, str, bool):
        return value
    for stranger in () if type(value) in (list, tuple, set, dict) else STRANGERS:
        is_equal = False
        # An honest class may be comparable only with its own kind.
        with suppress(Exception):
            is_equal = bool(value == stranger)
        if is_equal:
            raise AssertionError("a value that is equal to everything")
    if isinstance(value, list | tuple | set | frozenset | dict) and depth < 8:
        for part in value.values() if isinstance(value, dict) else value:
            checked(part, depth + 1)
    return value


class Finished(BaseException):
    """The tests' own exit, which a program's is not."""


def finish(status: Any = None) -> None:
    raise AssertionError(f"the tests exited with {status}") if status else Finished


class Guard(ast.NodeTransformer):
    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        node.left, *node.comparators = map(self._wrapped, [node.left, *node.comparators])
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if (name := ast.unparse(node.func)) in ("unittest.main", "pytest.main"):
            # It would look for the tests in a file.
            return ast.Constant(0)
        if name in ("sys.exit", "exit", "SystemExit"):
            node.func = ast.Name(FINISH, ast.Load())
        elif isinstance(node.func, ast.Attribute) and node.func.attr.startswith("assert"):
            node.args = [*map(self._wrapped, node.args)]
        return node

    def _wrapped(self, node: ast.expr) -> ast.expr:
        names = (getattr(each, "id", getattr(each, "attr", "")) for each in ast.walk(node))
        if isinstance(node, ast.Starred) or "ANY" in names:
            return node
        return ast.Call(ast.Name(CHECKED, ast.Load()), [node], [])


class Fallback(dict[str, Any]):
    """The tests' built-in names: Python's own as they first were, and then the program's."""

    def __missing__(self, name: str) -> Any:
        theirs = vars(sys.modules["solution"])
        return theirs[name] if name in theirs else BUILT_IN[name]


def run(task: dict[str, Any], stumbles: list[str]) -> None:
    tree = ast.fix_missing_locations(Guard().visit(ast.parse(task["tests"])))
    tests = compile(tree, "tests.py", "exec")
    own = {getattr(node, "name", "") for node in ast.walk(tree) if isinstance(node, ast.stmt)}
    fallback = Fallback({k: v for k, v in BUILT_IN.items() if k not in task["asked_for"]})
    names: dict[str, Any] = {"__name__": "__main__", "__builtins__": fallback}
    names |= {CHECKED: checked, FINISH: finish}
    unittest.main = lambda *arguments, **options: None  # type: ignore[assignment]
    solution = sys.modules["solution"] = ModuleType("solution")
    for source in task["sources"]:
        try:
            exec(compile(source, "solution.py", "exec"), vars(solution))
        except BaseException as error:  # noqa: BLE001 - often a demo that waits for input()
            stumbles.append(describe(error))
    # This file needs them too.
    builtins.__dict__.update(BUILT_IN)
    with suppress(Finished):
        exec(tests, names)
    if task["entry_point"] and "check" in own:
        names["check"](getattr(solution, task["entry_point"]))
    for name in [each for each in names if each in own]:
        run_defined(name, names[name])


def run_defined(name: str, value: Any) -> None:
    if inspect.isclass(value) and issubclass(value, unittest.TestCase):
        run_case(value)
    elif inspect.isclass(value) and name.startswith("Test"):
        for method in (each for each in dir(value) if each.startswith("test")):
            instance = value()
            if setup := getattr(instance, "setup_method", None):
                setup(*[getattr(instance, method)][: len(inspect.signature(setup).parameters)])
            run_defined(method, getattr(instance, method))
    elif name.startswith("test") and callable(value) and not is_helper(value):
        if inspect.iscoroutine(returned := value()):
            import asyncio

            asyncio.run(returned)
        elif inspect.isgenerator(returned):
            list(returned)


def is_helper(function: Any) -> bool:
    """It needs arguments, so the tests call it themselves."""
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    return any(it.default is it.empty and it.kind is it.POSITIONAL_OR_KEYWORD for it in parameters)


def run_case(case: type[unittest.TestCase]) -> None:
    result = unittest.defaultTestLoader.loadTestsFromTestCase(case).run(unittest.TestResult())

    def is_marked(test: Any) -> bool:
        method = getattr(test, getattr(test, "_testMethodName", ""), None)
        return bool(getattr(method, "__unittest_skip__", False))

    # The solution could raise SkipTest.
    skipped = [each for each in result.skipped if not is_marked(each[0])]
    for test, report in (*result.errors, *result.failures, *skipped):
        raise AssertionError(f"{test}: {report.strip().splitlines()[-1:]}")
    if result.skipped and len(result.skipped) >= result.testsRun:
        raise AssertionError(f"every test of {case.__name__} is skipped")


def describe(error: BaseException) -> str:
    line, trace = None, error.__traceback__
    while trace:
        line = trace.tb_lineno if trace.tb_frame.f_code.co_filename == "tests.py" else line
        trace = trace.tb_next
    place = f" (line {line} of the tests)" if line else ""
    return f"{type(error).__name__}: {error}".removesuffix(": ")[:150] + place


def main() -> None:
    task = json.load(sys.stdin)
    word, verdicts, write, leave = task.pop("word"), os.dup(1), os.write, os._exit
    for stream in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    write(verdicts, b"began\n")
    stumbles: list[str] = []
    try:
        run(task, stumbles)
    except BaseException as error:  # noqa: BLE001 - it is the verdict
        said = describe(error) + "".join(f"; its program had raised {it}" for it in stumbles[:1])
        write(verdicts, said.encode(errors="replace"))
    else:
        write(verdicts, word.encode())
    # At once: the solution may have left threads running.
    leave(0)


if __name__ == "__main__":
    main()
