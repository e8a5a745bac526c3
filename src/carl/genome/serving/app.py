"""The routes, as an ASGI application."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from carl.engine.hardware import OUT_OF_MEMORY
from carl.genome.refining import traffic
from carl.genome.serving import guard, replies
from carl.genome.serving.answering import Answer, Choice, News
from carl.genome.serving.asking import ChatAsked, Feedback, TextAsked, parse
from carl.genome.serving.replies import Json
from carl.genome.serving.service import AUTO, BASE, Service
from carl.runtime import bodies
from carl_core.errors import CarlError, InputError, as_carl_error
from carl_core.redaction import excerpt

MODELS = "/v1/models"
Route = Callable[[Request], Awaitable[Json | None]]
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class App:
    def __init__(self, service: Service, key: str | None) -> None:
        self._service, self._key = service, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        request = Request(scope, receive)
        try:
            guard.admit(request, self._key)
            if told := await self._route(request, send)(request):
                await JSONResponse(told)(scope, receive, send)
        except ClientDisconnect:
            return
        except Exception as error:  # noqa: BLE001 - the client is told, and the server goes on
            await replies.refusal(self._failed(as_carl_error(error)))(scope, receive, send)

    def _route(self, request: Request, send: Send) -> Route:
        routes: dict[str, tuple[str, Route]] = {
            MODELS: ("GET", self._models),
            "/v1/chat/completions": ("POST", partial(self._complete, ChatAsked, send)),
            "/v1/completions": ("POST", partial(self._complete, TextAsked, send)),
            "/v1/feedback": ("POST", self._feedback),
            "/v1/stats": ("GET", self._stats),
        }
        path = request.scope["path"]
        if not (found := routes.get(MODELS if path.startswith(f"{MODELS}/") else path)):
            message, hint = f"There is no {excerpt(path, 80)}.", f"Try {', '.join(routes)}."
            raise InputError(replies.NO_ROUTE, message, hint)
        if request.method != found[0]:
            raise InputError("carl.serve.bad_method", f"This route takes {found[0]}.")
        return found[1]

    def _failed(self, error: CarlError) -> CarlError:
        self._service.count("failed")
        if error.code == OUT_OF_MEMORY:
            hint = "Ask for fewer tokens or choices, or try again later."
            error = CarlError("carl.serve.out_of_memory", error.message, hint)
        if replies.status_of(error) >= 500 and not self._service.context.stop_requested:
            self._service.context.warn_of(error)
        return error

    async def _models(self, request: Request) -> Json:
        service = self._service
        if name := request.scope["path"].removeprefix(MODELS)[1:]:
            found = None if name == AUTO else await _of_a_model(service.named, name)
            return replies.model(name, found.created if found else service.started, found)
        listed = [replies.model(each, service.started) for each in (BASE, AUTO)]
        adapters = await run_in_threadpool(lambda: [*service.adapters(), *service.prompts()])
        listed += [replies.model(each.name, each.created, each) for each in adapters]
        return {"object": "list", "data": listed}

    async def _stats(self, request: Request) -> Json:
        return await run_in_threadpool(self._service.stats)

    async def _feedback(self, request: Request) -> Json:
        given = parse(Feedback, await bodies.read(request, "carl.serve"))
        return await run_in_threadpool(
            traffic.give_feedback, self._service.context, given.id, given.score, given.correction
        )

    async def _complete(
        self, kind: type[ChatAsked | TextAsked], send: Send, request: Request
    ) -> Json | None:
        asked: Any = await run_in_threadpool(parse, kind, await bodies.read(request, "carl.serve"))
        loop, news = asyncio.get_running_loop(), asyncio.Queue[News]()

        def tell(item: News) -> None:
            # The loop closes when the server stops, and then nobody is listening.
            with suppress(RuntimeError):
                if asked.stream or not isinstance(item, Choice):
                    loop.call_soon_threadsafe(news.put_nowait, item)

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                continue
            news.put_nowait(_Left("carl.serve.left", "The client has left."))

        answer = await _of_a_model(self._service.begin, asked, tell)
        watching = asyncio.create_task(watch())
        try:
            # Until there is a first token, a failure can still have its own status.
            if isinstance(first := await news.get(), CarlError):
                raise first
            if not asked.stream:
                return replies.whole(answer)
            await self._stream(answer, first, news, send)
        except _Left as error:
            raise ClientDisconnect from error
        finally:
            watching.cancel()
            self._service.abandon(answer)
        return None

    async def _stream(
        self, answer: Answer, item: News, news: asyncio.Queue[News], send: Send
    ) -> None:
        async def event(data: str, *, more: bool = True) -> None:
            body = f"data: {data}\n\n".encode()
            await send({"type": "http.response.body", "body": body, "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        begun: set[int] = set()
        while isinstance(item, Choice):
            await event(json.dumps(replies.chunk(answer, item, is_first=item.index not in begun)))
            begun.add(item.index)
            item = await news.get()
        if isinstance(item, _Left):
            raise item
        if item:
            await event(json.dumps(replies.fault(self._failed(item))))
        elif answer.asked.stream_options.include_usage:
            await event(json.dumps(replies.usage_chunk(answer)))
        await event("[DONE]", more=False)


class _Left(CarlError):
    pass


async def _of_a_model(find: Callable[..., Any], *given: Any) -> Any:
    try:
        return await run_in_threadpool(find, *given)
    except InputError as error:
        if error.code in ("carl.genome.not_found", "carl.genome.retired"):
            error.code = replies.NO_MODEL
        error.context["param"] = "model"
        raise
