"""The one path by which an operation runs, from every front door."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from carl.runtime import index, trace
from carl.runtime.operation import Context, Effect, Event, Operation
from carl.runtime.spool import Spool
from carl_core.errors import InputError
from carl_core.steps import Chain


@dataclass(frozen=True)
class Request:
    name: str
    arguments: Mapping[str, Any]
    effects: frozenset[Effect]


Check = Callable[[Request], None]
"""Raises `Refused` to say no."""


def run(
    name: str, arguments: Mapping[str, Any], context: Context, checks: Sequence[Check] = ()
) -> Any:
    operation = index.load(name)
    complete = _with_defaults(name, operation, arguments)
    request = Request(
        name,
        complete,
        frozenset(getattr(e, "effect", e) for e in operation.effects(context, complete)),
    )
    for check in checks:
        check(request)
    context.chain = Chain(actor=context.principal.label, keep=trace.keep)
    with context.chain.step(name, complete) as draft:
        context.chain = context.chain.within(draft.id)
        draft.output = operation.function(context, **complete)
    return draft.output


def call(name: str, /, *, on_event: Callable[[Event], None] | None = None, **arguments: Any) -> Any:
    """Run an operation from Python, and return what `--json` would print."""
    result = run(name, arguments, Context(emit=on_event) if on_event else Context())
    return result.values() if isinstance(result, Spool) else result


def _with_defaults(name: str, operation: Operation, given: Mapping[str, Any]) -> dict[str, Any]:
    parameters = operation.parameters
    defaults = {each.name: each.default for each in parameters}
    problems = [f"takes no argument '{key}'" for key in given if key not in defaults]
    problems += [f"needs '{p.name}'" for p in parameters if p.required and p.name not in given]
    if problems:
        raise InputError(
            "carl.usage.invalid",
            f"'{name}' {' and '.join(problems)}.",
            f"Its arguments are: {', '.join(defaults)}.",
        )
    return {**defaults, **given}
