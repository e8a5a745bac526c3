"""Trying again: a bounded number of times, later each time, and never before a server asks."""

import math
import random
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import TypeVar

from carl_core.errors import CarlError

T = TypeVar("T")


class Transient(CarlError):
    """It may work later."""

    after: float | None = None
    """The seconds that the other side asked for."""


@dataclass(frozen=True)
class Backoff:
    attempts: int = 5
    first: float = 1
    longest: float = 60

    def delay(self, failures: int, asked: float | None = None) -> float | None:
        """None to give up, as when the wait that is asked for is too long to sit through."""
        if failures >= self.attempts or (asked or 0) > self.longest:
            return None
        if asked is not None:
            return asked
        # Spread out, so that clients which failed together don't come back together.
        return min(self.longest, math.ldexp(self.first, failures - 1)) * random.uniform(0.75, 1)


def retry(
    work: Callable[[], T],
    backoff: Backoff,
    poll: Callable[[], None] = lambda: None,
    tell: Callable[[Transient, float], None] = lambda error, delay: None,
) -> T:
    """`poll` may raise to end a wait. `tell` hears of each wait before it starts."""
    failures = 0
    while True:
        try:
            return work()
        except Transient as error:
            failures += 1
            if (delay := backoff.delay(failures, error.after)) is None:
                if failures > 1:
                    # An inner loop, or the server, may have counted its own tries.
                    plain = re.sub(r" \(tried \d+ times\)", "", error.message)
                    error.message = f"{plain} (tried {failures} times)"
                raise
            tell(error, delay)
        until = time.monotonic() + delay
        while (left := until - time.monotonic()) > 0:
            poll()
            time.sleep(min(left, 0.05))


def retry_after(headers: Mapping[str, str]) -> float | None:
    """In seconds, from a number or a date. None if it is missing or makes no sense."""
    text, unit = headers.get("retry-after-ms"), 1000
    if text is None:
        text, unit = headers.get("retry-after", ""), 1
    try:
        seconds = float(text) / unit
    except ValueError:
        try:
            date = parsedate_to_datetime(text)
        except (ValueError, OverflowError):
            return None
        seconds = date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time()
    return max(seconds, 0) if math.isfinite(seconds) else None
