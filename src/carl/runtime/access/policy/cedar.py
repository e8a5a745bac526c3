"""Checking a policy, and asking it about one use."""

import json
import re
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from decimal import ROUND_UP, Decimal
from fnmatch import translate
from functools import lru_cache
from glob import escape
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import cedarpy

from carl.runtime.access.policy.store import ALWAYS, Policy, broken
from carl.runtime.operation import Use
from carl.runtime.principal import Principal
from carl_core.redaction import excerpt

SCHEMA = Path(__file__).with_name("schema.cedarschema")
MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_OPERATORS = 100
"""In one rule. Cedar recurses on each, and too many would overflow the stack."""

_TOKEN = re.compile(
    r'"(?:[^"\\]|\\.)*+"?|//[^\n\r]*|&&|\|\||\b(?:if|when|unless)\b|[-+*.;()\[\]{}]', re.DOTALL
)


@dataclass(frozen=True)
class Decision:
    verdict: Literal["allow", "approval", "deny"]
    rules: tuple[str, ...] = ()
    """Those that decided. A denial with none is for want of a permit."""
    on_allowance: bool = False


def faults(text: str) -> list[str]:
    """Why this can't be a policy."""
    if too_much := _past_limits(text):
        return [too_much]
    schema = cedarpy.Schema.from_str(SCHEMA.read_text(encoding="utf-8"))
    if not (errors := cedarpy.validate_policies(text, schema).errors):
        return []
    # Cedar names no line, so each rule is tried alone.
    found = [
        f"line {line}: {excerpt(own[0].error.removeprefix('for policy `policy0`, '), 300)}"
        for line, rule in rules_in(text)
        if (own := cedarpy.validate_policies(rule, schema).errors)
    ]
    return found or [errors[0].error]


def rules_in(text: str) -> Iterator[tuple[int, str]]:
    """Each with the line where it begins."""
    ends = [found.end() for found in _TOKEN.finditer(text) if found[0] == ";"]
    line = 1
    for start, end in pairwise([0, *ends, len(text)]):
        rule = text[start:end]
        code = re.sub(r"\A(?:\s|//[^\n]*)*+", "", rule)
        yield line + rule.count("\n") - code.count("\n"), rule
        line += rule.count("\n")


def _past_limits(text: str) -> str | None:
    depth = operators = 0
    for found in _TOKEN.finditer(text):
        token = found[0]
        depth += (token in "([{") - (token in ")]}")
        operators = 0 if token == ";" else operators + (token[0] not in '"/(){}]')
        if depth > MAX_DEPTH or operators > MAX_OPERATORS:
            line = text.count("\n", 0, found.start()) + 1
            limit = f"{MAX_DEPTH} levels" if depth > MAX_DEPTH else f"{MAX_OPERATORS} operators"
            return f"line {line}: a rule may have at most {limit}"
    return None


@lru_cache(maxsize=4)
def _parsed(text: str) -> Any:
    if found := faults(text):
        raise broken(f"the policy is not valid: {found[0]}")
    # The fixed rules come last, so that a rule with no @id is known by its place in the file.
    return cedarpy.PolicySet.from_str(f"{text}\n{ALWAYS.read_text(encoding='utf-8')}")


def decide(
    policy: Policy,
    principal: Principal,
    operation: str,
    use: Use,
    target: Mapping[str, str],
    *,
    has_allowance: bool,
    tool: str = "",
) -> Decision:
    """The least that the use needs: nothing, the allowance, an approval, or both."""
    who = {"type": principal.kind.capitalize(), "id": principal.name}
    what = {"type": "Target", "id": target["path"] or target["host"]}
    attributes: dict[str, object] = {"name": principal.name}
    if principal.is_agent:
        attributes |= {"session": principal.session, "delegated": principal.parent is not None}
    entities: list[dict[str, Any]] = [
        {"uid": who, "attrs": attributes, "parents": []},
        {"uid": what, "attrs": dict(target), "parents": []},
    ]
    dollars = use.dollars.quantize(Decimal("0.0001"), ROUND_UP)
    amount = {"__extn": {"fn": "decimal", "arg": f"{dollars}"}}
    known = {"operation": operation, "tool": _plain(tool), "amount": amount}
    asked = {"principal": who, "action": {"type": "Action", "id": use.effect}, "resource": what}
    for approved in (False, True):
        for allowance in sorted({False, has_allowance}):
            context = known | {"allowance": allowance, "approved": approved}
            result = cedarpy.is_authorized(
                asked | {"context": context}, _parsed(policy.text), entities
            )
            found = result.diagnostics
            # Cedar skips a rule that fails, and skipping a forbid would let this through.
            if found.errors:
                raise broken(f"the policy failed on {operation}: {found.errors[0]}")
            names = found.id_annotations_by_reason
            rules = tuple(sorted(names.get(rule) or rule for rule in found.reasons))
            if result.allowed:
                return Decision("approval" if approved else "allow", rules, allowance)
    return Decision("deny", rules)


def _plain(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


class Likeness:
    """Cedar can only compare a text with another, or match it to a pattern. So two targets that
    fare alike against all that a policy holds get the same decision, and one can stand for both."""

    def __init__(self, policy: Policy, *others: str) -> None:
        """`others` are the texts that the request itself brings."""
        _parsed(policy.text)
        self._texts, self._patterns = set(others), list[re.Pattern[str]]()
        self._gather(json.loads(cedarpy.policies_to_json_str(policy.text)))

    def _gather(self, node: Any) -> None:
        if isinstance(node, str):
            self._texts.add(node)
        elif isinstance(node, list):
            for each in node:
                self._gather(each)
        elif isinstance(node, dict):
            if isinstance(like := node.get("like"), dict) and "pattern" in like:
                glob = (
                    "*" if it == "Wildcard" else escape(it["Literal"]) for it in like["pattern"]
                )
                self._patterns.append(re.compile(translate("".join(glob))))
            self._gather(list(node.values()))

    def of(self, target: Mapping[str, str]) -> Hashable:
        names, known = (target["path"], target["relative"]), (target["place"], target["host"])
        equal = [name if name in self._texts or name in known else None for name in names]
        like = [bool(pattern.match(name)) for pattern in self._patterns for name in names]
        return (*known, *equal, *like)
