"""`bits_per_character`: how much text a row's loss covers, whatever the tokenizer."""

import json
from collections.abc import Iterator, Sequence

from carl.data.encoding import Encoder
from carl.data.rows import Row
from carl.engine.types import Example


def covered(row: Row, encoder: Encoder) -> int:
    """Counted in the row itself where possible, since templates add spacing and marks."""
    chat, whole = encoder.chat, encoder.examples(row)
    if any(len(example.tokens) > chat.context for example in whole):
        return len(_decoded(encoder.examples(row, chat.context), encoder))
    if row.text is not None:
        # Where no BOS comes first, the opening token is given and not predicted.
        return max(0, len(row.text) - len(chat.text(whole[0].tokens[:1])))
    return sum(map(len, _replies(row, _decoded(whole, encoder))))


def _replies(row: Row, rendered: str) -> Iterator[str]:
    for turn in row.taught.messages[1:]:
        if turn["role"] != "assistant" or turn.get("weight") == 0:
            continue
        yield turn["content"].strip()
        for call in turn.get("tool_calls") or []:
            yield json.dumps(call["function"], ensure_ascii=False)
        # Many templates leave it out, and then it costs no bits.
        if (thought := str(turn.get("reasoning_content") or "").strip()) in rendered:
            yield thought


def _decoded(examples: Sequence[Example], encoder: Encoder) -> str:
    return encoder.chat.text([each.tokens[at] for each in examples for at in each.targets])
