"""What a round left behind, in words that come from the records and never from a model."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from carl.runtime import score_words
from carl.runtime.sentinels import studies
from carl.runtime.sentinels.case import Case, is_dry_run, run_id_of
from carl_core.redaction import excerpt
from carl_core.steps import Step

Evidence = dict[str, Any]
Found = dict[str, Any]
Call = Callable[..., Any]


def of(case: Case, steps: Sequence[Step], call: Call) -> list[Evidence]:
    """Of the same thing, only the latest."""
    found = (each for step in steps if not is_dry_run(step) for each in _of_step(case, step, call))
    return [*{(each["kind"], each["id"]): each for each in found}.values()]


def _of_step(case: Case, step: Step, call: Call) -> Iterator[Evidence]:
    output = step.output if isinstance(step.output, dict) else {}

    def entry(kind: str, id: str, text: str, command: str, **more: Any) -> Evidence:
        return {"kind": kind, "id": id, "text": text, "command": command, "step": step.id, **more}

    if (id := run_id_of(step)) and (run := case.run(id)):
        record = run.read()
        result = {"status": record["status"], "gate": record["gate"] and _numbers(record["gate"])}
        yield entry("run", id, run_in_words(record), f"carl run show {id}", **result)
    elif (study := studies.of_step(step)) and study[0] == "sweep":
        if step.action in (studies.EXECUTE, "research.sweep.decide"):
            command = f"carl research sweep render --sweep-id {study[1]}"
            for row in call("research.sweep.list", sweep_id=study[1]):
                id = f"{study[1]}/{row['order']}"
                text = f"Sweep {study[1]}, {_row(row)}"
                yield entry("sweep_row", id, text, command, comparison=row["comparison"])
    elif step.action in _TOLD:
        kind, id, text = _TOLD[step.action](output)
        command = f"carl code diff {id}" if kind == "copy" else f"carl trace show {step.id[:8]}"
        yield entry(kind, id or step.id, text, command)


def run_in_words(record: Found) -> str:
    run = f"Run {record['run_id']}"
    if gate := record["gate"]:
        scores = " to ".join(score_words.score(gate, key) for key in ("baseline", "candidate"))
        passed = "passed its gate" if gate["passed"] else "did not pass its gate"
        measured = f"{gate['scorer']} went from {scores} on {gate['n']} held-out rows"
        return f"{run} is {gate['verdict']}, and {passed}: {measured}, {score_words.gain(gate)}."
    if found := record.get("evaluation"):
        mean = score_words.score(found, "mean")
        return f"{run} scored {record['model']}: {found['scorer']} {mean} on {found['n']} rows."
    return f"{run} is {record['status']}, and has no held-out result."


def _numbers(gate: Found) -> Found:
    keys = ("verdict", "passed", "scorer", "n", "baseline", "candidate", "gain", "low", "high")
    return {key: gate[key] for key in keys}


def _row(row: Found) -> str:
    change = f"row {row['order']} ({excerpt(row['summary'] or row['delta'], 120)})"
    if not (found := row["comparison"]):
        return f"{change} is {row['status']}, and has no comparison."
    return f"{change} against the anchor: {_compared(found)}"


def _compared(found: Found) -> str:
    gain, low, high = (
        "?" if found.get(key) is None else f"{found[key]:+z.3f}" for key in ("gain", "low", "high")
    )
    return f"{found.get('verdict')}, gain {gain} (interval {low} to {high}, {found.get('n')} rows)."


def _search(found: Found) -> tuple[str, str, str]:
    id = found.get("tune_id", "")
    return "search", id, f"Search {id}: {found.get('summary') or found.get('status')}"


def _speed(found: Found) -> tuple[str, str, str]:
    kept, speedup = " ".join(map(str, found.get("kept") or ())), found.get("speedup") or 1
    text = f"Optimizing kept {kept}: {speedup:.2f} times as fast, in {found.get('config')}."
    text = text if kept else "Optimizing found no change that is worth keeping."
    return "optimize", "", text + " It ran out of time." * (found.get("status") == "out_of_time")


def _copy(found: Found) -> tuple[str, str, str]:
    id, state = found.get("copy", ""), "is" if found.get("verified") else "is not"
    return "copy", id, f"Copy {id} {state} verified by its tests. `carl code apply {id}` takes it."


def _rows(found: Found) -> tuple[str, str, str]:
    if output := found.get("output"):
        return "data", output, f"{found.get('kept')} rows were written to {output}."
    counts = f"{found.get('kept')} of {found.get('rows')} rows"
    return "data", found.get("source", ""), f"{counts} of {found.get('source')} are usable."


def _failures(found: Found) -> tuple[str, str, str]:
    id = found.get("run_id", "")
    return "failures", id, f"The dev-set failures of run {id} were put in clusters."


def _shipped(found: Found) -> tuple[str, str, str]:
    where = found.get("url") or found.get("output") or ""
    checked = (found.get("verification") or {}).get("status")
    return (
        "export",
        where,
        f"The model is at {where}, as {found.get('format')}. Verified: {checked}.",
    )


_TOLD: dict[str, Callable[[Found], tuple[str, str, str]]] = {
    studies.TUNE: _search,
    "optimize": _speed,
    "code.diff": _copy,
    "eval.compare": lambda found: ("comparison", "", f"A comparison says {_compared(found)}"),
    "eval.failures": _failures,
    **dict.fromkeys(("export", "push"), _shipped),
    **dict.fromkeys(("data.check", "data.curate", "data.convert", "data.augment"), _rows),
}
