"""The process's streams and signals."""

import errno
import io
import json
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TextIO

from carl.runtime.operation import Context
from carl_core.errors import CarlError, InputError

# Control characters but tab and newline, marks that reorder text, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

PATIENCE = 3
"""Seconds to wait for a pipe that nobody asked us to read."""
LONGEST_PIPED = 16 << 20


class Unwritable(CarlError):
    """Stdout takes no more, so this must be said on stderr."""


def safe(text: str) -> str:
    """Text that a terminal will show rather than obey."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def safe_json(line: str) -> str:
    """The same JSON value, spelt so that a terminal will show it."""
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", line)


def write(stream: TextIO, text: str, end: str = "\n") -> bool:
    """Whether anyone is still reading. A closed pipe or terminal is no reason to stop the work."""
    try:
        stream.write(text + end)
        stream.flush()
    except OSError as error:
        # Or Python would try to write what is left in the buffer as it ends.
        discard(stream.fileno())
        if error.errno in (errno.EPIPE, errno.EIO) or stream is sys.stderr:
            return False
        message = f"The output can't be written: {error.strerror}."
        raise Unwritable("carl.io.failed", message, "Free some space, or redirect it.") from error
    return True


def replace_closed_streams() -> None:
    """As after `>&-`. The next file to be opened would take the stream's number, and its text."""
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        if getattr(sys, name) is None:
            discard(descriptor)
            setattr(sys, name, os.fdopen(descriptor, "w", errors="replace", closefd=False))


def is_interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty()


def read_piped(*, wait: bool) -> str | None:
    """What is piped in, if anything. Schedulers and editors leave stdin open, and send nothing."""
    if sys.stdin is None or sys.stdin.isatty() or not sys.stdin.readable():
        return None
    if not hasattr(sys.stdin, "buffer"):
        return sys.stdin.read()
    if not (wait or _speaks_within(PATIENCE)):
        note = f"Nothing came on stdin in {PATIENCE} s, so it is left out. `--attach -` waits."
        write(sys.stderr, note)
        return None
    if len(data := sys.stdin.buffer.read(LONGEST_PIPED + 1)) > LONGEST_PIPED:
        raise InputError(
            "carl.usage.invalid",
            "More than 16 MiB was piped in.",
            "Save it to a file, and name the file in the prompt.",
        )
    return data.decode(json.detect_encoding(data), errors="replace")


def _speaks_within(seconds: float) -> bool:
    from select import select

    try:
        return bool(select([sys.stdin], [], [], seconds)[0])
    except io.UnsupportedOperation:
        # It is in memory.
        return True


def read_stdin() -> str:
    return _pipe().read().removesuffix("\n")


def _pipe() -> TextIO:
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError(
            "carl.usage.invalid", "`-` reads a pipe, and there is none.", "Pipe text in."
        )
    return sys.stdin


def read_secret(prompt: str) -> str:
    if sys.stdin is not None and sys.stdin.isatty():
        from getpass import getpass

        return getpass(f"{prompt} ")
    pipe = _pipe()
    given = _decoded(pipe.buffer.read()) if hasattr(pipe, "buffer") else pipe.read()
    return given.removesuffix("\n").removesuffix("\r")


def _decoded(data: bytes) -> str:
    """PowerShell and Notepad may send UTF-16. What isn't text is left for the caller to refuse."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError:
        return data.decode(errors="surrogateescape")


def discard(descriptor: int) -> None:
    null = os.open(os.devnull, os.O_WRONLY)
    if null == descriptor:
        os.set_inheritable(null, True)
    else:
        os.dup2(null, descriptor)
        os.close(null)


@contextmanager
def reserved_stdout() -> Iterator[TextIO]:
    """The real stdout. Meanwhile whatever a library or a user's reward prints goes to stderr."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace") as real:
        os.dup2(2, 1)
        try:
            with redirect_stdout(sys.stderr):
                yield real
        finally:
            sys.stdout.flush()
            os.dup2(real.fileno(), 1)


def take_stdout() -> int:
    """Its descriptor. For good, since a thread or an exit handler may print after the work."""
    sys.stdout.flush()
    real = os.dup(1)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return real


@contextmanager
def restoring_signals() -> Iterator[None]:
    before = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def unwind_on_signals() -> None:
    """End as for Ctrl-C, so that scratch files and child processes are cleared away."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        # Under nohup, a hang-up stays ignored.
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)


def stop_safely_on_signals(context: Context) -> None:
    """Ctrl-C asks the operation to stop, and a second one insists. It outlives the terminal."""

    def request_stop(number: int, _: object) -> None:
        if context.stop_requested and number == signal.SIGINT:
            raise KeyboardInterrupt
        context.stop_requested = True

    def carry_on_unseen(*_: object) -> None:
        for descriptor in terminals:
            discard(descriptor)

    terminals = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]
    signal.signal(signal.SIGINT, request_stop)
    signal.signal(signal.SIGTERM, request_stop)
    signal.signal(signal.SIGHUP, carry_on_unseen)
