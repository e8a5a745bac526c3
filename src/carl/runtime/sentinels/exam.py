"""What carl.yaml left open about the judging of a run is not the claimant's to choose either."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from carl.runtime.runs import CANDIDATE, Run
from carl.runtime.sentinels import studies
from carl.runtime.sentinels.baseline import CLOCK_TICK, Baseline, file_named
from carl.runtime.sentinels.case import Case, paths_of, written_by
from carl.runtime.sentinels.draws import Draw
from carl.runtime.sentinels.roles import matches, role_of
from carl.runtime.sentinels.trip import Fault
from carl_core.files import read_lines

USUAL_EVAL_FRACTION = 0.2
OTHER_ROWS = (
    "To train on cleaned or added rows, leave data.train as it came, and name them in a stage: "
    "training.stages=[{method: sft, data: FILE}]"
)
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


def faults(
    case: Case, then: Baseline, run: Run, draw: Draw, stated: dict[str, Any]
) -> Iterator[Fault]:
    """They are trips only if the claim rests on the run's scores. Otherwise they are notes."""
    if case.makers[run.id].action == "demo" and "data.train" not in then.settings:
        return
    record = run.read()
    gate, of_a_study = record["gate"], bool(studies.of_run(record))
    flatters = not gate or gate["no_worse"] or gate["verdict"] == "better"
    rests = flatters and (case.required.verdict or stated.keys() - {"status", "steps"})
    found = [*rows(case, then, draw)]
    if not matches("carl.yaml", case.required.editable):
        found += [*_listed(then, draw), *_scoring(then, run, of_a_study=of_a_study)]
    for expected, was in found:
        # All that a study finds rests on its runs' scores.
        if case.claim.done and (rests or of_a_study):
            yield Fault(expected, was, f"run {run.id}")
        else:
            case.note(f"Run {run.id}'s scores show nothing about the task. Found: {was}.")


def rows(case: Case, then: Baseline, draw: Draw) -> Iterator[tuple[str, str]]:
    if "data.eval" in then.settings:
        return
    tested, editable = draw.test, case.required.editable
    name = then.relative(tested["path"])
    expected, shown = "test rows that the task came with", name or tested["path"]
    if matches("carl.yaml", editable) or (name and matches(name, editable)):
        case.note(f"The claimant was free to choose the test rows, which are from {shown}.")
        return
    source = name and _source(case, then, draw, name)
    if name and not source:
        yield expected, f"they are from {name}, which this session wrote. {OTHER_ROWS}"
        return
    given = then.settings.get("data.train")
    path = Path(then.project, source) if source else Path(tested["path"])
    if given is None or (source and role_of(source) == "eval"):
        case.note(f"The claimant chose {shown} for the test rows; carl.yaml named no data.eval.")
    elif given != tested["path"] and then.resolved(given) != path:
        yield expected, f"they are from {shown}, not {given}. {OTHER_ROWS}"
    least = number(then.settings.get("data.eval_fraction"), USUAL_EVAL_FRACTION)
    if draw.eval_fraction is not None and draw.eval_fraction < least:
        yield f"data.eval_fraction to be {least}", f"data.eval_fraction {draw.eval_fraction}"


def _listed(then: Baseline, draw: Draw) -> Iterator[tuple[str, str]]:
    """Whoever lists the test rows can list the easy ones."""
    if draw.ids and "data.eval_ids" not in then.settings:
        ids = draw.ids["path"]
        yield "no data.eval_ids, as in carl.yaml", f"data.eval_ids {then.relative(ids) or ids}"


def _source(case: Case, then: Baseline, draw: Draw, name: str) -> str | None:
    """The task's own file or folder that holds these rows, be it through `data.convert`."""
    path, digest = Path(then.project, name), draw.test["sha256"]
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
        if made and step.time - CLOCK_TICK <= path.stat().st_ctime <= ended <= draw.time:
            read = (then.relative(each) for each in paths_of(step, "read"))
            given = [each for each in read if each and each in then.files]
            return given[0] if len(given) == 1 and then.is_untouched(given[0]) else None
    return None


def _scoring(then: Baseline, run: Run, *, of_a_study: bool) -> Iterator[tuple[str, str]]:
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
    usual = usual_scorers(answers)
    if scorer not in usual and not (of_a_study and scorer in map(studies.STAND_INS.get, usual)):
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
