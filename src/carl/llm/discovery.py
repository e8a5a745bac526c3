"""What a server tells of its model: the name, the window, the price, and whether it takes tools."""

from decimal import Decimal, InvalidOperation
from typing import Any

from carl.llm import prices
from carl.llm.backend import Facts
from carl.llm.choosing import PRESETS
from carl.llm.history import as_function
from carl.llm.link import Link
from carl.llm.types import Tool
from carl_core.errors import InputError, nearest

Json = dict[str, Any]
OWNERS = {"llamacpp": "llamacpp", "vllm": "vllm", "library": "ollama"}
"""What a server is, by the owner that it gives its models."""
PROBE = Tool("carl_probe", "Does nothing.", {"type": "object", "properties": {}})
GREETING = [{"role": "user", "content": "Hi"}]

_catalogues: dict[str, list[Json]] = {}
"""A hosted service's list is long, and isn't fetched for every turn."""


def discover(link: Link) -> Facts:
    """The window is 0 if nobody tells it."""
    choice = link.choice
    if choice.is_hosted and choice.provider != "openrouter":
        return Facts(choice.provider, str(choice.model), 0, None, calls_tools=True)
    root = str(choice.base_url).removesuffix("/v1")
    url = f"{root}/v1/models" if choice.provider == "anthropic" else f"{choice.base_url}/models"
    listing = _catalogues.get(url) or link.listing(url)
    models = _entries(listing)
    if choice.is_hosted:
        _catalogues[url] = models
    is_whole = bool(models) and not _dict(listing).get("has_more")
    model = choice.model or _usual(choice.provider, models, is_whole) or _only(link, url, models)
    entry = next((each for each in models if each["id"] in (model, f"{model}:latest")), {})
    facts = Facts(choice.provider, model, _number(entry.get("context_length")), None)
    kind = choice.provider
    if kind in ("anthropic", "openai") and models:
        kind = OWNERS.get(str((entry or models[0]).get("owned_by")), kind)
    if models and not entry and kind in ("ollama", "vllm"):
        raise _no_such(link, f"{choice.provider} has no model '{model}'.", model, models)
    if kind in OWNERS.values() and choice.is_private and not model.endswith("cloud"):
        facts.price = prices.FREE
    asks = {"llamacpp": _llama_cpp, "ollama": _ollama, "vllm": _vllm, "openrouter": _openrouter}
    if kind in asks:
        asks[kind](link, root, entry, facts)
    return facts


def _entries(listing: object) -> list[Json]:
    if isinstance(listing, dict):
        listing = listing.get("data") or listing.get("models")
    found: dict[str, Json] = {}
    for each in listing if isinstance(listing, list) else ():
        name = each.get("id") or each.get("name") if isinstance(each, dict) else each
        # A gateway may list a pattern, such as `anthropic/*`.
        if isinstance(name, str) and name.strip() and "*" not in name:
            found.setdefault(name, _dict(each) | {"id": name})
    return [*found.values()]


def _usual(provider: str, models: list[Json], is_whole: bool) -> str | None:
    """The provider's default, under the server's name for it, unless it is known to be absent."""
    usual, names = PRESETS[provider].model, [str(each["id"]) for each in models]
    if not usual or usual in names:
        return usual
    alike = (each for each in names if prices.plain_name(each) == prices.plain_name(usual))
    return next(alike, None if is_whole else usual)


def _only(link: Link, url: str, models: list[Json]) -> str:
    if len(models) == 1:
        return str(models[0]["id"])
    if not models and (refusal := link.refusal_of(url)):
        raise refusal
    found = f"serves {len(models)} models" if models else "lists no model"
    raise _no_such(link, f"{link.choice.base_url} {found}.", "", models)


def _no_such(link: Link, message: str, wanted: str, models: list[Json]) -> InputError:
    names = [each["id"] for each in models]
    hint = f"Did you mean {guess}? " if (guess := nearest(wanted, names)) else ""
    hint += "Pass --model, or set chat_model"
    hint += f", to one of: {', '.join(names[:12])}." if names else "."
    hint += " `ollama pull NAME` fetches one." if link.choice.provider == "ollama" else ""
    return InputError("carl.llm.unknown_model", message, hint)


def _llama_cpp(link: Link, root: str, entry: Json, facts: Facts) -> None:
    settings = link.page(f"{root}/props").get("default_generation_settings")
    facts.window = _number(_dict(settings).get("n_ctx"))
    asked = {"model": facts.model, "messages": GREETING, "tools": [as_function(PROBE)]}
    if prompt := link.page(f"{root}/apply-template", asked).get("prompt"):
        facts.calls_tools = PROBE.name in str(prompt)


def _vllm(link: Link, root: str, entry: Json, facts: Facts) -> None:
    facts.window = _number(entry.get("max_model_len"))


def _ollama(link: Link, root: str, entry: Json, facts: Facts) -> None:
    asked = {"model": facts.model}
    abilities = link.page(f"{root}/api/show", asked).get("capabilities")
    if abilities and isinstance(abilities, list):
        facts.calls_tools, facts.sees = "tools" in abilities, "vision" in abilities
    # It cuts a long prompt in silence, at a length that is known only once the model is loaded.
    link.page(f"{root}/api/generate", asked | {"stream": False})
    for loaded in _list(link.page(f"{root}/api/ps").get("models")):
        if loaded.get("name") == entry.get("id"):
            facts.window = _number(loaded.get("context_length"))


def _openrouter(link: Link, root: str, entry: Json, facts: Facts) -> None:
    most = _dict(entry.get("top_provider")).get("max_completion_tokens")
    facts.longest_reply = _number(most) or None
    if (accepted := entry.get("supported_parameters")) and isinstance(accepted, list):
        facts.calls_tools, facts.why_not = "tools" in accepted, "OpenRouter lists it without them"
    if isinstance(takes := _dict(entry.get("architecture")).get("input_modalities"), list):
        facts.sees = "image" in takes
    rates = _dict(entry.get("pricing"))
    names = ("prompt", "completion", "input_cache_read", "input_cache_write")
    try:
        input, output, read, write = (
            Decimal(str(rates.get(name, rates.get("prompt")))) * prices.MILLION for name in names
        )
        # A model whose price varies is listed at -1.
        if all(each.is_finite() and each >= 0 for each in (input, output, read, write)):
            facts.price = prices.Price(input, output, read, write)
    except InvalidOperation:
        facts.price = None


def _number(value: object) -> int:
    return value if type(value) is int and value > 0 else 0


def _dict(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _list(value: object) -> list[Json]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
