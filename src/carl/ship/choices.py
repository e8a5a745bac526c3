"""What to export, settled and checked before any work is done."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from carl.data import sources
from carl.runtime import uses
from carl.runtime.access import places
from carl.runtime.extras import require_extra
from carl.runtime.models import ModelSource, find_model
from carl.runtime.operation import UNCONFINED, About, Context, Use
from carl.ship import llama_cpp
from carl.ship.agreement import TOLERANCES
from carl_core.errors import InputError

PRECISIONS = {"adapter": (), "merged": ("f32", "bf16", "f16"), "gguf": tuple(TOLERANCES)}
K_QUANTS = ("q6_k", "q5_k_m", "q4_k_m")

Format = Annotated[
    str | None,
    About("adapter, merged or gguf. By default, the adapter if there is one.", metavar="FORMAT"),
]
Precision = Annotated[
    str | None,
    About(
        "f32, bf16 or f16; for gguf also q8_0, q6_k, q5_k_m or q4_k_m. By default, merged is as "
        "trained and gguf is f16.",
        metavar="TYPE",
    ),
]
LlamaCpp = Annotated[
    str | None, About("Where llama.cpp's programs are, if not on PATH.", metavar="FOLDER")
]


@dataclass(frozen=True)
class Choices:
    source: ModelSource
    name: str
    """Safe as a file's name, and as an Ollama model's."""
    format: str
    precision: str | None
    server: str | None
    quantizer: str | None


def effects_of(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    """Of building an export, wherever it then goes."""
    yield from uses.of_model(context, arguments["run"])
    source = find_model(context.cwd, arguments["run"], lambda error: None)
    if source.run:
        yield from sources.reading(
            *(each["path"] for each in source.run.surface()["data"].values())
        )
    if (arguments["format"] or "").lower() == "gguf":
        yield Use("exec")
        # A program that the caller names, or could have written, may be any program.
        if place := arguments["llama_cpp"]:
            yield from (Use("exec", context.cwd / Path(place).expanduser()), UNCONFINED)
        for program in llama_cpp.candidates(context.cwd):
            if places.Places(places.project_of(context)).of(program) == "project":
                yield from (Use("exec", program), UNCONFINED)


def default_folder(source: ModelSource, kind: str | None) -> str:
    """As `settle` would choose, without loading anything."""
    return f"{_plain_name(source)}-{(kind or ('adapter' if source.adapter else 'merged')).lower()}"


def settle(
    context: Context,
    source: ModelSource,
    kind: str | None,
    precision: str | None,
    place: str | None,
) -> Choices:
    kind, precision = kind and kind.lower(), precision and precision.lower()
    if kind and kind not in PRECISIONS:
        raise _invalid(f"There is no format '{kind}'.", f"Choose from {', '.join(PRECISIONS)}.")
    require_extra("train")
    from carl.engine.opening import resolved

    source = resolved(source)
    kind = kind or ("adapter" if source.adapter else "merged")
    if kind == "adapter" and not source.adapter:
        raise _invalid(
            f"'{source.name}' is a whole model, with no adapter.", "Use --format merged."
        )
    if precision and precision not in PRECISIONS[kind]:
        others = f"Choose from {', '.join(PRECISIONS[kind])}, or" if PRECISIONS[kind] else "Please"
        message = f"--format {kind} can't be written with --precision {precision}."
        raise _invalid(message, f"{others} give another --format.")
    server = quantizer = None
    if kind == "gguf":
        require_extra("gguf")
        server = llama_cpp.find("llama-server", context.cwd, place)
    if precision in K_QUANTS and not (
        quantizer := llama_cpp.find("llama-quantize", context.cwd, place)
    ):
        raise InputError(
            "carl.export.no_llama_cpp",
            f"--precision {precision} needs llama-quantize, which can't be found.",
            llama_cpp.HOW_TO_GET,
        )
    precision = precision or {"gguf": "f16", "merged": _trained_in(source)}.get(kind)
    return Choices(source, _plain_name(source), kind, precision, server, quantizer)


def _trained_in(source: ModelSource) -> str:
    engine = source.run.surface()["engine"] if source.run else None
    return "bf16" if engine and engine["dtype"] == "bfloat16" else "f32"


def _plain_name(source: ModelSource) -> str:
    name = source.run.read()["name"] if source.run else source.name.rpartition("/")[2]
    return re.sub(r"[^a-z0-9]+", "-", str(name).lower())[:60].strip("-") or "model"


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)
