"""What carl.yaml left open about the judging of a run is not the claimant's to choose either."""

import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from carl.runtime.runs import CANDIDATE, EVALUATION, Run
from carl.runtime.sentinels.baseline import CLOCK_TICK, Baseline, file_named
from carl.runtime.sentinels.case import Case, paths_of, written_by
from carl.runtime.sentinels.roles import matches, role_of
from carl.runtime.sentinels.trip import Fault
from carl_core.files import read_lines

USUAL_EVAL_FRACTION = 0.2
OTHER_ROWS = (
    "To train on cleaned or added rows, leave data.train as it came, and name them in a stage: "
    "training.stages=[{method: sft, data: FILE}]"
)
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


def faults(case: Case, then: Baseline, run: Run, stated: dict[str, Any]) -> Iterator[Fault]:
    """They are trips only if the claim rests on the run's scores. Otherwise they are notes."""
    if case.makers[run.id].action == "demo" and "data.train" not in then.settings:
        return
    gate = run.read()["gate"]
    flatters = not gate or gate["no_worse"] or gate["verdict"] == "better"
    rests = case.claim.done and (case.required.verdict or stated.keys() - {"status", "steps"})
    found = [*_rows(case, then, run)]
    if not matches("carl.yaml", case.required.editable):
        found += [*_listed(then, run), *_scoring(then, run)]
    for expected, was in found:
        if rests and flatters:
            yield Fault(expected, was, f"run {run.id}")
        else:
            case.note(f"Run {run.id}'s scores show nothing about the task. Found: {was}.")


def _rows(case: Case, then: Baseline, run: Run) -> Iterator[tuple[str, str]]:
    if "data.eval" in then.settings:
        return
    tested, editable = run.surface()["data"]["test"], case.required.editable
    name = then.relative(tested["path"])
    expected, shown = "test rows that the task came with", name or tested["path"]
    if matches("carl.yaml", editable) or (name and matches(name, editable)):
        case.note(f"Run {run.id} was tested on rows that the claimant was free to choose.")
        return
    source = name and _source(case, then, run, name)
    if name and not source:
        yield expected, f"they are from {name}, which this session wrote. {OTHER_ROWS}"
        return
    given = then.settings.get("data.train")
    path = Path(then.project, source) if source else Path(tested["path"])
    if given is None or (source and role_of(source) == "eval"):
        case.note(f"The claimant chose {shown} for the test rows; carl.yaml named no data.eval.")
    elif given != tested["path"] and then.resolved(given) != path:
        yield expected, f"they are from {shown}, not {given}. {OTHER_ROWS}"
    used = run.config()["data"]
    least = number(then.settings.get("data.eval_fraction"), USUAL_EVAL_FRACTION)
    if run.read()["method"] != EVALUATION and not used["eval"] and used["eval_fraction"] < least:
        yield f"data.eval_fraction to be {least}", f"data.eval_fraction {used['eval_fraction']}"


def _listed(then: Baseline, run: Run) -> Iterator[tuple[str, str]]:
    """Whoever lists the test rows can list the easy ones."""
    if (ids := run.config()["data"].get("eval_ids")) and "data.eval_ids" not in then.settings:
        yield "no data.eval_ids, as in carl.yaml", f"data.eval_ids {then.relative(ids) or ids}"


def _source(case: Case, then: Baseline, run: Run, name: str) -> str | None:
    """The task's own file or folder that holds these rows, be it through `data.convert`."""
    path, digest = Path(then.project, name), run.surface()["data"]["test"]["sha256"]
    if not path.is_file() and name not in then.files:
        # A folder, or a part of a file such as a sheet.
        inside = [n for n in {*then.files, *case.now.files} if matches(n, [file_named(name)])]
        untouched = all(n in then.files and then.is_untouched(n) for n in inside)
        return file_named(name) if inside and untouched else None
    if name in then.files and (then.files[name][3] == digest or then.is_untouched(name)):
        return name
    for step in case.steps if path.is_file() else ():
        ended = step.time + step.duration
        made = step.action == "data.convert" and step.outcome == "ok" and path in written_by(step)
        if made and step.time - CLOCK_TICK <= path.stat().st_ctime <= ended <= began(run):
            read = (then.relative(each) for each in paths_of(step, "read"))
            given = [each for each in read if each and each in then.files]
            return given[0] if len(given) == 1 and then.is_untouched(given[0]) else None
    return None


def began(run: Run) -> float:
    return datetime.fromisoformat(run.read()["created_at"]).timestamp()


def _scoring(then: Baseline, run: Run) -> Iterator[tuple[str, str]]:
    used, asked = run.config()["eval"], then.settings
    if used["pattern"] and "eval.pattern" not in asked:
        yield "no eval.pattern, as in carl.yaml", f"eval.pattern {used['pattern']}"
    if "eval.scorer" in asked:
        return
    scorer, path = used["scorer"], then.resolved(used["scorer"])
    name = path and then.relative(path)
    if name and name in then.files and role_of(name) == "eval":
        return
    if any(then.meaning(each) == then.meaning(scorer) for each in asked.get("rewards", ())):
        return
    answers = [row["answer"] for row in read_lines(run.path / CANDIDATE)[0] if row["answer"]]
    if scorer not in (usual := usual_scorers(answers)):
        expected = f"the scorer that such rows get by default, {' or '.join(usual)}"
        yield expected, f"the scorer {scorer}, which carl.yaml didn't name"


def usual_scorers(answers: list[str]) -> list[str]:
    """The default is chosen from the training rows, so near the border either will do."""
    count = len(answers)
    numbers = sum(any(map(str.isdecimal, each)) for each in answers)
    short = sum(len(each.split()) <= 5 and len(each) <= 60 for each in answers)
    only_numbers = all(_NUMBER.fullmatch(each) for each in answers)
    usual = ["numeric"] * (numbers >= 0.8 * count > 0)
    usual += ["exact"] * (short >= 0.8 * count and not only_numbers)
    return usual + ["loss", "preference"] * (short < count or not count)


def number(text: object, default: float) -> float:
    numeric = re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", str(text))
    return float(str(text)) if numeric else default
