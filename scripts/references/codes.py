"""Every code that the source can give, with the exit statuses of the errors that carry it."""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from scripts.references.source import At, Module, Source, last_name

_CODE = re.compile(r"carl(\.[a-z][a-z0-9_]*){2}")
"""One of two parts, like `carl.yaml`, is taken for a code only where it is used as one."""
_BUILDS = (ast.BinOp, ast.Attribute)
"""As in `"carl.a." + b` and `"carl.a.{}".format(b)`."""
_WARNS = re.compile(r"_?warn(_of|_once)?|_?on_damage|Doubt")


def _listed_in(under: str, name: str) -> Callable[[Source], Iterator[str | None]]:
    """The words of a `Literal`, the keys of a table or the fields of a class."""

    def words(source: Source) -> Iterator[str | None]:
        for module in source.holding(name, under):
            for node in module.tree.body:
                match node:
                    case ast.ClassDef() if node.name == name:
                        yield from (
                            last_name(it.target) for it in node.body if hasattr(it, "target")
                        )
                    case ast.Assign([ast.Name(id=id)], ast.Dict(keys=keys)) if id == name:
                        yield from (getattr(key, "value", None) for key in keys)
                    case (
                        ast.Assign([ast.Name(id=id)], kind)
                        | ast.FunctionDef(name=id, returns=ast.expr() as kind)
                    ) if id == name:
                        found = (it.value for it in ast.walk(kind) if isinstance(it, ast.Constant))
                        yield from (each for each in found if isinstance(each, str))

    return words


def _given_to(under: str, callee: str, key: str) -> Callable[[Source], Iterator[str | None]]:
    """What it is called with, as `key` or else first."""

    def words(source: Source) -> Iterator[str | None]:
        for module in source.holding(f"{callee}(", under):
            for call in (each for each in module.calls if last_name(each.func) == callee):
                named = [each.value for each in call.keywords if each.arg == key]
                yield from source.strings(At(module, [*named, *call.args][0]))

    return words


def _kinds_of_change(source: Source) -> Iterator[str | None]:
    return (kind for kind in ("hypothesis", *_given_to("carl.train", "after", "kind")(source)))


FILLINGS = {
    "carl.agent.{stop}": _listed_in("carl.agent", "Stop"),
    "carl.budget.{kind}_cap_exceeded": _listed_in("carl.wallet", "Amounts"),
    "carl.handle.{state}": _listed_in("carl_core.vault", "State"),
    "carl.identity.{how}": _listed_in("carl.runtime.access", "ended"),
    "carl.ledger.{name}": _listed_in("carl.runtime.ledger", "WARNINGS"),
    "carl.observe.{each.kind}": _given_to("carl.evals.observing", "Finding", "kind"),
    "carl.sweep.{each.code}": _given_to("carl.research.sweeps.drift", "Confounder", "code"),
    "carl.tracker.{name}_failed": _listed_in("carl.train.schema", "Tracker"),
    "carl.{self.kind}.changes_eval": _kinds_of_change,
    "carl.{self.kind}.no_change": _kinds_of_change,
}
"""Where the words come from, for a code whose hole can't be followed from where it stands."""


@dataclass
class Found:
    places: dict[str, str] = field(default_factory=dict)
    """One for each code."""
    exits: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    compared: dict[str, str] = field(default_factory=dict)
    """Codes that the source looks for, which isn't to give them."""
    unseen: list[str] = field(default_factory=list)
    """Places that build a code whose values can't be told."""


def find(source: Source) -> Found:
    statuses, found = _error_classes(source), Found()
    makers = re.compile(rf'["\']carl\.|\b({"|".join(statuses)})\(|warn\w*\(|"code":')
    for module in source.modules.values():
        if makers.search(module.text):
            _note_texts(source, module, found)
            _note_errors(source, module, statuses, found)
    return found


def _error_classes(source: Source) -> dict[str, int]:
    classes = {
        name: (re.findall(r"\w+", bases), re.search(r"^    exit_code = (\d+)", body, re.MULTILINE))
        for module in source.holding("class ")
        for name, bases, body in re.findall(
            r"^class (\w+)\(([^)]*)\):(.*\n(?:(?: .*)?\n)*)", module.text, re.MULTILINE
        )
        # One that chooses its own code takes something else first.
        if not re.search(r"def __init__\(\s*self, (?!code)", body)
    }

    def status(name: str) -> int | None:
        bases, own = classes.get(name, ([], None))
        inherited = (status(base) for base in bases if base != name)
        return int(own[1]) if own else next(filter(None, inherited), None)

    return {name: code for name in classes if (code := status(name))}


def _note_texts(source: Source, module: Module, found: Found) -> None:
    for node, parent in module.parents.items():
        at = At(module, node)
        if isinstance(node, ast.Constant) and str(node.value).startswith("carl."):
            text, start = str(node.value), re.fullmatch(r"carl\.[\w.{}%]*", str(node.value))
            if isinstance(parent, ast.JoinedStr):
                if start and parent.values[0] is node and not _is_module_path(source, parent):
                    _note(source, At(module, parent), found)
            elif _CODE.fullmatch(text) or (start and isinstance(parent, ast.arguments)):
                if text not in source.modules:
                    places = found.compared if isinstance(parent, ast.Compare) else found.places
                    places.setdefault(text, str(at))
            elif start and re.search(r"[{%]|\.$", text) and isinstance(parent, _BUILDS):
                found.unseen.append(str(at))
        elif isinstance(node, ast.Dict):
            for key, value in zip(node.keys, node.values, strict=True):
                if getattr(key, "value", None) == "code" and isinstance(value, ast.JoinedStr):
                    _note(source, At(module, value), found)


def _is_module_path(source: Source, text: ast.JoinedStr) -> bool:
    """`carl.{name}` is an import, and so is whatever has more parts than a code."""
    shape = "".join(str(it.value) if isinstance(it, ast.Constant) else "*" for it in text.values)
    return shape.count(".") != 2 or shape.rpartition(".")[2] == "operations"


def _note_errors(source: Source, module: Module, statuses: dict[str, int], found: Found) -> None:
    calls = [call for call in module.calls if call.args]
    warnings = [call for call in calls if _WARNS.fullmatch(last_name(call.func))]
    warned = {it.node for call in warnings for it in source.values(At(module, call.args[0]))}
    for call in calls:
        kinds, first = [last_name(call.func)], At(module, call.args[0])
        if kinds[0] in ("", "kind"):
            kinds = [last_name(each.node) for each in source.values(At(module, call.func))]
        exits = {statuses[kind] for kind in kinds if kind in statuses}
        if exits or (call in warnings and len(call.args) > 1):
            for code in _note(source, first, found, only_codes=not exits):
                found.exits[code] |= set() if call in warned or call in warnings else exits


def _note(source: Source, at: At, found: Found, *, only_codes: bool = False) -> set[str]:
    """What is only passed on, such as `error.code`, is noted where it is made."""
    codes: set[str] = set()
    for each in source.values(at):
        texts, written = {*source.strings(each)}, ast.unparse(each.node)[2:-1]
        if None in texts and written in FILLINGS:
            words = {*FILLINGS[written](source)} or {None}
            texts = {word and re.sub(r"\{.*\}", word, written) for word in words}
        is_built = isinstance(each.node, ast.JoinedStr | ast.BinOp) or (
            isinstance(each.node, ast.Call) and last_name(each.node.func) in ("format", "join")
        )
        is_prose = isinstance(each.node, ast.JoinedStr) and " " in re.sub(r"\{.*?\}", "", written)
        if None in texts and is_built and not (only_codes and is_prose):
            found.unseen.append(str(each))
        for code in filter(None, texts):
            if code.startswith("carl.") or not only_codes:
                found.places.setdefault(code, str(each))
                codes.add(code)
    return codes
