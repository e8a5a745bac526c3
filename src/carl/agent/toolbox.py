"""One tool call: its arguments checked, then hooks, the gate, and a result that fits."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from carl.agent import seeing
from carl.agent.catalogue import CALL, FIND, Catalogue
from carl.agent.clipping import clip, size
from carl.agent.hooks import Hooks
from carl.agent.watchdog import watched
from carl.llm.types import ToolCall
from carl.runtime import gate, index, recording
from carl.runtime.arguments import without_secrets
from carl.runtime.operation import Context, Event
from carl.runtime.spool import Spool
from carl_core.errors import CarlError, Interrupted, Refused, as_carl_error
from carl_core.redaction import mask, mask_all
from carl_core.steps import Outcome, SchemaError, outcome_of

KEEP_THEIR_OWN_TIME = (
    *("run.wait", "run.stop", "process.run", "process.wait", "code.test", "demo"),
    *("camp.job.status", "camp.job.download", "mcp.call"),
)
LONGEST_KEPT = 16 << 20


@dataclass(frozen=True)
class Action:
    """A call that has been understood."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass
class Result:
    outcome: Outcome
    value: Any = None
    error: CarlError | None = None
    changed: bool = False
    """It did more than read."""
    notes: list[str] = field(default_factory=list)
    operation: str | None = None
    """None if the call couldn't be understood."""
    images: list[bytes] = field(default_factory=list)

    def in_brief(self) -> dict[str, Any]:
        told = {"operation": self.operation, "outcome": self.outcome, "time": time.time()}
        return told | {"code": self.error and self.error.code}


def read_only(request: gate.Request) -> None:
    if request.effects != {"read"}:
        raise Refused(
            "carl.trust.read_only",
            f"This folder isn't trusted, and {request.name} would do more than read.",
            "The person can run `carl trust acknowledge`.",
        )


@dataclass
class Toolbox:
    catalogue: Catalogue
    agent: Context
    """With the agent's token and chain."""
    turn: Context
    hooks: Hooks
    timeout: float
    output_limit: int
    checks: Sequence[gate.Check] = ()

    def understand(self, call: ToolCall, *, cut_off: bool) -> Action:
        """Raises a `SchemaError`, which is a step too."""
        try:
            name, arguments = call.name, parse_arguments(call.arguments, cut_off)
            if name == CALL.name:
                name, arguments = unwrapped(arguments)
            if name != FIND.name:
                name, arguments = self.catalogue.route(name, arguments)
        except SchemaError:
            with self.agent.chain.step(call.name, call.arguments):
                raise
        return Action(call.id, name, arguments)

    def perform(self, action: Action) -> Result:
        """Whatever goes wrong is a result, but for an interruption."""
        result, shown = Result("ok"), {"id": action.id, "name": action.name}
        shown["arguments"] = mask_all(self._public(action))
        call = {
            "tool": action.name,
            "arguments": shown["arguments"],
            "session": self.agent.chain.id,
        }
        self.turn.emit(Event("tool_call", f"Calling {action.name}", shown))
        try:
            if action.name == FIND.name:
                result.value = self.catalogue.search(str(action.arguments.get("query") or ""))
            else:
                self._before(call)
                result.value = self._call(action, result)
                result.images += seeing.taken(self._unwatched(), result.value, result.notes)
        except Interrupted:
            raise
        except Exception as error:  # noqa: BLE001 - the model and the person are both told
            result.outcome, result.error = outcome_of(error), as_carl_error(error)
        told = {"outcome": result.outcome, "result": result.value}
        told["error"] = result.error and result.error.to_dict()
        fault = f": {result.error.message}" if result.error else ""
        self.turn.emit(
            Event("tool_result", f"{action.name}: {result.outcome}{fault}", shown | told)
        )
        if action.name != FIND.name and result.outcome in ("ok", "error"):
            try:
                result.notes += self.hooks.after(self.turn, call | told)
            except Interrupted:
                result.notes.append("The person interrupted the hooks that follow this tool.")
        return result

    def _public(self, action: Action) -> dict[str, Any]:
        if action.name == FIND.name:
            return action.arguments
        return without_secrets(index.load(action.name), action.arguments)

    def _before(self, call: dict[str, Any]) -> None:
        try:
            self.hooks.before(self.turn, call)
        except Refused:
            signed = replace(self.agent.chain, keep=recording.keep)
            with signed.step(call["tool"], call["arguments"]):
                raise

    def _call(self, action: Action, result: Result) -> Any:
        if action.name != "train" or action.arguments.get("dry_run"):
            return self._through_gate(action.name, action.arguments, result)
        # In a process of its own, a run outlives the turn and the terminal.
        run = self._through_gate("train", action.arguments | {"detach": True}, result)
        if action.arguments.get("detach"):
            return run
        if run.get("job_id"):
            return self._run_of(run, result)
        try:
            return self._through_gate("run.wait", {"run": run["run_id"]}, result)
        except Interrupted:
            result.notes.append("The person interrupted the watching, and the run goes on.")
            return gate.run("run.show", {"run": run["run_id"]}, self._unwatched())

    def _run_of(self, job: dict[str, Any], result: Result) -> Any:
        """A camp's job, watched and fetched. A note's worker has the run already."""
        if job["run_id"]:
            return job
        try:
            waiting = {"job": job["job_id"], "wait": True}
            return self._through_gate("camp.job.download", waiting, result)
        except Interrupted:
            result.notes.append("The person interrupted the watching, and the job goes on.")
            return job

    def _through_gate(self, name: str, arguments: dict[str, Any], result: Result) -> Any:
        def note_effects(request: gate.Request) -> None:
            result.changed |= request.effects != {"read"}

        assert self.agent.tokens, "With no token, the gate would take the agent for the person."
        value = self._run(name, arguments, [*self.checks, self.hooks.protect, note_effects])
        return _some_rows(value, result) if isinstance(value, Spool) else value

    def _run(self, name: str, arguments: dict[str, Any], checks: Sequence[gate.Check]) -> Any:
        return watched(
            partial(gate.run, name, arguments, checks=checks),
            self.agent,
            self.turn,
            None if name in KEEP_THEIR_OWN_TIME else self.timeout,
            stops_safely=index.load(name).stops_safely,
        )

    def _unwatched(self) -> Context:
        """For the toolbox's own quick calls, which go ahead even if the turn was interrupted."""
        return Context(self.agent.cwd, tokens=self.agent.tokens)

    def text_of(self, result: Result) -> str:
        value = result.value
        if error := result.error:
            # The request repeats the call, which the model has.
            beside = {key: each for key, each in error.context.items() if key != "approval"}
            value = {"error": error.to_dict(), **beside}
        body = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)
        return self.fitted("\n\n".join([body, *result.notes]))

    def fitted(self, whole: str) -> str:
        """Its head and tail, if it is long. Then all of it is behind a handle."""
        text = mask(whole).encode(errors="replace").decode()
        if size(text) <= self.output_limit or not self.agent.tokens:
            return clip(text, self.output_limit)
        try:
            handle = gate.run("handle.open", {"text": text}, self._unwatched())["handle"]
            where = f"; handle_read gives any range of {handle}"
        except CarlError as error:
            self.turn.warn_of(error)
            where = "; the rest could not be kept"
        return clip(text, self.output_limit, where)


def _some_rows(rows: Spool, result: Result) -> list[Any]:
    kept: list[Any] = []
    room = LONGEST_KEPT
    for line in rows.lines():
        if (room := room - len(line)) < 0:
            result.notes.append(f"These are only the first {len(kept)} rows.")
            break
        kept.append(json.loads(line))
    return kept


def parse_arguments(text: str, cut_off: bool) -> dict[str, Any]:
    if cut_off:
        raise _invalid("The reply ran out of tokens within this call.", "Ask for less at once.")
    try:
        value = json.loads(text) if text.strip() else {}
    except (ValueError, RecursionError) as error:
        raise _invalid(f"The arguments aren't whole JSON: {error}.", "Send them again.") from error
    if not isinstance(value, dict):
        raise _invalid("The arguments aren't a JSON object.", 'Send {"name": value}.')
    return value


def unwrapped(given: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    name, inner = given.get("name"), given.get("arguments") or ""
    if not isinstance(name, str) or given.keys() - {"name", "arguments"}:
        raise _invalid("call_tool takes a name and arguments.", "Put the tool's in `arguments`.")
    return name, parse_arguments(
        inner if isinstance(inner, str) else json.dumps(inner), cut_off=False
    )


def _invalid(fault: str, hint: str) -> SchemaError:
    return SchemaError("carl.tool.bad_arguments", f"{fault} Nothing was run.", hint)
