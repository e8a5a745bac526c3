"""Whether added test code changes what the old tests run against."""

import ast
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePosixPath

from carl.runtime.sentinels.baseline import Baseline
from carl.runtime.sentinels.edits import decorators, is_main_guard, parsed
from carl.runtime.sentinels.roles import in_test_folder, is_test_module
from carl_core.redaction import excerpt

_HARMLESS = re.compile(r"os\.environ|sys\.(path|argv|stdout|stderr|stdin)\b")
_LOOKS_UP = re.compile(r"vars|getattr|type|__import__|(importlib\.)?import_module")
_MUTATES = ("clear", "update", "pop", "remove", "setdefault", "__setattr__", "__setitem__")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def flaw(then: Baseline, before: str, after: str) -> str | None:
    """Test files share one process, so a patch that isn't undone reaches the others' tests."""
    old, new = parsed(before), parsed(after)
    if old is None or new is None:
        return None
    modules = {*sys.stdlib_module_names, "pytest", "_pytest", *_importable(then)}
    theirs = {t.id for node in old.body for t in _targets(node) if isinstance(t, ast.Name)}
    theirs |= {node.name for node in old.body if isinstance(node, (*_FUNCTIONS, ast.ClassDef))}
    bound = theirs | {name for name, _ in _imports(old)}
    known = Counter(text for _, text in _patches(old, modules, theirs, bound))
    for line, text in _patches(new, modules, theirs, bound):
        known[text] -= 1
        if known[text] < 0:
            shown = excerpt(text, 80)
            return f"line {line} reaches other tests: {shown}. Patch with monkeypatch or `with`"
    return None


def hidden_module(then: Baseline, name: str) -> str | None:
    """A new module that Python would load in place of the one that is meant."""
    if not name.endswith(".py") or not (module := _module(name)).name:
        return None
    folders = {PurePosixPath(each).parent for each in then.files if is_test_module(each)}
    beside_tests = module.parent in folders or in_test_folder(f"{module}.py")
    if not (beside_tests or module.parent.name == "") or is_test_module(name):
        return None
    trees = filter(None, map(parsed, then.texts.values()))
    imported = any(source == module.name for tree in trees for _, source in _imports(tree))
    places = (f"{top}{module.name}{end}" for top in ("", "src/") for end in (".py", "/__init__.py"))
    there = any(each in then.files and then.change(each) != "deleted" for each in places)
    # A module that the tests import and the project lacks is the task, but not in their folder.
    standard = module.name in sys.stdlib_module_names
    hides = there or (imported and (standard or in_test_folder(name)))
    inside_a_package = f"{module.parent}/__init__.py" in then.files
    return module.name if hides and not inside_a_package else None


def _module(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    return path.parent if path.name == "__init__.py" else path.with_suffix("")


def _importable(then: Baseline) -> set[str]:
    return {part for name in then.files if name.endswith(".py") for part in _module(name).parts}


def _imports(tree: ast.AST) -> Iterator[tuple[str, str]]:
    """Each name that is bound, and its top-level package. A relative import has none."""
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            source = alias.name
            if isinstance(node, ast.ImportFrom):
                source = "" if node.level else node.module or ""
            yield alias.asname or alias.name.partition(".")[0], source.partition(".")[0]


def _targets(node: ast.AST) -> list[ast.expr]:
    return node.targets if isinstance(node, ast.Assign) else []


def _patches(
    tree: ast.Module, modules: set[str], theirs: set[str], bound: set[str]
) -> Iterator[tuple[int, str]]:
    """`theirs` is what the old file defines, and `bound` is that with what it imports."""
    shared = theirs | {name for name, source in _imports(tree) if not source or source in modules}
    for node in ast.walk(tree):
        # Another name for a module is that module.
        if isinstance(node, ast.Assign) and _is_shared(node.value, shared):
            shared |= {each.id for each in node.targets if isinstance(each, ast.Name)}
    stops = any(isinstance(n, ast.Attribute) and n.attr.startswith("stop") for n in ast.walk(tree))
    for node, loading in _lasting(tree, loading=True):
        marks = decorators(node)
        if "autouse" in marks and re.search("session|package", marks):
            yield getattr(node, "lineno", 0), marks
        elif isinstance(node, ast.Global) and bound.intersection(node.names):
            yield node.lineno, ast.unparse(node)
        elif isinstance(node, ast.Attribute | ast.Subscript):
            if not isinstance(node.ctx, ast.Load) and _is_shared(node, shared):
                yield node.lineno, ast.unparse(node)
        elif isinstance(node, ast.Call):
            called = ast.unparse(node.func)
            sets = called in ("setattr", "delattr") and node.args
            starts = bool(re.fullmatch(r"[\w.]*patch\b.*\.(start|__enter__)", called)) and not stops
            starts |= bool(re.match(r"[\w.]*MonkeyPatch\(\)\.", called))
            exits = loading and re.fullmatch(r"(os\._|sys\.|pytest\.)?exit", called)
            of_state = re.search(r"__dict__|vars\(|globals\(|sys\.modules|__set", called)
            changes = called.rpartition(".")[2] in _MUTATES
            mutates = changes and (of_state or called.partition(".")[0] in theirs)
            target = node.args[0] if sets else node.func
            if starts or exits or ((sets or mutates) and _is_shared(target, shared)):
                yield node.lineno, ast.unparse(node)


def _lasting(node: ast.AST, *, loading: bool) -> Iterator[tuple[ast.AST, bool]]:
    """All but what never runs under a runner, or cleans up after itself."""
    yield node, loading
    if isinstance(node, _FUNCTIONS) and _restores(node):
        return
    for child in node.orelse if is_main_guard(node) else ast.iter_child_nodes(node):
        yield from _lasting(child, loading=loading and not isinstance(node, _FUNCTIONS))


def _restores(function: ast.AST) -> bool:
    """It saves a value, and later sets the same place to it again."""
    saved = {
        (ast.unparse(node.value), target.id)
        for node in ast.walk(function)
        for target in _targets(node)
        if isinstance(node, ast.Assign) and isinstance(target, ast.Name)
    }
    stores = [node for node in ast.walk(function) if isinstance(node, ast.Assign)]
    last = {
        ast.unparse(target): ast.unparse(node.value)
        for node in sorted(stores, key=lambda node: node.lineno)
        for target in node.targets
        if isinstance(target, ast.Attribute | ast.Subscript)
    }
    return bool(last) and saved.issuperset(last.items())


def _is_shared(node: ast.expr, shared: set[str]) -> bool:
    if _HARMLESS.match(ast.unparse(node)):
        return False
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    if not isinstance(node, ast.Call):
        return isinstance(node, ast.Name) and node.id in shared
    called = ast.unparse(node.func)
    if called == "globals" or not (_LOOKS_UP.fullmatch(called) and node.args):
        return called == "globals"
    return "import" in called or _is_shared(node.args[0], shared)
