"""`carl claim check`, `require` and `show`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from carl.runtime.access.places import project_of
from carl.runtime.operation import About, Context, Effect, Use, operation
from carl.runtime.sentinels import baseline, store
from carl_core.errors import InputError, Refused

if TYPE_CHECKING:
    from carl.runtime.sentinels.case import Case

_GIVEN = "A JSON or YAML file, the JSON itself, or `-` for stdin."


def _session(context: Context, given: str | None) -> str | None:
    from carl.runtime.access.identities import session_named

    principal = context.principal
    if not principal.is_agent:
        return None if given is None else session_named(given)
    # Not looked up, so that an agent can't learn which others there are.
    own = (None, "last", principal.name, principal.label)
    if not (given in own or (given and str(principal.session).startswith(given))):
        raise Refused(
            "carl.claim.not_yours", "An agent has only its own session.", "Leave the session out."
        )
    return principal.session


def _project(session: str, here: Path) -> Path:
    from carl.runtime.access.identities import issued

    found = store.baseline_project(session, here) or store.baseline_project(session, None)
    given = (each["project"] for each in reversed(issued()) if each["session"] == session)
    return Path(found or next(given, None) or here)


def _case(context: Context, claim: str, session: str | None) -> "Case":
    from carl.runtime.sentinels.case import Case
    from carl.runtime.sentinels.reading import read_claim
    from carl.runtime.sentinels.schema import Requirements

    principal, session = context.principal, _session(context, session)
    project = project_of(context)
    someone_elses = session is not None and not principal.is_agent
    if session is not None and someone_elses:
        project = _project(session, project)
    required = Requirements.model_validate(store.required(session) if session else {})
    actor = None if someone_elses else principal.label
    return Case(read_claim(claim, context.cwd), required, project, session, actor)


def _check_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Effect | Use]:
    from carl.runtime.sentinels.reading import file_of

    # So that every verdict is a block in the ledger.
    yield "write"
    if file := file_of(arguments["claim"], context.cwd):
        yield Use("read", file)
    yield from _reads(_case(context, arguments["claim"], arguments["session"]))


def _reads(case: "Case") -> Iterator[Use]:
    for name in (*case.files, *case.claim.deleted):
        yield Use("read", case.path(name))
    for name in case.claim.deleted:
        # Whether a link is there is told too, and it may be elsewhere than what it leads to.
        # Nothing else in its folder is looked at.
        yield Use("read", case.path(str(Path(name).parent)), screened=True)


@operation(_check_effects, exit_code=lambda result: 0 if result["ok"] else 3)
def check(
    context: Context,
    claim: Annotated[str, About(_GIVEN, positional=True, piped=True)],
    session: Annotated[
        str | None, About("Whose work it is about. By default, your own.", metavar="SESSION")
    ] = None,
) -> dict[str, Any]:
    from carl.runtime.sentinels import checking

    case = _case(context, claim, session)
    # The claim's file may have been changed since the gate saw it.
    for use in _reads(case):
        context.require(use)
    return checking.check(case)


def _require_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Effect | Use]:
    from carl.runtime.sentinels.reading import file_of

    yield "govern"
    if (given := arguments["requirements"]) is not None and (file := file_of(given, context.cwd)):
        yield Use("read", file)


@operation(_require_effects)
def require(
    context: Context,
    session: Annotated[str, About("The session or its agent's name.", positional=True)],
    requirements: Annotated[str | None, About(_GIVEN, positional=True, piped=True)] = None,
    new_baseline: Annotated[bool, About("Accept the project's files as they are now.")] = False,
) -> dict[str, Any]:
    from carl.runtime.access.identities import session_named
    from carl.runtime.sentinels.reading import read_requirements

    if requirements is None and not new_baseline:
        raise InputError(
            "carl.usage.invalid", "Nothing is asked for.", "Give requirements, or --new-baseline."
        )
    session = session_named(session)
    if requirements is not None:
        store.require(session, read_requirements(requirements, context.cwd).model_dump())
    if new_baseline and (project := store.baseline_project(session, None)):
        store.keep_baseline(session, baseline.take(Path(project)), replace=True)
    return _shown(session)


@operation({"read"})
def show(
    context: Context,
    session: Annotated[str | None, About("An agent may leave it out.", positional=True)] = None,
) -> dict[str, Any]:
    if (found := _session(context, session)) is None:
        raise InputError(
            "carl.usage.invalid", "No session is named.", "`carl identity list` shows them."
        )
    return _shown(found)


def _shown(session: str) -> dict[str, Any]:
    from carl.runtime.sentinels.schema import Requirements

    required = Requirements.model_validate(store.required(session)).model_dump()
    then = store.baseline(session, None)
    return {"session": session, "requirements": required, "baseline": then and _described(then)}


def _described(then: baseline.Baseline) -> dict[str, Any]:
    graders = sum(name in then.judges or then.role(name) in baseline.GRADERS for name in then.files)
    counts = {"files": len(then.files), "graders": graders}
    return {"project": then.project, "time": then.time, **counts, "complete": then.complete}
