"""The canonical row that every shape of data becomes."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from carl_core.hashing import hash_value

Message = dict[str, Any]
MODEL_WRITTEN = "model_written"
"""The column that marks a row as a model's."""


class BadRow(Exception):
    """This row can't be used. The message is the reason, worded alike for rows of a kind."""


@dataclass(frozen=True, slots=True)
class Drop:
    line: int
    reason: str
    file: str | None = None
    """Which file or sheet, where the source has several."""


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    messages: list[Message] = field(default_factory=list)
    """The prompt, then the assistant's reply if the row has one."""
    answer: str | None = None
    """What a scorer checks, which for a worked solution is only its end."""
    tools: Any = None
    text: str | None = None
    """A plain document, in place of messages."""
    columns: dict[str, Any] = field(default_factory=dict)
    """The file's other columns, for the user's reward functions."""
    conversational: bool = False
    """The file gave messages rather than strings, so reward functions get messages too."""
    chosen: Sequence[Message] = ()
    rejected: Sequence[Message] = ()
    """For a preference pair: two ways to go on from `prompt`, each opening with a reply.

    A row that its file marks as bad has only this one. Only `load_bad_rows` gives such rows.
    """
    file: str | None = None
    """Which file or sheet, where the source has several."""
    model_written: dict[str, Any] | None = None
    """Its mark, if a model wrote it: who, and at what it was aimed. No part of its id."""

    @property
    def reply(self) -> str | None:
        last = self.messages[-1] if self.messages else None
        return last["content"] if last and last["role"] == "assistant" else None

    @property
    def prompt(self) -> list[Message]:
        return self.messages if self.reply is None else self.messages[:-1]

    @property
    def teaches(self) -> bool:
        """Whether SFT has something to learn from it, be that only an earlier turn."""
        earlier = (m["role"] == "assistant" and m.get("weight") != 0 for m in self.messages[1:])
        return self.reply is not None or self.text is not None or bool(self.chosen) or any(earlier)

    @property
    def taught(self) -> "Row":
        """The row as SFT sees it: a pair with no reply of its own teaches its chosen one."""
        if not self.chosen or self.reply is not None:
            return self
        # Nobody preferred the replies inside the prompt, so they are only context.
        prompt = [m | {"weight": 0} if m["role"] == "assistant" else m for m in self.messages]
        return replace(self, messages=[*prompt, *self.chosen], chosen=(), rejected=())

    @property
    def gold(self) -> str | None:
        if self.answer is not None:
            return self.answer
        if self.reply is None:
            return self.chosen[0]["content"] if self.chosen else None
        return None if self.messages[-1].get("weight") == 0 else self.reply

    @property
    def id(self) -> str:
        """Runs store these, so a row's id must never change."""
        pair = [self.chosen, self.rejected] if self.rejected else []
        return hash_value([self.messages, self.answer, self.tools, self.text, *pair])[:16]

    @property
    def prompt_key(self) -> str:
        """The same for prompts that differ only in case or spacing."""
        return _key(self.prompt) if self.text is None else hash_value([normalise(self.text)])

    @property
    def seen_prompt_keys(self) -> set[str]:
        """Its own, and that of each earlier turn, whose reply training on this row would show."""
        replies = [at for at, turn in enumerate(self.prompt) if turn["role"] == "assistant"]
        return {self.prompt_key, *(_key(self.messages[:at]) for at in replies)}

    def canonical(self) -> dict[str, Any]:
        """What `carl data convert` writes. Reading it back gives the same row, less `columns`.

        But text that came as a list of parts only then loses its CRLFs, or is emptied if blank.
        """
        mark = {MODEL_WRITTEN: self.model_written} if self.model_written else {}
        if self.text is not None:
            return {"text": self.text} | mark
        pair = {"chosen": _side(self.chosen), "rejected": _side(self.rejected)}
        parts = {"messages": self.messages, "answer": self.answer, **pair, "tools": self.tools}
        return {name: value for name, value in parts.items() if value is not None} | mark

    def with_system_prompt(self, system_prompt: str | None) -> "Row":
        """A row's own system message is kept."""
        if not system_prompt or not self.messages or self.messages[0]["role"] == "system":
            return self
        return replace(
            self, messages=[{"role": "system", "content": system_prompt}, *self.messages]
        )


def _side(turns: Sequence[Message]) -> str | list[Message] | None:
    plain = len(turns) == 1 and turns[0].keys() == {"role", "content"}
    # As a string, such a reply might be read back as a conversation.
    if plain and not turns[0]["content"].lstrip().startswith(("[", "{", "Human:")):
        return str(turns[0]["content"])
    return list(turns) or None


def _key(prompt: list[Message]) -> str:
    return hash_value([normalise(turn["content"]) for turn in prompt if turn["role"] != "system"])


def normalise(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())
