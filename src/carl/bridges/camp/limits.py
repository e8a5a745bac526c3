"""How often anyone may ask."""

import math
import threading
import time
from collections import OrderedDict

from carl_core.retry import Transient

MOST_KEPT = 50_000


class Limiter:
    """A bucket for each caller, which holds a minute's requests and fills evenly."""

    def __init__(self, a_minute: int) -> None:
        self._size = a_minute
        self._buckets: OrderedDict[str, tuple[float, float]] = OrderedDict()
        self._lock = threading.Lock()

    def take(self, who: str) -> None:
        with self._lock:
            now = time.monotonic()
            left, then = self._buckets.pop(who, (self._size, now))
            left = min(self._size, left + (now - then) * self._size / 60)
            self._buckets[who] = (left - (left >= 1), now)
            if len(self._buckets) > MOST_KEPT:
                self._buckets.popitem(last=False)
        if left < 1:
            error = Transient(
                "carl.camp.rate_limited",
                f"The camp takes {self._size} such requests a minute from one caller.",
                "Wait a little. Its admin can pass a higher --rate-limit to `carl camp serve`.",
            )
            error.after = math.ceil((1 - left) * 60 / self._size)
            raise error
