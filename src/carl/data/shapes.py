"""How a record becomes a row."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from carl.data import marks, pairs
from carl.data.columns import Given, assign, match_columns
from carl.data.doubts import doubts
from carl.data.messages import is_conversation, is_turn, said, to_tools, to_turns
from carl.data.readers import Record
from carl.data.rows import MODEL_WRITTEN, BadRow, Message, Row
from carl.data.values import as_text, name_key, unpacked

FINAL_ANSWER_MARK = "####"
_MOST_LAYOUTS = 1000
_MOST_CHARACTERS = 32 << 20


class Shape:
    """What a file's opening records say about how to read it."""

    def __init__(self, records: Iterable[Record], given: Given, file: str) -> None:
        opening = list(_up_to(records, _MOST_CHARACTERS))
        self._example: dict[str, Any] = {}
        for record in opening:
            for name, value in record.value.items():
                self._example[name] = self._example.get(name) or value
        self._given = given
        self.columns = match_columns(self._example, given, file) if self._example else {}
        self._layouts: dict[tuple[str, ...], tuple[dict[str, str], list[str]]] = {}
        reply = self.columns.get("completion") or self.columns.get("answer") or ""
        # With no reply in the row, a label can't be a verdict on one.
        only_asks = self.columns.keys() <= {"prompt", "input", "system", "tools"}
        only_asks = only_asks and not any(_last_words(record, "") for record in opening)
        self._classes = {
            name
            for name in self._example
            if name_key(name) in marks.LABELS
            if only_asks
            or marks.names_a_class((r.value.get(name), _last_words(r, reply)) for r in opening)
        }
        filled = sum(as_text(record.value.get(reply)) is not None for record in opening)
        self.expects_replies = (
            bool(reply) and "prompt" in self.columns and 2 * filled >= len(opening)
        )
        """Most rows have something in the column for replies, so a blank there is a gap."""
        found = doubts(opening, self.columns, given, self.unused, self._classes)
        self.doubts = [f"In {file}, {doubt}" for doubt in found]

    @property
    def name(self) -> str | None:
        columns = self.columns
        if "text" in columns:
            return "documents"
        if "rejected" in columns:
            return "preference"
        if "messages" in columns:
            turns = unpacked(self._example[columns["messages"]])
            return "sharegpt" if is_conversation(turns) and "from" in turns[0] else "messages"
        if "completion" in columns:
            return "alpaca" if name_key(columns["prompt"]) == "instruction" else "prompt_completion"
        return "question_answer" if "answer" in columns else "prompts" if columns else None

    @property
    def unused(self) -> list[str]:
        used = {*self.columns.values(), *filter(_is_history, self._example)}
        used |= {name for name in self._example if name_key(name) in marks.MARKS} - self._classes
        used |= {MODEL_WRITTEN} if marks.writer(self._example) else set()
        return [name for name in self._example if name not in used]

    def row(self, record: Record) -> Row:
        if not self.columns:
            raise BadRow("no columns")
        columns, objections = self._objections(record)
        if objections:
            raise BadRow(objections[0])
        return to_row(record, columns)

    def bad_row(self, record: Record) -> Row | None:
        """If it is marked as a bad example, and nothing else rules it out."""
        columns, objections = self._objections(record)
        if set(objections) != {marks.BAD_EXAMPLE}:
            return None
        row = to_row(record, columns)
        if row.reply is None:
            return None
        # Nothing that reads it as a reply to learn, or as a right answer, will find one.
        prompt = [m | {"weight": 0} if m["role"] == "assistant" else m for m in row.prompt]
        return replace(row, messages=prompt, answer=None, rejected=row.messages[-1:])

    def _objections(self, record: Record) -> tuple[dict[str, str], list[str]]:
        columns, marking = self._layout(record.value)
        reasons = (
            marks.objection(name, record.value[name], is_class=name in self._classes)
            for name in marking
        )
        # A pair says which reply is bad by itself, so its label means something else.
        harmless = marks.BAD_EXAMPLE if "rejected" in columns else None
        return columns, [reason for reason in reasons if reason and reason != harmless]

    def _layout(self, value: dict[str, Any]) -> tuple[dict[str, str], list[str]]:
        """Records may differ in their keys, as where `input` first shows up far down a file."""
        names = tuple(value)
        if names not in self._layouts:
            if len(self._layouts) == _MOST_LAYOUTS:
                self._layouts.clear()
            example = {name: self._example.get(name) or value[name] for name in names}
            columns = assign(example, self._given, self.columns)
            spare = [name for name in names if name not in columns.values()]
            self._layouts[names] = columns, [n for n in spare if name_key(n) in marks.MARKS]
        return self._layouts[names]


def _up_to(records: Iterable[Record], characters: int) -> Iterator[Record]:
    for record in records:
        yield record
        if (characters := characters - len(str(record.value))) < 0:
            return


def _last_words(record: Record, reply: str) -> str | None:
    if reply:
        return as_text(record.value.get(reply))
    last: Any = next(filter(is_conversation, map(unpacked, record.value.values())), [{}])[-1]
    return as_text(last.get("content") or last.get("value")) if is_turn(last) else None


def to_row(record: Record, columns: Mapping[str, str]) -> Row:
    parts = {part: record.value.get(name) for part, name in columns.items()}
    mark = marks.writer(record.value)
    if "text" in columns:
        if not (text := as_text(parts["text"])):
            raise BadRow("no text")
        return Row(record.line, text=text, file=record.file, model_written=mark)
    if isinstance(request := parts.get("prompt"), dict) and "messages" in request:
        # OpenAI's preference format holds the whole request under `input`.
        parts |= {"prompt": request["messages"], "tools": request.get("tools")}

    chosen: list[Message] = []
    rejected: list[Message] = []
    answer = as_text(parts.get("answer"))
    sides = parts.get("chosen"), parts.get("rejected")
    if sides != (None, None) and any(map(pairs.to_side, sides)):
        messages, chosen, rejected, conversational = _pair(record, parts)
    else:
        messages, conversational = _exchange(record, parts, answer)
    if not any(turn["role"] == "user" and turn["content"].strip() for turn in messages):
        raise BadRow("no prompt")
    if messages[0]["role"] != "system" and (system := _system(parts.get("system"))):
        messages.insert(0, said("system", system))

    last = messages[-1] if messages[-1]["role"] == "assistant" or not chosen else chosen[-1]
    solution = last["content"] if last["role"] == "assistant" and last.get("weight") != 0 else ""
    shaping = {columns.get("messages"), columns.get("prompt"), MODEL_WRITTEN if mark else None}
    return Row(
        record.line,
        messages,
        answer=_final_answer(answer or solution) or answer,
        tools=to_tools(parts.get("tools")),
        columns={name: value for name, value in record.value.items() if name not in shaping},
        conversational=conversational,
        chosen=chosen or (),
        rejected=rejected or (),
        file=record.file,
        model_written=mark,
    )


def _asked(record: Record, parts: dict[str, Any]) -> tuple[list[Message], bool]:
    """What the prompt or messages column holds, and whether it was written as messages."""
    if "messages" in parts:
        return to_turns(parts["messages"]), True
    prompt = parts.get("prompt")
    if isinstance(prompt, list) or is_conversation(unpacked(prompt)):
        return to_turns(prompt), True
    if not (text := as_text(prompt)):
        return [], False
    earlier = _history(record)
    question = "\n\n".join(filter(None, [text, as_text(parts.get("input"))]))
    return [*earlier, said("user", question)], bool(earlier)


def _exchange(
    record: Record, parts: dict[str, Any], answer: str | None
) -> tuple[list[Message], bool]:
    messages, conversational = _asked(record, parts)
    if not messages:
        raise BadRow("no prompt")
    completion = parts.get("completion")
    if messages[-1]["role"] != "assistant":
        if "messages" not in parts and conversational and not _history(record):
            # Replies inside a prompt are examples for the model to read, not to learn.
            messages = [m | {"weight": 0} if m["role"] == "assistant" else m for m in messages]
        messages += _reply(completion, conversational) or _reply(answer, False)
    elif "messages" not in parts and completion:
        raise BadRow("a prompt that already ends with a reply")
    last = messages[-1]
    if last["role"] == "assistant":
        if not (last["content"].strip() or last.get("tool_calls")):
            raise BadRow("an empty reply")
        if not answer and all(m.get("weight") == 0 for m in messages if m["role"] == "assistant"):
            raise BadRow(marks.NO_WEIGHT)
    return messages, conversational


def _pair(
    record: Record, parts: dict[str, Any]
) -> tuple[list[Message], list[Message], list[Message], bool]:
    chosen, rejected = (pairs.to_side(parts.get(side)) for side in ("chosen", "rejected"))
    if "messages" in parts and not parts["messages"]:
        del parts["messages"]
    stated, conversational = _asked(record, parts)
    if (spoken := pairs.transcript(parts.get("prompt"))) and not spoken[-1]["content"]:
        stated = spoken[:-1]
        for turn in (*chosen[:1], *rejected[:1]):
            turn["content"] = turn["content"].strip()
    own = _reply(parts.get("completion"), conversational)
    if stated and stated[-1]["role"] == "assistant":
        if "messages" not in parts:
            raise BadRow("a prompt that already ends with a reply")
        own = [stated.pop()]
    prompt, chosen, rejected = pairs.part(stated, chosen if "chosen" in parts else own, rejected)
    # A reply beside the pair is what SFT learns, unless it is just one of the two again.
    sides = [side[-1]["content"].strip() for side in (chosen, rejected)]
    apart = len(own) == 1 and prompt == stated and own[0]["content"].strip() not in ("", *sides)
    conversational = conversational or isinstance(parts.get("rejected"), list) or len(prompt) > 1
    return [*prompt, *(own if apart else [])], chosen, rejected, conversational


def _is_history(name: str) -> bool:
    return name_key(name) == "history"


def _history(record: Record) -> list[Message]:
    """Alpaca's earlier turns: pairs of a question and its reply."""
    name = next(filter(_is_history, record.value), None)
    earlier = unpacked(record.value[name]) if name else None
    if is_conversation(earlier):
        return to_turns(earlier)
    if not isinstance(earlier, list) or not any(isinstance(each, list) for each in earlier):
        return []
    if not all(isinstance(each, list) and len(each) == 2 for each in earlier):
        raise BadRow("a history that isn't pairs of a question and a reply")
    return [
        said(role, as_text(words) or "")
        for exchange in earlier
        for role, words in zip(("user", "assistant"), exchange, strict=True)
    ]


def _system(value: Any) -> str | None:
    if isinstance(value, dict) and "parts" in value:
        return str(to_turns([value | {"role": "system"}])[0]["content"])
    return as_text(value)


def _reply(value: Any, conversational: bool) -> list[Message]:
    if value is None:
        return []
    inner = unpacked(value) if conversational else value
    if conversational and is_turn(inner) and inner.keys() & {"content", "value"}:
        return to_turns([inner])
    # A list of people, each with a role, is an object to write and not a conversation.
    if is_conversation(inner) and inner[0].keys() & {"content", "value", "tool_calls"}:
        return to_turns(inner)
    return [said("assistant", text)] if (text := as_text(value)) else []


def _final_answer(solution: str) -> str | None:
    """GSM8K ends a worked solution with `#### 18`. A Markdown heading is not that."""
    _, mark, end = solution.rstrip().rpartition(FINAL_ANSWER_MARK)
    return end.strip() if mark and len(end.split()) == 1 and any(map(str.isdigit, end)) else None
