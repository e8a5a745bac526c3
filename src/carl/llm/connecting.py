"""From a choice of provider to one that is ready to answer."""

import os
import re
from dataclasses import replace

from carl.llm import prices
from carl.llm.backend import Backend, Facts
from carl.llm.choosing import Choice, has_key
from carl.llm.waiting import patiently, wait_for
from carl.runtime.operation import Context
from carl_core import redaction
from carl_core.errors import CarlError, InputError

HOSTED_WINDOW, OTHER_WINDOW = 128_000, 16_384
"""For a model whose window nobody tells."""


def open_backend(context: Context, choice: Choice) -> Backend:
    if choice.provider == "local":
        from carl.llm.local import open_local

        return open_local(context, choice)
    from carl.llm.discovery import discover
    from carl.llm.link import Link

    link = Link(choice, _key(context, choice))

    def connect(_: object) -> Backend:
        facts = _completed(discover(link), choice)
        # Here, because importing an SDK takes long enough to be interrupted.
        if choice.provider == "anthropic":
            from carl.llm.anthropic_api import Anthropic

            return Anthropic(link, facts)
        from carl.llm.openai_api import OpenAI

        return OpenAI(link, facts)

    try:
        backend = patiently(context, lambda: wait_for(connect, context.poll))
    except BaseException:
        link.hang_up()
        raise
    if choice.provider == "ollama" and (window := backend.facts.window) < 8192:
        small = f"Ollama gives {backend.facts.model} a window of only {window} tokens."
        hint = "Start it with `OLLAMA_CONTEXT_LENGTH=16384 ollama serve`."
        context.warn_of(CarlError("carl.llm.small_window", small, hint))
    return backend


def _completed(facts: Facts, choice: Choice) -> Facts:
    """With the settings and the table. No setting widens the window that a server really has."""
    listed = prices.listed(facts.model) if _goes_by_table(choice) else None
    told = [each for each in (facts.window, choice.window) if each]
    usual = listed.window if listed else HOSTED_WINDOW if choice.is_hosted else OTHER_WINDOW
    price = facts.price or (listed.price if listed else None)
    if choice.input_price is not None and choice.output_price is not None:
        price = prices.stated(choice.input_price, choice.output_price, choice.provider)
    elif choice.input_price is not None or choice.output_price is not None:
        raise InputError(
            "carl.settings.invalid",
            "Only one of input_price and output_price is set.",
            "Set both, in dollars for a million tokens.",
        )
    return replace(facts, window=min(told, default=usual), price=price)


def _goes_by_table(choice: Choice) -> bool:
    """OpenRouter itself has prices of its own."""
    return bool(choice.key_name) and not (choice.is_hosted and choice.provider == "openrouter")


def _key(context: Context, choice: Choice) -> str | None:
    name = choice.key
    key = os.environ.get(name, "").strip()
    if not key and has_key(name):
        from carl.handles.secrets.using import reveal

        key = reveal(context, name, "chat").strip()
    hint = f"Run `carl init`, or set {name}."
    if not key:
        if choice.is_hosted:
            raise InputError("carl.llm.no_key", f"There is no key for {choice.provider}.", hint)
        return None
    if not re.fullmatch(r"[!-~]+", key):
        raise InputError("carl.llm.bad_key", f"{name} holds a character that no key has.", hint)
    redaction.remember(key)
    return key
