"""Operations as tools: which are shown, and how the rest are found."""

import inspect
import re
from collections.abc import Sequence
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from carl.llm.types import Tool
from carl.runtime import index
from carl.runtime.operation import Parameter
from carl_core.errors import nearest
from carl_core.steps import SchemaError

CORE = (
    *("data.check", "train", "run.list", "run.show"),
    *("file.list", "file.read", "file.search", "memory.recall", "skill.load"),
)
FIRST = {
    "explore": ("file.read", "file.list", "data.check", "run.list", "run.logs", "context.ingest"),
    "train": ("data.check", "train", "run.wait", "file.edit", "file.write"),
    "evaluate": ("run.show", "eval.run", "eval.compare", "infer"),
    "sticky": ("queue.add", "queue.list"),
    "free": (),
}
READ_ONLY = (
    *("data.check", "eval.compare", "eval.score", "run.list", "run.show", "run.logs", "run.wait"),
    *("file.list", "file.read", "file.search", "context.list", "context.search", "memory.recall"),
    *("handle.open", "handle.read", "handle.head", "handle.tail", "skill.list", "skill.load"),
)
SKILL_TOOLS = {"code": tuple(name for name in index.OPERATIONS if name.startswith("code."))}
"""A model hears of these only by loading their skill, which says how they are to be used."""
_RENAMED = {"memory.recall": "recall_relevant"}
# Help is written for a person at a shell. A small model copies its examples, and fills every blank.
_ONLY_IF_ASKED = "Leave out, unless an error asks for it. Then as PART=COLUMN,..."
_WORDED = {
    "columns": _ONLY_IF_ASKED,
    "eval_columns": _ONLY_IF_ASKED,
    "device": "Leave out, unless the person names one.",
    "train.model": "A Hub id or a folder. Leave out if carl.yaml has one. For a small model, "
    "HuggingFaceTB/SmolLM2-135M-Instruct.",
    "train.config": "Leave out, for the project's carl.yaml.",
    "train.method": "Leave out: it follows from the data. Or sft, dpo, grpo or cascade.",
    "train.detach": "Return at once. run_wait then waits for the run, at no cost.",
}
_JUDGED = ("eval.run", "eval.score", "eval.compare")
_FOR_JUDGES = ("judges", "rubric", "sentinel", "judge_mode", "head_to_head", "max_budget_usd")
"""Accepted, but not shown: a small model fills them in, and then no plain comparison works."""
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number"}
MOST_FOUND = 5

# Found tools are called through one fixed tool, so the list that is cached never changes.
FIND = Tool(
    "find_tools",
    "Describe further tools, with their arguments.",
    {
        "type": "object",
        "properties": {"query": {"type": "string", "description": "Tools' names, or a task."}},
        "required": ["query"],
    },
)
CALL = Tool(
    "call_tool",
    "Call a tool that find_tools described.",
    {
        "type": "object",
        "properties": {"name": {"type": "string"}, "arguments": {"type": "object"}},
        "required": ["name"],
    },
)


def tool_name(operation: str) -> str:
    return _RENAMED.get(operation, operation.replace(".", "_"))


class Catalogue:
    def __init__(self, operations: Sequence[str], intent: str, first: Sequence[str] = ()) -> None:
        self.operations = list(operations)
        wanted = dict.fromkeys([*first, *FIRST.get(intent, ()), *CORE])
        shown = [name for name in wanted if name in operations]
        self._open = [it for it in operations if not any(it in of for of in SKILL_TOOLS.values())]
        self.more = [tool_name(name) for name in self._open if name not in shown]
        has_more = len(shown) < len(self.operations)
        self.tools = [*map(as_tool, shown), *([FIND, CALL] if has_more else [])]

    def operation_named(self, tool: str) -> str:
        """One that exists but isn't offered is left for the gate to refuse, and to record."""
        known = {tool_name(name): name for name in index.OPERATIONS}
        if self.operations and (tool in known or tool in index.OPERATIONS):
            return known.get(tool, tool)
        close = nearest(tool, map(tool_name, self._open))
        raise SchemaError(
            "carl.tool.unknown",
            f"There is no tool '{tool}'.",
            f"Did you mean {close}?" if close else "find_tools searches the tools.",
        )

    def search(self, query: str) -> list[dict[str, Any]]:
        words = set(re.findall(r"\w+", query.lower().replace(".", "_")))
        stems = {part[:5] for word in words for part in word.split("_") if len(part) > 2}

        def fit(name: str) -> int:
            named = {each[:5] for each in re.split(r"[._]", name)}
            told = {each[:5] for each in re.findall(r"\w+", index.OPERATIONS[name].summary.lower())}
            return 3 * len(stems & named) + len(stems & told)

        exact = [name for name in self.operations if tool_name(name) in words]
        ranked = sorted(filter(fit, self._open), key=fit, reverse=True)
        if len(exact) == len(words):
            ranked = []
        found = [*dict.fromkeys([*exact, *ranked])][: max(MOST_FOUND, len(exact))]
        return [vars(as_tool(name)) for name in found]


def as_tool(name: str) -> Tool:
    operation = index.load(name)
    unshown = _FOR_JUDGES if name in _JUDGED else ()
    parameters = [it for it in operation.parameters if not (it.about.secret or it.name in unshown)]
    detail = " ".join((inspect.getdoc(operation.function) or "").split())
    schema = {
        "type": "object",
        "properties": {each.name: _property(name, each) for each in parameters},
        "required": [each.name for each in parameters if each.required],
    }
    return Tool(tool_name(name), f"{index.OPERATIONS[name].summary} {detail}".strip(), schema)


def _property(operation: str, parameter: Parameter) -> dict[str, Any]:
    about = parameter.about
    form = f" As {about.metavar}." if "=" in (about.metavar or "") else ""
    worded = _WORDED.get(f"{operation}.{parameter.name}") or _WORDED.get(parameter.name)
    described = _of_type(parameter.type) | {"description": worded or about.help + form}
    has_default = not parameter.required and parameter.default not in (None, (), False, "")
    return described | ({"default": parameter.default} if has_default else {})


def _of_type(kind: Any) -> dict[str, Any]:
    if get_origin(kind) in (Union, UnionType):
        kinds = [each for each in get_args(kind) if each is not NoneType]
        return _of_type(kinds[0]) if len(kinds) == 1 else {}
    if get_origin(kind) in (Sequence, list):
        return {"type": "array", "items": _of_type(get_args(kind)[0])}
    return {"type": _JSON_TYPES[kind]} if kind in _JSON_TYPES else {}
