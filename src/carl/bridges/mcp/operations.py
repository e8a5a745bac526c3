"""`carl mcp serve`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from carl.runtime import trust
from carl.runtime.access import tokens
from carl.runtime.access.operations import A_YEAR
from carl.runtime.extras import require_extra
from carl.runtime.operation import About, Context, operation
from carl_core.errors import CarlError, InputError
from carl_core.paths import real

HOST, PORT = "127.0.0.1", 8765


@operation({"govern"}, stops_safely=True)
def serve(
    context: Context,
    can: Annotated[
        Sequence[str],
        About("Offer only this: 'run.*', say, or '*' for all; may be repeated.", metavar="OP"),
    ] = (),
    project: Annotated[
        str | None, About("Where to work. By default, here.", metavar="FOLDER")
    ] = None,
    allow_minutes: Annotated[
        float | None, About("Let it train and run sandboxed code this long, unasked.", metavar="N")
    ] = None,
    elicit: Annotated[bool, About("Take a yes in the host's own dialog for yours.")] = False,
    no_dots: Annotated[bool, About("Leave out carl.presence.self; `presence` stays.")] = False,
    name: Annotated[
        str | None, About("The agent's name, over stdio. By default, mcp.", metavar="NAME")
    ] = None,
    http: Annotated[bool, About("Serve HTTP, to those who have a token, and not stdio.")] = False,
    host: Annotated[
        str | None, About(f"The address to listen on. By default, {HOST}.", metavar="HOST")
    ] = None,
    port: Annotated[
        int | None, About(f"By default, {PORT}. 0 takes any free one.", metavar="PORT")
    ] = None,
    url: Annotated[
        str | None, About("What clients call it, if that is not its address.", metavar="URL")
    ] = None,
    tls_cert: Annotated[str | None, About("A PEM certificate.", metavar="FILE")] = None,
    tls_key: Annotated[str | None, About("Its private key.", metavar="FILE")] = None,
) -> dict[str, Any]:
    folder = real(context.cwd / Path(project or "").expanduser())
    for_http = any(each is not None for each in (host, port, url, tls_cert, tls_key))
    in_range = allow_minutes is None or 0 < allow_minutes <= A_YEAR
    for wrong, message, hint in (
        (for_http and not http, "An address, a port or TLS is for HTTP.", "Add --http."),
        (http and name is not None, "Over HTTP, a token names its agent.", "Leave --name out."),
        (not 0 <= (port or 0) <= 65535, "--port must be from 0 to 65535.", f"Try {PORT}."),
        (bool(tls_cert) != bool(tls_key), "--tls-cert and --tls-key go together.", "Pass both."),
        (not in_range, "--allow-minutes must be above 0, and at most a year's.", "Try 30."),
        (not http and context.wire is None, "Stdio needs a process of its own.", "Add --http."),
        (not folder.is_dir(), f"{folder} is not a folder.", "Name one with --project."),
    ):
        if wrong:
            raise InputError("carl.usage.invalid", message, hint)
    if can:
        tokens.expand(can)
    _check_folder(context, trust.folder_of(folder))
    require_extra("mcp")
    from carl.bridges.mcp import over_http, over_stdio
    from carl.bridges.mcp.connection import Terms

    terms = Terms(folder, tuple(can), allow_minutes, elicit, not no_dots)
    if not http:
        return over_stdio.serve(context, terms, "mcp" if name is None else name)
    tls = None
    if tls_cert and tls_key:
        tls = (context.cwd / Path(tls_cert).expanduser(), context.cwd / Path(tls_key).expanduser())
    return over_http.serve(context, terms, (host or HOST, PORT if port is None else port), url, tls)


def _check_folder(context: Context, project: Path) -> None:
    if not tokens.can_bind(project):
        raise InputError(
            "carl.identity.invalid_target",
            f"{project} would give an agent your whole home.",
            "Name a project's folder with --project.",
        )
    if not trust.is_trusted(project):
        message = f"{project} isn't trusted, so clients only read."
        hint = "Run `carl trust acknowledge` there, and connect again."
        context.warn_of(CarlError("carl.trust.read_only", message, hint))
