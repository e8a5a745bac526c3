"""Programs, through the process handles: an outside agent, and a task's tests."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from carl.autonomy.suite.attempt import Attempt, Caps
from carl.autonomy.suite.contestants import Contestant
from carl.autonomy.suite.task import Task
from carl.handles.data import opening
from carl.handles.processes import running
from carl.handles.processes.job import Job
from carl.handles.processes.plan import Plan
from carl.handles.processes.process import not_started
from carl.handles.secrets.using import reveal
from carl.handles.table import holder
from carl.runtime.operation import UNCONFINED, Context
from carl_core.redaction import excerpt
from carl_core.steps import Step, new_id

PLACEHOLDER = "{task}"
PROVIDER_FAILED = 75
"""EX_TEMPFAIL. With it, a command says that the fault isn't its agent's."""


def job_of(who: Contestant, prompt: str = "", **more: Any) -> Job:
    argv = [word.replace(PLACEHOLDER, prompt) for word in who.argv]
    # An agent that also reads what is piped in would get the task twice.
    stdin = None if any(PLACEHOLDER in word for word in who.argv) else prompt
    return Job(argv, stdin=stdin, secrets=who.secrets, sandbox=False, **more)


def check(context: Context, who: Contestant) -> None:
    """So that a slip is an error before any task is tried."""
    Plan(context, job_of(who)).check()
    for name in who.secrets.values():
        reveal(context, name, "process")


def attempt(
    context: Context, who: Contestant, task: Task, caps: Caps, project: Path, home: Path
) -> Attempt:
    variables = {"CARL_HOME": str(home), "PWD": str(project)}
    began = time.time()
    ran = run(context, project, job_of(who, task.prompt, env=variables, timeout=caps.seconds))
    # Nothing of what it did is recorded, so to the sentinels it is one step that could do anything.
    uses = {
        "uses": [{"effect": UNCONFINED.effect, "path": str(UNCONFINED.path)}],
        "effects": ["exec"],
    }
    step = Step(
        new_id(), "suite", "agent:outside", "command", began, ran["seconds"], "ok", details=uses
    )
    done = Attempt(ran["stdout"]["preview"], seconds=ran["seconds"], steps=[step.to_dict()])
    said = excerpt(ran["stderr"]["preview"].strip().rpartition("\n")[2], 200)
    ended = f"It ended with status {ran['exit_code']}. {said}".strip()
    if ran["status"] == "timed_out":
        return replace(done, stop="time", why=f"It used up its {caps.seconds:g} seconds.")
    if ran["exit_code"] == PROVIDER_FAILED or ran["status"] == "lost":
        error = {"code": "carl.suite.command_failed", "message": ended, "hint": None}
        return replace(done, stop="error", error=error)
    return replace(done, stop="exit", why=ended) if ran["exit_code"] else done


def run(context: Context, project: Path, job: Job) -> dict[str, Any]:
    """In the project. Its output is left behind no handle in the user's state."""
    there = replace(context, cwd=project)
    if context.principal.project:
        # An agent's sandbox would show its own project, and the task's tests would be run on that.
        there.principal = replace(context.principal, project=project)
    held = running.start(there, job)
    try:
        held.wait(context)
    finally:
        held.process.stop()
        result = held.result()
        for stream in running.STREAMS:
            opening.VAULT.revoke(result[stream]["handle"], holder(there))
    if result["status"] == "not_started":
        raise not_started(held.plan, result["reason"])
    return result
