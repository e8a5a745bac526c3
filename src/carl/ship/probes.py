"""The prompts that an export is checked on."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import TYPE_CHECKING

from carl.data.dataset import RowStream
from carl.data.rows import Row
from carl.engine.export.types import REPLY_TOKENS, Messages
from carl.engine.types import Tokens, Unrenderable
from carl.runtime.models import ModelSource
from carl.runtime.runs import Run
from carl_core.errors import CarlError

if TYPE_CHECKING:
    from carl.engine.chat import Chat

OWN_PROMPTS = 6
ROWS_TRIED = 200
LONGEST = 2048
DOCUMENT_OPENING = 200

# Between them: several turns, and text that tokenizers split in different ways.
STANDARD: list[Messages] = [
    [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "Hello"},
        {"role": "user", "content": "Name one colour."},
    ],
    [{"role": "user", "content": "I'm told it's 1234567.89, DON'T ask:\n\n\tcafé  東京 🙂 a/b?"}],
]

Probe = tuple[Messages, Tokens]


def choose(
    source: ModelSource, chat: "Chat", context: int, warn: Callable[[str, str], None]
) -> list[Probe]:
    """Each conversation, and the tokens that training made of it."""

    def fitting(conversations: Iterator[Messages]) -> Iterator[Probe]:
        for messages in conversations:
            try:
                prompt = chat.prompt(Row(0, messages).with_system_prompt(system).messages)
            except Unrenderable:
                continue
            if len(prompt) + REPLY_TOKENS < min(context, LONGEST):
                yield messages, prompt

    system, own = source.system_prompt, []
    if source.run:
        cause = "None of them is short enough."
        try:
            own = list(islice(fitting(_conversations(source.run)), OWN_PROMPTS))
        except CarlError as error:
            cause = error.message
        if not own:
            warn("carl.export.no_rows", f"The check can't use the run's own prompts. {cause}")
    return own + list(fitting(iter(STANDARD)))


def _conversations(run: Run) -> Iterator[Messages]:
    sets = run.surface()["data"]
    name = "test" if "test" in sets else "train"
    rows = RowStream(sets[name]["path"], run.named_columns(name))
    for row in islice(rows, ROWS_TRIED):
        if not isinstance(row, Row):
            continue
        if row.text is not None:
            yield [{"role": "user", "content": row.text[:DOCUMENT_OPENING]}]
            continue
        turns = [{"role": turn["role"], "content": turn["content"]} for turn in row.prompt]
        # Servers each write tool calls in their own way, so those turns are left out.
        if row.tools or any(turn["role"] == "tool" for turn in turns):
            turns = [turn for turn in turns if turn["role"] == "user"][:1]
        if turns:
            yield turns
