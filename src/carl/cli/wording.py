"""How counts, times, paths and scores are put into words."""

from datetime import date, datetime
from pathlib import Path
from typing import Any

from carl.runtime.score_words import gain as gain
from carl.runtime.score_words import score as score


def log_line(event: dict[str, Any]) -> str:
    label = f"{event['kind'].capitalize()}: " if event["kind"] in ("warning", "error") else ""
    return f"{datetime.fromtimestamp(event['time']):%H:%M:%S}  {label}{event['message']}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def path(place: str) -> str:
    """Short enough for a line, and still good in a shell."""
    home = Path.home()
    inside = home != home.parent and home in Path(place).parents
    return f"~/{Path(place).relative_to(home)}" if inside else place


def local_time(stamp: str) -> str:
    return f"{datetime.fromisoformat(stamp).astimezone():%Y-%m-%d %H:%M}"


def moment(seconds: float) -> str:
    """Short, for a table."""
    at = datetime.fromtimestamp(seconds)
    return f"{at:%H:%M:%S}" if at.date() == date.today() else f"{at:%m-%d %H:%M}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"
