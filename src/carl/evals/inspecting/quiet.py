"""Inspect as a guest in our process.

Left alone it draws on stdout, loads the nearest .env, takes over the root logger and the exception
hook, keeps files in the user's data folder, listens on a socket, and downloads a tokenizer.
"""

import asyncio
import gc
import io
import logging
import shlex
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from carl.runtime.extras import install_command, require_extra
from carl.runtime.project import user_state
from carl_core.errors import CarlError, Interrupted

if TYPE_CHECKING:
    from inspect_ai.log import EvalLog

CHECKED_WITH = "inspect-ai==0.3.298"
POLL_SECONDS = 0.1
BYTES_A_TOKEN = 3
"""On the low side, since the estimate decides when a conversation is compacted."""

# Inspect keeps its state in module globals, and runs one evaluation at a time.
_turn = threading.RLock()


def run_tasks(
    tasks: Any,
    *,
    log_dir: Path,
    poll: Callable[[], None] = lambda: None,
    warn: Callable[[str], None] = lambda message: None,
    **eval_options: Any,
) -> "list[EvalLog]":
    """`inspect_ai.eval`, contained. What `poll` raises ends it, once the logs are written."""
    with contained(warn):
        from inspect_ai import eval_async

        options: dict[str, Any] = {"model": None, "log_realtime": False, "score_display": False}
        options |= eval_options
        options |= {"log_dir": str(log_dir), "ctl_server": False, "acp_server": False}
        logs: list[EvalLog] = _run(_watched(lambda: eval_async(tasks, **options), poll))
    # Inspect answers Ctrl-C with a log, as if nothing had happened.
    if any(log.status == "cancelled" for log in logs):
        raise Interrupted
    return logs


def _run(work: Coroutine[Any, Any, Any]) -> Any:
    if asyncio._get_running_loop() is None:
        return _run_here(work)
    # A notebook's thread already runs a loop.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, work).result()


def _run_here(work: Coroutine[Any, Any, Any]) -> Any:
    runner, insisted = asyncio.Runner(), False
    try:
        return runner.run(work)
    except KeyboardInterrupt:
        insisted = bool(asyncio.all_tasks(runner.get_loop()))
        raise
    finally:
        if insisted:
            _abandon()
        else:
            runner.close()


def _abandon() -> None:
    """A second Ctrl-C waits for no sample. Ending them all in order can take minutes."""
    asyncio.set_event_loop(None)
    # If they were collected, each would run its clean-up with no loop, and complain.
    gc.freeze()
    vars(import_module("inspect_ai._eval.eval"))["_eval_async_running"] = False


async def _watched(evaluate: Callable[[], Any], poll: Callable[[], None]) -> Any:
    from inspect_ai._util.asyncfiles import with_async_fs

    asyncio.get_running_loop().set_exception_handler(_report_unless_leaving)
    work = asyncio.ensure_future(with_async_fs(evaluate)())
    try:
        while not work.done():
            poll()
            await asyncio.wait([work], timeout=POLL_SECONDS)
    finally:
        if not work.done():
            work.cancel()
            await asyncio.wait([work])
    return work.result()


def _report_unless_leaving(loop: asyncio.AbstractEventLoop, fault: dict[str, Any]) -> None:
    """A second Ctrl-C or an exit() is already on its way to the caller, and needs no traceback."""
    causes = [fault.get("exception") or RuntimeError()]
    if BaseExceptionGroup("", causes).split((KeyboardInterrupt, SystemExit))[1]:
        loop.default_exception_handler(fault)


@contextmanager
def contained(warn: Callable[[str], None] = lambda message: None) -> Iterator[None]:
    """For any call into Inspect, such as loading a task. `warn` gets the warnings that it logs."""
    require_extra("inspect")
    with _turn, ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))
        # A task that asks a person, such as for approval, fails instead of waiting unseen.
        stack.enter_context(_replaced("sys", "stdin", io.StringIO()))
        listener = stack.enter_context(_listening(warn))
        state = user_state() / "inspect"
        for module, name, value in (
            ("_util.dotenv", "find_dotenv", lambda **_: ""),
            ("_util.appdirs", "user_data_path", lambda package: state / "data"),
            ("_util.appdirs", "user_cache_path", lambda package: state / "cache"),
            ("_util.logger", "_logHandler", {"handler": listener}),
            ("_util.error", "_exception_hook_set", True),
            ("model._model", "count_text_tokens", _estimate_tokens),
            ("util._display", "_display_type", "none"),
        ):
            stack.enter_context(_replaced(f"inspect_ai.{module}", name, value))
        stack.enter_context(_own_console())
        yield


def _estimate_tokens(text: str) -> int:
    return max(1, len(text.encode(errors="replace")) // BYTES_A_TOKEN)


@contextmanager
def _replaced(module_name: str, name: str, value: object) -> Iterator[None]:
    try:
        module = import_module(module_name)
        before = getattr(module, name)
    except (ModuleNotFoundError, AttributeError) as error:
        raise CarlError(
            "carl.inspect.version",
            f"This release of inspect-ai has no {module_name}.{name}, so it can't be kept quiet.",
            f"Install one that has: {shlex.join(install_command(CHECKED_WITH))}",
        ) from error
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)


@contextmanager
def _own_console() -> Iterator[None]:
    """Inspect draws on rich's global console, and changes its settings."""
    from rich.console import Console
    from rich.markdown import Markdown

    with (
        _replaced("rich", "_console", Console(quiet=True)),
        _replaced("inspect_ai._display.core.active", "_active_display", None),
    ):
        elements = dict(Markdown.elements)
        try:
            yield
        finally:
            Markdown.elements.update(elements)


class _Listener(logging.Handler):
    def __init__(self, warn: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self.warn = warn

    def emit(self, record: logging.LogRecord) -> None:
        self.warn(record.getMessage())


@contextmanager
def _listening(warn: Callable[[str], None]) -> Iterator[logging.Handler]:
    logger, listener = logging.getLogger("inspect_ai"), _Listener(warn)
    before = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [listener], False
    try:
        yield listener
    finally:
        logger.handlers, logger.propagate = before
