"""Who answers in chat. Light commands import this, so it loads no SDK and reads no key's value."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from carl.llm.types import Charge, Model
from carl.runtime import secret_store, settings
from carl.runtime.operation import Context, Use
from carl_core.errors import InputError, nearest
from carl_core.redaction import excerpt
from carl_core.steps import Chain


class Preset(NamedTuple):
    base_url: str | None
    model: str | None
    key: str | None
    """The variable, or the stored secret. A server of one's own seldom needs one."""
    url_variable: str | None = None


PRESETS = {
    "anthropic": Preset(
        "https://api.anthropic.com", "claude-sonnet-5-5", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"
    ),
    "openai": Preset("https://api.openai.com/v1", "gpt-5.4", "OPENAI_API_KEY", "OPENAI_BASE_URL"),
    "openrouter": Preset(
        "https://openrouter.ai/api/v1", "anthropic/claude-sonnet-5.5", "OPENROUTER_API_KEY"
    ),
    "ollama": Preset("http://127.0.0.1:11434/v1", None, "OLLAMA_API_KEY"),
    "llamacpp": Preset("http://127.0.0.1:8080/v1", None, "LLAMA_API_KEY"),
    "vllm": Preset("http://127.0.0.1:8000/v1", None, "VLLM_API_KEY"),
    "local": Preset(None, "ibm-granite/granite-4.0-350m", None),
}
PROVIDERS = tuple(PRESETS)
KEY_NAMES = {name: str(PRESETS[name].key) for name in ("anthropic", "openai", "openrouter")}


@dataclass(frozen=True)
class Choice:
    provider: str
    model: str | None
    """None until the server has been asked what it serves."""
    base_url: str | None
    key_name: str | None
    """Of a hosted service."""
    window: int | None = None
    input_price: Decimal | None = None
    output_price: Decimal | None = None
    cwd: Path = Path()
    own_key: str | None = None
    """For an address that the provider's key isn't meant for: the name of the one that is."""

    @property
    def key(self) -> str:
        """The variable, or the stored secret, that is sent."""
        return self.own_key or str(PRESETS[self.provider].key)

    @property
    def is_hosted(self) -> bool:
        """It is the named service itself, not some other server that speaks its protocol."""
        return self.key_name is not None and self.base_url == PRESETS[self.provider].base_url

    @property
    def host(self) -> str:
        return urlsplit(self.base_url or "").hostname or ""

    @property
    def is_private(self) -> bool:
        try:
            return not ip_address(self.host).is_global
        except ValueError:
            return "." not in self.host or self.host.endswith((".localhost", ".local", ".internal"))

    @property
    def may_cost(self) -> bool:
        own_server = self.key_name is None and self.is_private
        return self.provider != "local" and not (own_server and "cloud" not in str(self.model))


def choose(
    context: Context, provider: str | None = None, model: str | None = None
) -> Choice | None:
    cwd = context.cwd
    name = settings.setting("provider", cwd, provider) or _inferred(cwd)
    if not name:
        return None
    if name not in PRESETS:
        guess = f"Did you mean {found}? " if (found := nearest(name.lower(), PROVIDERS)) else ""
        hint = f"{guess}Choose from {', '.join(PROVIDERS)}."
        raise InputError("carl.llm.unknown_provider", f"There is no provider '{name}'.", hint)
    preset = PRESETS[name]
    given = _own("base_url", cwd, name) or _url_from(preset.url_variable)
    base_url = _address(name, given or preset.base_url) if preset.base_url else None
    model = model or _own("chat_model", cwd, name)
    window, *prices = (
        _own(each, cwd, name, model) for each in ("context_window", "input_price", "output_price")
    )
    input_price, output_price = (Decimal(each.lstrip("$")) if each else None for each in prices)
    return Choice(
        name,
        model or (preset.model if base_url == preset.base_url else None),
        base_url,
        KEY_NAMES.get(name),
        int(window) if window else None,
        input_price,
        output_price,
        cwd,
    )


def choose_exactly(context: Context, provider: str, model: str, base_url: str | None) -> Choice:
    """One of several models that a file names, whichever answers in chat.

    Anyone may have written that file, so an address in it never gets the provider's key.
    """
    preset = PRESETS[provider]
    if settings.setting("provider", context.cwd) == provider:
        usual = require(context, provider, model)
    else:
        # The base_url setting, and the prices, are some other provider's.
        url = preset.base_url and _address(
            provider, _url_from(preset.url_variable) or preset.base_url
        )
        usual = Choice(provider, model, url, KEY_NAMES.get(provider), cwd=context.cwd)
    if not base_url or (url := _address(provider, base_url)) == usual.base_url:
        return usual
    other = Choice(provider, model, url, usual.key_name, cwd=context.cwd)
    return replace(other, own_key=_key_of(other))


def _key_of(choice: Choice) -> str:
    """A name that only this scheme, host and port can have."""
    parts = urlsplit(str(choice.base_url))
    labels = r"[a-z0-9]+([.-][a-z0-9]+)*"
    if re.fullmatch(labels, choice.host):
        host = choice.host.replace("-", "__").replace(".", "_")
    else:
        host = f"_{choice.host.encode().hex()}"
    port = f"___{parts.port}" if parts.port else ""
    return f"CARL_{parts.scheme}_{host}{port}_KEY".upper()


def require(context: Context, provider: str | None = None, model: str | None = None) -> Choice:
    if choice := choose(context, provider, model):
        return choice
    raise InputError(
        "carl.llm.no_provider",
        "No chat model is set up.",
        "Run `carl init`, set ANTHROPIC_API_KEY, or pass `--provider local` for no account.",
    )


def named(context: Context, given: str, flag: str) -> Choice:
    """From PROVIDER:MODEL, or a provider alone."""
    provider, _, model = given.partition(":")
    if provider not in PROVIDERS:
        hint = f"Write PROVIDER:MODEL, or a provider alone: {', '.join(PROVIDERS)}."
        message = f"{flag} {excerpt(given, 80)} names no provider."
        raise InputError("carl.usage.invalid", message, hint)
    return require(context, provider, model or None)


def uses(choice: Choice) -> Iterator[Use]:
    if choice.provider == "local":
        from carl.runtime.uses import of_model

        yield from of_model(Context(choice.cwd), str(choice.model))
        return
    yield Use("network", host=choice.host, private=choice.is_private)
    if has_key(choice.key):
        yield Use("secret")


def connect(
    context: Context,
    choice: Choice,
    *,
    chain: Chain | None = None,
    cap: Decimal | None = None,
    spent: Decimal = Decimal(0),
    on: Callable[[Charge], None] = lambda charge: None,
    before: Callable[[Charge], None] = lambda charge: None,
) -> Model:
    """`before` gets, ahead of each attempt, what to book for the call if the process dies in it.

    `on` then gets the call's one real charge, which takes the place of those.
    """
    from carl.llm.connecting import open_backend
    from carl.llm.meter import Meter

    backend = open_backend(context, choice)
    return Meter(backend, context, chain or context.chain, cap, spent, on, before)


def has_key(name: str) -> bool:
    if os.environ.get(name, "").strip():
        return True
    if not secret_store.store_file().is_file():
        return False
    from carl.handles.secrets.using import is_live, named

    return any(map(is_live, named(name)))


def _inferred(cwd: Path) -> str | None:
    if settings.setting("base_url", cwd):
        # A key that was lying about is not sent to an address that was meant for something else.
        raise InputError(
            "carl.llm.no_provider",
            "base_url is set, but not which provider it is.",
            "Pass --provider, or run `carl init`. `openai` suits any OpenAI-compatible server.",
        )
    keyless = "openai" if os.environ.get("OPENAI_BASE_URL") else None
    return next((provider for provider, key in KEY_NAMES.items() if has_key(key)), keyless)


def _own(name: str, cwd: Path, provider: str, model: str | None = None) -> str:
    """A setting, unless it was made for another provider or model than the one now chosen."""
    value, origin = settings.with_origin(name, cwd)
    if not value:
        return ""
    if origin == f"CARL_{name.upper()}":
        return value if (os.environ.get("CARL_PROVIDER") or provider) == provider else ""
    beside = settings.read(Path(origin))
    meant_for = beside.get("provider") or settings.setting("provider", cwd) or provider
    same_model = not model or beside.get("chat_model", model) == model
    return value if meant_for == provider and same_model else ""


def _url_from(variable: str | None) -> str:
    value = os.environ.get(variable or "", "")
    return value and settings.checked("base_url", value, str(variable))


def _address(provider: str, url: str) -> str:
    """Anthropic's SDK adds /v1, and OpenAI's doesn't. People write both."""
    try:
        parts = urlsplit(url := url.rstrip("/"))
        if not parts.hostname or parts.port == 0:
            raise ValueError("it names no host and port")
    except ValueError as error:
        hint = "Write it as http://HOST:PORT/v1."
        raise InputError("carl.settings.invalid", f"base_url: {error}.", hint) from error
    if provider == "anthropic":
        return url.removesuffix("/v1")
    return url if parts.path else f"{url}/v1"
