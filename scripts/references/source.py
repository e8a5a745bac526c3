"""The product's syntax trees, and the values that an expression in them may have."""

import ast
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import NamedTuple

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.GeneratorExp, ast.Module)


class Module:
    def __init__(self, name: str, text: str) -> None:
        self.name, self.text = name, text

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        found: dict[ast.AST, ast.AST] = {}
        waiting: list[ast.AST] = [self.tree]
        for node in waiting:
            for child in ast.iter_child_nodes(node):
                found[child] = node
                waiting.append(child)
        return found

    @cached_property
    def tree(self) -> ast.Module:
        return ast.parse(self.text, self.name)

    @cached_property
    def calls(self) -> list[ast.Call]:
        return [node for node in self.parents if isinstance(node, ast.Call)]

    @cached_property
    def imports(self) -> dict[str, str]:
        """The whole dotted name of each that it takes from another module."""
        found = (node for node in self.parents if isinstance(node, ast.ImportFrom))
        return {it.asname or it.name: f"{at.module}.{it.name}" for at in found for it in at.names}

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            yield (node := self.parents[node])


class At(NamedTuple):
    module: Module
    node: ast.AST

    def __str__(self) -> str:
        return f"{self.module.name}:{getattr(self.node, 'lineno', 1)}"


def last_name(node: ast.AST) -> str:
    return getattr(node, "id", None) or getattr(node, "attr", "")


def _differ(one: ast.AST | None, other: ast.AST) -> bool:
    return (
        isinstance(one, ast.Constant)
        and isinstance(other, ast.Constant)
        and one.value != other.value
    )


def read(folders: Iterable[Path]) -> dict[str, str]:
    texts = {}
    for folder in folders:
        for file in sorted(folder.rglob("*.py")):
            name = ".".join(file.relative_to(folder).with_suffix("").parts)
            texts[name.removesuffix(".__init__")] = file.read_text(encoding="utf-8")
    return texts


class Source:
    def __init__(self, texts: Mapping[str, str]) -> None:
        self.modules = {name: Module(name, text) for name, text in texts.items()}

    def holding(self, word: str, under: str = "") -> list[Module]:
        return [
            it for name, it in self.modules.items() if name.startswith(under) and word in it.text
        ]

    def strings(self, at: At) -> Iterator[str | None]:
        """Each text that it may be, and None for one that can't be told."""
        for module, node in self.values(at):
            if isinstance(node, ast.JoinedStr):
                holes = (
                    it.value if isinstance(it, ast.FormattedValue) else it for it in node.values
                )
                for parts in product(*(self.strings(At(module, hole)) for hole in holes)):
                    yield None if None in parts else "".join(filter(None, parts))
            else:
                is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
                yield str(getattr(node, "value", "")) if is_text else None

    def values(self, at: At, path: tuple[ast.AST, ...] = ()) -> Iterator[At]:
        """Follows names, branches and arguments as far as they go."""
        if at.node in path:
            return
        if not (nearer := [*self._nearer(at)]):
            yield at
        for each in nearer:
            yield from self.values(each, (*path, at.node))

    def _nearer(self, at: At) -> Iterator[At]:
        module = at.module
        match at.node:
            case ast.IfExp(body=one, orelse=other):
                yield from (At(module, one), At(module, other))
            case ast.BoolOp(values=sides):
                yield from (At(module, each) for each in sides)
            case ast.Subscript(value=table, slice=key):
                for there, found in self.values(At(module, table)):
                    if isinstance(found, ast.Dict):
                        pairs = zip(found.keys, found.values, strict=True)
                        yield from (At(there, it) for its, it in pairs if not _differ(its, key))
            case ast.Attribute(value=ast.Name(id="self")):
                owners = (it for it in module.around(at.node) if isinstance(it, ast.ClassDef))
                yield from self._bound(At(module, next(owners, module.tree)), ast.unparse(at.node))
            case ast.Attribute(value=ast.Name(id=home), attr=name) if home in module.imports:
                yield from self._global(f"{module.imports[home]}.{name}")
            case ast.Name(id=name):
                for scope in (it for it in module.around(at.node) if isinstance(it, _SCOPES)):
                    here = At(module, scope)
                    if given := [*self._bound(here, name), *self._passed(here, name)]:
                        yield from given
                        return
                yield from self._global(module.imports.get(name, ""))

    def _global(self, dotted: str) -> Iterator[At]:
        home, _, name = dotted.rpartition(".")
        if module := self.modules.get(home):
            yield from self._bound(At(module, module.tree), name)

    def _bound(self, scope: At, name: str) -> Iterator[At]:
        module = scope.module
        for node in module.tree.body if scope.node is module.tree else ast.walk(scope.node):
            match node:
                case ast.Assign(targets=[target], value=value) | ast.NamedExpr(target, value):
                    yield from self._unpacked(target, name, At(module, value))
                case ast.AnnAssign(target=target, value=ast.expr() as value):
                    yield from self._unpacked(target, name, At(module, value))
                case ast.For(target, items) | ast.comprehension(target, items):
                    if isinstance(items, ast.Tuple | ast.List):
                        for item in items.elts:
                            yield from self._unpacked(target, name, At(module, item))
                    elif name in map(last_name, ast.walk(target)):
                        yield At(module, node)

    def _unpacked(self, target: ast.AST, name: str, value: At) -> Iterator[At]:
        if not isinstance(target, ast.Tuple):
            if name.endswith(last_name(target) or " ") and ast.unparse(target) == name:
                yield value
            return
        for place in (i for i, each in enumerate(target.elts) if ast.unparse(each) == name):
            for module, whole in self.values(value):
                if isinstance(whole, ast.GeneratorExp):
                    texts = [*self.strings(At(module, whole.elt))]
                    whole = ast.Tuple([ast.Constant(text) for text in texts])
                fits = isinstance(whole, ast.Tuple) and len(whole.elts) == len(target.elts)
                yield At(module, getattr(whole, "elts", [])[place] if fits else ast.Pass())

    def _passed(self, scope: At, name: str) -> Iterator[At]:
        module, function = scope
        if not isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            return
        given = function.args
        ordered = [it.arg for it in given.args if it.arg not in ("self", "cls")]
        if name not in (*ordered, *(it.arg for it in given.kwonlyargs)):
            return
        usual = dict(zip(reversed(ordered), reversed(given.defaults), strict=False))
        usual |= {
            it.arg: to for it, to in zip(given.kwonlyargs, given.kw_defaults, strict=True) if to
        }
        callers = [*self._callers(module, function)]
        for there, call in callers:
            passed = dict(zip(ordered, call.args, strict=False))
            passed |= {it.arg: it.value for it in call.keywords if it.arg}
            if name in passed:
                yield At(there, passed[name])
            else:
                yield At(module, usual.get(name, function))
        if not callers:
            yield scope

    def _callers(
        self, home: Module, function: ast.FunctionDef | ast.AsyncFunctionDef
    ) -> Iterator[tuple[Module, ast.Call]]:
        """A method's are looked for in its own module only."""
        name = function.name
        if name == "__init__":
            name = getattr(home.parents[function], "name", name)
        for module in self.holding(f"{name}("):
            if module is not home and home.name.rpartition(".")[2] not in module.text:
                continue
            for call in (each for each in module.calls if last_name(each.func) == name):
                first, dot, rest = ast.unparse(call.func).partition(".")
                meant = module.imports.get(first, first) + dot + rest
                if meant == f"{home.name}.{name}" or (module is home and first in (name, "self")):
                    yield module, call
