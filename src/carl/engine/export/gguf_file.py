"""Writing a GGUF file, one tensor at a time."""

import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import MODEL_ARCH, GGMLQuantizationType, LlamaFileType
from torch import Tensor

from carl.engine.export.gguf_layout import GEMMAS, Layout, unsupported
from carl.engine.export.gguf_vocabulary import Vocabulary

TYPES = {
    "f32": (GGMLQuantizationType.F32, LlamaFileType.ALL_F32),
    "f16": (GGMLQuantizationType.F16, LlamaFileType.MOSTLY_F16),
    "bf16": (GGMLQuantizationType.BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": (GGMLQuantizationType.Q8_0, LlamaFileType.MOSTLY_Q8_0),
}
VISION = ("model.vision_tower.", "model.multi_modal_projector.")
ROWS_AT_ONCE = 4096


def write(model: Any, layout: Layout, vocabulary: Vocabulary, path: Path, precision: str) -> None:
    architecture = gguf.MODEL_ARCH_NAMES[layout.architecture]
    wanted, file_type = TYPES[precision]
    with closing(gguf.GGUFWriter(path, architecture)) as writer:
        # llama.cpp changes its tokenizer for some names, so this one is not the user's.
        writer.add_name(f"CARL {'phi3' if vocabulary.strips_like_phi3 else 'export'}")
        writer.add_file_type(file_type)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        adders: dict[type, Any] = {int: writer.add_uint32, float: writer.add_float32}
        for key, value in layout.metadata.items():
            adders.get(type(value), writer.add_string)(key.format(arch=architecture), value)
        vocabulary.write(writer, layout.config.vocab_size)
        for name, tensor in _tensors(model, layout):
            kind = _kind(name, tensor, wanted)
            block, size = gguf.GGML_QUANT_SIZES[kind]
            count = tensor.numel() // block * size
            writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), count, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in _tensors(model, layout):
            kind = _kind(name, tensor, wanted)
            parts = (part.float().cpu().contiguous().numpy() for part in tensor.split(ROWS_AT_ONCE))
            writer.write_tensor_data(np.concatenate([gguf.quantize(part, kind) for part in parts]))


def _kind(name: str, tensor: Tensor, wanted: GGMLQuantizationType) -> GGMLQuantizationType:
    if tensor.ndim == 1 or name.startswith("position_embd"):
        return GGMLQuantizationType.F32
    fits_blocks = tensor.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] == 0
    return wanted if fits_blocks else GGMLQuantizationType.F16


def _tensors(model: Any, layout: Layout) -> Iterator[tuple[str, Tensor]]:
    names = gguf.get_tensor_name_map(layout.architecture, layout.config.num_hidden_layers)
    yield from layout.tensors.items()
    # A tied head isn't listed, and llama.cpp then uses the embeddings too.
    for stored, weight in model.named_parameters():
        if stored.startswith(VISION):
            continue
        for name, tensor in _unfused(stored.replace("language_model.", ""), weight.detach()):
            if not (known := names.get_name(name, try_suffixes=(".weight", ".bias"))):
                raise unsupported(f"a model with the weight {stored}")
            yield known, _rearranged(known, tensor, layout)


def _unfused(name: str, tensor: Tensor) -> list[tuple[str, Tensor]]:
    """Granite 4's MLP, under Llama's names."""
    if "shared_mlp.input_linear" not in name:
        return [(name.replace("shared_mlp.output_linear", "mlp.down_proj"), tensor)]
    halves = zip(("mlp.gate_proj", "mlp.up_proj"), tensor.chunk(2), strict=True)
    return [(name.replace("shared_mlp.input_linear", part), half) for part, half in halves]


def _rearranged(name: str, tensor: Tensor, layout: Layout) -> Tensor:
    architecture = layout.architecture
    if architecture in (MODEL_ARCH.LLAMA, MODEL_ARCH.GRANITE) and re.search(r"attn_[qk]\.", name):
        # transformers rotates the two halves of a head together; llama.cpp rotates neighbours.
        halves = tensor.reshape(-1, 2, layout.head_size // 2, *tensor.shape[1:])
        return halves.transpose(1, 2).reshape(tensor.shape)
    if architecture in GEMMAS and name.endswith("norm.weight"):
        return tensor.to(torch.float32) + 1
    if architecture == MODEL_ARCH.GPT2 and name.startswith("blk.") and tensor.ndim == 2:
        return tensor.T
    return tensor
