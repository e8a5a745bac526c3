"""`carl memory recall`, `remember`, `list` and `forget`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any

from carl.agent.memory import record, shelves
from carl.agent.memory.record import CHAT_AGENT, SCOPES, SHARED, Memory, origin_of, owner_of
from carl.runtime.access.places import project_of
from carl.runtime.operation import About, Context, Use, operation
from carl_core.errors import CarlError, InputError, Refused, as_carl_error
from carl_core.memory import LAYERS, ranked

LONGEST = 2000
MOST_RECALLED = 20
Shown = dict[str, Any]
Shelf = shelves.Local | shelves.Org
Scope = Annotated[str | None, About(f"Only one of {', '.join(SCOPES)}.", metavar="SCOPE")]


# The org's folder holds CARL's own records, as the database does, and no argument can name it.
@operation({"read"})
def recall(
    context: Context,
    query: Annotated[str, About("A few words on the subject.", positional=True)],
    limit: Annotated[int, About(f"How many, up to {MOST_RECALLED}.", metavar="N")] = 5,
    scope: Scope = None,
) -> list[Shown]:
    """It matches words. A memory may be stale, and one by an agent is not the person's word."""
    if not query.strip():
        raise _invalid("The query is empty.", "Give a few words. `carl memory list` shows all.")
    if limit < 1:
        raise _invalid("--limit must be at least 1.", "Try 5.")
    with _visible(context, scope) as found:
        at, memories = record.now(), list(found)
        strengths = [each.trace.strength(at) for each in memories]
        places = ranked(query[:LONGEST], [each.text for each in memories], strengths)
        best = [memories[place] for place in places[: min(limit, MOST_RECALLED)]]
        for memory in best:
            _strengthen(context, found[memory], memory.used(at))
    return [memory.shown(at) for memory in best]


def _strengthen(context: Context, shelf: Shelf, used: Memory) -> None:
    if isinstance(shelf, shelves.Local):
        shelf.put(used)
    elif shelf.writable:
        try:
            shelf.put(used)
        except CarlError as error:
            context.warn_of(error)


def _remember_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    yield Use("write")
    if arguments["scope"] == "org":
        # Other people's agents will read it, so an agent needs approval.
        effect: Any = "publish" if context.principal.is_agent else "write"
        yield Use(effect, shelves.require_org_folder(context.cwd))


@operation(_remember_effects)
def remember(
    context: Context,
    text: Annotated[str, About("One fact. `-` reads stdin.", positional=True, piped=True)],
    scope: Annotated[
        str,
        About("session, agent (this project), user (all projects) or org.", metavar="SCOPE"),
    ] = "agent",
    layer: Annotated[
        str | None,
        About(
            "By half-life: echo (5 s), attention (1 min), working (1 h), short (7 d; an agent's "
            "default), long (1 y; the person's) or permanent.",
            metavar="LAYER",
        ),
    ] = None,
) -> Shown:
    who = context.principal
    layer = layer or ("short" if who.is_agent else "long")
    _must_be_among(SCOPES, scope, "scope")
    _must_be_among(LAYERS, layer, "layer")
    if not text.strip():
        raise _invalid("There is nothing to remember.", "Give one fact.")
    if len(text) > LONGEST:
        hint = "For a document, use `carl context ingest`."
        raise _invalid(f"A memory is at most {LONGEST} characters.", hint)
    owner, project = _owner(context, scope), project_of(context)
    memory = Memory.new(text, LAYERS.index(layer), scope, owner, who.label, project)
    if memory.trace.layer > memory.ceiling:
        raise Refused(
            "carl.memory.needs_the_person",
            f"An agent's memory in the {scope} scope is at most '{LAYERS[memory.ceiling]}'.",
            "Use that layer. The person can keep it for longer with `carl memory remember`.",
        )
    if scope == "org":
        with shelves.org(shelves.require_org_folder(context.cwd), context.warn_of) as shared:
            return shelves.keep(shared, memory).shown(memory.created)
    with shelves.local() as shelf:
        return shelves.keep(shelf, memory).shown(memory.created)


def _owner(context: Context, scope: str) -> str:
    who, project = context.principal, project_of(context)
    if scope in SHARED:
        return ""
    if scope == "agent":
        return owner_of(project, who.name if who.is_agent else CHAT_AGENT)
    if who.is_agent:
        return owner_of(project, who.session or who.label)
    from carl.agent import sessions

    latest = sessions.load(sessions.find("last", context.cwd, context.warn_of)).record
    return owner_of(Path(latest.project), latest.id)


@operation({"read"})
def list_memories(context: Context, scope: Scope = None) -> list[Shown]:
    with _visible(context, scope) as found:
        at = record.now()
        return [each.shown(at) for each in found]


@operation({"write"})
def forget(
    context: Context,
    memory: Annotated[str, About("Its id, a unique prefix, or `last`.", positional=True)],
) -> Shown:
    with _visible(context, None) as found:
        named = [each for each in found if memory and each.id.startswith(memory)]
        named = [*found][:1] if memory == "last" else named
        if len(named) != 1:
            code, fault = ("ambiguous", "more than one") if named else ("not_found", "no")
            raise InputError(
                f"carl.memory.{code}",
                f"'{memory}' names {fault} memory.",
                "See `carl memory list`.",
            )
        (chosen,), who = named, context.principal
        own = (chosen.author, chosen.origin) == (who.label, origin_of(project_of(context)))
        if who.is_agent and (not own or chosen.scope == "org"):
            raise Refused(
                "carl.memory.not_yours",
                "An agent forgets only what it wrote itself in this project, and not for the org.",
                f"The person can run `carl memory forget {chosen.id[:8]}`.",
            )
        found[chosen].drop(chosen.id)
    return chosen.shown(record.now())


@contextmanager
def _visible(context: Context, scope: str | None) -> Iterator[dict[Memory, Shelf]]:
    """Newest first. The person sees all of this project's, and an agent only its own."""
    if scope is not None:
        _must_be_among(SCOPES, scope, "scope")
    with ExitStack() as stack:
        found: dict[Memory, Shelf] = {}
        if scope in (None, "org") and (shared := _org(context, stack, needed=scope == "org")):
            found |= dict.fromkeys(shared.memories.values(), shared)
        shelf = stack.enter_context(shelves.local())
        for each in shelf.starting(owner_of(project_of(context))):
            mine = not context.principal.is_agent or each.owner == _owner(context, each.scope)
            if mine and scope in (None, each.scope):
                found[each] = shelf
        yield dict(sorted(found.items(), key=lambda pair: -pair[0].created))


def _org(context: Context, stack: ExitStack, *, needed: bool) -> shelves.Org | None:
    folder = (shelves.require_org_folder if needed else shelves.org_folder)(context.cwd)
    try:
        return stack.enter_context(shelves.org(folder, context.warn_of)) if folder else None
    except (CarlError, OSError) as error:
        if needed:
            raise
        # A laptop that is away from its share still has its own memories.
        context.warn_of(as_carl_error(error))
        return None


def _must_be_among(names: Sequence[str], given: str, what: str) -> None:
    if given not in names:
        raise _invalid(f"There is no {what} '{given}'.", f"Choose from {', '.join(names)}.")


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)
