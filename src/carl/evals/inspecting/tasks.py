"""Finding an Inspect task, and naming its samples by what they ask."""

import ast
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from carl.evals.inspecting.quiet import contained
from carl.evals.user_scorer import describe_failure
from carl.runtime import uses
from carl.runtime.operation import UNCONFINED, Use
from carl_core.errors import CarlError, InputError
from carl_core.hashing import hash_value
from carl_core.paths import real
from carl_core.redaction import excerpt

if TYPE_CHECKING:
    from inspect_ai import Task
    from inspect_ai.dataset import Sample
    from inspect_ai.model import Model

FORMS = "Give file.py, file.py@task, or an installed package's task, such as inspect_evals/gsm8k."
LONGEST_FAULT = 600


@dataclass(frozen=True)
class Spec:
    file: Path | None
    name: str | None

    @classmethod
    def parse(cls, typed: str, cwd: Path) -> "Spec":
        file, _, name = (typed, "", "") if typed.endswith(".py") else typed.rpartition("@")
        if file.endswith(".py"):
            return cls(real(cwd / Path(file).expanduser()), name or None)
        return cls(None, typed)

    def __str__(self) -> str:
        return "@".join(str(part) for part in (self.file, self.name) if part)

    def uses(self) -> Iterator[Use]:
        if self.file:
            yield from uses.running(self.file)
            return
        yield UNCONFINED
        package = str(self.name).partition("/")[0]
        if package == "hf":
            yield Use("network", host=uses.hub_host())
        # Finding a top-level package runs none of it.
        elif package.isidentifier() and (found := find_spec(package)) and found.has_location:
            yield from uses.running(Path(str(found.origin)))


def load(spec: Spec, arguments: Sequence[str], model: "Model", said: list[str]) -> "Task":
    """A task is made once, so that two models get the same samples even if it shuffles them.

    `model` is what its `get_model()` gives. Inspect's warnings are added to `said`.
    """
    with contained(said.append), _as_bad_input(spec), _leaving_no_bytecode():
        from inspect_ai._eval.loader import load_task_spec
        from inspect_ai.model import GenerateConfig
        from inspect_ai.model._model import init_active_model

        given, named, scope = _parsed(arguments), _named(spec, said), copy_context()
        scope.run(init_active_model, model, GenerateConfig())
        found = scope.run(load_task_spec, named, given)
    if unused := next((each for each in said if " not used by task " in each), None):
        raise _invalid(f"Inspect says: {unused}.", "Check the name after --task-arg.")
    if len(found) != 1:
        raise _invalid(f"{spec} is {len(found)} tasks.", "Name one of them.")
    if found[0].sample_source is not None:
        raise _invalid(
            f"{spec} makes up its samples as it runs, so two models' scores can't be paired.",
            "Give it a fixed dataset.",
        )
    return found[0]


def _parsed(arguments: Sequence[str]) -> dict[str, Any]:
    from inspect_ai._util.config import parse_cli_args

    return parse_cli_args(list(arguments), preserve_quoted_commas=True)


def _named(spec: Spec, said: Sequence[str]) -> str:
    """One task by name, since Inspect would take a bare word or path for a pattern to search."""
    from inspect_ai._util.decorator import parse_decorators
    from inspect_ai._util.registry import registry_lookup

    if spec.file is None:
        name = str(spec.name)
        if not name.startswith("hf/") and registry_lookup("task", name) is None:
            # A package that fails to import is only warned of.
            cause = "".join(f" Inspect says: {excerpt(each, LONGEST_FAULT)}" for each in said[:1])
            raise _invalid(f"No installed package has a task '{name}'.{cause}", FORMS)
        return name
    if not spec.file.is_file():
        raise _invalid(f"There is no file {spec.file}.", FORMS)
    # To Inspect, a file with a syntax error is one with no tasks.
    ast.parse(spec.file.read_text(encoding="utf-8"), spec.file.name)
    if not (names := [name for name, _ in parse_decorators(spec.file, "task")]):
        raise _invalid(f"{spec.file} has no task.", "Mark a function that returns one with @task.")
    if spec.name in names or (spec.name is None and len(names) == 1):
        return f"{spec.file}@{spec.name or names[0]}"
    fault = f"no task '{spec.name}'" if spec.name else "several tasks"
    raise _invalid(
        f"{spec.file} has {fault}.", f"Name one as {spec.file.name}@TASK: {', '.join(names)}."
    )


def chosen_samples(task: "Task", limit: int | None) -> dict[str, "Sample"]:
    """By row id. Inspect's own ids are often just positions, which any two datasets share."""
    repeats: Counter[str] = Counter()
    chosen = {}
    for at, sample in enumerate(task.dataset[:limit], 1):
        if sample.id is None:
            sample.id = at
        repeats[asked := _content_hash(sample)] += 1
        chosen[asked + f"-{repeats[asked]}" * (repeats[asked] > 1)] = sample
    return chosen


def _content_hash(sample: "Sample") -> str:
    from pydantic_core import to_jsonable_python

    given: Any = sample.input
    if not isinstance(given, str):
        # A message's own id is random.
        given = [each.model_dump(include={"role", "content"}, exclude_none=True) for each in given]
    parts = [given, sample.choices, sample.target, sample.metadata or None, sample.files or None]
    plain = to_jsonable_python(
        parts, fallback=lambda it: type(it).__name__, inf_nan_mode="strings", bytes_mode="hex"
    )
    return hash_value(plain)[:16]


def describe_fault(error: Exception | SystemExit, spec: Spec) -> str:
    if isinstance(error, SystemExit):
        return f"it called exit({error.code})"
    return excerpt(describe_failure(error, f"{spec.file or ''}:"), LONGEST_FAULT)


@contextmanager
def _as_bad_input(spec: Spec) -> Iterator[None]:
    hint = "Mend the task or its --task-arg values. --debug shows the traceback."
    try:
        yield
    except CarlError:
        raise
    except (Exception, SystemExit) as error:
        raise _invalid(f"{spec} can't be loaded: {describe_fault(error, spec)}", hint) from error


@contextmanager
def _leaving_no_bytecode() -> Iterator[None]:
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = before


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.inspect.task_invalid", message, hint)
