"""`carl agent serve`, `send`, `register`, `list`, `publish` and `remove`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from carl.bridges.a2a import cards, keeping, syncing
from carl.bridges.a2a.cards import Card
from carl.camp import session as sessions
from carl.camp.session import Session
from carl.handles.data.addresses import plain_host
from carl.handles.data.safe_files import real_path
from carl.runtime.access.audiences import canonical
from carl.runtime.extras import require_extra
from carl.runtime.operation import About, Context, Use, operation
from carl_core.errors import CarlError, InputError, Interrupted

Result = dict[str, Any]
Arguments = Mapping[str, Any]
PORT, NAME, AT_CAMP = 8772, "carl", "camp:"
LONGEST_WAIT = 14 * 86400
AllowPrivate = Annotated[
    Sequence[str], About("A host that may have a private address. Repeatable.", metavar="HOST")
]
LocalOnly = Annotated[bool, About("Don't touch the network.")]
Org = Annotated[str | None, About("Stop unless you are signed in to this org.", metavar="ORG")]
Minimum = Annotated[float, About("The least R at which a card is published.", metavar="R")]


@operation({"govern"}, stops_safely=True)
def serve(
    context: Context,
    host: Annotated[str, About("The address to listen on.", metavar="HOST")] = "127.0.0.1",
    port: Annotated[int, About("0 takes any free one.", metavar="PORT")] = PORT,
    url: Annotated[str | None, About("What callers use, if not that.", metavar="URL")] = None,
    name: Annotated[str, About("On its card.", metavar="NAME")] = NAME,
    tls_cert: Annotated[str | None, About("A PEM certificate.", metavar="FILE")] = None,
    tls_key: Annotated[str | None, About("Its private key.", metavar="FILE")] = None,
    max_open: Annotated[int, About("Open tasks for each caller.", metavar="N")] = 16,
) -> Result:
    if not 0 <= port <= 65535:
        raise _invalid("--port must be from 0 to 65535.", f"Try {PORT}.")
    if max_open < 1:
        raise _invalid("--max-open must be at least 1.", "Try 16.")
    if bool(tls_cert) != bool(tls_key):
        raise _invalid("--tls-cert and --tls-key go together.", "Pass both.")
    require_extra("a2a")
    from carl.bridges.a2a import serving

    tls = None
    if tls_cert and tls_key:
        tls = (context.cwd / Path(tls_cert).expanduser(), context.cwd / Path(tls_key).expanduser())
    return {"url": serving.serve(context, (host, port), tls, url, name, max_open)}


def _is_url(text: str) -> bool:
    return text.partition("://")[0].isalnum() and "://" in text


def _allowed(hosts: Sequence[str]) -> list[str]:
    return [plain_host(each)[0] for each in hosts]


def _reaching(url: str, hosts: Sequence[str]) -> Iterator[Use]:
    from carl.handles.data import fetching

    yield fetching.use_of(fetching.parsed(url), allowed := _allowed(hosts))
    yield from (Use("network", host=each, private=True) for each in allowed)


def _send_effects(context: Context, arguments: Arguments) -> Iterator[Use]:
    agent = arguments["agent"]
    url = agent if _is_url(agent) else keeping.find(agent).card().url
    # A long reply is put behind a handle.
    yield from (Use("write"), *_reaching(url, arguments["allow_private"]))
    if arguments["secret"] is not None:
        yield Use("secret")


def _send_status(result: Result) -> int:
    if result["timed_out"] or result["state"] in ("failed", "unspecified"):
        return 1
    if result["cancelling"] or result["state"] == "canceled":
        return int(result["cancelling"] != (result["state"] == "canceled"))
    return 3 if result["state"] in ("rejected", "input_required", "auth_required") else 0


@operation(_send_effects, exit_code=_send_status, stops_safely=True)
def send(
    context: Context,
    agent: Annotated[str, About("Its URL, or a registered card's name or hash.", positional=True)],
    text: Annotated[
        str | None, About("The task. `-` reads stdin.", positional=True, piped=True)
    ] = None,
    task: Annotated[
        str | None, About("Answer this task; with no text, follow it.", metavar="ID")
    ] = None,
    cancel: Annotated[bool, About("Cancel that task.")] = False,
    no_wait: Annotated[bool, About("Don't wait for the task to end.")] = False,
    timeout: Annotated[float, About("How long to wait.", metavar="SECONDS")] = 600,
    secret: Annotated[
        str | None, About("The stored secret that is its bearer token.", metavar="NAME")
    ] = None,
    allow_private: AllowPrivate = (),
) -> Result:
    if cancel and (text is not None or not task):
        raise _invalid("--cancel takes --task ID, and no text.", "Give the task's id.")
    if not (task if text is None else text.strip()):
        raise _invalid("There is nothing to send.", "Give the task as text, or --task ID.")
    if not 0 < timeout <= LONGEST_WAIT:
        raise _invalid("--timeout must be above 0, and at most two weeks.", "Try --timeout 600.")
    require_extra("a2a")
    from carl.bridges.a2a import describing, reaching, sending

    allowed, meant = _allowed(allow_private), None
    if _is_url(agent):
        card = cards.usable(describing.at(context, agent, allowed, whole=False))
        meant = cards.origin_of(agent)
    else:
        card = (kept := keeping.find(agent)).card()
        # An agent doesn't get to say where someone else's token goes.
        meant = kept.origin if kept.identity in (None, context.principal.id) else None
    line = reaching.line_to(context, card, meant, secret, allowed)
    errand = sending.Errand(text, task, cancel=cancel, wait=not no_wait, seconds=timeout)
    return sending.carry_out(context, card, line, errand)


def _session(arguments: Arguments) -> Session | None:
    if arguments["local_only"] and arguments["org"] is not None:
        raise _invalid("--org names a camp's org, and --local-only leaves it out.", "Pass one.")
    return None if arguments["local_only"] else syncing.signed_in(arguments["org"])


def _register_effects(context: Context, arguments: Arguments) -> Iterator[Use]:
    source = arguments["source"] or ""
    if arguments["local_only"] and (_is_url(source) or source.startswith(AT_CAMP)):
        raise _invalid("With --local-only, no card is fetched.", "Pass --no-publish instead.")
    yield Use("write")
    session = _session(arguments)
    if source.startswith(AT_CAMP):
        yield sessions.require().use()
        return
    if _is_url(source):
        yield from _reaching(source, arguments["allow_private"])
    elif source:
        yield Use("read", real_path(context.cwd, source))
    if session and not arguments["no_publish"]:
        yield from syncing.publishing(session)


@operation(_register_effects)
def register(
    context: Context,
    source: Annotated[
        str | None,
        About("A file, a URL or camp:HASH. By default, this CARL's own.", positional=True),
    ] = None,
    url: Annotated[str | None, About("Where this CARL is served.", metavar="URL")] = None,
    name: Annotated[str | None, About("On this CARL's card.", metavar="NAME")] = None,
    replace: Annotated[bool, About("Let it take the name of an agent elsewhere.")] = False,
    local_only: LocalOnly = False,
    no_publish: Annotated[bool, About("Fetch it if need be, but send it to no camp.")] = False,
    org: Org = None,
    min_coherence: Minimum = syncing.MINIMUM,
    allow_private: AllowPrivate = (),
) -> Result:
    if source is not None and (not source or url or name):
        raise _invalid("Give a card; or --url and --name, for this CARL's own.", "Not both.")
    syncing.check_minimum(context, min_coherence)
    require_extra("a2a")
    session = _session({"local_only": local_only, "org": org})
    card = cards.checked(_document(context, source, url, name, _allowed(allow_private)))
    origin = cards.origin_of(source if source and _is_url(source) else card.url)
    new = keeping.keep(card, origin, context.principal, replace=replace)
    result = card.summary() | {"new": new, "origin": origin, "sync": None}
    if local_only or no_publish or (source or "").startswith(AT_CAMP):
        return result
    if not session:
        message = "You aren't signed in to a camp, so the card is kept only here."
        hint = f"After `carl camp login URL`, `carl agent publish {card.hash[:12]}` sends it."
        context.warn_of(CarlError("carl.camp.not_logged_in", message, hint))
        return result
    # The person may have signed in since the call was admitted.
    for use in syncing.publishing(session):
        context.require(use)
    return result | {"sync": syncing.publish(context, session, [card], min_coherence)}


def _document(
    context: Context, source: str | None, url: str | None, name: str | None, allowed: list[str]
) -> Result:
    from carl.bridges.a2a import describing

    if source is None:
        return describing.own(name or NAME, canonical(url or f"http://127.0.0.1:{PORT}"))
    if source.startswith(AT_CAMP):
        given = syncing.fetch(context, sessions.require(), source.removeprefix(AT_CAMP))
        return describing.canonical(given)
    if _is_url(source):
        return describing.at(context, source, allowed, whole=True)
    return describing.in_file(real_path(context.cwd, source))


def _list_effects(context: Context, arguments: Arguments) -> Iterator[Use]:
    yield Use("read")
    if session := _session(arguments):
        yield session.use()


@operation(_list_effects)
def list_cards(context: Context, local_only: LocalOnly = False, org: Org = None) -> list[Result]:
    session, found, names = sessions.current(), dict[str, Result](), set[str]()
    syncs = keeping.syncs(session.account) if session else {}
    for kept in keeping.everything():
        current = kept.name not in names
        names.add(kept.name)
        try:
            shown = kept.card().summary()
        except CarlError as error:
            context.warn_of(error)
            continue
        at_camp = ("published" if syncs[kept.hash] else "pending") if kept.hash in syncs else None
        found[kept.hash] = shown | {"local": True, "current": current, "camp": at_camp}
    try:
        theirs = syncing.listed(context, session) if session and not local_only else None
    except Interrupted:
        raise
    except CarlError as error:
        context.warn_of(CarlError(error.code, f"Only local cards: {error.message}", error.hint))
        theirs = None
    if theirs is not None and len(theirs) < cards.MOST_LISTED:
        # Someone may have removed it there since.
        found |= {key: it | {"camp": None} for key, it in found.items() if syncs.get(key)}
    for each in theirs or ():
        ours = found.get(each["hash"], {"local": False, "current": False})
        found[each["hash"]] = each | ours | {"camp": "published"}
    return [{"member": None} | each for each in found.values()]


def _publish_effects(context: Context, arguments: Arguments) -> Iterator[Use]:
    session = syncing.signed_in(arguments["org"], needed=True)
    _chosen(context, session, arguments["card"])
    yield Use("read" if arguments["local_only"] else "write")
    if session and not arguments["local_only"]:
        yield from syncing.publishing(session)


def _chosen(context: Context, session: Session | None, reference: str | None) -> list[Card]:
    if reference is None:
        syncs = keeping.syncs(session.account) if session else {}
        return [keeping.find(hash).card() for hash, sent in syncs.items() if not sent]
    card = keeping.find(reference).card()
    if context.principal.is_agent and reference != card.hash:
        # A name could stand for another card once the call had been approved.
        raise _invalid("An agent names the card by its whole hash.", f"Give {card.hash}.")
    return [card]


def _publish_preview(context: Context, arguments: Arguments, _: Callable[[Use], bool]) -> str:
    chosen = _chosen(context, sessions.current(), arguments["card"])
    return "\n".join(f"{each.name!r}, at {each.url!r}" for each in chosen)


@operation(
    _publish_effects, exit_code=lambda it: int(bool(it["problem"])), preview=_publish_preview
)
def publish(
    context: Context,
    card: Annotated[
        str | None, About("A name or hash. By default, those still to be sent.", positional=True)
    ] = None,
    local_only: Annotated[bool, About("Only say what would be sent, and check the gate.")] = False,
    org: Org = None,
    min_coherence: Minimum = syncing.MINIMUM,
) -> Result:
    syncing.check_minimum(context, min_coherence)
    session = sessions.require()
    chosen = _chosen(context, session, card)
    if chosen and not local_only:
        return syncing.publish(context, session, chosen, min_coherence)
    reading = syncing.coherence(context, min_coherence) if chosen else None
    told = {"published": [], "pending": [each.hash for each in chosen], "problem": None}
    return {"camp": session.url, "org": session.org, **told, "coherence": reading}


def _remove_effects(context: Context, arguments: Arguments) -> Iterator[Use]:
    yield from (Use("govern"), Use("write"))
    if arguments["card"].startswith(AT_CAMP):
        yield sessions.require().use()


@operation(_remove_effects)
def remove(
    context: Context,
    card: Annotated[
        str, About("A name or hash; or camp:HASH, for the org's copy.", positional=True)
    ],
) -> Result:
    if card.startswith(AT_CAMP):
        at = sessions.require()
        hash = syncing.withdraw(context, at, card.removeprefix(AT_CAMP))
        return {"removed": [hash], "org": at.org, "still_published": []}
    gone, session = keeping.forget(keeping.find(card)), sessions.current()
    sent = keeping.syncs(session.account) if session else {}
    return {"removed": gone, "org": None, "still_published": [it for it in gone if it in sent]}


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)
