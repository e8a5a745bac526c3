"""The one path by which an operation runs, from every front door.

identity → capability → policy → consent → tier → the front door's checks (budget) → approval →
allowance → run → sentinels → record
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from carl.runtime import index, recording, secret_store, shielding, trace
from carl.runtime.access.admission import Admission, check_capability, identify
from carl.runtime.arguments import blaming_odd_text, chosen, complete, without_secrets
from carl.runtime.operation import Answer, Context, Effect, Event, Operation, Use
from carl.runtime.principal import Principal
from carl.runtime.spool import Spool
from carl.runtime.watching import forwarding
from carl_core import redaction
from carl_core.errors import CarlError, as_carl_error
from carl_core.steps import Chain, Draft, Step

UNKNOWN_AGENT = Principal("agent", "unverified", ())


@dataclass(frozen=True)
class Request:
    name: str
    arguments: Mapping[str, Any]
    effects: frozenset[Effect]
    uses: tuple[Use, ...]
    principal: Principal


Check = Callable[[Request], None]
"""Raises `Refused` to say no."""


@dataclass(frozen=True)
class Ceiling:
    """A check that is made again for each use that turns up while the operation runs."""

    check: Check

    def __call__(self, request: Request) -> None:
        self.check(request)


def run(
    name: str, arguments: Mapping[str, Any], context: Context, checks: Sequence[Check] = ()
) -> Any:
    # Signal handlers hold on to the context, so it is changed in place and then put back.
    before = {key: value for key, value in vars(context).items() if key != "stop_requested"}
    try:
        return _Passage(name, context, checks).go(arguments)
    except Exception as error:
        if context.tokens:
            raise shielding.masked_error(error) from None
        raise
    finally:
        vars(context).update(before)


def call(name: str, /, *, on_event: Callable[[Event], None] | None = None, **arguments: Any) -> Any:
    """Run an operation from Python, and return what `--json` would print."""
    result = run(name, arguments, Context(emit=on_event) if on_event else Context())
    return result.values() if isinstance(result, Spool) else result


def _for_the_record(operation: Operation, values: Any) -> Any:
    if not operation.unrecorded:
        return values
    return {key: value for key, value in values.items() if key not in operation.unrecorded}


class _Passage:
    def __init__(self, name: str, context: Context, checks: Sequence[Check]) -> None:
        self._name, self._context, self._checks = name, context, checks
        self._draft = Draft(name, details={"call_id": context.call_id} if context.call_id else {})
        self._chain = context.chain
        self._admission: Admission | None = None
        self._unrecorded = False
        self._secrets_known = False

    def go(self, given: Mapping[str, Any]) -> Any:
        context = self._context
        with self._recorded():
            self._prepare()
            try:
                context.principal = identify(context)
            finally:
                self._join_chain()
            operation = index.load(self._name)
            self._draft.input = _for_the_record(operation, without_secrets(operation, given))
            check_capability(context.principal, self._name, context.cwd)
            arguments = complete(self._name, operation, given)
            with blaming_odd_text(arguments):
                admission = self._admit(operation, arguments)
                result = self._perform(operation, arguments, admission)
            self._unrecorded = operation.looks_at_record and not context.tokens
        masked = context.tokens and not operation.gives_token
        return shielding.masked_result(result) if masked else result

    def _prepare(self) -> None:
        context = self._context
        if context.tokens:
            context.principal, context.emit = UNKNOWN_AGENT, shielding.masked_events(context.emit)
        redaction.remember_environment()
        with self._bookkeeping("Stored secrets can't be masked"):
            secret_store.remember_all()
            self._secrets_known = True
        with self._bookkeeping("Steps can't be exported"):
            forwarding.install()

    def _join_chain(self) -> None:
        principal, outer = self._context.principal, self._context.chain
        is_part = outer.parent or self._context.call_id
        id = principal.session or (outer.id if is_part else self._draft.id)
        self._chain = Chain(id, principal.label, recording.keep, outer.parent)
        self._context.chain = replace(self._chain, keep=trace.keep, parent=self._draft.id)

    def _admit(self, operation: Operation, arguments: dict[str, Any]) -> Admission:
        context = self._context
        shown = without_secrets(operation, arguments)
        admission = self._admission = Admission(
            self._name, shown, context, chosen(operation, shown), is_hosted=operation.is_hosted
        )
        declared = self._declared(operation, arguments, admission)
        for each in declared:
            admission.add(each if isinstance(each, Use) else Use(each))
        if not admission.uses:
            admission.add(Use("read"))
        admission.check_tier()
        effects = frozenset(use.effect for use in admission.uses)
        request = Request(self._name, arguments, effects, (*admission.uses,), context.principal)
        for check in self._checks:
            check(request)
        preview = partial(operation.preview, context, arguments)
        admission.obtain_approval(self._pass_on_answer, preview)
        admission.reserve()
        return admission

    def _declared(
        self, operation: Operation, arguments: dict[str, Any], admission: Admission
    ) -> Iterator[Effect | Use]:
        try:
            yield from operation.effects(self._context, arguments)
        except Exception:
            # An error may quote a file, so it waits for the approval that reading the file needs.
            admission.obtain_approval(self._pass_on_answer)
            raise

    def _pass_on_answer(self, request: str, answer: Answer) -> None:
        name = "approval.approve" if answer.approved else "approval.reject"
        answerer = Context(self._context.cwd, tokens=answer.tokens)
        run(name, {"request": request, "comment": answer.comment}, answerer)

    def _require(self, arguments: dict[str, Any], admission: Admission, use: Use) -> None:
        for check in self._checks:
            if isinstance(check, Ceiling):
                effects = frozenset({use.effect})
                check(Request(self._name, arguments, effects, (use,), self._context.principal))
        admission.require(use)

    def _perform(
        self, operation: Operation, arguments: dict[str, Any], admission: Admission
    ) -> Any:
        context, draft = self._context, self._draft
        effects = {use.effect for use in admission.uses}
        if context.call_id:
            # Whoever repeats the call must know whether this one may have done something.
            draft.details["admitted"] = True
        if forwarding.is_disabled():
            # Should this process be killed, another records its step.
            draft.details["held_back"] = True
        context.require = partial(self._require, arguments, admission)
        context.give_back = admission.give_back
        context.excludes = admission.excludes if admission.names_files else None
        context.hand_over = lambda name, given: admission.hand_over(
            name, complete(name, index.load(name), given)
        )
        with self._bookkeeping("The ledger can't be written", vital="govern" in effects):
            if effects != {"read"} or operation.looks_at_record:
                for step in recording.abandoned():
                    self._chain.add(step)
            if effects != {"read"}:
                recording.announce(self._step(0, recording.KILLED))
        if context.tokens:
            from carl.runtime.sentinels import hooks

            hooks.before_step(context)
        # Another host's tool may run in another process, so its adapter sees to that.
        lend = context.tokens and "exec" in effects and not operation.is_hosted
        with (
            shielding.lent_for(context) if lend else nullcontext(),
            admission.watched(stops_safely=operation.stops_safely),
        ):
            result = operation.function(context, **arguments)
        draft.output = "[rows]" if isinstance(result, Spool) else _for_the_record(operation, result)
        draft.coherence = operation.coherence(result)
        draft.details["exit_code"] = operation.exit_code(result)
        if context.tokens:
            hooks.after_step(context, self._name, arguments, (*admission.uses,), result)
        return result

    @contextmanager
    def _recorded(self) -> Iterator[None]:
        began, fault = time.monotonic(), None
        try:
            yield
        except BaseException as error:
            # A front door exits in this way when nobody reads its output any more.
            fault = None if isinstance(error, SystemExit) and not error.code else error
            raise
        finally:
            if not self._unrecorded:
                self._record(time.monotonic() - began, fault)

    def _record(self, duration: float, fault: BaseException | None) -> None:
        try:
            self._chain.add(self._step(duration, fault))
        except (CarlError, OSError) as error:
            # The work is over. Losing its result or its own error too would help nobody.
            self._warn("This step is not yet in the record", error)

    def _step(self, duration: float, fault: BaseException | None) -> Step:
        details = self._admission.details() if self._admission else {}
        draft = replace(self._draft, details=details | self._draft.details)
        if fault and (beside := as_carl_error(fault).context) and draft.output is None:
            draft.output = beside
        step = self._chain.finish(draft, duration, fault)
        if self._secrets_known:
            return step
        return replace(
            step, input=None, output=None, error=step.error and {"code": step.error["code"]}
        )

    @contextmanager
    def _bookkeeping(self, fault: str, *, vital: bool = False) -> Iterator[None]:
        """An agent never works unrecorded. The person is warned, and goes on."""
        try:
            yield
        except (CarlError, OSError) as error:
            if vital or self._context.tokens:
                raise
            self._warn(fault, error)

    def _warn(self, fault: str, cause: Exception) -> None:
        error = as_carl_error(cause)
        self._context.warn_of(CarlError(error.code, f"{fault}: {error.message}", error.hint))
