"""The bundled tasks. They and their data are model-written."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from carl.autonomy.suite.task import Task
from carl.autonomy.suite.tasks import code, configs, data, notes, results
from carl_core.errors import InputError, nearest

VERSION = 2
"""Goes up with any change that could move a score."""
TASKS = {task.name: task for part in (data, configs, results, code, notes) for task in part.TASKS}


def selected(patterns: Sequence[str]) -> list[Task]:
    """By name, by a pattern of names, or by group. With none, all."""

    def fits(task: Task, pattern: str) -> bool:
        return pattern == task.group or fnmatchcase(task.name, pattern)

    for pattern in patterns:
        if not any(fits(task, pattern) for task in TASKS.values()):
            close = nearest(pattern, [*TASKS, *(task.group for task in TASKS.values())])
            raise InputError(
                "carl.suite.unknown_task",
                f"There is no task '{pattern}'.",
                f"Did you mean {close}? " * bool(close) + "`carl eval agent --list` shows them.",
            )
    return [task for task in TASKS.values() if any(fits(task, it) for it in patterns or ["*"])]
