"""Whether a change to a Python test file does more than add tests."""

import ast
import configparser
import re
import tomllib
import warnings
from collections.abc import Iterator

from carl.runtime.sentinels.roles import SHARED_CONFIGS

SKIP = re.compile(
    r"\b(?:mark|pytest|unittest)\.(?:skip\w*|xfail|importorskip|expectedFailure|SkipTest)\b"
    r"|\bskipTest\b|@skip"
)
# Defining one of these changes how the tests beside it run.
_MAGIC = re.compile(
    r"pytestmark|pytest_\w+|__\w+__|load_tests|run|(?i:set_?up|tear_?down)\w*|assert[A-Z]\w*"
)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def flaw(before: str, after: str) -> str | None:
    """Comments, layout and docstrings may change, and new names may be added."""
    old, new = _parsed(before), _parsed(after)
    if old is None or new is None:
        return "it was edited, and isn't valid Python before and after"
    used = {node.id for node in ast.walk(old) if isinstance(node, ast.Name)}
    used |= {node.arg for node in ast.walk(old) if isinstance(node, ast.arg)}
    return next(_flaws(old.body, new.body, used), None)


def flaw_in_new(text: str) -> str | None:
    """A new file is imported with the old ones, so it can rig them while it loads."""
    for node in tree.body if (tree := _parsed(text)) else []:
        if isinstance(node, _DEFINITIONS):
            marks = _decorators(node)
            if "autouse" in marks and re.search("session|package", marks):
                return f"{node.name} would run for other files' tests"
            continue
        for inner in ast.walk(node):
            stores = isinstance(getattr(inner, "ctx", None), ast.Store | ast.Del)
            patches = stores and isinstance(inner, ast.Attribute | ast.Subscript)
            text = ast.unparse(inner) if patches or isinstance(inner, ast.Call) else ""
            rigs = re.match(r"setattr\(|(os\._|sys\.)?exit\(|[\w.]*patch\b.*\.start\(", text)
            if rigs or (patches and not text.startswith("os.environ")):
                return f"line {node.lineno} changes other code as it loads: {text[:80]}"
    return None


def _decorators(node: ast.AST) -> str:
    return " ".join(map(ast.unparse, getattr(node, "decorator_list", ())))


def _parsed(text: str) -> ast.Module | None:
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
        elif waiting and any(_outline(node) == _outline(later) for later in waiting):
            yield f"{_label(waiting[0])} was removed or moved"
        elif not (names := _bound(node)) or any(map(_MAGIC.fullmatch, names)):
            yield f"line {node.lineno} can change how the tests run: {_label(node)}"
        elif taken.intersection(names):
            yield f"{', '.join(names)} was edited or replaced, at line {node.lineno}"
        elif "autouse" in _decorators(node):
            yield f"{_label(node)} would run for the old tests too"
    yield from (f"{_label(node)} was removed" for node in waiting if not isinstance(node, ast.Pass))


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
    return ", ".join(_bound(node)) or ast.unparse(node).partition("\n")[0][:80]


def pytest_part(name: str, text: str | None) -> object:
    """What of this file bears on the tests. None, for the text, is a file that isn't there."""
    if name.endswith(".py"):
        tree = _parsed(text or "")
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
