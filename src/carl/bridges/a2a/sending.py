"""Giving another agent a task, and following it."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import httpx2
from a2a import types
from a2a.client import Client, ClientConfig, ClientFactory
from a2a.client.errors import A2AClientError
from a2a.utils import errors
from a2a.utils.constants import INTERRUPTED_TASK_STATES, TERMINAL_TASK_STATES
from google.protobuf.json_format import ParseError  # type: ignore[import-untyped]

from carl.bridges.a2a import cards, describing, replies
from carl.bridges.a2a.cards import Card
from carl.bridges.a2a.reaching import Line
from carl.runtime.operation import Context, Event
from carl_core import __version__
from carl_core.errors import CarlError, InputError, Interrupted, Refused
from carl_core.hashing import hash_value
from carl_core.redaction import excerpt
from carl_core.steps import new_id

MOST_LINES = 1000
SLOWEST_POLL = 5
_SETTLED = TERMINAL_TASK_STATES | INTERRUPTED_TASK_STATES
_FAULTS = (errors.A2AError, ParseError, OSError, ValueError, TypeError, LookupError, AttributeError)
"""The SDK lets the later ones through from an answer of the wrong shape."""
_KINDS: dict[type[Exception], tuple[type[CarlError], str]] = {
    errors.TaskNotFoundError: (InputError, "not_found"),
    errors.TaskNotCancelableError: (InputError, "not_cancelable"),
    errors.InvalidParamsError: (InputError, "invalid"),
    errors.UnsupportedOperationError: (InputError, "unsupported"),
    errors.ContentTypeNotSupportedError: (InputError, "unsupported"),
    errors.InvalidRequestError: (Refused, "refused"),
}


@dataclass(frozen=True)
class Errand:
    text: str | None
    task: str | None
    cancel: bool
    wait: bool
    seconds: float


def carry_out(context: Context, card: Card, line: Line, errand: Errand) -> dict[str, Any]:
    # The SDK logs in the stranger's words, and raises whatever matters.
    logging.getLogger("a2a").addHandler(logging.NullHandler())
    following = _Following(context, card, errand)
    # In a thread, since a notebook has a loop running already.
    with ThreadPoolExecutor(1) as pool:
        try:
            late = pool.submit(asyncio.run, following.run(line)).result()
        except (CarlError, *_FAULTS) as cause:
            raise following.explained(cause) from cause
        finally:
            following.abandoned = True
    told = {"agent": card.name, "url": card.url, "timed_out": late, "cancelling": errand.cancel}
    return replies.shown(context, following.reply or following.task, told)


class _Following:
    def __init__(self, context: Context, card: Card, errand: Errand) -> None:
        self._context, self._card, self._errand = context, card, errand
        self._said, self._lines = "", 0
        self.task, self.abandoned = types.Task(), False
        self.reply: types.Message | None = None

    async def run(self, line: Line) -> bool:
        """Whether the time ran out."""
        work, clock = asyncio.create_task(self._work(line)), asyncio.get_running_loop().time
        deadline = clock() + self._errand.seconds
        while not work.done():
            if self._context.stop_requested or self.abandoned:
                raise Interrupted
            if clock() > deadline and self.task.id:
                return True
            if clock() > deadline:
                message = f"It gave no answer in {self._errand.seconds:g} s."
                raise CarlError("carl.a2a.timed_out", message, "It may have taken the task.")
            await asyncio.wait([work], timeout=0.05)
        work.result()
        return False

    async def _work(self, line: Line) -> None:
        # The SDK is shown only the interface that was checked.
        checked = self._card.document | {"supportedInterfaces": [self._card.interface]}
        card = describing.as_message(checked)
        timeout, headers = httpx2.Timeout(None, connect=10), {"User-Agent": f"carl/{__version__}"}
        async with httpx2.AsyncClient(
            transport=line, timeout=timeout, headers=headers, trust_env=False
        ) as http:
            # Not as a stream, so that the task's id is known whatever becomes of the connection.
            config = ClientConfig(False, True, http, supported_protocol_bindings=[*cards.BINDINGS])
            await self._begin(client := ClientFactory(config).create(card))
            if self.reply or self._errand.cancel or not self._errand.wait:
                return
            if card.capabilities.streaming and self.task.status.state not in _SETTLED:
                config.streaming = True
                await self._listen(ClientFactory(config).create(card))
                await self._look(client, self.task.id)
            pause = 0.1
            while self.task.status.state not in _SETTLED:
                await asyncio.sleep(pause := min(pause * 1.5, SLOWEST_POLL))
                await self._look(client, self.task.id)

    async def _begin(self, client: Client) -> None:
        errand, call_id = self._errand, self._context.call_id
        if errand.cancel:
            self.task = await client.cancel_task(types.CancelTaskRequest(id=errand.task))
            return
        if errand.task:
            await self._look(client, errand.task)
        if errand.text is None:
            return
        message = types.Message(
            # The same after a crash, so that the agent can tell that it has had it.
            message_id=hash_value([call_id or new_id(), errand.text])[:32],
            role=types.Role.ROLE_USER,
            parts=[types.Part(text=errand.text)],
            task_id=self.task.id,
            context_id=self.task.context_id,
        )
        async for answer in client.send_message(types.SendMessageRequest(message=message)):
            if answer.HasField("message"):
                self.reply = answer.message
            elif answer.task.id:
                self.task = answer.task
                self._tell(answer.task.status)
            else:
                raise ValueError("a task with no id")

    async def _look(self, client: Client, id: str) -> None:
        found = await client.get_task(types.GetTaskRequest(id=id, history_length=0))
        if found.id != id:
            raise ValueError("another task than was asked for")
        self.task = found
        self._tell(found.status)

    async def _listen(self, client: Client) -> None:
        """Only for progress. The result is asked for afterwards."""
        try:
            async for event in client.subscribe(types.SubscribeToTaskRequest(id=self.task.id)):
                status = (event.task if event.HasField("task") else event.status_update).status
                if status.state:
                    self.task.status.CopyFrom(status)
                    self._tell(status)
                if status.state in _SETTLED:
                    return
        except (CarlError, *_FAULTS) as cause:
            # It may just have ended, which is no news.
            if not isinstance(cause, errors.UnsupportedOperationError | errors.InvalidParamsError):
                said = f"Its stream broke off, so it is asked instead. {excerpt(str(cause), 200)}"
                self._context.emit(Event("info", " ".join(said.split())))

    def _tell(self, status: types.TaskStatus) -> None:
        words = " ".join(excerpt(replies.text_of(status.message.parts), 300).split())
        said = f"Task {excerpt(self.task.id, 80)!r} is {replies.named(status.state)}. {words}"
        if said != self._said and status.state not in _SETTLED and self._lines < MOST_LINES:
            self._said, self._lines = said, self._lines + 1
            self._context.emit(Event("progress", said.strip()))

    def explained(self, cause: Exception) -> CarlError:
        said = " ".join(excerpt(str(cause) or type(cause).__name__, 500).split())
        if isinstance(cause, CarlError):
            error = cause
        elif type(cause) in _KINDS:
            kind, code = _KINDS[type(cause)]
            error = kind(f"carl.a2a.{code}", f"The agent says: {said}")
        else:
            told = isinstance(cause, A2AClientError | OSError | errors.A2AError)
            message = said if told else f"Its answer isn't A2A: {said}."
            hint = "Check the address, and that the agent is up."
            error = CarlError("carl.a2a.failed", f"The call failed. {message}", hint)
        if self.task.id and self.task.status.state not in TERMINAL_TASK_STATES:
            error.context = {"task": (id := excerpt(self.task.id, 256))}
            error.hint = f"{error.hint or ''} The task goes on: --task {id!r} follows it.".strip()
        return error
