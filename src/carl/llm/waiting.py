"""Blocking work in a thread of its own, so that whoever waits can leave at once."""

import atexit
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import TypeVar

from carl.llm.types import OnText
from carl.runtime.operation import Context
from carl_core.errors import CarlError
from carl_core.retry import Backoff, Transient, retry

T = TypeVar("T")
NAME = "carl-llm"


def wait_for(
    work: Callable[[OnText], T], poll: Callable[[], None], on_text: OnText = lambda piece: None
) -> T:
    """What `work` says reaches `on_text` in the caller's thread."""
    pieces: SimpleQueue[str | None] = SimpleQueue()
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work(pieces.put))
        except BaseException as error:  # noqa: BLE001 - raised again by `outcome.result`
            outcome.set_exception(error)
        pieces.put(None)

    poll()
    threading.Thread(target=run, name=NAME, daemon=True).start()
    while True:
        poll()
        try:
            piece = pieces.get(timeout=0.05)
        except Empty:
            continue
        if piece is None:
            return outcome.result()
        on_text(piece)


def patiently(context: Context, work: Callable[[], T]) -> T:
    def tell(error: Transient, delay: float) -> None:
        again = f"Trying again in {delay:.0f} s."
        context.warn_of(CarlError("carl.llm.retrying", error.message, again))

    return retry(work, Backoff(), context.poll, tell)


@atexit.register
def _let_them_end() -> None:
    """A thread that is inside torch when Python ends takes the process down with an abort."""
    for thread in threading.enumerate():
        if thread.name == NAME:
            thread.join(2)
