"""Tiny random models, and a word-level task that one of them learns in seconds."""

import json
import random

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SPECIAL = ["<unk>", "<s>", "</s>", "<end>", "<system>", "<user>", "<assistant>"]
KINDS = {
    "fruit": ["apple", "pear", "plum"],
    "animal": ["cat", "dog", "fox"],
    "colour": ["red", "blue", "green"],
}
FILLERS = ["one", "two", "three", "four", "five", "six", "big", "small", "old", "new"]
WORDS = [*KINDS, *(w for words in KINDS.values() for w in words), *FILLERS]
WORDS += ["sort", "this", "think", "Hello", "User", "Assistant", "System", ":"]
VOCABULARY = {word: number for number, word in enumerate(SPECIAL + WORDS)}
END = VOCABULARY["<end>"]

SIZES = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MIXED = ["sliding_attention", "full_attention"]

TREE_ARCHITECTURES = {
    "llama": {},
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 3.0, "attention_multiplier": 0.2},
    "mistral": {"sliding_window": 5},
    "gemma2": {
        "head_dim": 8,
        "sliding_window": 4,
        "layer_types": MIXED,
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 2.0,
    },
    "qwen2": {"tie_word_embeddings": True},
    "cohere": {"logit_scale": 0.3},
    "gpt2": {},
    "gpt_oss": {"head_dim": 8, "sliding_window": 4, "layer_types": MIXED, **EXPERTS},
    "llama4_text": {
        "head_dim": 8,
        "attention_chunk_size": 6,
        "intermediate_size_mlp": 64,
        **EXPERTS,
    },
}
# With those of `lean.FAMILIES` above. They differ from Llama too little to go through every test.
LLAMAS_KIN = {
    "qwen3": {"head_dim": 16},
    "smollm3": {"no_rope_layers": [1, 0]},
    "granitemoehybrid": {
        "layer_types": ["attention", "attention"],
        "num_local_experts": 0,
        "mamba_n_heads": 4,
        "shared_intermediate_size": 48,
        "residual_multiplier": 0.3,
        "position_embedding_type": "rope",
    },
}
PLAIN_ARCHITECTURES = {
    "mamba": {"state_size": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "bloom": {},
    # Its cache counts positions differently from its forward pass.
    "roberta": {"is_decoder": True},
}


def tokenizer(template=CHAT_TEMPLATE):
    core = Tokenizer(models.WordLevel(VOCABULARY, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        extra_special_tokens=SPECIAL[3:],
        chat_template=template,
    )


def save_model(folder, architecture="llama", template=CHAT_TEMPLATE, generation=None, **changes):
    settings = (
        SIZES | (TREE_ARCHITECTURES | LLAMAS_KIN | PLAIN_ARCHITECTURES)[architecture] | changes
    )
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.generation_config.update(**(generation or {}))
    model.save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return str(folder)


def sorting_rows(count, seed=0):
    """Distinct prompts such as 'sort this old six plum', whose answer is 'fruit'."""
    rows = [
        {"prompt": f"sort this {first} {second} {word}", "answer": kind}
        for kind, words in KINDS.items()
        for word in words
        for first in FILLERS
        for second in FILLERS
    ]
    return random.Random(seed).sample(rows, count)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
