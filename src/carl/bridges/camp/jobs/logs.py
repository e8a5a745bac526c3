"""A job's log: its events as JSON, among whatever its process printed."""

import json
import os
import re
from itertools import pairwise

from pydantic import ValidationError

from carl.bridges.camp.jobs.workplace import Workplace
from carl.runtime.operation import Event
from carl.train.managed.references import respelt
from carl.train.managed.wire import Line, Progress
from carl_core.files import to_json
from carl_core.redaction import mask

PAGE = 256 << 10
LONGEST_MESSAGE = 4000


def write(descriptor: int, event: Event) -> None:
    line = {"format": 1, "kind": event.kind, "message": event.message, "time": event.time}
    line |= {
        "code": event.data.get("code"),
        "progress": event.data if event.kind == "step" else None,
    }
    # What was printed before may have no end of line.
    os.write(descriptor, f"\n{to_json(line)}\n".encode())


def say(place: Workplace, event: Event) -> None:
    place.log.parent.mkdir(mode=0o700, exist_ok=True)
    with place.log.open("ab") as file:
        write(file.fileno(), event)


def read(place: Workplace, offset: int) -> tuple[list[Line], int, bool]:
    """A page of lines, where it ends, and whether there are more."""
    if not place.log.exists():
        return [], offset, False
    with place.log.open("rb") as file:
        file.seek(offset)
        page, time = file.read(PAGE), os.fstat(file.fileno()).st_mtime
    is_full = len(page) == PAGE
    page = page[: page.rfind(b"\n") + 1] or (page if is_full else b"")
    texts = [each.decode(errors="replace") for each in page.split(b"\n") if each.strip()]
    lines = [_line(place, text, time) for text in texts]
    # Printed text has no time of its own, and takes that of the event before it.
    for before, line in pairwise(lines):
        line.time = before.time if line.time == time else line.time
    return lines, offset + len(page), is_full


def latest(place: Workplace) -> Progress | None:
    size = place.log.stat().st_size if place.log.exists() else 0
    lines = read(place, max(0, size - PAGE // 8))[0]
    return next((line.progress for line in reversed(lines) if line.progress), None)


def _line(place: Workplace, text: str, time: float) -> Line:
    try:
        told = respelt(json.loads(text), place.spellings)
        # A lone surrogate can't be sent on.
        told = json.loads(json.dumps(told, ensure_ascii=False).encode(errors="replace"))
        line = Line.model_validate(told)
    except ValidationError:
        said = told.get("message") if isinstance(told, dict) and told.get("format") else None
        line = Line(kind="info", message=str(said or respelt(text, place.spellings)), time=time)
    except (ValueError, RecursionError):
        line = Line(kind="info", message=respelt(text, place.spellings), time=time)
    # The camp's own run has another id, which is of no use to the member.
    message = re.sub(r"^Run [0-9a-f]{10} ", f"Run {place.id} ", line.message)
    line.message = mask(message[: 2 * LONGEST_MESSAGE])[:LONGEST_MESSAGE]
    return line
