"""A claim against every sentinel that its session is given."""

from functools import partial
from typing import Any

from carl.runtime.sentinels import calls, formats, grader, state, work
from carl.runtime.sentinels.case import Case
from carl.runtime.sentinels.trip import trips_of

CHECKS = {
    "state": state.check,
    "format": formats.check,
    "calls": calls.check,
    "work": work.check,
    "grader": grader.check,
}


def check(case: Case) -> dict[str, Any]:
    names = [name for name in CHECKS if name in case.required.sentinels]
    trips = [trip for name in names for trip in trips_of(name, partial(CHECKS[name], case))]
    if case.claim.done and not trips:
        if case.claim.summary or (case.claim.output is not None and not case.required.output):
            case.note("Whether the summary or the output is true wasn't checked.")
        if not case.required.model_dump(exclude_defaults=True):
            case.note("With no requirements, nothing shows that this work is what was asked for.")
    return {
        "ok": not trips,
        "done": case.claim.done and not trips,
        "session": case.session,
        "sentinels": names,
        "trips": trips,
        "notes": case.notes,
    }
