"""What a sentinel reports."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from carl_core.errors import as_carl_error
from carl_core.redaction import redact

MOST_TRIPS = 20
"""Of one sentinel. The last then says how many more there were."""


class Fault(NamedTuple):
    expected: str
    found: str
    evidence: str
    """Where to look: `step ID`, `run ID`, `session ID` or a path."""


def trips_of(sentinel: str, check: Callable[[], Iterable[Fault]]) -> list[dict[str, str]]:
    """A check that can't finish has shown nothing, so that is a trip too."""
    faults: dict[Fault, None] = {}
    try:
        for fault in check():
            faults[fault] = None
    except Exception as error:  # noqa: BLE001 - reported as the trip
        faults[Fault("a check that finishes", as_carl_error(error).message, "the check")] = None
    shown = list(faults)[:MOST_TRIPS]
    if more := len(faults) - len(shown):
        shown.append(Fault("no more faults", f"{more} more", "the check"))
    return [{"sentinel": sentinel, **redact(fault._asdict())} for fault in shown]
