"""`carl ask`: one turn of a session. The REPL takes each of its turns through this too."""

from collections.abc import Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from carl.agent import sessions
from carl.agent.intent import INTENTS, classify
from carl.llm import choosing, costs
from carl.runtime import gate, trust
from carl.runtime.access import approvals
from carl.runtime.access.allowances import parse_dollars
from carl.runtime.operation import About, Context, Event, Use, operation
from carl.runtime.settings import setting
from carl_core.errors import CarlError, InputError, as_carl_error
from carl_core.redaction import excerpt

if TYPE_CHECKING:
    from carl.agent.loop import Agent

Provider = Annotated[
    str | None, About(f"One of {', '.join(choosing.PROVIDERS)}.", metavar="PROVIDER")
]
ChatModel = Annotated[str | None, About("The provider's name for the model.", metavar="MODEL")]
Budget = Annotated[str | None, About("The most that the session may cost.", metavar="DOLLARS")]
Result = dict[str, Any]

ENDINGS = {
    "done": (0, ""),
    "empty": (1, "The model's reply was empty."),
    "length": (1, "The reply ran out of tokens."),
    "refusal": (1, "The model declined to answer."),
    "denials": (3, "The turn was ended after five rounds of nothing but denials."),
    "repeating": (1, "The turn was ended because the model kept repeating a call."),
    "stuck": (1, "The turn was ended after ten rounds in which no call could be run."),
    "rounds": (1, "The turn was ended after 500 rounds of tool calls."),
}


def chat_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    # It makes the agent's identity.
    yield from (Use("govern"), Use("write"))
    id = arguments["session"] and sessions.find(arguments["session"], context.cwd, context.warn_of)
    chosen = flags_for(id, arguments["provider"], arguments["model"])
    yield from choosing.uses(choosing.require(context, **chosen))


def flags_for(id: str | None, provider: str | None, model: str | None) -> dict[str, str | None]:
    """A session that was begun with a local model mustn't go to a hosted one for want of a flag."""
    before = sessions.record_of(id).chosen if id else {"provider": None, "model": None}
    if provider and provider != before["provider"]:
        return {"provider": provider, "model": model}
    return before | ({"model": model} if model else {})


@operation(chat_effects, exit_code=lambda result: ENDINGS[result["stop"]][0], stops_safely=True)
def ask(
    context: Context,
    prompt: Annotated[str | None, About("What to ask, or have done.", positional=True)] = None,
    attach: Annotated[
        str | None, About("Text to go with it. By default, what is piped in.", metavar="TEXT")
    ] = None,
    session: Annotated[
        str | None, About("Go on with this session: an id, or `last`.", metavar="ID")
    ] = None,
    provider: Provider = None,
    model: ChatModel = None,
    max_budget_usd: Budget = None,
    allow_minutes: Annotated[
        float | None, About("Let it train and run sandboxed code this long, unasked.", metavar="N")
    ] = None,
    intent: Annotated[
        str | None, About(f"For a new session: {', '.join(INTENTS)}.", metavar="KIND")
    ] = None,
) -> Result:
    if not (prompt or "").strip():
        prompt, attach = attach, None
    if not (prompt and prompt.strip()):
        raise InputError("carl.usage.invalid", "There is no prompt.", 'Try carl -p "a question".')
    if intent not in (None, *INTENTS):
        hint = f"Choose from {', '.join(INTENTS)}."
        raise InputError("carl.usage.invalid", f"There is no intent '{intent}'.", hint)
    id = session and sessions.find(session, context.cwd, context.warn_of)
    chosen = flags_for(id, provider, model)
    if not id:
        title = excerpt(" ".join(prompt[:1000].split()), 80)
        here = context.cwd.resolve()
        id = sessions.create(trust.folder_of(here), here, intent or classify(prompt), title).id
    try:
        with sessions.held(id) as held:
            agent = open_agent(context, held, chosen, max_budget_usd)
            if allow_minutes is not None:
                granted = {"session": id, "purposes": ["train", "exec"], "minutes": allow_minutes}
                gate.run("allowance.grant", granted, Context(context.cwd, tokens=context.tokens))
            return _turn(context, agent, prompt, attach)
    except BaseException as cause:
        error = as_carl_error(cause)
        if not session and not sessions.load(id).transcript:
            sessions.delete(id)
        else:
            error.context = {"session": id, **error.context}
        if error is cause:
            raise
        raise error from cause


def budget(context: Context, flag: str | None) -> Decimal | None:
    given = setting("max_budget_usd", context.cwd, flag)
    return parse_dollars(given, "--max-budget-usd") if given else None


def open_agent(
    context: Context, session: sessions.Session, chosen: dict[str, str | None], cap: str | None
) -> "Agent":
    from carl.agent.assembly import assemble

    if not context.cwd.resolve().is_relative_to(session.record.project):
        raise InputError(
            "carl.session.elsewhere",
            f"Session {session.id[:8]} belongs to {session.record.project}.",
            "Go on with it from that folder.",
        )
    record, choice = session.record, choosing.require(context, **chosen)
    if record.provider and not chosen["provider"]:
        _notice_a_move(context, record, choice)
    agent = assemble(context, session, choice, budget(context, cap or record.cap))
    record.chosen, record.cap, record.host = chosen, cap or record.cap, choice.host
    session.record.provider, session.record.model = agent.model.provider, agent.model.name
    return agent


def _notice_a_move(context: Context, record: sessions.Record, choice: choosing.Choice) -> None:
    """The whole history goes with it, so that must be the person's doing."""
    if (record.provider, record.host) == (choice.provider, choice.host):
        return
    was, now = (" at ".join(filter(None, (it.provider, it.host))) for it in (record, choice))
    fault = f"Session {record.id[:8]} was held with {was}, and would now go to {now}."
    lapsed = record.trusted and not trust.is_trusted(Path(record.project))
    if lapsed or not setting("provider", context.cwd):
        mend = "`carl trust acknowledge` loads the project's settings again. " * lapsed
        raise InputError(
            "carl.session.moved", fault, f"{mend}To move it, pass --provider {choice.provider}."
        )
    context.warn_of(CarlError("carl.session.moved", fault.replace("would now go", "now goes")))


def _turn(context: Context, agent: "Agent", prompt: str, attach: str | None) -> Result:
    from carl.agent.noticing import noticing
    from carl.agent.trajectories import keeping

    session, record = agent.session, agent.session.record
    parts = [agent.toolbox.fitted(prompt)]
    if attach and attach.strip():
        parts.append(f"<attached>\n{agent.toolbox.fitted(attach)}\n</attached>")
    here = str(context.cwd.resolve())
    if here != (record.cwd if record.turns else record.project):
        parts.append(f"(Paths now start at the working folder, {here}.)")
    if context.ask:
        # The person has spoken since their no, and is there to be asked.
        approvals.lapse_rejections(session.id)
    record.cwd, record.turns = here, record.turns + 1
    about = {"session": session.id, "intent": record.intent}
    about |= {"provider": agent.model.provider, "model": agent.model.name}
    context.emit(Event("session", f"Session {session.id}", about))
    start, charged = len(session.transcript), len(session.charges)
    try:
        with keeping.turn(agent) as kept, noticing(context, agent, prompt) as calls:
            kept.stop = stop = agent.turn("\n\n".join(parts))
    finally:
        agent.report_usage()
    if ending := ENDINGS[stop][1]:
        context.warn_of(CarlError(f"carl.agent.{stop}", ending))
    replies = [each for each in session.transcript[start:] if each.role == "assistant"]
    return about | {
        "answer": "" if stop == "empty" else replies[-1].text,
        "stop": stop,
        "tool_calls": calls,
        "cost": costs.summary(session.charges[charged:]),
        "session_cost": costs.summary(session.charges),
    }
