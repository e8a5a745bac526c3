"""The one way that messages become tokens, for training, sampling and evaluation alike."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import transformers
from jinja2 import TemplateError

from carl.engine.reading import reading
from carl.engine.tree import shared_length
from carl.engine.types import Example, Tokens, Unrenderable
from carl.engine.untrained import is_untrained
from carl_core.errors import InputError

Message = Mapping[str, Any]

UNLIMITED = 1 << 30
_MARK = "carl-reply-mark"
_GREETING = {"role": "user", "content": "Hi"}

# For a model with no template. It uses no new token, and ends a reply with one that is trained.
PLAIN_TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}{{ '\\n\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{% for call in message['tool_calls'] or [] %}"
    "<tool_call>{{ (call['function'] or call) | tojson }}</tool_call>"
    "{% endfor %}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


class Chat:
    def __init__(self, base: str, revision: str | None = None, *, saved: str | None = None) -> None:
        """`saved` is an adapter's folder, whose tokenizer has the format that it was taught."""
        self._was_saved = saved is not None and Path(saved, "tokenizer_config.json").is_file()
        with reading(base):
            config = transformers.AutoConfig.from_pretrained(base, revision=revision)
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                saved if self._was_saved else base, revision=None if self._was_saved else revision
            )
            self._saved_stops = _saved_stop_ids(base, revision, config)
        self._base, self._revision = base, revision
        if not self._encode("Hello"):
            raise InputError(
                "carl.model.incomplete",
                f"'{base}' has no tokenizer.",
                "Save the tokenizer in the same folder as the model.",
            )
        limit = getattr(config.get_text_config(), "max_position_embeddings", None)
        self.context: int = limit if limit and limit > 0 else UNLIMITED
        self.has_own_template = bool(self._tokenizer.chat_template)
        self.stop_ids: list[int] = []
        """The first is the one that ends a reply in training."""
        if self.has_own_template:
            self._find_stops()
        else:
            self._use_plain_template()

    def choose_template(self, wanted: str, *, lora: bool) -> Literal["model", "plain"]:
        """Take up `preprocessing.chat_template`, and say what it came to."""
        plain = wanted == "plain" or not self.has_own_template
        # An adapter goes on in the format that it was taught, and all weights can learn any token.
        if plain or (
            wanted == "auto" and lora and not self._was_saved and self._stop_is_untrained()
        ):
            self._use_plain_template()
            return "plain"
        return "model"

    def _use_plain_template(self) -> None:
        if self.has_own_template and self._saved_stops:
            # The tokenizer may be an instruct model's. The weights know the model's own EOS.
            self._tokenizer.eos_token = self._tokenizer.convert_ids_to_tokens(self._saved_stops[0])
        adds_bos = self._tokenizer.encode("a")[0] == self._tokenizer.bos_token_id
        self._tokenizer.chat_template = "{{ bos_token }}" * adds_bos + PLAIN_TEMPLATE
        self._find_stops()

    def _stop_is_untrained(self) -> bool:
        """Whether this is a base model that was never taught its template's end of turn."""
        stop, own = self.stop_ids[0], self._saved_stops
        return bool(own) and stop not in own and is_untrained(self._base, self._revision, stop)

    def _find_stops(self) -> None:
        stops = [self._template_stop(), self._tokenizer.eos_token_id, *self._saved_stops]
        self.stop_ids = list(dict.fromkeys(stop for stop in stops if stop is not None))
        if not self.stop_ids:
            raise InputError(
                "carl.model.incomplete",
                f"'{self._base}' has no token that ends a reply.",
                "Set eos_token in its tokenizer_config.json.",
            )

    def prompt(self, messages: Sequence[Message], tools: Any = None) -> Tokens:
        self._check_tool_use(messages, tools)
        return self._encode(self._render(messages, tools, ask=True))

    def examples(self, messages: Sequence[Message], tools: Any = None) -> list[Example]:
        """Train each assistant turn after the very prompt that would be used to generate it.

        The turns usually make one sequence. A template that rewrites earlier turns makes several.
        """
        self._check_tool_use(messages, tools)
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
        elif answered.startswith(asked):
            reply = self._encode(answered[len(asked) :])
        else:
            reply = self._reply_alone(messages[-1], tools)
        if any(token in self.stop_ids for token in self._encode(content.rstrip())[:-1]):
            raise Unrenderable("a stop token inside the reply")
        stop = next((at for at, token in enumerate(reply) if token in self.stop_ids), None)
        reply = (*reply, self.stop_ids[0]) if stop is None else reply[: stop + 1]
        return Example.of(prompt, reply)

    def opening(self, text: str) -> Tokens:
        """The start of a document, for the model to go on from."""
        tokens = tuple(self._tokenizer.encode(text))
        return tokens[:-1] if tokens[1:] and tokens[-1] == self._tokenizer.eos_token_id else tokens

    def document(self, text: str) -> Example:
        end = self._tokenizer.eos_token_id
        tokens = tuple(self._tokenizer.encode(text))
        if end is not None and tokens[-1:] != (end,):
            tokens += (end,)
        return Example.of(tokens[:1], tokens[1:])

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

    def verbatim(self, tokens: Sequence[int]) -> str:
        """With special tokens, which some models mark their calls with."""
        return str(self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def inert(self, text: str) -> str:
        """A file that quotes a control token must not end a turn, or open one as the system."""
        special = [str(it) for it in self._tokenizer.added_tokens_decoder.values() if it.special]
        if not (found := [each for each in special if len(each) > 1 and each in text]):
            return text
        pattern = "|".join(map(re.escape, found))
        return re.sub(pattern, lambda it: f"{it[0][0]}\N{ZERO WIDTH SPACE}{it[0][1:]}", text)

    def save(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)

    def _encode(self, text: str) -> Tokens:
        # The template writes any BOS itself.
        return tuple(self._tokenizer.encode(text, add_special_tokens=False))

    def _render(self, messages: Sequence[Message], tools: Any, *, ask: bool) -> str:
        # Templates ask whether a key is there, so `"tool_calls": null` would be taken for a call.
        turns = [{key: v for key, v in turn.items() if v is not None} for turn in messages]
        try:
            rendered: str = self._tokenizer.apply_chat_template(
                turns, tools=tools, add_generation_prompt=ask, tokenize=False
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise Unrenderable(f"messages that the chat template refuses ({error})") from error
        return rendered

    def _reply_alone(self, message: Message, tools: Any) -> Tokens:
        """For a template whose finished turn doesn't begin as its request for that turn does."""
        if not message.get("tool_calls"):
            return self._encode(message["content"])
        call, marked = (
            self._encode(self._render([_GREETING, turn], tools, ask=False))
            for turn in (message, {"role": "assistant", "content": _MARK})
        )
        return call[shared_length(call, marked) :]

    def _check_tool_use(self, messages: Sequence[Message], tools: Any) -> None:
        """Many templates leave these out in silence, and the model would learn an empty reply."""
        if tools and self._render([_GREETING], tools, ask=True) == self._render(
            [_GREETING], None, ask=True
        ):
            raise Unrenderable("tools, which the model's chat template leaves out")
        if any(message.get("tool_calls") for message in messages) and not self._writes_calls():
            raise Unrenderable("a tool call, which the model's chat template leaves out")

    def _writes_calls(self) -> bool:
        function = {"name": _MARK, "arguments": {"a": "b"}}
        call = {"type": "function", "id": "123456789", "function": function}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        return _MARK in self._render([_GREETING, reply], None, ask=False)

    def _template_stop(self) -> int | None:
        """The special token that the template writes after a reply, which may not be EOS."""
        exchange = [_GREETING, {"role": "assistant", "content": _MARK}]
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


def _saved_stop_ids(base: str, revision: str | None, config: Any) -> list[int]:
    try:
        saved = transformers.GenerationConfig.from_pretrained(base, revision=revision)
    except OSError:
        # The file is optional, and transformers falls back in the same way.
        saved = transformers.GenerationConfig.from_model_config(config)
    stops = saved.eos_token_id if isinstance(saved.eos_token_id, list) else [saved.eos_token_id]
    return [stop for stop in stops if stop is not None]
