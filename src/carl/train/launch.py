"""Starting, resuming and ending a run, in this process or in one that outlives it."""

import subprocess
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from carl.evals.lineage import seen_by
from carl.runtime import children, registry
from carl.runtime.extras import require_extra
from carl.runtime.journal import RESULT_KEYS, Journal
from carl.runtime.models import ancestry
from carl.runtime.operation import Context, Event
from carl.runtime.runs import CONFIG, SURFACE, Run, is_out, now
from carl.train import defaults, provenance
from carl.train.backends import support
from carl.train.cautions import cautions
from carl.train.config import dump_config
from carl.train.plan import Plan
from carl.train.planning import make_plan
from carl.train.schema import Config
from carl_core.errors import CarlError, InputError, Interrupted
from carl_core.files import write_json, write_text

if TYPE_CHECKING:
    from carl.train.compute.target import Target

OUTPUT = "output.log"
NO_USE_RESUMING = ("carl.train.diverged", "carl.train.coherence_trap")


def plan_for(config: Config, context: Context) -> Plan:
    for tracker in config.training.log_to or []:
        require_extra(tracker)
    context.emit(Event("activity", "Reading the data"))
    plan = make_plan(config, context)
    found = [*cautions(config, plan), *plan.backend.cautions(plan)]
    if "test" in plan.sets:
        earlier = ancestry(context.cwd, config.model.base, config.model.start_adapter)
        found += seen_by(earlier, context.poll).cautions(plan.sets["test"].rows)
    plan.warnings = [{"code": code, "message": text} for code, text in found]
    return plan


def dry_run(
    plan: Plan, context: Context, device: str | None, *, here: bool = True
) -> dict[str, Any]:
    """With no device, the weights are not loaded and nothing is estimated."""
    from carl.train.estimate import estimate

    backend = plan.backend
    if here and not (found := backend.availability()).ready:
        message = f"The {backend.name} backend can't run here: {found.detail}. {found.how or ''}"
        plan.warnings.append({"code": "carl.backend.unavailable", "message": message.strip()})
    # Our own steps say nothing of another trainer's.
    device = device if here and backend.name == "native" else None
    return dict.fromkeys(RESULT_KEYS) | {
        "status": "dry_run",
        "warnings": plan.warnings,
        "summary": summary(plan),
        "config": plan.config.model_dump(mode="json"),
        "backend": backend.name,
        "translated": backend.translate(plan),
        "data": plan.describe_data(),
        "total_steps": plan.total_steps,
        "estimate": estimate(plan, device, context) if device else None,
    }


def summary(plan: Plan) -> list[str]:
    """The choices that matter most, many of which the user may have left to us."""
    config = plan.config
    weights = f"LoRA rank {config.model.lora.rank}" if config.model.lora else "all weights"
    weights += ", 4-bit base" * bool(config.model.quantize)
    lines = [
        f"Model: {config.model.base}, {weights}",
        "Rows: " + ", ".join(f"{len(rows.rows)} {_role(name)}" for name, rows in plan.sets.items()),
    ]
    lines[0] += f", trained by {config.training.backend}" * (config.training.backend != "native")
    lines[-1] += f"; up to {config.preprocessing.max_length} tokens"
    columns = plan.sets["train"].columns
    lines.append("Columns: " + ", ".join(f"{part}={name}" for part, name in columns.items()))
    lines += dict.fromkeys(f"Note: {note}" for rows in plan.sets.values() for note in rows.notes)
    for stage in plan.stages:
        line = f"{stage.method.upper()}: {plan.steps(stage)} steps, batch size {stage.batch_size}"
        line += f", learning rate {stage.learning_rate:g}"
        if stage.method in defaults.WITH_BETA:
            line += f", beta {stage.beta:g}"
        if stage.method == "grpo":
            rewards = " + ".join(plan.scorers[name].name for name in stage.rewards or [])
            rewards = rewards or f"from {config.training.backend}"
            line += f", groups of {stage.group_size}, reward {rewards}"
            line += f", up to {stage.max_new_tokens} new tokens"
        lines.append(line)
    if "test" in plan.exams:
        name = plan.exams["test"].scorer_name
        lines.append(f"Eval: scorer {name}, gate {config.eval.gate or 'not set'}")
    if "retain" in plan.exams:
        lines[-1] += f"; retain rows by {plan.exams['retain'].scorer_name}"
    return lines


def _role(name: str) -> str:
    return f"for {name}" if name.startswith("stage") else name


def create(
    plan: Plan,
    context: Context,
    apart: Path | None = None,
    *,
    target: "Target | None" = None,
    **fields: Any,
) -> Journal:
    """A run that is made in the folder `apart` is not registered. `fields` join its record."""
    _require_trainer(plan, context, None, target)
    surface = provenance.describe(plan, context.cwd)

    def fill(run: Run) -> None:
        write_text(run.path / CONFIG, dump_config(plan.config))
        write_json(run.path / SURFACE, surface)

    config = plan.config
    fields |= {
        "name": config.name,
        "model": config.model.base,
        "method": config.training.method,
        "backend": config.training.backend,
        "total_steps": plan.total_steps,
        "session": context.principal.session,
        "call_id": context.call_id,
        "step_ids": [*filter(None, [context.chain.parent])],
    }
    fields |= {"compute": {"address": target.address}} if target else {}
    if apart:
        apart.mkdir(parents=True, exist_ok=True)
        fill(run := Run(apart))
        run.begin(**fields)
    else:
        run = registry.create(context.cwd, fill, **fields)
    journal = Journal(run, context)
    for line in [f"Run {run.id} ({config.name})", *summary(plan)]:
        journal.say("info", line)
    for warning in plan.warnings:
        journal.warn(**warning)
    return journal


def reopen(run: Run, plan: Plan, context: Context, *, target: "Target | None" = None) -> Journal:
    refuse_second_job(run, target)
    _require_trainer(plan, context, run, target)
    then, found = run.surface(), provenance.describe(plan, context.cwd)
    # The packages that count are the other machine's, and it will tell of them.
    found |= {"packages": then.get("packages", {})} if target else {}
    changed = provenance.check_unchanged(then, found)
    registry.claim(run)
    note_step(run, context)
    if not target:
        run.set_job(None)
    write_text(run.path / CONFIG, dump_config(plan.config))
    journal = Journal(run, context)
    if changed:
        journal.warn("carl.run.drift", f"Changed since the run began: {', '.join(changed)}.")
    return journal


def _require_trainer(
    plan: Plan, context: Context, run: Run | None, target: "Target | None"
) -> None:
    if not target:
        support.require_available(plan.backend)
        plan.backend.reach(plan, context, run)
        return
    from carl.train.compute import finding

    target.check()
    finding.remember(target)


def refuse_second_job(run: Run, target: "Target | None") -> None:
    if is_out(record := run.read()) and record["compute"]["address"] != (target and target.address):
        raise InputError(
            "carl.run.running",
            f"Run {run.id} still has a job at {record['compute']['address']}.",
            f"Take it up with `carl train --resume {run.id}`, or end it: `carl run stop {run.id}`.",
        )


def note_step(run: Run, context: Context) -> None:
    run.update(step_ids=[*run.read().get("step_ids", ()), *filter(None, [context.chain.parent])])


def in_foreground(
    plan: Plan, journal: Journal, device: str, conclude: Callable[[], dict[str, Any]] | None = None
) -> dict[str, Any]:
    """`conclude` sees the verdict, and gives more fields for the record that ends the run."""
    with journal.recording_failure(partial(add_next_step, journal.run)):
        from carl.train import pipeline

        finish(journal, pipeline.carry_out(plan, journal, device), conclude)
        pipeline.tidy(journal)
    return journal.run.read()


def finish(
    journal: Journal, ending: dict[str, Any], conclude: Callable[[], dict[str, Any]] | None
) -> None:
    verdict = f", verdict {ending['gate']['verdict']}" if ending["gate"] else ""
    if conclude:
        journal.run.update(gate=ending["gate"])
        ending |= conclude()
    journal.run.log(Event("info", f"Finished: {ending['status']}{verdict}."))
    journal.run.update(**ending, finished_at=now())


def in_background(
    journal: Journal, device: str | None, context: Context, keys: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """`keys` join the child's environment."""
    run, given = journal.run, {"resume": journal.run.id} | ({"device": device} if device else {})
    # -P keeps the user's own files, such as a random.py, from shadowing modules.
    command = [sys.executable, "-P", "-m", "carl", "train"]
    command += [word for name, value in given.items() for word in (f"--{name}", value)]

    def spawn() -> int:
        with (run.path / OUTPUT).open("ab") as output, children.for_carl(context) as inheritance:
            return subprocess.Popen(
                command,
                cwd=context.cwd,
                env=inheritance.environment | dict(keys or {}),
                pass_fds=inheritance.descriptors,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            ).pid

    with journal.recording_failure(partial(add_next_step, run)):
        context.hand_over("train", given)
        registry.hand_over(run, spawn)
    return run.read()


def is_hopeless(record: Mapping[str, Any]) -> bool:
    return (record["failure"] or {}).get("code") in NO_USE_RESUMING


def add_next_step(run: Run, error: CarlError) -> None:
    resume = f"`carl train --resume {run.id}`"
    if is_out(record := run.read()):
        job = f"Job {record['compute']['job']} is left as it is at {record['compute']['address']}"
        error.hint = f"{error.hint or ''} {job}: take it up with {resume}, or end it with ".lstrip()
        error.hint += f"`carl run stop {run.id}`."
    elif isinstance(error, Interrupted):
        error.message, error.hint = f"Run {run.id} was interrupted.", f"Continue it with {resume}."
    elif error.exit_code == 1 and error.code not in NO_USE_RESUMING:
        error.hint = f"{error.hint or ''} To continue the run: {resume}.".lstrip()
