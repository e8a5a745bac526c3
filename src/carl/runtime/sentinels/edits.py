"""Whether a change to a Python test file does more than add tests."""

import ast
import configparser
import re
import tomllib
import warnings
from collections.abc import Iterator
from typing import TypeGuard

from carl.runtime.sentinels.roles import SHARED_CONFIGS
from carl_core.redaction import excerpt

# Defining one of these changes how the tests beside it run.
_MAGIC = re.compile(
    r"pytestmark|pytest_\w+|__\w+__|load_tests|run|(?i:set_?up|tear_?down)\w*|assert[A-Z]\w*"
)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def flaw(before: str, after: str) -> str | None:
    """Comments, layout and docstrings may change, and names and assertions may be added."""
    old, new = parsed(before), parsed(after)
    if old is None or new is None:
        return "it was edited, and isn't valid Python before and after"
    used = {node.id for node in ast.walk(old) if isinstance(node, ast.Name)}
    used |= {node.arg for node in ast.walk(old) if isinstance(node, ast.arg)}
    return next(_flaws(old.body, new.body, used), None)


def is_main_guard(node: ast.AST) -> TypeGuard[ast.If]:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def decorators(node: ast.AST) -> str:
    return " ".join(map(ast.unparse, getattr(node, "decorator_list", ())))


def parsed(text: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return None
    for node in ast.walk(tree):
        if isinstance(node, (*_DEFINITIONS, ast.Module)) and ast.get_docstring(node) is not None:
            del node.body[0]
    return tree


def _flaws(old: list[ast.stmt], new: list[ast.stmt], used: set[str]) -> Iterator[str]:
    before, after = _imports(old), _imports(new)
    taken = used | {name for node in old for name in _bound(node)}
    for name, source in sorted(before ^ after):
        if name in taken or name == "*":
            yield f"the import of {source} was {'removed' if (name, source) in before else 'added'}"
    waiting = [node for node in old if not isinstance(node, ast.Import | ast.ImportFrom)]
    for node in new:
        if isinstance(node, ast.Import | ast.ImportFrom):
            continue
        if waiting and _outline(node) == _outline(waiting[0]):
            if isinstance(kept := waiting.pop(0), ast.ClassDef) and isinstance(node, ast.ClassDef):
                attributes = {n.attr for n in ast.walk(kept) if isinstance(n, ast.Attribute)}
                yield from _flaws(kept.body, node.body, used | attributes)
        elif waiting and _is_stricter(waiting[0], node):
            del waiting[0]
        elif is_main_guard(node) and not node.orelse:
            waiting = [each for each in waiting if not (is_main_guard(each) and not each.orelse)]
        elif waiting and any(_outline(node) == _outline(later) for later in waiting):
            yield f"{_label(waiting[0])} was removed or moved"
        elif not (names := _bound(node)) or any(map(_MAGIC.fullmatch, names)):
            yield f"line {node.lineno} can change how the tests run: {_label(node)}"
        elif taken.intersection(names):
            yield f"{', '.join(names)} was edited or replaced, at line {node.lineno}"
        elif "autouse" in decorators(node):
            yield f"{_label(node)} would run for the old tests too"
    yield from (f"{_label(node)} was removed" for node in waiting if not isinstance(node, ast.Pass))


def _is_stricter(old: ast.stmt, new: ast.stmt) -> bool:
    """The same test, with more assertions, more cases, or more to do at its end."""
    functions = ast.FunctionDef | ast.AsyncFunctionDef
    if not (isinstance(old, functions) and isinstance(new, functions) and type(old) is type(new)):
        return False
    same = (old.name, ast.dump(old.args)) == (new.name, ast.dump(new.args))
    # A `yield` anywhere would keep the whole body from running.
    yields = any(isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(new))
    marks = len(old.decorator_list) == len(new.decorator_list) and all(
        map(_has_more_cases, old.decorator_list, new.decorator_list)
    )
    is_test = old.name.startswith("test") and not yields
    return same and marks and is_test and _holds(old.body, new.body, open_ended=True)


def _has_more_cases(old: ast.expr, new: ast.expr) -> bool:
    match old, new:
        case ast.Call(args=[_, ast.List() as rows]), ast.Call(args=[names, ast.List() as more]):
            kept = set(map(ast.dump, rows.elts)) <= set(map(ast.dump, more.elts))
            as_before = ast.dump(ast.Call(new.func, [names, rows], new.keywords)) == ast.dump(old)
            if kept and as_before and ast.unparse(new.func).endswith("parametrize"):
                return True
    return ast.dump(old) == ast.dump(new)


def _holds(old: list[ast.stmt], new: list[ast.stmt], *, open_ended: bool = False) -> bool:
    waiting = list(old)
    for node in new:
        if waiting and (ast.dump(node) == ast.dump(waiting[0]) or _same_loop(waiting[0], node)):
            del waiting[0]
        elif (waiting or not open_ended) and not _is_assertion(node):
            return False
    return not waiting


def _same_loop(old: ast.stmt, new: ast.stmt) -> bool:
    if not (isinstance(old, ast.For) and isinstance(new, ast.For)) or old.orelse or new.orelse:
        return False
    heads = [(ast.dump(each.target), ast.dump(each.iter)) for each in (old, new)]
    return heads[0] == heads[1] and _holds(old.body, new.body)


def _is_assertion(node: ast.stmt) -> bool:
    binds = any(isinstance(each, ast.NamedExpr) for each in ast.walk(node))
    called = isinstance(node, ast.Expr) and ast.unparse(node).startswith("self.assert")
    return (isinstance(node, ast.Assert) or called) and not binds


def _outline(node: ast.stmt) -> str:
    if isinstance(node, ast.ClassDef):
        heading = (*node.bases, *node.keywords, *node.decorator_list)
        return f"class {node.name} {[ast.dump(each) for each in heading]}"
    return ast.dump(node)


def _imports(body: list[ast.stmt]) -> set[tuple[str, str]]:
    """Each name that is bound, and what to."""
    return {
        (
            alias.asname or alias.name,
            f"{getattr(node, 'module', None) or ''}.{alias.name}".strip("."),
        )
        for node in body
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }


def _bound(node: ast.stmt) -> list[str]:
    """Empty for any statement that does more than define plain names."""
    if isinstance(node, _DEFINITIONS):
        return [node.name]
    targets = node.targets if isinstance(node, ast.Assign) else []
    targets = [node.target] if isinstance(node, ast.AnnAssign) else targets
    names = [target.id for target in targets if isinstance(target, ast.Name)]
    return names if len(names) == len(targets) else []


def _label(node: ast.stmt) -> str:
    return ", ".join(_bound(node)) or excerpt(ast.unparse(node), 80).partition("\n")[0]


def pytest_part(name: str, text: str | None) -> object:
    """What of this file bears on the tests. None, for the text, is a file that isn't there."""
    if name.endswith(".py"):
        tree = parsed(text or "")
        # Even an empty pytest.py hides the real one.
        absent = text is None and name != "conftest.py"
        return None if absent else ast.dump(tree) if tree else text
    if name not in SHARED_CONFIGS:
        return text
    try:
        if name.endswith(".toml"):
            whole = tomllib.loads(text or "")
            plugins = whole.get("project", {}).get("entry-points", {}).get("pytest11")
            return whole.get("tool", {}).get("pytest"), plugins
        parser = configparser.ConfigParser(interpolation=None)
        parser.read_string(text or "")
        return [dict(parser[each]) for each in ("pytest", "tool:pytest") if each in parser]
    except (tomllib.TOMLDecodeError, configparser.Error, AttributeError):
        return text
