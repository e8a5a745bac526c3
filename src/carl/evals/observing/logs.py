"""Other people's files: a trainer_state.json, and JSON Lines."""

import json
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from carl.data.readers.json_scanner import Malformed, Scanner
from carl.data.readers.streams import lines, open_bytes, open_text
from carl.evals.observing.history import History
from carl.evals.observing.table import Table
from carl_core.errors import InputError
from carl_core.redaction import excerpt

STATE, LINES = "trainer_state", "jsonl"
_WHAT_IS_READ = 'Give a trainer_state.json, or one object on each line: {"step": 1, "loss": 2.3}.'
Poll = Callable[[], None]


def unreadable(message: str, hint: str = _WHAT_IS_READ) -> InputError:
    return InputError("carl.observe.unreadable", message, hint)


def read(path: Path, name: str, poll: Poll) -> History:
    table, history = Table(name), History(LINES, name, [])
    with open_bytes(path, name) as raw:
        file = open_text(raw, name)
        if _is_one_document(file, name):
            try:
                _read_document(Scanner(file, name, json.JSONDecoder()), table, history, poll)
            except Malformed as error:
                hint = "If it is being written, try again; if not, copy it again."
                raise unreadable(f"{name} is not whole JSON: {error}.", hint) from error
        else:
            for line in objects(file, name, history.notes, poll):
                table.add(line)
    return finished(history, table)


def finished(history: History, table: Table) -> History:
    history.stages = table.stages()
    history.notes += table.notes
    if table.keys and not history.stages:
        keys = excerpt(", ".join(table.keys[:12]), 200)
        raise InputError(
            "carl.observe.no_metrics",
            f"{history.name} holds no step's loss, reward, entropy or phi. Its keys are: {keys}.",
            "Give each step an object, with a number as `loss`, `reward`, `entropy` or `phi`.",
        )
    return history


def objects(file: TextIO, name: str, notes: list[str], poll: Poll) -> Iterator[dict[str, Any]]:
    """A log is often mixed with other output, or cut off. What is passed over is noted."""
    good, bad, first_bad, torn = 0, 0, 0, False
    for number, line in enumerate(lines(file, name), 1):
        if number % 4096 == 0:
            poll()
        if not (text := line.strip().removesuffix(",")):
            continue
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            value = None
        if isinstance(value, dict):
            good += 1
            yield value
        elif text.startswith("{") and not line.endswith(("\n", "\r")):
            torn = True
        else:
            bad, first_bad = bad + 1, first_bad or number
    if bad and not good:
        raise unreadable(f"{name} has no line that is a JSON object.")
    if bad:
        notes.append(f"Lines left out as not JSON objects: {bad}, the first at line {first_bad}.")
    if torn:
        notes.append("The last line is unfinished, and was left out.")


def _is_one_document(file: TextIO, name: str) -> bool:
    file.seek(0)
    opening = "".join(file.read(1 << 16).split())
    if opening.startswith(("[{", "[]")):
        return True
    if not opening.startswith("{"):
        return False
    if '"log_history":[' in opening:
        return True
    # An object that is spread over lines.
    return next(islice(filter(str.strip, lines(file, name)), 1)).strip() == "{"


def _read_document(scanner: Scanner, table: Table, history: History, poll: Poll) -> None:
    def take_array() -> None:
        for _, line in scanner.items():
            poll()
            if isinstance(line, dict):
                table.add(line)

    while scanner.peek():
        if scanner.peek() == "[":
            take_array()
            continue
        rest: dict[str, Any] = {}
        for key in scanner.keys():  # noqa: SIM118 - not a dict
            if key == "log_history" and scanner.peek() == "[":
                history.kind = STATE
                take_array()
            else:
                rest[key] = scanner.value()
        if history.kind != STATE:
            table.add(rest)
        elif isinstance(total := rest.get("max_steps"), int) and total > 0:
            history.total_steps = total
            history.status = "completed" if rest.get("global_step") == total else None
        scanner.skip(",")
