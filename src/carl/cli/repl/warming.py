"""Imports that the first line would wait for, made while the person is still typing it."""

import threading
from importlib import import_module

from carl.runtime import index

COMMON = ("carl.cli.repl.display", "carl.cli.repl.commands", "carl.cli.render", "pydantic.main")
IMPORTING = threading.Lock()
"""Two threads that enter one package by different modules can deadlock, so a job waits for this."""


def warm(provider: str | None) -> None:
    remote = provider not in (None, "local")
    with IMPORTING:
        for module in [*COMMON, *["httpx2"] * remote]:
            import_module(module)
        if provider:
            index.load("ask")
    if remote:
        # This takes seconds, which a slash command mustn't wait. A turn enters it in the same way.
        import_module("anthropic" if provider == "anthropic" else "openai")
