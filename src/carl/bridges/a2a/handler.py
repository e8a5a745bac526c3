"""The protocol's methods, over a caller's notes."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from typing import Any, NoReturn, TypeVar

from a2a import types
from a2a.server.context import ServerCallContext
from a2a.server.events.event_queue import Event
from a2a.server.request_handlers.request_handler import RequestHandler
from a2a.utils import errors
from a2a.utils import task as paging
from a2a.utils.constants import DEFAULT_LIST_TASKS_PAGE_SIZE, TERMINAL_TASK_STATES
from a2a.utils.proto_utils import validate_proto_required_fields

from carl.bridges.a2a import states
from carl.bridges.a2a.tasks import Caller, Seen
from carl_core.errors import InputError, Refused, as_carl_error
from carl_core.redaction import mask

T = TypeVar("T")
POLL_SECONDS = 0.25
LONGEST_ID = 256
_AS: dict[str, type[errors.A2AError]] = {
    "carl.a2a.not_found": errors.TaskNotFoundError,
    "carl.a2a.not_cancelable": errors.TaskNotCancelableError,
    "carl.queue.wrong_state": errors.UnsupportedOperationError,
}


class Handler(RequestHandler):
    def __init__(self, is_stopping: Callable[[], bool]) -> None:
        self._is_stopping = is_stopping

    async def on_message_send(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> types.Task:
        task = await self._take(params, context)
        while not (params.configuration.return_immediately or task.status.state in states.SETTLED):
            if not (later := await self._later(task, context)):
                break
            task = later
        return paging.apply_history_length(task, params.configuration)

    async def on_message_send_stream(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        task = await self._take(params, context)
        yield paging.apply_history_length(task, params.configuration)
        async for event in self._changes(task, context):
            yield event

    async def on_subscribe_to_task(
        self, params: types.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        task = await _task(context, lambda caller: caller.look(params.id))
        if task.status.state in TERMINAL_TASK_STATES:
            raise errors.UnsupportedOperationError("That task has ended. GetTask has its result.")
        yield task
        async for event in self._changes(task, context):
            yield event

    async def on_get_task(
        self, params: types.GetTaskRequest, context: ServerCallContext
    ) -> types.Task:
        paging.validate_history_length(params)
        task = await _task(context, lambda caller: caller.look(params.id))
        return paging.apply_history_length(task, params)

    async def on_cancel_task(
        self, params: types.CancelTaskRequest, context: ServerCallContext
    ) -> types.Task:
        return await _task(context, lambda caller: caller.cancel(params.id))

    async def on_list_tasks(
        self, params: types.ListTasksRequest, context: ServerCallContext
    ) -> types.ListTasksResponse:
        return await _as_caller(context, lambda caller: _page(caller.all_tasks(), params))

    async def _take(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> types.Task:
        validate_proto_required_fields(params)
        paging.validate_history_length(params.configuration)
        if params.configuration.HasField("task_push_notification_config"):
            raise errors.PushNotificationNotSupportedError
        message = params.message
        if not all(part.HasField("text") for part in message.parts):
            said = "Only text parts are taken. Name a file of the project in the text."
            raise errors.ContentTypeNotSupportedError(said)
        if max(len(message.message_id), len(message.context_id)) > LONGEST_ID:
            raise errors.InvalidParamsError(f"An id has at most {LONGEST_ID} characters.")
        text = "\n".join(part.text for part in message.parts)
        given = (message.message_id, text, message.task_id, message.context_id)
        return await _task(context, lambda caller: caller.send(*given))

    async def _changes(self, task: types.Task, context: ServerCallContext) -> AsyncGenerator[Event]:
        """One that waits for approval goes on with no word from its caller, so the stream stays."""
        ends = {*TERMINAL_TASK_STATES, types.TaskState.TASK_STATE_INPUT_REQUIRED}
        while task.status.state not in ends and (later := await self._later(task, context)):
            for each in later.artifacts:
                yield types.TaskArtifactUpdateEvent(
                    task_id=task.id, context_id=task.context_id, artifact=each, last_chunk=True
                )
            if later.status != task.status:
                yield types.TaskStatusUpdateEvent(
                    task_id=task.id, context_id=task.context_id, status=later.status
                )
            task = later

    async def _later(self, task: types.Task, context: ServerCallContext) -> types.Task | None:
        """None once there is nobody to tell, or no time to."""
        await asyncio.sleep(POLL_SECONDS)
        if self._is_stopping() or await context.state["has_left"]():
            return None
        # Anew, so that revoking a token also ends what it is waiting for.
        context.state["caller"] = await _in_a_thread(context.state["admit"])
        return await _task(context, lambda caller: caller.look(task.id))

    async def _no_push(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_create_task_push_notification_config = on_get_task_push_notification_config = _no_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _no_push

    async def on_get_extended_agent_card(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.UnsupportedOperationError("This agent has only its public card.")


def _page(everything: list[Seen], params: types.ListTasksRequest) -> types.ListTasksResponse:
    size = params.page_size if params.HasField("page_size") else DEFAULT_LIST_TASKS_PAGE_SIZE
    paging.validate_page_size(size)
    paging.validate_history_length(params)
    found = left = [
        each
        for each in everything
        if params.context_id in ("", each.context_id)
        and params.status in (0, states.state_of(each.note))
        and states.changed(each.note) >= params.status_timestamp_after.ToNanoseconds()
    ]
    if params.page_token:
        if not (cursor := paging.decode_list_tasks_cursor(params.page_token)):
            raise errors.InvalidParamsError("That is no pageToken of this agent's.")
        left = [each for each in found if _place(each).sort_key() < cursor.sort_key()]
    tasks = [states.task_of(each, artifacts=params.include_artifacts) for each in left[:size]]
    more = paging.encode_list_tasks_cursor(_place(left[size - 1])) if len(left) > size else ""
    return types.ListTasksResponse(
        tasks=[paging.apply_history_length(each, params) for each in tasks],
        next_page_token=more,
        page_size=size,
        total_size=len(found),
    )


def _place(seen: Seen) -> paging.ListTasksCursor:
    return paging.ListTasksCursor(states.changed(seen.note), seen.note.id)


async def _task(context: ServerCallContext, work: Callable[[Caller], Seen]) -> types.Task:
    return await _as_caller(context, lambda caller: states.task_of(work(caller)))


async def _as_caller(context: ServerCallContext, work: Callable[[Caller], T]) -> T:
    return await _in_a_thread(lambda: work(context.state["caller"]))


async def _in_a_thread(work: Callable[[], T]) -> T:
    try:
        return await asyncio.to_thread(work)
    except errors.A2AError:
        raise
    except (InputError, Refused) as error:
        usual = errors.InvalidRequestError if error.exit_code == 3 else errors.InvalidParamsError
        said = mask(f"{error.message} {error.hint or ''}".strip())
        raise _AS.get(error.code, usual)(said, {"code": error.code}) from error
    except Exception as cause:
        # Its message may name this machine's files.
        fault = as_carl_error(cause)
        logging.getLogger("carl.a2a").error("%s [%s]", fault.message, fault.code)
        raise errors.InternalError("This agent failed. Its owner can see why.") from cause
