"""`carl mcp add`, `list`, `remove` and `call`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from carl.agent.servers import pinning, pool, results, setup, store
from carl.agent.servers.store import Server
from carl.runtime import trust
from carl.runtime.access.places import project_of
from carl.runtime.operation import About, Context, Use, operation
from carl.runtime.settings import setting
from carl_core.errors import CarlError, InputError, Refused
from carl_core.redaction import excerpt

Result = dict[str, Any]
Arguments = Mapping[str, Any]
Name = Annotated[str, About("Your name for the server.", positional=True)]
_SETUP = ("command", "url", "env", "secret", "bearer")


def _to_add(context: Context, given: Arguments) -> Server:
    """With only a name, it is the one that was added before."""
    from carl.runtime.access.tokens import can_bind

    project = None if given["user"] else project_of(context)
    file = store.file_of(given["name"], project)
    if not any(given[key] for key in _SETUP):
        for each in filter(Path.exists, (file, store.file_of(given["name"], None))):
            before = store.read(each)
            return replace(before, files=setup.fingerprints(before.command))
    if project and not can_bind(project):
        message = f"The agent has no tools in {project}, which holds your whole home."
        raise InputError("carl.agent.no_project", message, "Pass --user, or add it in a project.")
    return setup.described(context.cwd, project, given)


def _add_effects(context: Context, arguments: Arguments) -> Iterator[Use]:
    yield Use("govern")
    yield from setup.uses(_to_add(context, arguments), project_of(context))


# The step has the setup in its result, by when it is known to hold no secret.
@operation(_add_effects, stops_safely=True, unrecorded=("env", "secret"))
def add(
    context: Context,
    name: Name,
    command: Annotated[
        Sequence[str],
        About("The program and its arguments, after `--`.", None, "COMMAND", positional=True),
    ] = (),
    url: Annotated[str | None, About("Its streamable HTTP address.", metavar="URL")] = None,
    secret: Annotated[
        Sequence[str],
        About("Give the program a stored secret. May be repeated.", metavar="VARIABLE=NAME"),
    ] = (),
    env: Annotated[
        Sequence[str],
        About("Give it a variable that is no secret. May be repeated.", metavar="VARIABLE=VALUE"),
    ] = (),
    bearer: Annotated[
        str | None, About("The stored secret to send to the URL as its token.", metavar="NAME")
    ] = None,
    allow: Annotated[
        Sequence[str],
        About(
            "A tool, or a pattern, that the chat calls unasked. May be repeated.", metavar="TOOL"
        ),
    ] = (),
    user: Annotated[bool, About("For all your projects, not only this one.")] = False,
) -> Result:
    given = dict(zip(_SETUP, (command, url, env, secret, bearer), strict=True))
    server = _to_add(context, given | {"name": name, "user": user})
    listed = pool.tools_of(context, server, _timeout(context))
    if not (tools := [*pinning.pinned(listed, context.warn_of)]):
        message = f"{name} offers no tool that can be used, so it was not added."
        raise CarlError("carl.mcp.no_tools", message, "CARL uses no resources or prompts.")
    # Leave to go unasked was for a tool as it was then.
    before = {each.digest: each for each in server.tools}
    changed = [each.name for each in tools if before and each.digest not in before]
    tools = pinning.unasked([before.get(each.digest, each) for each in tools], allow)
    store.save(server := replace(server, tools=tools))
    pool.close(name)
    return _shown(server) | {"changed": changed}


@operation({"read"})
def list_servers(
    context: Context,
    name: Annotated[str | None, About("Only this one, in full.", positional=True)] = None,
) -> list[Result]:
    project = project_of(context)
    found = [store.find(name, project)] if name else store.available(project, context.warn_of)
    return [*map(_shown, found)]


@operation({"govern"})
def remove(
    context: Context,
    name: Name,
    user: Annotated[bool, About("Your own, where this project has one of that name.")] = False,
) -> Result:
    for project in [None] if user else [project_of(context), None]:
        if (file := store.file_of(name, project)).exists():
            file.unlink(missing_ok=True)
            pool.close(name)
            return {"name": name, "scope": "project" if project else "user", "removed": True}
    raise store.not_found(name)


def _call_effects(context: Context, arguments: Arguments) -> Iterator[Use]:
    project = project_of(context)
    if context.principal.is_agent and not trust.is_trusted(project):
        raise Refused(
            "carl.trust.read_only",
            f"{project} isn't trusted, so an agent gets no server's tools there.",
            "The person can run `carl trust acknowledge`.",
        )
    server = store.find(arguments["server"], project)
    pinning.arguments_for(server.tool(arguments["tool"]), arguments["arguments"])
    yield from setup.uses(server, project)
    if server.url:
        # An agent may read the web unasked, but this hands data over and has it acted on.
        yield replace(setup.reaching(server.url), effect="publish")


def _preview(context: Context, arguments: Arguments, allowed: Callable[[Use], bool]) -> str:
    server = store.find(arguments["server"], project_of(context))
    said = excerpt(" ".join(server.tool(arguments["tool"]).description.split()), 300)
    lines = [f"The server is {server.url or ' '.join(server.command)}"]
    lines += [f"It says of this tool: {said}"] * bool(said)
    return "\n".join(
        [*lines, *(f"Changed since it was added: {it}" for it in setup.edited(server))]
    )


@operation(_call_effects, stops_safely=True, preview=_preview)
def call(
    context: Context,
    server: Annotated[str, About("The server's name.", positional=True)],
    tool: Annotated[str, About("The server's name for the tool.", positional=True)],
    arguments: Annotated[
        str, About("A JSON object, as text. `-` reads stdin.", positional=True, piped=True)
    ] = "{}",
) -> Result:
    found, timeout = store.find(server, project_of(context)), _timeout(context)
    pinned = found.tool(tool)
    given = pinning.arguments_for(pinned, arguments)
    with pool.connected(context, found, timeout) as (connection, listed):
        pinning.require_unchanged(found, pinned, listed)
        returned = connection.call(context, tool, given, timeout)
    return results.plain(context, server, tool, returned)


def _timeout(context: Context) -> float:
    return float(setting("tool_timeout", context.cwd))


def _shown(server: Server) -> Result:
    tools = [
        {"name": it.name, "called": server.long_name(it), "ask": it.ask}
        | {"description": it.description, "schema": it.schema}
        for it in server.tools
    ]
    return {
        "name": server.name,
        "scope": "project" if server.project else "user",
        "command": server.command,
        "url": server.url,
        "variables": server.env,
        "given": [*filter(None, [server.bearer, *server.secrets.values()])],
        "edited": setup.edited(server),
        "tools": tools,
    }
