"""Whether a provider takes a key, asked with a request that costs nothing."""

import re

import httpx2

from carl.llm.choosing import PRESETS, Choice
from carl.llm.link import Link
from carl.runtime.operation import Context, Use
from carl_core import redaction
from carl_core.errors import CarlError, InputError

SECONDS = 10
# OpenRouter lists its models to anyone.
PAGES = {"anthropic": "/v1/models", "openrouter": "/key"}


def check(context: Context, choice: Choice, key: str) -> None:
    """Only a refusal raises: a server may be down, and a key may lack the right to list models."""
    name = PRESETS[choice.provider].key
    if len(key) >= redaction.SHORTEST:
        redaction.remember(key)
    if not re.fullmatch(r"[!-~]+", key):
        raise InputError("carl.llm.bad_key", "No key has such a character.", "Copy it again.")
    context.require(Use("network", host=choice.host, private=choice.is_private))
    own = {"x-api-key": key, "anthropic-version": "2023-06-01"}
    url, link = f"{choice.base_url}{PAGES.get(choice.provider, '/models')}", Link(choice, key)
    try:
        headers = own if choice.provider == "anthropic" else None
        status = link.http.get(url, headers=headers, timeout=SECONDS).status_code
    except httpx2.HTTPError as error:
        outcome = f"can't be reached ({error})"
    else:
        if status == 200:
            return
        if status == 401:
            raise InputError(
                "carl.llm.bad_key",
                f"{choice.host} refused that key, so it wasn't stored.",
                f"Copy it again. `carl secret set {name} --force` stores one unchecked.",
            )
        outcome = f"answered {status}"
    message = f"The key is unchecked: {choice.host} {outcome}."
    context.warn_of(CarlError("carl.llm.key_unchecked", message))
