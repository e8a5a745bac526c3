"""The format that a model was taught, in a shape that needs no CARL to apply."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers
from jinja2 import TemplateError

from carl.engine.chat import Chat
from carl.engine.export.types import Messages
from carl.engine.types import Tokens, Unrenderable

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})


class Conversation:
    def __init__(self, chat: Chat, system_prompt: str | None) -> None:
        with TemporaryDirectory() as folder:
            chat.save(Path(folder))
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.stop_ids = chat.stop_ids
        if system_prompt:
            self.tokenizer.chat_template = _with_default(
                self.tokenizer.chat_template, system_prompt
            )

    def render(self, messages: Messages) -> str:
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    messages, add_generation_prompt=True, tokenize=False
                )
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise Unrenderable(str(error)) from error

    @property
    def greeting(self) -> str:
        return self.render([{"role": "user", "content": "Hello"}])

    @property
    def bos(self) -> str:
        """The BOS token if prompts open with it, and otherwise nothing."""
        token = self.tokenizer.bos_token or ""
        adds_it = self.tokenizer.encode("a")[:1] == [self.tokenizer.bos_token_id]
        return token if adds_it and self.greeting.startswith(token) else ""

    @property
    def stop_texts(self) -> list[str]:
        return [self.tokenizer.decode([token]) for token in self.stop_ids]

    def save(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)
        settings = greedy(self.stop_ids)
        settings.bos_token_id = self.tokenizer.bos_token_id
        settings.save_pretrained(folder)


def greedy(stop_ids: Sequence[int]) -> Any:
    """As the run was scored. A base model's penalties would change its answers."""
    return transformers.GenerationConfig(
        do_sample=False, eos_token_id=list(stop_ids), pad_token_id=stop_ids[0]
    )


def prompt_of(tokenizer: Any, messages: Messages) -> Tokens:
    return tuple(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])


def _with_default(template: Any, system_prompt: str) -> Any:
    """As in training, a conversation's own system message is kept."""
    if isinstance(template, dict):
        return {name: _with_default(each, system_prompt) for name, each in template.items()}
    message = f'{{"role": "system", "content": "{system_prompt.translate(_ESCAPES)}"}}'
    return (
        "{% if messages[0]['role'] != 'system' %}"
        f"{{% set messages = [{message}] + messages %}}"
        f"{{% endif %}}\n{template}"
    )
