"""Listening, until the command is stopped."""

from pathlib import Path

from carl.bridges.camp.app import application
from carl.bridges.camp.jobs import trainers
from carl.bridges.camp.store import Camp
from carl.runtime.listening import Listener
from carl.runtime.operation import Context


def serve(
    context: Context, camp: Camp, at: tuple[str, int], tls: tuple[Path, Path] | None, a_minute: int
) -> str:
    trainers.require_installed()
    with Listener("carl.camp", at, tls) as listener:
        message = "Clients refuse a camp on another machine unless it has TLS."
        listener.warn_if_in_the_clear(context, message)
        listener.serve(context, application(camp, a_minute))
        return listener.url
