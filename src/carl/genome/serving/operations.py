"""`carl serve`."""

import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any

from carl.genome.recalling import encoders
from carl.runtime import uses
from carl.runtime.extras import require_extra
from carl.runtime.listening import Listener
from carl.runtime.models import ModelSource, find_model
from carl.runtime.operation import About, Context, Device, Event, Use, operation
from carl_core.errors import InputError

KEY_VARIABLE = "CARL_SERVE_KEY"
SHORTEST_KEY = 16


def _effects(context: Context, given: Mapping[str, Any]) -> Iterator[Use]:
    yield Use("govern")
    yield from uses.of_model(context, given["model"])
    yield from uses.reading(encoders.chosen(context.cwd))


@operation(_effects, stops_safely=True)
def serve(
    context: Context,
    model: Annotated[str, About("The base: a Hub id, a folder or a run.", metavar="BASE")],
    port: Annotated[int, About("0 takes any free one.", metavar="PORT")] = 8000,
    host: Annotated[
        str, About(f"Any but loopback needs a key, in {KEY_VARIABLE}.", metavar="HOST")
    ] = "127.0.0.1",
    max_new_tokens: Annotated[
        int, About("The longest reply, if a request doesn't say.", metavar="N")
    ] = 512,
    revision: Annotated[str | None, About("The base's commit on the Hub.", metavar="REF")] = None,
    dtype: Annotated[str | None, About("auto, float32 or bfloat16.", metavar="DTYPE")] = None,
    quantize: Annotated[str | None, About("4bit, for adapters trained so.", metavar="HOW")] = None,
    device: Device = None,
    tls_cert: Annotated[str | None, About("A PEM certificate.", metavar="FILE")] = None,
    tls_key: Annotated[str | None, About("Its private key.", metavar="FILE")] = None,
) -> dict[str, Any]:
    for wrong, message, hint in (
        (not 0 <= port <= 65535, "--port must be from 0 to 65535.", "Try 8000."),
        (max_new_tokens < 1, "--max-new-tokens must be at least 1.", "Try 512."),
        (dtype not in (None, "auto", "float32", "bfloat16"), "No such --dtype.", "Try bfloat16."),
        (quantize not in (None, "4bit"), "--quantize takes only 4bit.", "Or leave it out."),
        (bool(tls_cert) != bool(tls_key), "--tls-cert and --tls-key go together.", "Pass both."),
    ):
        if wrong:
            raise InputError("carl.usage.invalid", message, hint)
    key, source = _key(host), _base(find_model(context.cwd, model, context.warn_of))
    require_extra("serve")
    require_extra("train")
    tls = None
    if tls_cert and tls_key:
        tls = (context.cwd / Path(tls_cert).expanduser(), context.cwd / Path(tls_key).expanduser())
    with Listener("carl.serve", (host, port), tls) as listener:
        message = "Without TLS, the key and every request cross the network in the clear."
        listener.warn_if_in_the_clear(context, message)
        context.emit(Event("activity", f"Loading {source.name}"))
        from carl.engine.opening import resolved
        from carl.genome.serving.app import App
        from carl.genome.serving.service import Service

        flags = {"revision": revision, "dtype": dtype, "quantize": quantize}
        given: dict[str, Any] = {name: value for name, value in flags.items() if value}
        source = _base(resolved(replace(source, **given)))
        with closing(Service(context, source, device, max_new_tokens)) as service:
            service.tend()
            context.poll()
            offered = [each.name for each in (*service.adapters(), *service.prompts())]
            context.emit(Event("info", _offer(offered)))
            listener.serve(context, App(service, key), service.tend)
            stats = service.stats()
    kept = ("base", "requests", "hits", "faults", "evictions", "prefetch")
    return {"url": listener.url} | {each: stats[each] for each in kept}


def _key(host: str) -> str | None:
    if not (key := os.environ.get(KEY_VARIABLE, "").strip()):
        if _reaches_out(host):
            raise InputError(
                "carl.serve.needs_key",
                f"Other machines can reach '{host}', so it takes a key.",
                f"Set {KEY_VARIABLE}, say to $(openssl rand -hex 32); or leave --host out.",
            )
        return None
    if len(key) < SHORTEST_KEY or not (key.isascii() and key.isprintable()):
        message = f"{KEY_VARIABLE} must have {SHORTEST_KEY} or more ASCII characters."
        raise InputError("carl.serve.weak_key", message, "Try $(openssl rand -hex 32).")
    return key


def _reaches_out(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return True
    return not all(ip_address(each[4][0]).is_loopback for each in found)


def _base(source: ModelSource) -> ModelSource:
    if source.adapter:
        add = "add" if source.run else "import"
        raise InputError(
            "carl.usage.invalid",
            f"'{source.name}' is an adapter, and --model takes its base.",
            f"Keep it with `carl genome {add} {source.name} --name NAME --description TEXT`, and "
            f"run `carl serve --model {source.base}`.",
        )
    return source


def _offer(names: list[str]) -> str:
    if not names:
        return "No adapter in the library fits this model yet. `carl genome add` keeps one."
    more = f" and {len(names) - 10} more" * (len(names) > 10)
    return f"Models: base, auto, {', '.join(names[:10])}{more}."
