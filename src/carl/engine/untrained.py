"""Whether a model was ever taught a token, judged from its saved output layer alone."""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import cached_file

from carl.engine.reading import reading

# The output layer's usual names, then those of the embeddings that it may be tied to.
LAYERS = ("lm_head", "embed_out", "embed_tokens", "wte", "word_embeddings", "embeddings")
TWIN_DISTANCE = 0.1
"""Of the usual one. SmolLM2-135M's <|im_end|> is at 0.03, and at 0.23 once instruction-tuned."""
SAMPLED_TOKENS = 32
ROWS_AT_ONCE = 8192


def is_untrained(base: str, revision: str | None, token: int) -> bool:
    """Tokens that training never showed end up with nearly the same row.

    No hidden state can then favour one of them, so LoRA can't teach the model to write it.
    """
    with reading(base):
        rows = _output_rows(base, revision)
    if rows is None or token >= len(rows):
        return False
    asked = torch.tensor([token, *range(0, len(rows), max(1, len(rows) // SAMPLED_TOKENS))])
    chosen = rows[asked].float()
    distances = torch.cat(
        [torch.cdist(chosen, part.float()) for part in rows.split(ROWS_AT_ONCE)], 1
    )
    distances[range(len(asked)), asked] = torch.inf
    # A row of zeros is as untaught as one with a twin.
    nearest = torch.minimum(distances.min(1).values, chosen.norm(dim=1))
    return bool(nearest[0] < TWIN_DISTANCE * nearest[1:].median())


def _output_rows(base: str, revision: str | None) -> Tensor | None:
    def fetch(name: str) -> str | None:
        found: str | None = cached_file(
            base, name, revision=revision, _raise_exceptions_for_missing_entries=False
        )
        return found

    if index := fetch("model.safetensors.index.json"):
        files = json.loads(Path(index).read_text(encoding="utf-8"))["weight_map"]
    elif single := fetch("model.safetensors"):
        with safe_open(single, "pt") as stored:
            files = dict.fromkeys(stored.offset_keys(), "model.safetensors")
    else:
        return None
    keys = (key for layer in LAYERS for key in files if f".{key}".endswith(f".{layer}.weight"))
    if (key := next(keys, None)) is None or (file := fetch(files[key])) is None:
        return None
    with safe_open(file, "pt") as stored:
        rows: Tensor = stored.get_tensor(key)
    return rows
