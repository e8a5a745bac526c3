"""The one way that messages become tokens, for training, sampling and evaluation alike."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import transformers
from jinja2 import TemplateError

from carl.engine.loading import reading
from carl.engine.types import Example, Tokens, Unrenderable
from carl_core.errors import InputError

Message = Mapping[str, Any]

UNLIMITED = 1 << 30
_MARK = "carl-reply-mark"

# For a model with no template. It uses no new token, and ends a reply with one that is trained.
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


class Chat:
    def __init__(self, base: str, revision: str | None = None, *, saved: str | None = None) -> None:
        """`saved` is an adapter's folder, whose tokenizer has the format that it was taught."""
        with reading(base):
            config = transformers.AutoConfig.from_pretrained(base, revision=revision)
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                saved or base, revision=None if saved else revision
            )
            saved_stops = _saved_stop_ids(base, revision, config)
        if not self._encode("Hello"):
            raise InputError(
                "carl.model.incomplete",
                f"'{base}' has no tokenizer.",
                "Save the tokenizer in the same folder as the model.",
            )
        limit = getattr(config.get_text_config(), "max_position_embeddings", None)
        self.context: int = limit if limit and limit > 0 else UNLIMITED
        self.has_own_template = bool(self._tokenizer.chat_template)
        if not self.has_own_template:
            adds_bos = self._tokenizer.encode("a")[0] == self._tokenizer.bos_token_id
            self._tokenizer.chat_template = "{{ bos_token }}" * adds_bos + PLAIN_TEMPLATE
        stops = [self._template_stop(), self._tokenizer.eos_token_id, *saved_stops]
        self.stop_ids: list[int] = list(dict.fromkeys(s for s in stops if s is not None))
        """The first is the one that ends a reply in training."""
        if not self.stop_ids:
            raise InputError(
                "carl.model.incomplete",
                f"'{base}' has no token that ends a reply.",
                "Set eos_token in its tokenizer_config.json.",
            )

    def prompt(self, messages: Sequence[Message], tools: Any = None) -> Tokens:
        return self._encode(self._render(messages, tools, ask=True))

    def examples(self, messages: Sequence[Message], tools: Any = None) -> list[Example]:
        """Train each assistant turn after the very prompt that would be used to generate it.

        The turns usually make one sequence. A template that rewrites earlier turns makes several.
        """
        examples: list[Example] = []
        for turn, message in enumerate(messages):
            if message["role"] != "assistant" or message.get("weight") == 0 or turn == 0:
                continue
            example = self.turn(messages[: turn + 1], tools)
            if examples and example.tokens[: len(examples[-1].tokens)] == examples[-1].tokens:
                example = Example(example.tokens, (*examples.pop().targets, *example.targets))
            examples.append(example)
        return examples

    def turn(self, messages: Sequence[Message], tools: Any = None) -> Example:
        """The last message as a reply to the others, with exactly one stop token."""
        asked = self._render(messages[:-1], tools, ask=True)
        answered = self._render(messages, tools, ask=False)
        content = messages[-1]["content"]
        prompt, whole = self._encode(asked), self._encode(answered)
        if whole[: len(prompt)] == prompt:
            reply = whole[len(prompt) :]
        else:
            reply = self._encode(answered[len(asked) :] if answered.startswith(asked) else content)
        if any(token in self.stop_ids for token in self._encode(content.rstrip())[:-1]):
            raise Unrenderable("a stop token inside the reply")
        stop = next((at for at, token in enumerate(reply) if token in self.stop_ids), None)
        reply = (*reply, self.stop_ids[0]) if stop is None else reply[: stop + 1]
        return Example.of(prompt, reply)

    def document(self, text: str) -> Example:
        end = self._tokenizer.eos_token_id
        tokens = tuple(self._tokenizer.encode(text))
        if end is not None and tokens[-1:] != (end,):
            tokens += (end,)
        return Example.of(tokens[:1], tokens[1:])

    def length(self, text: str) -> int:
        return len(self._encode(text))

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """Each token's text, special ones included. A split character goes with its last token."""
        pieces, start, said = [], 0, 0
        for end in range(1, len(tokens) + 1):
            before, now = (self._tokenizer.decode(list(tokens[start:at])) for at in (said, end))
            unfinished = now.endswith("\N{REPLACEMENT CHARACTER}") and end - said < 4
            pieces.append("" if unfinished and end < len(tokens) else now[len(before) :])
            if pieces[-1]:
                # A token's spacing depends on the one before it.
                start, said = said, end
        return pieces

    def reply(self, text: str) -> Tokens:
        """The tokens that a model would generate to say `text` and stop."""
        return (*self._encode(text), self.stop_ids[0])

    def text(self, tokens: Sequence[int]) -> str:
        """What the model said, without its stop token."""
        said = tokens[:-1] if tokens and tokens[-1] in self.stop_ids else tokens
        return str(self._tokenizer.decode(list(said), skip_special_tokens=True))

    def save(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)

    def _encode(self, text: str) -> Tokens:
        # The template writes any BOS itself.
        return tuple(self._tokenizer.encode(text, add_special_tokens=False))

    def _render(self, messages: Sequence[Message], tools: Any, *, ask: bool) -> str:
        try:
            rendered: str = self._tokenizer.apply_chat_template(
                list(messages), tools=tools, add_generation_prompt=ask, tokenize=False
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise Unrenderable(f"messages that the chat template refuses ({error})") from error
        return rendered

    def _template_stop(self) -> int | None:
        """The special token that the template writes after a reply, which may not be EOS."""
        exchange = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _MARK}]
        try:
            after = self._render(exchange, None, ask=False).rpartition(_MARK)[2]
        except Unrenderable as error:
            raise InputError(
                "carl.model.incomplete",
                f"Even a one-word exchange is dropped, for {error}.",
                "Mend the model's chat template, or use another model.",
            ) from error
        added = self._tokenizer.added_tokens_decoder
        return next((t for t in self._encode(after) if t in added and str(added[t]).strip()), None)


def _saved_stop_ids(base: str, revision: str | None, config: Any) -> list[int | None]:
    try:
        saved = transformers.GenerationConfig.from_pretrained(base, revision=revision)
    except OSError:
        # The file is optional, and transformers falls back in the same way.
        saved = transformers.GenerationConfig.from_model_config(config)
    return saved.eos_token_id if isinstance(saved.eos_token_id, list) else [saved.eos_token_id]
