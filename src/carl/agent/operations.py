"""`carl ask`, `carl status` and `carl session`."""

from dataclasses import asdict
from typing import Annotated, Any

from carl.agent import sessions
from carl.agent.chatting import (
    Budget,
    ChatModel,
    Provider,
    ask,
    chat_effects,
    flags_for,
    open_agent,
)
from carl.llm import choosing, costs
from carl.runtime import registry, trust
from carl.runtime.access import identities
from carl.runtime.operation import About, Context, operation
from carl.runtime.project import find_project

__all__ = ["ask"]

Result = dict[str, Any]
Reference = Annotated[str, About("A session's id, a unique prefix, or `last`.", positional=True)]


@operation({"read"}, looks_at_record=True)
def status(context: Context, provider: Provider = None, model: ChatModel = None) -> Result:
    folder, choice = trust.folder_of(context.cwd), choosing.choose(context, provider, model)
    known = registry.known_runs(context.cwd, everywhere=False)
    runs = registry.newest_first(known, context.warn_of)
    return {
        "folder": str(folder),
        "is_project": find_project(context.cwd) is not None,
        "trust": trust.standing(folder),
        "provider": choice and choice.provider,
        "model": choice and choice.model,
        "runs": len(runs),
        "last_run": runs[0] if runs else None,
        "live_runs": [each for each in runs if each["status"] == "running"],
    }


@operation({"read"}, looks_at_record=True)
def list_sessions(
    context: Context,
    everywhere: Annotated[bool, About("Include other projects' sessions.", flag="--all")] = False,
) -> list[Result]:
    return [*map(asdict, sessions.listed(None if everywhere else context.cwd, context.warn_of))]


@operation({"read"}, looks_at_record=True)
def show_session(context: Context, session: Reference = "last") -> Result:
    from carl.agent import seeing

    found = sessions.load(sessions.find(session, context.cwd, context.warn_of))
    messages = [
        {key: value for key, value in asdict(each).items() if key not in ("native", "images")}
        for each in found.transcript
    ]
    for each, message in zip(messages, found.transcript, strict=True):
        each["calls"] = list(each["calls"])
        if message.images:
            each["images"] = [str(seeing.file_of(found.id, it)) for it in message.images]
    return asdict(found.record) | {"cost": costs.summary(found.owed), "messages": messages}


# At a terminal, the command goes on into the REPL with what this returns.
resume_session = show_session


@operation(chat_effects, stops_safely=True)
def compact_session(
    context: Context,
    session: Reference = "last",
    provider: Provider = None,
    model: ChatModel = None,
    max_budget_usd: Budget = None,
) -> Result:
    from carl.agent.loop import UNANSWERED

    with sessions.held(sessions.find(session, context.cwd, context.warn_of)) as held:
        agent = open_agent(context, held, flags_for(held.id, provider, model), max_budget_usd)
        agent.answer_open_calls(UNANSWERED)
        before, compacted = agent.window.used(held), agent.window.compact(held)
        agent.report_usage()
        sizes = {"tokens_before": before, "tokens_after": agent.window.used(held)}
        return {"session": held.id, "compacted": compacted, **sizes}


@operation({"govern"})
def delete_session(context: Context, session: Reference) -> Result:
    from carl.agent.memory.noting import forget_session

    id = sessions.find(session, context.cwd, context.warn_of)
    sessions.delete(id)
    forget_session(id)
    identities.revoke_session(id)
    return {"id": id, "deleted": True}
