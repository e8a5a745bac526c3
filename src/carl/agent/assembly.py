"""Putting an agent together for a session: its identity, model, tools and system text."""

from decimal import Decimal
from pathlib import Path

from carl.agent import prompt
from carl.agent.catalogue import READ_ONLY, Catalogue
from carl.agent.clipping import output_limit
from carl.agent.hooks import Hooks
from carl.agent.loop import Agent
from carl.agent.rules.reading import rules_text
from carl.agent.servers import offering, store
from carl.agent.sessions import Session
from carl.agent.skills import library
from carl.agent.toolbox import Toolbox, read_only
from carl.agent.wording import Wording
from carl.llm.choosing import Choice, connect
from carl.runtime import trace, trust
from carl.runtime.access import tokens
from carl.runtime.access.tools import visible_tools
from carl.runtime.extras import require_extra
from carl.runtime.operation import Context
from carl.runtime.settings import setting
from carl_core.errors import CarlError
from carl_core.steps import Chain

NAME = "carl"


def assemble(context: Context, session: Session, choice: Choice, cap: Decimal | None) -> Agent:
    folder, intent = Path(session.record.project), session.record.intent
    trusted = trust.is_trusted(folder)
    chain = Chain(session.id, f"agent:{NAME}", trace.keep)
    caller, offered = Context(context.cwd, context.emit, ask=context.ask, chain=chain), []
    if has_tools := tokens.can_bind(folder):
        can = ["*"] if trusted else READ_ONLY
        caller.tokens = (tokens.for_session(NAME, can, folder, session.id),)
        offered = visible_tools(tokens.verify(caller.tokens[0]))
    # In the REPL, once is enough.
    told = context.ask and session.record.turns and session.record.trusted == trusted
    if not (has_tools and trusted) and not told:
        context.warn_of(_untrusted(folder) if has_tools else _at_home(folder))
    servers = store.available(folder, context.warn_of) if offering.CALL in offered else []
    if servers:
        caller.ask = offering.answering(folder, context.ask)
    catalogue = Catalogue(offered, intent, servers=servers, computer=_uses_the_computer(context))
    model = connect(
        context,
        choice,
        chain=chain,
        cap=cap,
        on=session.charge,
        spent=session.spent,
        before=session.reserve,
    )
    session.record.trusted = trusted
    toolbox = Toolbox(
        catalogue,
        caller,
        context,
        Hooks(folder, trusted=trusted),
        float(setting("tool_timeout", context.cwd)),
        output_limit(model.window),
        [] if trusted else [read_only],
    )
    rules = rules_text(folder if trusted else None, intent, context.warn_of)
    skills = ""
    if "skill.load" in offered:
        found = library.available(folder if trusted else None, context.warn_of)
        skills = library.listing(found, offered)
    wording = Wording(folder, session.id)
    system = prompt.system_text(has_tools, catalogue.more, rules, trusted, skills, wording)
    return Agent(model, system, toolbox, session, context)


def _uses_the_computer(context: Context) -> bool:
    if setting("computer_use", context.cwd) != "on":
        return False
    try:
        require_extra("browser")
    except CarlError as error:
        context.warn_of(CarlError(error.code, f"computer_use is on. {error.message}", error.hint))
        return False
    return True


def _untrusted(folder: Path) -> CarlError:
    return CarlError(
        "carl.trust.read_only",
        f"{folder} isn't trusted: the agent only reads, and loads none of its settings or rules.",
        "`carl trust acknowledge` changes that.",
    )


def _at_home(folder: Path) -> CarlError:
    return CarlError(
        "carl.agent.no_project",
        f"The agent has no tools in {folder}, which holds your whole home.",
        "Start CARL in a project's folder.",
    )
