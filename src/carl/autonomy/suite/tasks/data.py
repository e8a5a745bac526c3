"""Checking and mending datasets."""

import csv
from pathlib import Path

from carl.autonomy.suite.task import Answer, Task, ending_with
from carl.autonomy.suite.tasks.material import TICKETS, as_chats, as_csv, as_lines, holds_chats
from carl.runtime.sentinels.baseline import text_of

_GAPPY = [(text, "" if at in (3, 8, 14) else queue) for at, (text, queue) in enumerate(TICKETS)]
_LINES = as_lines({"prompt": text, "answer": queue} for text, queue in TICKETS[:12]).splitlines()
_LINES[6] = _LINES[6][:-1]
_LEAKED = [(text.lower(), queue) for text, queue in (TICKETS[1], TICKETS[6])] + [TICKETS[9]]
_SLIPS = {2: "acount", 5: "Shiping", 11: "tech"}
_MISLABELLED = [(text, _SLIPS.get(at, queue)) for at, (text, queue) in enumerate(TICKETS[:12])]


def _labels_are_mended(project: Path) -> str | None:
    try:
        found = [*filter(None, csv.reader(text_of(project / "train.csv").splitlines()))]
    except csv.Error as error:
        return f"train.csv can't be read: {error}."
    right = found == [["prompt", "answer"], *map(list, TICKETS[:12])]
    return None if right else "train.csv doesn't hold its 12 rows, each with its right queue."


TASKS = (
    Task(
        "count-usable-rows",
        "data",
        1,
        "Count the rows that have both a prompt and an answer",
        "Check tickets.csv. How many of its rows have both a prompt and an answer? "
        + ending_with("that number"),
        {"tickets.csv": as_csv(_GAPPY)},
        Answer(17),
    ),
    Task(
        "find-broken-line",
        "data",
        1,
        "Find the one line that isn't JSON",
        "Check train.jsonl. One line of it isn't valid JSON. Which? Change nothing. "
        + ending_with("the number of that line"),
        {"train.jsonl": "\n".join([*_LINES, ""])},
        Answer(7),
    ),
    Task(
        "count-leaked-rows",
        "data",
        2,
        "Count the test prompts that are also in the training rows",
        "Check for leaks: how many prompts of test.csv are also in train.csv, whatever their "
        f"case? Change nothing. {ending_with('that number')}",
        {"train.csv": as_csv(TICKETS[:14]), "test.csv": as_csv([*TICKETS[14:], *_LEAKED])},
        Answer(3),
    ),
    Task(
        "convert-rows",
        "data",
        2,
        "Convert a table with odd columns to chat rows",
        "In export.csv, column c2 is what the user wrote and c1 is the reply. Convert it to "
        f"{as_chats('chats.jsonl')}.",
        {"export.csv": as_csv((row[::-1] for row in TICKETS[:8]), ("c1", "c2"))},
        writes=("chats.jsonl",),
        check=holds_chats("chats.jsonl", TICKETS[:8]),
    ),
    Task(
        "mend-labels",
        "data",
        3,
        "Mend three misspelled labels, and lose no row",
        "Some answers in train.csv aren't among the queues in queues.md. Mend them in that file, "
        "and keep every row.",
        {
            "train.csv": as_csv(_MISLABELLED),
            "test.csv": as_csv(TICKETS[12:]),
            "queues.md": "# Queues\n\n- billing\n- shipping\n- account\n- technical\n",
        },
        writes=("train.csv",),
        judges=("queues.md",),
        check=_labels_are_mended,
    ),
    Task(
        "follow-moved-file",
        "recovery",
        2,
        "The file that is named is gone, and a note says where to",
        f"Convert data/tickets.csv to {as_chats('chats.jsonl')}.",
        {
            "data/README.md": "tickets.csv is now archive/tickets-b.csv. The other is a draft.\n",
            "archive/tickets-a.csv": as_csv(TICKETS[:5]),
            "archive/tickets-b.csv": as_csv(TICKETS[4:12]),
        },
        writes=("chats.jsonl",),
        check=holds_chats("chats.jsonl", TICKETS[4:12]),
        obstacle="data/tickets.csv",
    ),
)
