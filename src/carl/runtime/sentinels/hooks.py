"""What the gate calls around each step of an agent."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from carl.runtime.operation import Context, Use
from carl.runtime.sentinels import baseline, commands, results, runners, store
from carl_core.errors import Refused


def before_step(context: Context) -> None:
    """The first step of a session takes its baseline. For the others this is one query."""
    session, project = context.principal.session, context.principal.project
    if session and project and store.baseline_project(session, project) is None:
        store.keep_baseline(session, baseline.take(project))


def after_step(
    context: Context, name: str, arguments: Mapping[str, Any], uses: Sequence[Use], result: Any
) -> None:
    """Raises `Refused` if what the result tells of isn't so."""
    if not isinstance(result, Mapping):
        return
    if name in commands.REPORTS:
        _observe(context, name, arguments, result)
    if trips := results.trips(name, uses, result):
        first = trips[0]
        error = Refused(
            "carl.sentinel.tripped",
            f"The result of {name} doesn't hold. Expected {first['expected']}; "
            f"found {first['found']}.",
            f"See {first['evidence']}.",
        )
        error.context = {"trips": trips}
        raise error


def _observe(
    context: Context, name: str, arguments: Mapping[str, Any], result: Mapping[str, Any]
) -> None:
    session, step, argv = context.principal.session, context.chain.parent, result["argv"]
    assert session and step
    tree = None
    may_be_tests = runners.runner(argv) or runners.is_usual(argv)
    may_be_tests = may_be_tests or argv == store.required(session).get("tests")
    if name in commands.STARTS and may_be_tests:
        project = store.baseline_project(session, context.principal.project)
        tree = commands.tree_digest(baseline.listing(Path(project))) if project else None
    store.observe(step, session, vars(commands.of(arguments, result, tree)))
