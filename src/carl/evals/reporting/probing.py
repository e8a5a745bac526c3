"""The layer probe: which prompts a model is given, and its figures beside its start's."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from carl.data.dataset import load_dataset
from carl.data.encoding import Encoder
from carl.data.rows import BadRow, Row
from carl.engine.types import ModelSpec, Tokens
from carl.evals.reporting.reading import lines_of
from carl.runtime.extras import require_extra
from carl.runtime.models import ModelSource, as_it_began
from carl.runtime.operation import Context, Event
from carl.runtime.runs import BASELINE, Run
from carl_core.errors import InputError

GIVE_PROMPTS = 'Pass --prompt "some text", or --data FILE.'
NO_ATTENTION = "This model has no layer that gives attention weights, so there is no entropy."


@dataclass(frozen=True)
class Request:
    source: ModelSource
    prompts: Sequence[str]
    data: str | None
    columns: dict[str, str | None] | None
    tested_by: Run | None
    """Of `data`, only the rows that this run was tested on."""
    rows: int
    max_tokens: int
    system_prompt: str | None


def held_out_file(source: ModelSource) -> str:
    tested = source.run.surface()["data"].get("test") if source.run else None
    if not tested:
        message = f"{source.name} has no held-out rows to take prompts from."
        raise InputError("carl.usage.invalid", message, GIVE_PROMPTS)
    return str(tested["path"])


def probe(
    request: Request, device: str, context: Context, *, before: bool, compare: bool
) -> dict[str, Any]:
    rows = _rows(request, context)
    require_extra("train")
    from carl.engine.opening import open_chat, resolved
    from carl.engine.residuals import measure_layers

    source = resolved(request.source)
    start = _start(source) if before or compare else None
    # One format for both, so that they are given the same tokens.
    chat = open_chat(source)
    system_prompt = source.system_prompt if request.system_prompt is None else request.system_prompt
    whole = _encoded(rows, Encoder(chat, system_prompt), request.rows, context)
    prompts = [tokens[: min(request.max_tokens, chat.context)] for tokens in whole]

    def measured(it: ModelSource) -> list[dict[str, Any]]:
        context.emit(Event("activity", f"Probing {it.name}"))
        spec = ModelSpec(it.base, it.revision, None, it.adapter, it.dtype, device)
        spec = replace(spec, quantize=it.quantize, trainable=False)
        return list(map(asdict, measure_layers(spec, prompts, context.poll)))

    probed = start if start and before else source
    layers, count = measured(probed), sum(map(len, prompts))
    attends = any(layer["attention_entropy"] is not None for layer in layers)
    return {
        "model": probed.name,
        "prompts": len(prompts),
        "tokens": count,
        "cut": sum(len(a) < len(b) for a, b in zip(prompts, whole, strict=True)),
        "layers": layers,
        "even_entropy": sum(math.lgamma(len(each) + 1) for each in prompts) / count,
        "note": None if attends else NO_ATTENTION,
        "start": {"model": start.name, "layers": measured(start)} if start and compare else None,
    }


def _start(source: ModelSource) -> ModelSource:
    if source.run:
        return as_it_began(source)
    if source.adapter:
        return replace(source, name=source.base, adapter=None)
    message = f"{source.name} is neither a run nor an adapter, so it has no start."
    raise InputError("carl.usage.invalid", message, "Leave out --before and --compare.")


def _rows(request: Request, context: Context) -> list[Row]:
    if request.data is None:
        if request.source.documents:
            return [Row(0, [], text=each) for each in request.prompts]
        return [Row(0, [{"role": "user", "content": each}]) for each in request.prompts]
    run = request.tested_by
    columns = run.named_columns("test") if run else request.columns or {}
    try:
        rows = load_dataset(request.data, columns, context.poll).without_duplicates().rows
    except InputError as error:
        if run:
            error.hint = f"Run {run.id} was tested on these rows. {GIVE_PROMPTS}"
        raise
    if run:
        ids = {line.get("id") for _, line in lines_of(run.path / BASELINE)}
        rows = [row for row in rows if row.id in ids]
        if not rows or len(rows) < len(ids):
            message = f"{request.data} no longer holds the rows that run {run.id} was tested on."
            raise InputError("carl.data.changed", message, f"Put it back. {GIVE_PROMPTS}")
    # Ids are hashes, so the first few are a fair sample, and the same one each time.
    return sorted(rows, key=lambda row: row.id)


def _encoded(rows: list[Row], encoder: Encoder, wanted: int, context: Context) -> list[Tokens]:
    found: list[Tokens] = []
    faults = []
    for row in rows:
        if len(found) == wanted:
            break
        try:
            tokens = encoder.prompt(row) if row.text is None else encoder.chat.opening(row.text)
        except BadRow as fault:
            faults.append(str(fault))
        else:
            found += [tokens] if tokens else []
    if not found:
        message = f"The model can't be given {faults[0] if faults else 'any of these prompts'}."
        raise InputError("carl.usage.invalid", message, "Check them, or try --system-prompt ''.")
    if faults:
        message = f"Left out {len(faults)} of the prompts, such as one with {faults[0]}."
        context.emit(Event("warning", message, {"code": "carl.data.dropped"}))
    return found
