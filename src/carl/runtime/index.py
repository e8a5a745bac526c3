"""Every operation by name. Its module is imported only when it is asked for."""

from importlib import import_module
from typing import NamedTuple

from carl.runtime.operation import Operation
from carl_core.errors import InputError, nearest


class Entry(NamedTuple):
    package: str
    attribute: str
    summary: str


OPERATIONS = {
    "demo": Entry("train", "demo", "Post-train a small model on a bundled task. No key, no GPU."),
    "train": Entry("train", "train", "Train a model, then check on held-out rows that it helped."),
    "run.list": Entry("runtime", "list_runs", "List runs, newest first."),
    "run.show": Entry("runtime", "show_run", "Show a run's status, result and warnings."),
    "run.logs": Entry("runtime", "run_logs", "Print a run's log."),
    "run.stop": Entry("runtime", "stop_run", "Stop a run so that it can be resumed."),
}

GROUPS = {"run": "List, inspect and stop runs."}


def load(name: str) -> Operation:
    if name not in OPERATIONS:
        raise InputError(
            "carl.usage.unknown_command",
            f"There is no operation '{name}'.",
            f"Did you mean '{nearest(name, OPERATIONS, cutoff=0)}'?",
        )
    entry = OPERATIONS[name]
    found: Operation = getattr(import_module(f"carl.{entry.package}.operations"), entry.attribute)
    return found
