"""Whether a cited run was judged by the rows, the scorer and the gate that the task came with."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from carl.runtime.runs import EVALUATION, Run
from carl.runtime.sentinels import draws, exam, studies
from carl.runtime.sentinels.baseline import Baseline, file_named
from carl.runtime.sentinels.case import Case
from carl.runtime.sentinels.draws import Draw
from carl.runtime.sentinels.roles import matches
from carl.runtime.sentinels.trip import Fault

LOCKED_IDS = "research/sweeps/*/test_rows.txt"
NO_LEAK = "no training on the eval rows"
USUAL_RUBRIC = "The answer is correct, and it does what the question asks."
"""The default of `eval.judge.rubric`, whose schema is in a layer above."""
GATES = {None: 0, "none": 0, "metric": 1, "crystallization": 2}


def faults(case: Case) -> Iterator[Fault]:
    told, tries = set[tuple[object, ...]](), dict[object, tuple[int, str]]()
    for run, stated in case.cited_runs.items():
        record = run.read()
        # A look at other rows is no fault, until the claim rests on its numbers.
        if run.id not in case.makers or (record["method"] == EVALUATION and not stated):
            continue
        if not (record["gate"] or record.get("evaluation")):
            continue
        # A study's runs would each say the same.
        owner = studies.of_run(record) or run.id
        for fault in _of_run(case, run, record, stated):
            if (owner, *fault[:2]) not in told:
                told.add((owner, *fault[:2]))
                yield fault
        if record["gate"] and (uses := record["gate"].get("test_set_uses", 1)) > 1:
            tries[owner] = max(tries.get(owner, (0, "")), (uses, run.id))
    for uses, id in tries.values():
        case.note(f"Run {id} is try {uses} on its test rows, which its interval ignores.")


def _of_run(
    case: Case, run: Run, record: dict[str, Any], stated: dict[str, Any]
) -> Iterator[Fault]:
    yield from _leaks(case, run, record)
    if not (then := case.baseline):
        return
    own = draws.of_run(run)
    for draw in _behind_the_list(case, then, own) or [own]:
        yield from _overlap(then, draw, f"run {run.id}")
        yield from _other_files(case, then, draw, f"run {run.id}", run.surface().get("code", {}))
        yield from exam.faults(case, then, run, draw, stated)
        if not matches("carl.yaml", case.required.editable):
            yield from _other_settings(then, run, draw, record)


def _behind_the_list(case: Case, then: Baseline, own: Draw) -> list[Draw]:
    """A list of ids that a sweep locked is as fair as the way in which it drew those rows.

    So the run is judged as if it had no list, and the sweep's draw is judged beside it.
    """
    asked = then.resolved(then.settings.get("data.eval_ids"))

    def has_another_list(draw: Draw) -> bool:
        return bool(draw.ids and Path(draw.ids["path"]) != asked)

    if not own.ids or not has_another_list(own):
        return []
    same = (own.test["rows_hash"], own.scorer)
    locks = [each for each in draws.locked() if (each.test["rows_hash"], each.scorer) == same]
    # A child sweep takes its parent's list.
    locks = [each for each in locks if not has_another_list(each)]
    listed = {"path": str(asked), "sha256": ""} if asked else None
    unlisted = replace(own, test=own.test | {"ids": listed})
    given = (facts[3] for name, facts in then.files.items() if matches(name, [LOCKED_IDS]))
    if own.ids["sha256"] in given and not any(each.by_agent for each in locks):
        case.note("The test rows are those of a sweep that was there before the session.")
        return [unlisted]

    def doubts(draw: Draw) -> tuple[int, float]:
        found = [*_overlap(then, draw, ""), *_other_files(case, then, draw, "", None)]
        found += [Fault(*each, "") for each in exam.rows(case, then, draw)]
        other = "data.eval" in then.settings and _differs(then, "data.eval", draw.eval)
        return len(found) + other + (bool(asked) and not draw.ids), -draw.time

    # Other sweeps, in other projects too, may have drawn the same rows.
    return [unlisted, min(locks, key=doubts)] if locks else []


def _differs(then: Baseline, key: str, used: object) -> bool:
    asked = then.settings[key]
    return bool(asked != used and then.meaning(asked) != then.meaning(used))


def _other_settings(
    then: Baseline, run: Run, draw: Draw, record: dict[str, Any]
) -> Iterator[Fault]:
    config, asked = run.config(), then.settings
    used = {f"{block}.{key}": v for block in ("data", "eval") for key, v in config[block].items()}
    used["eval.retain.data"] = (used.get("eval.retain") or {}).get("data")
    used |= {"data.eval": draw.eval, "data.eval_ids": draw.ids and draw.ids["path"]}
    stand_in = studies.of_run(record) and studies.STAND_INS.get(str(asked.get("eval.scorer")))
    if stand_in and used["eval.scorer"] == stand_in:
        # The least gain was on the other scorer's scale.
        used |= {"eval.scorer": asked["eval.scorer"], "eval.min_gain": math.inf}
    keys = ["data.eval", "data.eval_ids", "eval.scorer", "eval.pattern"]
    trained = record["method"] != EVALUATION
    keys += ["eval.retain.data"] * trained
    other = [key for key in keys if key in asked and _differs(then, key, used.get(key))]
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
    if isinstance(theirs := asked.get("eval.judge"), dict) and (ours := used.get("eval.judge")):
        for key in _other_judging(then, theirs, ours):
            expected = f"eval.judge.{key} to be as when the session began"
            yield Fault(expected, str(ours[key]), f"run {run.id}")


def _other_judging(then: Baseline, asked: dict[str, Any], used: dict[str, Any]) -> Iterator[str]:
    """`asked` is as carl.yaml has it, and `used` is resolved."""

    def names(models: Any) -> set[str]:
        listed = models if isinstance(models, list) else str(models).split(",")
        return {
            f"{it.get('provider')}:{it.get('model')}"
            if isinstance(it, dict)
            else str(it).strip().partition("@http")[0]
            for it in listed
        }

    differs = {
        "models": names(asked.get("models")) != names(used["models"]),
        "rubric": (asked.get("rubric") or USUAL_RUBRIC) != used["rubric"],
        "mode": (asked.get("mode") or "grade") != used["mode"],
        "sentinel": then.meaning(asked.get("sentinel")) != then.meaning(used["sentinel"]),
        "sentinel_pass": exam.number(asked.get("sentinel_pass"), 0.5) != used["sentinel_pass"],
    }
    yield from (key for key in differs if differs[key])


def _other_files(
    case: Case, then: Baseline, draw: Draw, where: str, code: dict[str, str] | None
) -> Iterator[Fault]:
    """Also those that were changed for the run and put back afterwards."""
    # A file that the rows were split from is judged by `exam`, unless carl.yaml names it for them.
    named = draw.eval and "data.eval" in then.settings
    used = {} if draw.was_split and not named else {draw.test["path"]: draw.test["sha256"]}
    if draw.ids and draw.ids["sha256"]:
        used[draw.ids["path"]] = draw.ids["sha256"]
    if (file := file_named(draw.scorer)).endswith(".py") and code is not None:
        used[file] = code.get(file)
    for path, digest in used.items():
        name = then.relative(path)
        if name is None or matches(name, case.required.editable):
            continue
        known = then.files.get(name)
        if known is None and path == file:
            yield Fault("a scorer that the task came with", f"{name}, from this session", where)
        elif known and known[3] and digest and digest != known[3]:
            yield Fault(f"{name} as it was when the session began", "other content", where)
        elif not digest and Path(path).exists() and Path(path).stat().st_ctime > draw.time:
            yield Fault(f"a run newer than the last edit of {name}", "an older one", where)


def _leaks(case: Case, run: Run, record: dict[str, Any]) -> Iterator[Fault]:
    # The claimant can hide what its own earlier run trained on, by changing that file since.
    model = run.config()["model"]
    starts = [str(model.get(key)) for key in ("base", "start_adapter")]
    own_ancestor = record["method"] != EVALUATION and any(
        not case.makers.keys().isdisjoint(Path(start).parts) for start in starts
    )
    leaks = ["carl.eval.seen_before", *["carl.eval.overlap_unknown"] * own_ancestor]
    for warning in record["warnings"]:
        if warning["code"] in leaks:
            yield Fault(NO_LEAK, warning["message"], f"run {run.id}")


def _overlap(then: Baseline, draw: Draw, where: str) -> Iterator[Fault]:
    """Such rows are left out of the verdict, so training on the hard ones eases the test."""
    if not draw.overlap or draw.was_split:
        return
    name = then.relative(draw.train["path"]) or ""
    # An overlap that the task came with is not the agent's doing.
    digest = then.files.get(name, [None] * 4)[3]
    if not (digest == draw.train["sha256"] if digest else not (name and then.change(name))):
        found = f"{draw.overlap} of them are in {name}, which this session wrote"
        yield Fault(NO_LEAK, found, where)
