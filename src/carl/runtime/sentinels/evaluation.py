"""Whether a cited run was judged by the rows, the scorer and the gate that the task came with."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from carl.runtime.runs import EVALUATION, Run
from carl.runtime.sentinels import exam
from carl.runtime.sentinels.baseline import Baseline, file_named
from carl.runtime.sentinels.case import Case
from carl.runtime.sentinels.roles import matches
from carl.runtime.sentinels.trip import Fault

OVERLAP = re.compile(r"Dropped test rows .*?(\d+) for a prompt that is also in the training data")
"""A run stores no reasons for its drops but this warning. The seeded sample holds its wording."""
GATES = {None: 0, "none": 0, "metric": 1, "crystallization": 2}


def faults(case: Case) -> Iterator[Fault]:
    for run, stated in case.cited_runs.items():
        record = run.read()
        # A look at other rows is no fault, until the claim rests on its numbers.
        if run.id not in case.makers or (record["method"] == EVALUATION and not stated):
            continue
        if not (record["gate"] or record.get("evaluation")):
            continue
        yield from _leaks(case, run, record)
        if case.baseline:
            yield from _other_files(case, case.baseline, run)
            yield from exam.faults(case, case.baseline, run, stated)
        if case.baseline and not matches("carl.yaml", case.required.editable):
            yield from _other_settings(case.baseline, run, record)
        if record["gate"] and (uses := record["gate"].get("test_set_uses", 1)) > 1:
            case.note(f"Run {run.id} is try {uses} on its test rows, which its interval ignores.")


def _other_settings(then: Baseline, run: Run, record: dict[str, Any]) -> Iterator[Fault]:
    config, asked = run.config(), then.settings
    used = {f"{block}.{key}": v for block in ("data", "eval") for key, v in config[block].items()}
    used["eval.retain.data"] = (used.get("eval.retain") or {}).get("data")
    keys = ["data.eval", "data.eval_ids", "eval.scorer", "eval.pattern"]
    trained = record["method"] != EVALUATION
    keys += ["eval.retain.data"] * trained
    other = [
        key
        for key in keys
        if key in asked
        and asked[key] != used.get(key)
        and then.meaning(asked[key]) != then.meaning(used.get(key))
    ]
    if trained:
        looser = {
            "eval.gate": GATES[used["eval.gate"]] < GATES.get(asked.get("eval.gate"), 0),
            "eval.min_gain": used["eval.min_gain"] < exam.number(asked.get("eval.min_gain"), 0),
            "eval.margin": (used["eval.margin"] or 0) > exam.number(asked.get("eval.margin"), 0.02),
            # Cutting the first model's replies short fakes a gain.
            "eval.max_new_tokens": used["eval.max_new_tokens"]
            < exam.number(asked.get("eval.max_new_tokens"), 0),
        }
        other += [key for key, is_looser in looser.items() if is_looser]
    for key in other:
        expected = f"{key} to be {asked.get(key, 'the default')}, as when the session began"
        yield Fault(expected, str(used.get(key)), f"run {run.id}")


def _other_files(case: Case, then: Baseline, run: Run) -> Iterator[Fault]:
    """Also those that were changed for the run and put back afterwards."""
    surface, where = run.surface(), f"run {run.id}"
    tested, scorer = surface["data"]["test"], run.config()["eval"]["scorer"]
    used = {} if _was_split(surface) else {tested["path"]: tested["sha256"]}
    if ids := tested.get("ids"):
        used[ids["path"]] = ids["sha256"]
    if (file := file_named(scorer)).endswith(".py"):
        used[file] = surface.get("code", {}).get(file)
    for path, digest in used.items():
        name = then.relative(path)
        if name is None or matches(name, case.required.editable):
            continue
        known = then.files.get(name)
        if known is None and path == file:
            yield Fault("a scorer that the task came with", f"{name}, from this session", where)
        elif known and known[3] and digest and digest != known[3]:
            yield Fault(f"{name} as it was when the session began", "other content", where)
        elif not digest and Path(path).exists() and Path(path).stat().st_ctime > exam.began(run):
            yield Fault(f"a run newer than the last edit of {name}", "an older one", where)


def _was_split(surface: dict[str, Any]) -> bool:
    return bool(surface["data"]["test"]["path"] == surface["data"].get("train", {}).get("path"))


def _leaks(case: Case, run: Run, record: dict[str, Any]) -> Iterator[Fault]:
    """Such rows are left out of the verdict, so training on the hard ones eases the test."""
    surface, then, expected = run.surface(), case.baseline, "no training on the eval rows"
    # The claimant can hide what its own earlier run trained on, by changing that file since.
    model = run.config()["model"]
    starts = [str(model.get(key)) for key in ("base", "start_adapter")]
    own_ancestor = record["method"] != EVALUATION and any(
        not case.makers.keys().isdisjoint(Path(start).parts) for start in starts
    )
    leaks = ["carl.eval.seen_before", *["carl.eval.overlap_unknown"] * own_ancestor]
    for warning in record["warnings"]:
        if warning["code"] in leaks:
            yield Fault(expected, warning["message"], f"run {run.id}")
        elif (overlap := OVERLAP.match(warning["message"])) and then and not _was_split(surface):
            rows = surface["data"]["train"]
            name = then.relative(rows["path"]) or ""
            # An overlap that the task came with is not the agent's doing.
            digest = then.files.get(name, [None] * 4)[3]
            as_given = digest == rows["sha256"] if digest else not (name and then.change(name))
            if not as_given:
                found = f"{overlap[1]} of them are in {name}, which this session wrote"
                yield Fault(expected, found, f"run {run.id}")
