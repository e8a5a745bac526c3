"""The body of a request to a server of ours. Only servers import this: it needs Starlette."""

from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive

from carl_core.errors import InputError

LARGEST = 4 << 20


class _CutOff(InputError, ClientDisconnect):
    """A guard answers it like any bad request. A route may let it go, since nobody is there."""


async def read(request: Request, family: str) -> bytes:
    """`family` begins its errors' codes."""
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > LARGEST:
                raise InputError(f"{family}.too_large", "A request is at most 4 MiB.", "Send less.")
    except ClientDisconnect as error:
        raise _CutOff(f"{family}.cut_off", "The request broke off.", "Send it again.") from error
    return bytes(body)


def given_back(body: bytes, receive: Receive) -> Receive:
    """For the application behind a guard that has read the body."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def again() -> Message:
        return unread.pop() if unread else await receive()

    return again
