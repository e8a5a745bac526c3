"""A tokenizer as GGUF metadata. llama.cpp has no tokenizer.json: it knows each splitter by name."""

import json
import re
from typing import Any

from gguf import GGUFWriter, TokenType

from carl.engine.export.conversation import Conversation
from carl.engine.export.gguf_layout import unsupported

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
NEVER_MERGED = -1e9

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ONE_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_word(digits: str) -> str:
    return rf"{_ENDINGS}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


SPLITTERS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_by_word(_THREE_DIGITS),): "dbrx",
    (_by_word(_ONE_DIGIT),): "qwen2",
    (_by_case(_THREE_DIGITS, f"{_ENDINGS}?"),): "gpt-4o",
    (_by_case(_ONE_DIGIT, ""),): "tekken",
}


class Vocabulary:
    def __init__(self, conversation: Conversation) -> None:
        """Refuses a tokenizer that llama.cpp can't reproduce."""
        self._conversation, self._tokenizer = conversation, conversation.tokenizer
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        self._spec: Any = json.loads(backend.to_str()) if backend else {"model": {"type": "Python"}}
        self._model = self._spec["model"]
        if self._model["type"] != "BPE":
            raise unsupported(f"a {self._model['type']} tokenizer")
        self._splitter = None if self._model["byte_fallback"] else self._find_splitter()

    @property
    def strips_like_phi3(self) -> bool:
        """llama.cpp drops the space after special tokens only if the model is named Phi-3."""
        added = {token["content"]: token["rstrip"] for token in self._spec["added_tokens"]}
        return any(added.values()) and {"<unk>", "<s>", "</s>", "<|endoftext|>"} <= added.keys()

    def write(self, writer: GGUFWriter, size: int) -> None:
        """`size` is the model's, whose embeddings are often padded."""
        known = {number: text for text, number in self._tokenizer.get_vocab().items()}
        texts = [known.get(number, f"[PAD{number}]") for number in range(size)]
        added = {token["id"]: token for token in self._spec["added_tokens"]}
        writer.add_token_list(texts)
        writer.add_token_types([self._kind(known.get(n), added.get(n)) for n in range(size)])
        merges = self._model["merges"]
        if self._splitter:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self._splitter)
            writer.add_token_merges([" ".join(pair) for pair in merges])
        else:
            # llama.cpp merges first the pair whose result scores highest.
            scores = {"".join(pair): -float(rank) for rank, pair in [*enumerate(merges)][::-1]}
            writer.add_tokenizer_model("llama")
            writer.add_tokenizer_pre("default")
            writer.add_token_scores([scores.get(text, NEVER_MERGED) for text in texts])
            writer.add_add_space_prefix(self._adds_spaces())
        self._write_format(writer, size)

    def _write_format(self, writer: GGUFWriter, size: int) -> None:
        tokenizer, template = self._tokenizer, self._tokenizer.chat_template
        named = template if isinstance(template, dict) else {"default": template}
        writer.add_chat_template([{"name": n, "template": _undated(t)} for n, t in named.items()])
        writer.add_add_bos_token(bool(self._conversation.bos))
        writer.add_add_eos_token(False)
        # Templates write `eos_token`, so it keeps its place. There is room for two more stops.
        stops = self._conversation.stop_ids
        eos = stops[0] if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        others = [token for token in stops if token != eos]
        for add, token in (
            (writer.add_eos_token_id, eos),
            (writer.add_bos_token_id, tokenizer.bos_token_id),
            (writer.add_unk_token_id, tokenizer.unk_token_id),
            (writer.add_pad_token_id, tokenizer.pad_token_id),
            *zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False),
        ):
            if token is not None and token < size:
                add(token)

    def _kind(self, text: str | None, added: dict[str, Any] | None) -> TokenType:
        if text is None:
            return TokenType.UNUSED
        if added and added["special"]:
            return TokenType.CONTROL
        if not self._splitter and re.fullmatch("<0x[0-9A-F]{2}>", text):
            return TokenType.BYTE
        # Gemma lists runs of spaces as added tokens, but only merges ever produce them.
        return TokenType.USER_DEFINED if added and SPACE not in text else TokenType.NORMAL

    def _adds_spaces(self) -> bool:
        """Whether the taught prompt gains spaces. llama.cpp adds one to all stretches or none."""
        prompt = self._conversation.greeting
        return "".join(self._tokenizer.tokenize(prompt)).count(SPACE) > prompt.count(" ")

    def _find_splitter(self) -> str:
        steps = _steps(self._spec["pre_tokenizer"], "pretokenizers")
        normalizers = {step["type"] for step in _steps(self._spec["normalizer"], "normalizers")}
        name = SPLITTERS.get(tuple(filter(None, map(_describe, steps))))
        if not name or normalizers - {"NFC"} or steps[-1]["type"] != "ByteLevel":
            raise unsupported("this tokenizer's way of splitting text")
        return "llama-bpe" if name == "dbrx" and self._model["ignore_merges"] else name


def _undated(template: str) -> str:
    """llama.cpp passes in today's date, where Llama 3.1 was taught with its template's default."""
    return "{% set date_string = left_undefined %}\n" * ("date_string" in template) + template


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if part is None:
        return []
    return [s for each in part[key] for s in _steps(each, key)] if key in part else [part]


def _describe(step: dict[str, Any]) -> str | None:
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return "words" if step["use_regex"] else None
    if step["type"] == "Digits" and step["individual_digits"]:
        return "digits"
    return str(step.get("pattern", {}).get("Regex", "unknown"))
