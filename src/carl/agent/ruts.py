"""Telling when a turn is going nowhere."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Literal

from carl.agent.toolbox import Action, Result

MOST_DENIED_ROUNDS = 5
MOST_FUTILE_ROUNDS = 10
MOST_REPEATS = 2
"""A second try may follow a passing fault. A third is a loop."""
MOST_IDLE_POLLS = 20
POLLING = (
    *("run.list", "run.show", "run.logs", "run.wait", "process.poll", "process.wait"),
    *("process.list", "approval.list", "queue.list", "queue.status"),
    # What these meet changes out of CARL's sight.
    *("browser.screenshot", "browser.text", "browser.scroll", "browser.keys", "browser.click"),
    *("browser.list", "browser.computer", "mcp.call"),
)


class Ruts:
    def __init__(self) -> None:
        self._tries: Counter[str] = Counter()
        self._ever: set[str] = set()
        self._polled: dict[str, object] = {}
        self._denied_rounds = self._futile_rounds = 0

    def repeats(self, name: str, arguments: object) -> bool:
        """Counts the call, and says whether it is one too many."""
        key = _key(name, arguments)
        self._tries[key] += 1
        return self._tries[key] > (MOST_IDLE_POLLS if name in POLLING else MOST_REPEATS)

    def note(self, action: Action, result: Result) -> None:
        key = _key(action.name, action.arguments)
        # The same picture has a new handle each time.
        seen = [*map(hash, result.images)] or result.value
        if action.name in POLLING and self._polled.get(key) != seen:
            self._polled[key], self._tries[key] = seen, 1
        if result.outcome == "denied":
            # Denials have a count of their own, and the person may yet say yes.
            self._tries[key] -= 1
        elif result.outcome == "ok" and result.changed and key not in self._ever:
            # After a new edit, the same test or read may well come out differently.
            self._tries = Counter({key: 1})
            self._ever.add(key)

    def after_round(self, results: Sequence[Result]) -> Literal["denials", "stuck"] | None:
        outcomes = {each.outcome for each in results}
        self._denied_rounds = self._denied_rounds + 1 if outcomes == {"denied"} else 0
        self._futile_rounds = 0 if outcomes & {"ok", "error"} else self._futile_rounds + 1
        if self._denied_rounds >= MOST_DENIED_ROUNDS:
            return "denials"
        return "stuck" if self._futile_rounds >= MOST_FUTILE_ROUNDS else None


def _key(name: str, arguments: object) -> str:
    return json.dumps([name, arguments], sort_keys=True)
