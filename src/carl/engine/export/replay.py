"""The same prompts through a trained model and through its export, in plain transformers."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from carl.engine.export import weights
from carl.engine.export.conversation import greedy, prompt_of
from carl.engine.export.types import (
    REPLY_TOKENS,
    WATCHED_TOKENS,
    Messages,
    Reference,
    Reloaded,
    Replay,
    Scores,
    Unloadable,
)
from carl.engine.reading import reading
from carl.engine.types import Tokens
from carl.runtime.models import ModelSource
from carl_core.errors import InputError


@torch.no_grad()
def record(
    source: ModelSource,
    placement: weights.Placement,
    prompts: Sequence[tuple[Messages, Tokens]],
    stop_ids: Sequence[int],
) -> list[Reference]:
    model, references = weights.load(source, placement), []
    for messages, prompt in prompts:
        reply = _generate(model, prompt, greedy(stop_ids))
        top = _logprobs(model, prompt, reply).topk(WATCHED_TOKENS)
        rows = zip(top.indices.tolist(), top.values.tolist(), strict=True)
        scores = [dict(zip(tokens, values, strict=True)) for tokens, values in rows]
        references.append(Reference(messages, prompt, reply, scores))
    if source.adapter:
        with model.disable_adapter():
            for reference in references:
                reference.untrained = _scores(model, reference)
    return references


@torch.no_grad()
def record_untrained(
    start: ModelSource, placement: weights.Placement, references: Sequence[Reference]
) -> None:
    """For a run that trained all weights, whose starting point is another model."""
    model = weights.load(start, placement)
    for reference in references:
        reference.untrained = _scores(model, reference)


@torch.no_grad()
def reload(
    folder: Path,
    over: ModelSource | None,
    placement: weights.Placement,
    references: Sequence[Reference],
) -> Reloaded:
    """With only what is in `folder`, and for an adapter the model that it goes `over`."""
    name = str(folder)
    try:
        source = replace(over, adapter=name) if over else ModelSource(name, name)
        model = weights.load(source, placement)
        with reading(name):
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
            settings = transformers.GenerationConfig.from_pretrained(folder)
            prompts = [prompt_of(tokenizer, each.messages) for each in references]
    except InputError as error:
        raise Unloadable(error.message) from error
    replays = [
        Replay(prompt, _generate(model, each.prompt, settings), _scores(model, each))
        for prompt, each in zip(prompts, references, strict=True)
    ]
    stops = settings.eos_token_id
    stop_ids = frozenset(stops if isinstance(stops, list) else [stops])
    return Reloaded(f"transformers {transformers.__version__}", replays, stop_ids)


def _bare(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _generate(model: Any, prompt: Tokens, settings: Any) -> Tokens:
    model, tokens = _bare(model), torch.tensor([prompt], device=model.device)
    # Settings that are passed are topped up from the model's own, so they are replaced.
    model.generation_config = settings
    mask = torch.ones_like(tokens)
    whole = model.generate(tokens, attention_mask=mask, max_new_tokens=REPLY_TOKENS)
    return tuple(whole[0, len(prompt) :].tolist())


def _logprobs(model: Any, prompt: Tokens, reply: Tokens) -> Tensor:
    """[reply, vocabulary]"""
    model, tokens = _bare(model), torch.tensor([prompt + reply[:-1]], device=model.device)
    can_skip = "logits_to_keep" in inspect.signature(model.forward).parameters
    logits: Tensor = model(tokens, **({"logits_to_keep": len(reply)} if can_skip else {})).logits
    return logits[0, -len(reply) :].float().log_softmax(-1).cpu()


def _scores(model: Any, reference: Reference) -> Scores:
    rows = _logprobs(model, reference.prompt, reference.reply)
    return [
        {token: row[token].item() for token in watched}
        for row, watched in zip(rows, reference.scores, strict=True)
    ]
