"""What another agent said, as a result of bounded size."""

from collections.abc import Iterable
from typing import Any

from a2a.types import Message, Part, Task, TaskState
from google.protobuf.json_format import MessageToDict  # type: ignore[import-untyped]

from carl.handles.data import opening
from carl.runtime.operation import Context
from carl_core.files import to_json
from carl_core.redaction import excerpt, mask_all

LONGEST = 48 * 1024
LONGEST_MESSAGE, MOST_FILES = 2000, 10


def named(state: int) -> str:
    name = TaskState.Name(state) if state in TaskState.values() else "unspecified"
    return name.removeprefix("TASK_STATE_").lower()


def text_of(parts: Iterable[Part], between: str = "\n") -> str:
    return between.join(part.text for part in parts if part.HasField("text"))


def shown(context: Context, answer: Task | Message, told: dict[str, Any]) -> dict[str, Any]:
    if isinstance(answer, Message):
        groups, task, state, message = [answer.parts], answer.task_id, "completed", ""
    else:
        groups, task = [each.parts for each in answer.artifacts], answer.id
        state, message = named(answer.status.state), text_of(answer.status.message.parts)
    parts = [part for group in groups for part in group]
    # An artifact that was streamed has a part for each piece of its text.
    text = "\n".join(filter(None, (text_of(group, "") for group in groups)))
    data = [MessageToDict(part.data) for part in parts if part.HasField("data")]
    files = [part for part in parts if part.HasField("url") or part.HasField("raw")]
    short = excerpt(text, LONGEST)
    while len(to_json(short).encode()) > LONGEST:
        short = short[: len(short) * 3 // 4]
    fits = len(to_json([short, data]).encode()) <= LONGEST
    cut = len(text) > len(short) or not fits or len(message) > LONGEST_MESSAGE
    whole = None
    if cut or len(files) > MOST_FILES or any(part.raw for part in files):
        raw = to_json(mask_all(MessageToDict(answer))).encode()
        whole = opening.store(context, [raw], {"source": "bytes"}, "reply", opening.DEFAULT_TTL)
    result: dict[str, Any] = mask_all(
        {
            **told,
            "task": excerpt(task, 256) or None,
            "context": excerpt(answer.context_id, 256) or None,
            "state": state,
            "message": excerpt(message, LONGEST_MESSAGE),
            "text": short,
            "data": data if fits else [],
            "files": [_file(part) for part in files[:MOST_FILES]],
        }
    )
    return result | {"whole": whole}


def _file(part: Part) -> dict[str, str]:
    facts = {"name": part.filename, "media_type": part.media_type, "url": part.url}
    return {key: excerpt(value, 200) for key, value in facts.items()}
