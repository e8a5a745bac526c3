"""A note, as the protocol has a task."""

from __future__ import annotations

from typing import Any

from a2a.types import Artifact, Message, Part, Role, Task, TaskState, TaskStatus
from a2a.utils.constants import INTERRUPTED_TASK_STATES, TERMINAL_TASK_STATES
from google.protobuf.json_format import Parse, ParseError  # type: ignore[import-untyped]

from carl.autonomy.notes import Note
from carl.bridges.a2a.tasks import Seen
from carl_core.files import to_json
from carl_core.hashing import hash_value
from carl_core.redaction import mask, mask_all

SETTLED = TERMINAL_TASK_STATES | INTERRUPTED_TASK_STATES
NO_HEARTBEAT = "No heartbeat is working the queue, so it waits until this agent's owner starts one."
_DECLINED = ("carl.gate.", "carl.policy.denied", "carl.approval.rejected", "carl.queue.unfit")
_WAITING = {
    "answer": TaskState.TASK_STATE_INPUT_REQUIRED,
    "approval": TaskState.TASK_STATE_AUTH_REQUIRED,
    "provider": TaskState.TASK_STATE_WORKING,
}


def state_of(note: Note) -> TaskState:
    result = note.result or {}
    if note.status == "queued":
        begun = note.seconds or note.replies
        return TaskState.TASK_STATE_WORKING if begun else TaskState.TASK_STATE_SUBMITTED
    if note.status == "processing":
        return TaskState.TASK_STATE_WORKING
    if note.waiting:
        return _WAITING[note.waiting["for"]]
    # `carl queue clear` archives those that ended too, and they stay what they were.
    if note.status == "done" or result.get("complete"):
        return TaskState.TASK_STATE_COMPLETED
    error = result.get("error")
    if not (error and error["message"] == result.get("summary")):
        failed = note.status == "failed"
        return TaskState.TASK_STATE_FAILED if failed else TaskState.TASK_STATE_CANCELED
    declined = error["code"].startswith(_DECLINED)
    return TaskState.TASK_STATE_REJECTED if declined else TaskState.TASK_STATE_FAILED


def task_of(seen: Seen, *, artifacts: bool = True) -> Task:
    note, state = seen.note, state_of(seen.note)
    status = TaskStatus(state=state)
    status.timestamp.FromNanoseconds(changed(note))
    if said := _said(seen, state):
        id = hash_value([note.id, note.updated, said])[:16]
        status.message.CopyFrom(_message(seen, Role.ROLE_AGENT, id, said))
    asked = _message(seen, Role.ROLE_USER, note.id, note.content)
    task = Task(id=note.id, context_id=seen.context_id, status=status, history=[asked])
    has_result = state in TERMINAL_TASK_STATES and state != TaskState.TASK_STATE_CANCELED
    if artifacts and has_result and note.result:
        task.artifacts.append(_artifact(mask_all(note.result)))
    return task


def changed(note: Note) -> int:
    return int(note.updated * 1e6) * 1000


def _said(seen: Seen, state: TaskState) -> str:
    note = seen.note
    if state in TERMINAL_TASK_STATES:
        return ""
    if state == TaskState.TASK_STATE_INPUT_REQUIRED and note.waiting:
        return str(note.waiting["message"])
    said = [seen.doing or (note.result or {}).get("summary")]
    if state == TaskState.TASK_STATE_AUTH_REQUIRED:
        said.append(f"Only this agent's owner can approve: `carl queue show {note.id[:8]}`.")
    return " ".join(filter(None, [*said, "" if seen.is_worked else NO_HEARTBEAT]))


def _message(seen: Seen, role: Role, id: str, said: str) -> Message:
    task, context = seen.note.id, seen.context_id
    return Message(message_id=id, role=role, parts=[_text(said)], task_id=task, context_id=context)


def _text(said: str, media_type: str = "text/plain") -> Part:
    return Part(text=mask(said).encode(errors="replace").decode(), media_type=media_type)


def _artifact(result: dict[str, Any]) -> Artifact:
    words = [result.get("summary"), result.get("report"), *(result.get("next") or ())]
    data = Part(media_type="application/json")
    try:
        Parse(to_json(result), data.data, max_recursion_depth=40)
    except (ParseError, ValueError):
        # Too deep for protobuf, or it holds a file's name that isn't Unicode.
        data = _text(to_json(result), "application/json")
    text = _text("\n".join(str(each) for each in words if each))
    return Artifact(artifact_id="result", name="result", parts=[text, data])
