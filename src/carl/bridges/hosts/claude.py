"""The gate around the tools of the Claude Agent SDK, as hooks in its options."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from claude_agent_sdk import HookMatcher

from carl.bridges.hosts.claude_tools import RULES
from carl.bridges.hosts.effects import Rule
from carl.bridges.hosts.identity import Agent, invalid
from carl.bridges.hosts.passages import Passage, Passages, failed, told, unreported
from carl.runtime.principal import IDENTITY_VARIABLE
from carl_core.errors import CarlError, Refused, as_carl_error

PATIENCE = 50
"""Seconds for the gate to decide. Claude Code waits a little longer, so that it hears why not."""
_ENDS = ("PostToolBatch", "Stop", "SubagentStop")
"""A call that is still open at one of these will never be reported."""

Event = Mapping[str, Any]


class _Hook:
    def __init__(self, passages: Passages) -> None:
        self._passages = passages
        self._open: dict[str, tuple[object, Passage]] = {}

    async def __call__(self, event: Event, tool_use_id: str | None, context: Any) -> dict[str, Any]:
        kind = event["hook_event_name"]
        if kind == "PreToolUse":
            return await self._before(event)
        if kind not in _ENDS:
            return await self._after(event)
        batch = {each["tool_use_id"] for each in event.get("tool_calls", ())}
        for id, (whose, passage) in [*self._open.items()]:
            is_over = id in batch if kind == "PostToolBatch" else whose == _whose(event)
            if is_over:
                self._open.pop(id, None)
                passage.end(unreported())
                await passage.outcome()
        return {}

    async def _before(self, event: Event) -> dict[str, Any]:
        try:
            id, cwd = event["tool_use_id"], Path(event["cwd"])
            async with asyncio.timeout(PATIENCE):
                passage = await self._passages.admit(event["tool_name"], event["tool_input"], cwd)
        except TimeoutError:
            late = f"The gate didn't decide within {PATIENCE} seconds."
            return _denial(CarlError("carl.host.timeout", late, "Try again."))
        except Exception as error:  # noqa: BLE001 - whatever it was, the tool must not run
            return _denial(as_carl_error(error))
        if earlier := self._open.get(id):
            earlier[1].end(unreported())
        self._open[id] = _whose(event), passage
        # Not "allow", which would skip the host's own permission checks.
        return {}

    async def _after(self, event: Event) -> dict[str, Any]:
        if not (found := self._open.pop(event["tool_use_id"], None)):
            return {}
        fault: BaseException | None = None
        if event["hook_event_name"] == "PostToolUseFailure":
            fault = KeyboardInterrupt() if event.get("is_interrupt") else failed(event["tool_name"])
        found[1].end(fault, event["tool_input"])
        if not isinstance(error := await found[1].outcome(), Refused):
            return {}
        # A hook can't stop a tool that has begun, but it can stop the agent.
        return {"continue_": False, "stopReason": told(error)}


def _whose(event: Event) -> object:
    return event.get("session_id"), event.get("agent_id")


def _denial(error: CarlError) -> dict[str, Any]:
    decision = {"permissionDecision": "deny", "permissionDecisionReason": told(error)}
    return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **decision}}


def _is_ours(matcher: Any) -> bool:
    return any(isinstance(each, _Hook) for each in matcher.hooks)


def is_installed(options: Any) -> bool:
    hooks = options.hooks or {}
    if not isinstance(hooks, dict) or not all(
        isinstance(given, list) and all(isinstance(it, HookMatcher) for it in given)
        for given in hooks.values()
    ):
        raise invalid("The options' hooks are malformed.", "Give each event a list of HookMatcher.")
    return any(_is_ours(each) for given in hooks.values() for each in given)


@contextmanager
def governed(options: Any, agent: Agent, rules: Mapping[str, Rule]) -> Iterator[None]:
    passages = Passages("claude-agent-sdk", agent, RULES | dict(rules))
    hook, theirs, variables = _Hook(passages), options.hooks, options.env
    # Copies, since other options may share these.
    hooks = {event: [*given] for event, given in (theirs or {}).items()}
    for event in ("PreToolUse", "PostToolUse", "PostToolUseFailure", *_ENDS):
        on_failure = "block" if event == "PreToolUse" else None
        matcher = HookMatcher(hooks=[hook], timeout=PATIENCE + 10, on_failure=on_failure)
        hooks.setdefault(event, []).append(matcher)
    try:
        options.hooks = hooks
        # So that `carl`, in the agent's shell, is the agent and not the person.
        options.env = {**variables, IDENTITY_VARIABLE: agent.token}
        yield
    finally:
        passages.close()
        _restore(options, theirs, variables)


def _restore(options: Any, hooks: Any, variables: dict[str, str]) -> None:
    """What the user has added meanwhile stays."""
    if options.hooks is not hooks:
        now = (options.hooks or {}).items()
        left = {event: [it for it in given if not _is_ours(it)] for event, given in now}
        left = {event: given for event, given in left.items() if given or event in (hooks or {})}
        options.hooks = hooks if left == (hooks or {}) else left
    if options.env is not variables:
        kept = {key: value for key, value in options.env.items() if key != IDENTITY_VARIABLE}
        kept |= {key: value for key, value in variables.items() if key == IDENTITY_VARIABLE}
        options.env = variables if kept == variables else kept
