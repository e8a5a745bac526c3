"""The camp as an ASGI application."""

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from importlib import import_module
from pkgutil import iter_modules

from fastapi import FastAPI

from carl.bridges.camp import answers, routes
from carl.bridges.camp.guard import Guard
from carl.bridges.camp.store import Camp


def application(camp: Camp, a_minute: int) -> FastAPI:
    modules = [
        import_module(f"{routes.__name__}.{it.name}") for it in iter_modules(routes.__path__)
    ]

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with ExitStack() as stack:
            for module in (each for each in modules if hasattr(each, "lifespan")):
                stack.enter_context(module.lifespan(camp))
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    app.state.camp = camp
    app.add_middleware(Guard, camp=camp, a_minute=a_minute)
    answers.install(app)
    for module in modules:
        app.include_router(module.router)
    return app
