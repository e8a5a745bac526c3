"""Operations as tools: which are shown, and how the rest are found."""

import inspect
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from carl.agent import conditions
from carl.agent.servers import offering
from carl.agent.servers.store import Server
from carl.llm.types import COMPUTER, MEMBER, Tool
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
_FOR_PROGRAMS = ("mcp.call", "mcp.list", "host.call")
"""A server's tools are offered under names of their own."""
BROWSING = "browser.computer"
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


def is_for_the_computer(tool: str) -> bool:
    return tool == COMPUTER or tool.startswith(MEMBER)


def has_browser() -> bool:
    """Never in the agent suite, whose prompt is the same on every machine."""
    return not conditions.are_imposed() and find_spec("playwright") is not None


class Catalogue:
    def __init__(
        self,
        operations: Sequence[str],
        intent: str,
        first: Sequence[str] = (),
        *,
        servers: Sequence[Server] = (),
        computer: bool = False,
    ) -> None:
        browses = has_browser()
        operations = [it for it in operations if browses or not it.startswith("browser.")]
        self.operations = operations
        self.foreign = offering.foreign(servers)
        self.has_computer = computer and BROWSING in operations
        if self.has_computer:
            first = [*first, "browser.open", "browser.navigate", BROWSING]
        wanted = dict.fromkeys([*first, *FIRST.get(intent, ()), *CORE])
        shown = [name for name in wanted if name in operations]
        unlisted = {*_FOR_PROGRAMS, *(it for of in SKILL_TOOLS.values() for it in of)}
        self._open = [it for it in operations if it not in unlisted]
        self.more = [tool_name(name) for name in self._open if name not in shown]
        self.more += offering.names(servers)
        has_more = len(shown) < len(self.operations)
        self.tools = [
            replace(as_tool(name), name=COMPUTER) if name == BROWSING else as_tool(name)
            for name in shown
        ]
        self.tools += [FIND, CALL] if has_more else []

    def route(self, tool: str, arguments: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """The operation that a call is, and its arguments."""
        if found := self.foreign.get(tool):
            text = json.dumps(arguments, ensure_ascii=False, sort_keys=True)
            return offering.CALL, {"server": found.server, "tool": found.name, "arguments": text}
        if self.has_computer and is_for_the_computer(tool):
            action = {} if tool == COMPUTER else {"action": tool.removeprefix(MEMBER)}
            return BROWSING, arguments | action
        return self.operation_named(tool), arguments

    def operation_named(self, tool: str) -> str:
        """One that exists but isn't offered is left for the gate to refuse, and to record."""
        known = {tool_name(name): name for name in index.OPERATIONS}
        if self.operations and (tool in known or tool in index.OPERATIONS):
            return known.get(tool, tool)
        close = nearest(tool, [*map(tool_name, self._open), *self.foreign])
        raise SchemaError(
            "carl.tool.unknown",
            f"There is no tool '{tool}'.",
            f"Did you mean {close}?" if close else "find_tools searches the tools.",
        )

    def search(self, query: str) -> list[dict[str, Any]]:
        words = set(re.findall(r"\w+", query.lower().replace(".", "_")))
        stems = {part[:5] for word in words for part in word.split("_") if len(part) > 2}

        summaries = {name: index.OPERATIONS[name].summary for name in self._open}
        summaries |= {name: each.tool.description[:300] for name, each in self.foreign.items()}

        def fit(name: str) -> int:
            named = {each[:5] for each in re.split(r"[./_-]", name.lower())}
            told = {each[:5] for each in re.findall(r"\w+", summaries[name].lower())}
            return 3 * len(stems & named) + len(stems & told)

        # A name may hold a hyphen, and a server's also capitals and dots.
        whole = {each.rstrip(".") for each in re.findall(r"[\w./-]+", query)}
        exact = [name for name in self.operations if tool_name(name) in words | whole]
        exact += [name for name in self.foreign if name in whole]
        ranked = sorted(filter(fit, summaries), key=fit, reverse=True)
        if len(exact) == len(whole):
            ranked = []
        found = [*dict.fromkeys([*exact, *ranked])][: max(MOST_FOUND, len(exact))]
        return [vars(self.foreign[it].tool if it in self.foreign else as_tool(it)) for it in found]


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
