"""`carl presence` and `carl metrics serve`."""

import errno
import time
from typing import Annotated, Any

from carl.runtime.extras import require_extra
from carl.runtime.operation import About, Context, Event, operation
from carl.runtime.trace import find_chain
from carl.runtime.watching.presence import report
from carl_core.errors import CarlError, InputError, Refused
from carl_core.presence import WINDOW

WIDEST_WINDOW = 1000
POLL_SECONDS = 0.1


@operation({"read"}, looks_at_record=True)
def presence(
    context: Context,
    chain: Annotated[
        str | None, About("One session's steps. By default, everyone's.", metavar="SESSION")
    ] = None,
    window: Annotated[int, About("How many steps to average.", metavar="N")] = WINDOW,
) -> dict[str, Any]:
    if not 1 <= window <= WIDEST_WINDOW:
        raise InputError(
            "carl.usage.invalid", f"--window must be from 1 to {WIDEST_WINDOW}.", "Try 16."
        )
    if not context.principal.is_agent:
        return report(None if chain is None else _chain(chain), window)
    if chain not in (None, context.principal.session, context.principal.name):
        raise Refused(
            "carl.presence.not_yours", "An agent sees only its own chain.", "Leave --chain out."
        )
    return report(context.chain.id, window)


def _chain(reference: str) -> str:
    try:
        return find_chain(reference)
    except InputError as error:
        if error.code != "carl.trace.not_found":
            raise
    from carl.runtime.access.identities import session_named

    # A session that has taken no step has no chain yet.
    return session_named(reference)


# The page tells of every session, so opening it to a port is the person's choice alone.
@operation({"read", "govern"}, stops_safely=True)
def serve_metrics(
    context: Context,
    host: Annotated[str, About("The address to listen on.", metavar="HOST")] = "127.0.0.1",
    port: Annotated[int, About("0 takes any free one.", metavar="PORT")] = 9464,
) -> dict[str, Any]:
    if not 0 <= port <= 65535:
        raise InputError("carl.usage.invalid", "--port must be from 0 to 65535.", "Try 9464.")
    require_extra("watch")
    from ipaddress import ip_address

    from prometheus_client import start_http_server

    from carl.runtime.watching import metrics
    from carl.runtime.watching.scrape import Scrape

    scrape = Scrape(
        {
            "steps": metrics.Steps(),
            "runs": metrics.Runs(context.cwd),
            "coherence": metrics.Coherence(),
        }
    )
    try:
        server, _ = start_http_server(port, host, scrape)
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(host, port, error) from error
    try:
        address = ip_address(str(server.server_address[0]))
        shown = f"[{address}]" if address.version == 6 else address
        url = f"http://{shown}:{server.server_port}/metrics"
        if not address.is_loopback:
            message = f"Anyone who can reach {shown} can read these metrics, with no password."
            context.emit(Event("warning", message, {"code": "carl.metrics.exposed"}))
        context.emit(Event("info", f"Serving {url}", {"url": url}))
        context.emit(Event("activity", "Ctrl-C stops it."))
        while not context.stop_requested:
            time.sleep(POLL_SECONDS)
    finally:
        server.shutdown()
        server.server_close()
    return {"url": url, "collectors": list(scrape.collectors)}


def _cannot_listen(host: str, port: int, error: Exception) -> CarlError:
    if getattr(error, "errno", None) == errno.EADDRINUSE:
        return CarlError(
            "carl.metrics.port_taken",
            f"Port {port} of {host} is taken, perhaps by another `carl metrics serve`.",
            "Stop that, or pass another --port.",
        )
    return InputError(
        "carl.metrics.cannot_listen",
        f"Can't listen on {host}, port {port}: {error}.",
        "Pass an address of this machine as --host, and a --port above 1023.",
    )
