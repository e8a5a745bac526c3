"""An Inspect task as an evaluation run: its scores, and the comparison with where it began."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from inspect_ai import Task
from inspect_ai.scorer._reducer import reducer_log_names
from inspect_ai.scorer._scorer import unique_scorer_name

from carl.engine.opening import resolved
from carl.evals import lineage
from carl.evals.gate import Rules, judge
from carl.evals.inspecting import scores, tasks
from carl.evals.inspecting.examining import Examiner, Marked
from carl.evals.inspecting.provider import new_model
from carl.evals.inspecting.quiet import contained
from carl.evals.inspecting.request import Request, create_run, describe, rows_hash
from carl.evals.profiles import cut_off_warning, profile
from carl.runtime import registry
from carl.runtime.governor import noting
from carl.runtime.journal import Journal
from carl.runtime.models import ancestry
from carl.runtime.operation import Context, Event
from carl.runtime.runs import BASELINE, CANDIDATE, now
from carl_core.comparison import estimate_mean
from carl_core.files import write_lines

SELF_GRADED = "The scorer asked the model that it was scoring, so each model graded itself."
MODEL_GRADED = "The scorer asked a model, and a judge never gates alone."


def evaluate(request: Request, context: Context) -> dict[str, Any]:
    began = time.monotonic()
    context.emit(Event("activity", "Loading the task"))
    said: list[str] = []
    with contained(said.append):
        model, provider = new_model(request.source.name)
    task = tasks.load(request.spec, request.task_args, model, said)
    _check_scorer(request.scorer, task)
    samples = tasks.chosen_samples(task, request.options.get("limit"))
    runs = ancestry(context.cwd, request.source.adapter, request.source.base)
    seen = lineage.seen_by(runs, context.poll)
    request = replace(request, source=resolved(request.source))
    context.poll()
    journal = Journal(run := create_run(request, task.name, samples, context), context)
    noting.note(journal, request.device)
    with journal.recording_failure():
        examiner = Examiner(request, task, samples, model, provider, journal)
        for message in said:
            examiner.pass_on(message)
        if task.model is not None and task.model is not model:
            message = f"The task names the model {task.model}. {model.name} took its place."
            journal.warn("carl.inspect.model_replaced", message)
        task.model = None
        if request.grader:
            examiner.seat_grader(resolved(request.grader))
        after = examiner.examine(request.source, "candidate", request.scorer)
        write_lines(run.path / CANDIDATE, map(asdict, after.results))
        before = None
        if request.start:
            before = examiner.examine(request.start, "baseline", str(after.column))
            write_lines(run.path / BASELINE, map(asdict, before.results))
        scorer, limit = _scorer_name(task, after), after.max_new_tokens
        describe(run, request, samples, scorer=scorer, max_new_tokens=limit, engine=after.engine)
        for code, message in _cautions(examiner, before, after, seen):
            journal.warn(code, message)
        test_set = rows_hash(samples)
        uses = registry.count_test_set_use(test_set, run)
        shared = {"scorer": scorer, "test_set": test_set, "test_set_uses": uses}
        summary = _summary(request, after) | shared
        run.update(
            status="completed",
            evaluation=summary,
            gate=before and _compared(request, before, after) | shared,
            inspect=_particulars(request, before, after),
            seconds=time.monotonic() - began,
            finished_at=now(),
        )
    return run.read() | summary


def _check_scorer(wanted: str | None, task: Task) -> None:
    """Before any model loads. The keys of a score are known only once there is one."""
    names: list[str] = []
    for scorer in task.scorer or ():
        names.append(unique_scorer_name(scorer, names))
    if wanted and names and not any(f"{wanted}.".startswith(f"{name}.") for name in names):
        raise scores.no_such_scorer(wanted, names)


def _scorer_name(task: Task, marked: Marked) -> str:
    """Scores are paired only under one name, so it says whatever changes their meaning."""
    name = f"{task.name}/{marked.column}"
    reducer = (reducer_log_names(task.epochs_reducer[:1]) or [""])[0] if task.epochs_reducer else ""
    return name if reducer in ("", "mean") else f"{name} ({reducer} of {marked.sitting.epochs})"


def _summary(request: Request, marked: Marked) -> dict[str, Any]:
    known = [result.score for result in marked.results if result.score is not None]
    mean, low, high = estimate_mean(known)
    return {
        "n": len(marked.results),
        "mean": mean,
        "low": low,
        "high": high,
        "higher_is_better": request.higher_is_better,
        "pass_fail": set(known) <= {0, 1},
        **profile(marked.results),
    }


def _compared(request: Request, before: Marked, after: Marked) -> dict[str, Any]:
    # A task's scorer need not go by its targets, and failing the run is `carl eval gate`'s job.
    rules = Rules("none", request.higher_is_better, checks_answers=False)
    found = judge(before.results, after.results, rules)
    if before.model_graded or after.model_graded:
        reason = SELF_GRADED if before.graded_itself or after.graded_itself else MODEL_GRADED
        return found | {"passed": False, "reasons": [*found["reasons"], reason]}
    return found


def _particulars(request: Request, before: Marked | None, after: Marked) -> dict[str, Any]:
    then, log = before.sitting.means() if before else {}, after.sitting.log
    sides = {"candidate": after, **({"baseline": before} if before else {})}
    return {
        "task": str(request.spec),
        "scorer": str(after.column),
        "epochs": after.sitting.epochs,
        "baseline_model": request.start and request.start.name,
        "means": {
            name: {"baseline": then.get(name), "candidate": mean}
            for name, mean in after.sitting.means().items()
        },
        "metrics": {
            score.name: {name: metric.value for name, metric in score.metrics.items()}
            for score in (log.results.scores if log.results else ())
        },
        # Within the run's folder, which may move.
        "logs": {
            side: "/".join(marked.sitting.log.location.split("/")[-3:])
            for side, marked in sides.items()
        },
    }


def _cautions(
    examiner: Examiner, before: Marked | None, after: Marked, seen: lineage.Seen
) -> Iterator[tuple[str, str]]:
    samples = examiner.samples
    forms = (after.sitting.prompts(row) for row in samples)
    yield from seen.cautions(
        [max(each, key=lambda it: it.prompt_key in seen.keys) for each in forms]
    )
    if repeats := sum("-" in row for row in samples):
        yield (
            "carl.inspect.repeated_samples",
            f"{repeats} of the {len(samples)} samples repeat another. Each counts as a row of its "
            "own, which makes the interval look narrower than it is.",
        )
    sides = {" before training": before, " after": after} if before else {"": after}
    profiles = {which: profile(marked.results) for which, marked in sides.items()}
    if message := cut_off_warning(profiles, "", after.max_new_tokens):
        yield "carl.eval.cut_off", f"{message} Try a higher --max-new-tokens."
    for which, marked in sides.items():
        if lost := [each for each in marked.results if each.score is None]:
            cause = next((each.error for each in lost if each.error), "None or NaN")
            message = f"{len(lost)} of {len(samples)} samples have no score{which} ({cause})."
            yield "carl.inspect.unscored", message
    if any(marked.graded_itself for marked in sides.values()):
        fix = "Pass --grader MODEL, or name a grader in the task."
        yield "carl.inspect.self_graded", f"{SELF_GRADED} {fix}"
    elif any(marked.model_graded for marked in sides.values()):
        fix = "To gate, pass --scorer with one of the task's that asks none."
        yield "carl.inspect.model_graded", f"{MODEL_GRADED} {fix}"
    outside: Counter[str] = Counter()
    for marked in sides.values():
        for name, usage in marked.sitting.log.stats.model_usage.items():
            outside[name] += usage.total_tokens * (not name.startswith("carl/"))
    if spent := [f"{name} ({tokens:,} tokens)" for name, tokens in outside.items() if tokens]:
        message = (
            f"The task itself called {' and '.join(spent)}, outside CARL's cost meter and cap."
        )
        yield "carl.inspect.outside_model", message
    if examiner.grader and not examiner.grader[1].replies:
        yield "carl.inspect.grader_unused", "The task never asked for the model role 'grader'."
