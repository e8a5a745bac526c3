"""A model's shape as GGUF metadata. Whatever llama.cpp would compute differently is refused."""

from dataclasses import dataclass, field
from typing import Any

import torch
from gguf import MODEL_ARCH, Keys
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from carl_core.errors import InputError

ARCHITECTURES = {
    "gemma2": MODEL_ARCH.GEMMA2,
    "gemma3_text": MODEL_ARCH.GEMMA3,
    "gpt2": MODEL_ARCH.GPT2,
    "granite": MODEL_ARCH.GRANITE,
    "granitemoehybrid": MODEL_ARCH.GRANITE,
    "llama": MODEL_ARCH.LLAMA,
    "mistral": MODEL_ARCH.LLAMA,
    "phi3": MODEL_ARCH.PHI3,
    "qwen2": MODEL_ARCH.QWEN2,
    "qwen3": MODEL_ARCH.QWEN3,
}
GEMMAS = {MODEL_ARCH.GEMMA2: (2, 46), MODEL_ARCH.GEMMA3: (6, 62)}
"""Every how many layers one sees the whole context, and the depth of the 27B model."""
PLAIN_YARN = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}


def unsupported(what: str) -> InputError:
    return InputError(
        "carl.export.unsupported",
        f"CARL can't write GGUF for {what}.",
        "Export with --format merged, and give that folder to llama.cpp's convert_hf_to_gguf.py.",
    )


@dataclass
class Layout:
    architecture: MODEL_ARCH
    config: Any
    context: int
    metadata: dict[str, int | float | str] = field(default_factory=dict)
    """By key, with `{arch}` still to be filled in."""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """Those that llama.cpp wants, and transformers computes."""

    @property
    def head_size(self) -> int:
        config = self.config
        usual = config.hidden_size // config.num_attention_heads
        return int(getattr(config, "head_dim", None) or usual)

    @property
    def short_context(self) -> int:
        """With a longer one, llama.cpp gives even short prompts LongRoPE's long factors."""
        original = self.metadata.get(Keys.Rope.SCALING_ORIG_CTX_LEN, self.context)
        return min(self.context, int(original))


def layout_of(whole: Any) -> Layout:
    config = whole.get_text_config()
    if config.model_type not in ARCHITECTURES:
        raise unsupported(f"the architecture '{config.model_type}'")
    layout = Layout(ARCHITECTURES[config.model_type], config, config.max_position_embeddings)
    (_gpt2 if config.model_type == "gpt2" else _decoder)(layout)
    layout.metadata |= {
        Keys.LLM.CONTEXT_LENGTH: layout.context,
        Keys.LLM.VOCAB_SIZE: config.vocab_size,
        Keys.LLM.EMBEDDING_LENGTH: config.hidden_size,
        Keys.LLM.BLOCK_COUNT: config.num_hidden_layers,
        Keys.Attention.HEAD_COUNT: config.num_attention_heads,
    }
    return layout


def _require(config: Any, **settings: object) -> None:
    for name, wanted in settings.items():
        if (found := getattr(config, name, None)) != wanted and (found or wanted):
            raise unsupported(f"a {config.model_type} model with {name} = {found}")


def _gpt2(layout: Layout) -> None:
    config = layout.config
    _require(config, activation_function="gelu_new", scale_attn_weights=True)
    _require(config, scale_attn_by_inverse_layer_idx=False)
    layout.metadata |= {
        Keys.LLM.FEED_FORWARD_LENGTH: config.n_inner or 4 * config.n_embd,
        Keys.Attention.LAYERNORM_EPS: float(config.layer_norm_epsilon),
    }


def _decoder(layout: Layout) -> None:
    config = layout.config
    inner = getattr(config, "shared_intermediate_size", config.intermediate_size)
    layout.metadata |= {
        Keys.LLM.FEED_FORWARD_LENGTH: inner,
        Keys.Attention.HEAD_COUNT_KV: config.num_key_value_heads,
        Keys.Attention.KEY_LENGTH: layout.head_size,
        Keys.Attention.VALUE_LENGTH: layout.head_size,
        Keys.Attention.LAYERNORM_RMS_EPS: float(config.rms_norm_eps),
    }
    if layout.architecture not in (MODEL_ARCH.LLAMA, MODEL_ARCH.GRANITE):
        _require(config, attention_bias=False)
    if layout.architecture in GEMMAS:
        _gemma(layout)
    else:
        _require(config, hidden_act="silu")
        # llama.cpp has no sliding window for these, and within one window that changes nothing.
        layout.context = min(layout.context, getattr(config, "sliding_window", 0) or layout.context)
    if layout.architecture == MODEL_ARCH.GRANITE:
        _granite(layout)
    _rope(layout, config.rope_parameters.get("full_attention", config.rope_parameters))


def _granite(layout: Layout) -> None:
    config = layout.config
    if config.model_type == "granitemoehybrid":
        if config.num_local_experts or set(config.layer_types) - {"attention", "full_attention"}:
            raise unsupported("a Granite model with experts or Mamba layers")
        _require(config, position_embedding_type="rope")
    layout.metadata |= {
        Keys.Attention.SCALE: float(config.attention_multiplier),
        Keys.LLM.EMBEDDING_SCALE: float(config.embedding_multiplier),
        Keys.LLM.RESIDUAL_SCALE: float(config.residual_multiplier),
        Keys.LLM.LOGIT_SCALE: float(config.logits_scaling),
    }


def _gemma(layout: Layout) -> None:
    """llama.cpp takes the attention's scale and the layers' pattern from Google's own sizes."""
    config, (period, deepest) = layout.config, GEMMAS[layout.architecture]
    depth, narrow = config.num_hidden_layers, config.hidden_size // config.num_attention_heads
    _require(
        config,
        hidden_activation="gelu_pytorch_tanh",
        tie_word_embeddings=True,
        use_bidirectional_attention=False,
        query_pre_attn_scalar=narrow if depth == deepest else layout.head_size,
        layer_types=[
            f"{'sliding' if (n + 1) % period else 'full'}_attention" for n in range(depth)
        ],
    )
    layout.metadata[Keys.Attention.SLIDING_WINDOW] = config.sliding_window
    if layout.architecture == MODEL_ARCH.GEMMA3:
        _require(config, attn_logit_softcapping=None)
        local = config.rope_parameters["sliding_attention"]
        layout.metadata[Keys.Rope.FREQ_BASE_SWA] = float(local["rope_theta"])
    elif not (config.attn_logit_softcapping and config.final_logit_softcapping):
        raise unsupported("a gemma2 model without its soft caps")
    for key, cap in (
        (Keys.LLM.ATTN_LOGIT_SOFTCAPPING, config.attn_logit_softcapping),
        (Keys.LLM.FINAL_LOGIT_SOFTCAPPING, config.final_logit_softcapping),
    ):
        if cap:
            layout.metadata[key] = float(cap)


def _rope(layout: Layout, rope: dict[str, Any]) -> None:
    kind, theta, metadata = rope["rope_type"], float(rope["rope_theta"]), layout.metadata
    size = int(layout.head_size * rope.get("partial_rotary_factor", 1))
    metadata |= {Keys.Rope.FREQ_BASE: theta, Keys.Rope.DIMENSION_COUNT: size}
    if kind == "linear" or (kind == "yarn" and rope.keys() <= PLAIN_YARN):
        metadata |= {Keys.Rope.SCALING_TYPE: kind, Keys.Rope.SCALING_FACTOR: float(rope["factor"])}
    elif kind == "llama3" and layout.architecture == MODEL_ARCH.LLAMA:
        scaled, _ = ROPE_INIT_FUNCTIONS[kind](layout.config)
        layout.tensors["rope_freqs.weight"] = theta ** -(torch.arange(0, size, 2) / size) / scaled
    elif kind == "longrope" and layout.architecture == MODEL_ARCH.PHI3:
        _, attention = ROPE_INIT_FUNCTIONS[kind](layout.config)
        metadata[Keys.Rope.SCALING_ATTN_FACTOR] = float(attention)
        for reach in ("long", "short"):
            layout.tensors[f"rope_factors_{reach}.weight"] = torch.tensor(rope[f"{reach}_factor"])
    elif kind != "default":
        raise unsupported(f"this model's '{kind}' RoPE scaling")
    if kind in ("yarn", "longrope"):
        metadata[Keys.Rope.SCALING_ORIG_CTX_LEN] = rope["original_max_position_embeddings"]
