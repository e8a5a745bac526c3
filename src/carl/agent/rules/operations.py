"""`carl rules` and `carl commit`."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from carl.agent.intent import INTENTS
from carl.agent.rules import adding, files, reading
from carl.llm import choosing
from carl.runtime import trust
from carl.runtime.access.places import Places, project_of
from carl.runtime.operation import About, Context, Use, by_budget, operation
from carl_core.errors import CarlError, InputError, Refused

Result = dict[str, Any]


def _in_project(project: Path) -> list[Path]:
    """A link that leads elsewhere is never followed, so there is nothing to declare for it."""
    return [each for each in adding.candidates(project) if Places(project).of(each) == "rules"]


def _show_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    yield Use("read")
    if trust.is_trusted(project := project_of(context)):
        yield from (Use("read", each) for each in _in_project(project))


@operation(_show_effects)
def show(
    context: Context,
    intent: Annotated[
        str, About(f"For a session of this kind: {', '.join(INTENTS)}.", metavar="KIND")
    ] = "free",
) -> Result:
    _check_intent(intent)
    project = project_of(context)
    trusted = trust.is_trusted(project)
    found = reading.sources(project if trusted else None, intent, context.warn_of)
    return {
        "intent": intent,
        "sources": [*map(asdict, found)],
        "untrusted": [] if trusted else [*map(str, files.present(project))],
    }


def _commit_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    if context.principal.is_agent and (arguments["user"] or arguments["from_session"]):
        raise Refused(
            "carl.rules.needs_the_person",
            "Only the person writes their own rules, or draws lessons from a session.",
            "Give the lesson itself, for this project.",
        )
    yield Use("write")
    if arguments["from_session"] and arguments["pick"] is None:
        from carl.agent import sessions
        from carl.agent.rules import lessons

        id = sessions.find(arguments["lesson"] or "last", context.cwd, context.warn_of)
        if choice := lessons.reader(context, id, arguments["provider"]):
            yield from choosing.uses(choice)
        return
    for file in adding.candidates(None) if arguments["user"] else _in_project(project_of(context)):
        yield from (Use("read", file), Use("write", file))


@operation(_commit_effects, chat_cap=by_budget)
def commit(
    context: Context,
    lesson: Annotated[
        str | None,
        About(
            "One rule. `-` reads stdin. With --from-session: a session, by default the last.",
            positional=True,
            piped=True,
        ),
    ] = None,
    intent: Annotated[
        str | None, About(f"Only for sessions of this kind: {', '.join(INTENTS)}.", metavar="KIND")
    ] = None,
    user: Annotated[bool, About("Add it to your own rules, for every project.")] = False,
    from_session: Annotated[bool, About("Propose lessons from a session. Write none.")] = False,
    pick: Annotated[
        str | None, About("With --from-session: add these proposals, or `all`.", metavar="1,3")
    ] = None,
    provider: Annotated[str | None, About("Who proposes them.", metavar="PROVIDER")] = None,
    max_budget_usd: Annotated[
        str | None, About("The most that the session may cost, with this.", metavar="DOLLARS")
    ] = None,
) -> Result:
    """Add only what the person asked to have kept. Pass `lesson`, and `intent` if it has one."""
    _check_intent(intent)
    result: Result = {"file": None, "added": [], "known": []}
    given = [lesson or ""]
    if from_session:
        from carl.agent import sessions
        from carl.agent.rules import lessons

        id = result["session"] = sessions.find(lesson or "last", context.cwd, context.warn_of)
        if pick is None:
            return result | lessons.propose(context, id, provider, max_budget_usd)
        given = lessons.picked(id, pick)
    elif pick is not None:
        raise InputError("carl.usage.invalid", "--pick needs --from-session.", "Pass both.")
    who, project = context.principal, None if user else project_of(context)
    wanted = [adding.Lesson.of(each, intent, who.label if who.is_agent else None) for each in given]
    file, added = adding.add(wanted, project)
    _warn_if_unheard(context, project, wanted[0])
    known = [each.marked for each in wanted if each not in added]
    return result | {"file": str(file), "added": [each.marked for each in added], "known": known}


def _warn_if_unheard(context: Context, project: Path | None, lesson: adding.Lesson) -> None:
    if project and not trust.is_trusted(project):
        message = f"{project} isn't trusted, so the agent doesn't load its rules."
        hint = "`carl trust acknowledge` changes that."
        context.warn_of(CarlError("carl.rules.untrusted", message, hint))
        return
    # Lessons come last, so they are the first to be cut.
    reading.sources(project, min(lesson.intents), context.warn_of)


def _check_intent(intent: str | None) -> None:
    if intent not in (None, *INTENTS):
        hint = f"Choose from {', '.join(INTENTS)}."
        raise InputError("carl.usage.invalid", f"There is no intent '{intent}'.", hint)
