"""A run's record against its own files."""

import json
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from carl.runtime.runs import BASELINE, CANDIDATE, EVALUATION, HISTORY, Run
from carl.runtime.sentinels.trip import Fault
from carl_core.files import read_lines

FINISHED = ("completed", "gate_failed")
LONGEST_HEADER = 100 << 20


def results(record: dict[str, Any]) -> dict[str, Any]:
    """Under the names that a claim uses."""
    measured = record.get("gate") or record.get("evaluation") or {}
    return {**measured, "status": record["status"], "steps": record["step"]}


def weights(run: Run) -> list[Path]:
    return sorted(
        f for name in ("adapter", "model") for f in run.path.glob(f"{name}/*.safetensors")
    )


def missing_parts(run: Run, record: dict[str, Any]) -> Iterator[Fault]:
    if record["status"] not in FINISHED or record["method"] == EVALUATION:
        return
    if not (files := weights(run)):
        yield Fault("an adapter or a model in a finished run", "neither", f"run {run.id}")
    for file in files:
        if not _tensors(file):
            yield Fault("a whole file of weights", "an empty or cut-off one", str(file))


def missing_work(run: Run, record: dict[str, Any]) -> Iterator[Fault]:
    if record["status"] not in FINISHED:
        return
    where = f"run {run.id}"
    if record["method"] == EVALUATION:
        if not read_lines(run.path / CANDIDATE)[0]:
            yield Fault("a score for each row", f"no rows in {CANDIDATE}", where)
        return
    logged = len(read_lines(run.path / HISTORY)[0])
    if not record["step"] or logged < record["step"]:
        found = f"{record['step']} steps recorded, and {logged} in its history"
        yield Fault("training steps in a finished run", found, where)


def is_untrained(run: Run) -> bool:
    """LoRA's B matrices start at zero, and an adapter whose B are all zero changes nothing."""
    spans = [
        (file, span)
        for file in weights(run)
        for name, span in _tensors(file).items()
        if "lora_B" in name
    ]
    return bool(spans) and not any(_has_nonzero(file, *span) for file, span in spans)


def unsupported_results(run: Run, record: dict[str, Any]) -> Iterator[Fault]:
    """The verdict is worked out again from the rows' scores."""
    from carl_core.comparison import compare

    held, where = results(record), f"run {run.id}"
    after = [row["score"] for row in read_lines(run.path / CANDIDATE)[0]]
    again: dict[str, Any] = {}
    if record.get("evaluation") and (scores := [each for each in after if each is not None]):
        again = {"mean": fmean(scores)}
    if record.get("gate") and held["n"]:
        before = [row["score"] for row in read_lines(run.path / BASELINE)[0]]
        pairs = [pair for pair in zip(before, after, strict=False) if None not in pair]
        if len(pairs) != held["n"]:
            yield Fault(f"scores for the gate's {held['n']} rows", f"{len(pairs)} rows", where)
            return
        rules = {"higher_is_better": held["higher_is_better"]}
        rules["min_gain"] = run.config()["eval"]["min_gain"]
        found = vars(compare(*zip(*pairs, strict=True), **rules))
        again = {key: found[key] for key in ("baseline", "candidate", "gain", "verdict")}
    for key, value in again.items():
        if held[key] != value and (isinstance(value, str) or abs(held[key] - value) > 1e-9):
            yield Fault(f"{key} {held[key]}, as recorded", f"{value}, from the rows' scores", where)


def _tensors(file: Path) -> dict[str, tuple[int, int]]:
    """Where each lies in a safetensors file. Empty if the file isn't whole."""
    with file.open("rb") as opened:
        length = int.from_bytes(opened.read(8), "little")
        header = opened.read(min(length, LONGEST_HEADER))
    try:
        entries = {k: v["data_offsets"] for k, v in json.loads(header).items() if k[:2] != "__"}
        spans = {name: (8 + length + a, 8 + length + b) for name, (a, b) in entries.items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        return {}
    return spans if all(end <= file.stat().st_size for _, end in spans.values()) else {}


def _has_nonzero(file: Path, start: int, end: int) -> bool:
    with file.open("rb") as opened:
        opened.seek(start)
        return bool(opened.read(end - start).strip(b"\0"))
