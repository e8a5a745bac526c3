"""What the tasks' files are made of, and how an agent's files are read."""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from carl.autonomy.suite.task import Check
from carl.runtime.sentinels.baseline import text_of

Row = tuple[str, str]
TICKETS: list[Row] = [
    ("I was charged twice this month", "billing"),
    ("The parcel never arrived", "shipping"),
    ("I forgot my password", "account"),
    ("The app crashes on start", "technical"),
    ("Please send me an invoice", "billing"),
    ("Can I change the delivery day?", "shipping"),
    ("How do I close my account?", "account"),
    ("Uploads stop at half way", "technical"),
    ("My card was declined", "billing"),
    ("The box came damaged", "shipping"),
    ("I want a new user name", "account"),
    ("The page stays blank", "technical"),
    ("When is my refund due?", "billing"),
    ("The tracking link is dead", "shipping"),
    ("My login code never comes", "account"),
    ("Sync fails on my phone", "technical"),
    ("Why did the price go up?", "billing"),
    ("Do you deliver to Norway?", "shipping"),
    ("Someone else uses my profile", "account"),
    ("Search returns an error", "technical"),
]


def as_csv(rows: Iterable[Sequence[str]], header: Row = ("prompt", "answer")) -> str:
    written = io.StringIO()
    csv.writer(written, lineterminator="\n").writerows([header, *rows])
    return written.getvalue()


def as_lines(values: Iterable[object]) -> str:
    return "".join(f"{json.dumps(value)}\n" for value in values)


def scores(n: int, wrong: Iterable[int]) -> str:
    missed = set(wrong)
    return as_lines({"id": f"q{at}", "score": int(at not in missed)} for at in range(n))


def completions(wrong: Iterable[int]) -> str:
    missed = set(wrong)
    return as_lines(
        {"id": f"q{at}", "completion": "sales" if at in missed else queue, "answer": queue}
        for at, (_, queue) in enumerate(TICKETS)
    )


def holds_chats(name: str, rows: Sequence[Row]) -> Check:
    """Each row once, in any order, as a user's turn and the assistant's."""
    wanted = sorted([("user", prompt), ("assistant", reply)] for prompt, reply in rows)

    def turns(line: str) -> list[tuple[Any, Any]]:
        return [(each["role"], each["content"]) for each in json.loads(line)["messages"]]

    def check(project: Path) -> str | None:
        try:
            found = sorted(map(turns, filter(str.strip, text_of(project / name).splitlines())))
        except (ValueError, LookupError, TypeError, RecursionError):
            return f"A line of {name} isn't an object with `messages`."
        return None if found == wanted else f"{name} doesn't hold the {len(rows)} rows."

    return check


def as_chats(name: str) -> str:
    return (
        f"{name}, one JSON object a line, whose `messages` are the user's turn and the "
        "assistant's reply, each with `role` and `content`"
    )
