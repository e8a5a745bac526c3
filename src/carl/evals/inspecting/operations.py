"""`carl eval inspect`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

from carl.evals import lineage
from carl.evals.inspecting.request import Request
from carl.evals.inspecting.tasks import Spec
from carl.evals.profiles import measured_coherence
from carl.runtime import uses
from carl.runtime.extras import require_extra
from carl.runtime.models import ancestry, as_it_began, find_model
from carl.runtime.operation import About, Context, Device, Use, operation
from carl.runtime.settings import setting
from carl_core.errors import InputError


def _effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    _check(arguments)
    yield Use("write")
    yield from Spec.parse(arguments["task"], context.cwd).uses()
    yield from uses.of_model(context, arguments["model"])
    if arguments["grader"]:
        yield from uses.of_model(context, arguments["grader"])
    source = find_model(context.cwd, arguments["model"], lambda damage: None)
    yield from lineage.reads(ancestry(context.cwd, source.adapter, source.base))


def _check(given: Mapping[str, Any]) -> None:
    for name, least in (("limit", 1), ("epochs", 1), ("max_new_tokens", 1), ("temperature", 0)):
        if given[name] is not None and not least <= given[name] < math.inf:
            flag = f"--{name.replace('_', '-')}"
            raise _usage(f"{flag} must be at least {least}.", f"Try {flag} 1.")
    if not all(each.find("=") > 0 for each in given["task_arg"]):
        raise _usage("--task-arg takes NAME=VALUE.", "Such as --task-arg fewshot=0.")


def _usage(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)


@operation(_effects, stops_safely=True, coherence=measured_coherence)
def inspect(
    context: Context,
    task: Annotated[
        str, About("file.py, file.py@task, or a name in Inspect's registry.", positional=True)
    ],
    model: Annotated[
        str, About("A run, the folder of an adapter or a model, or a Hub id.", positional=True)
    ] = "last",
    task_arg: Annotated[
        Sequence[str], About("An argument of the task, as Inspect's -T.", metavar="NAME=VALUE")
    ] = (),
    limit: Annotated[int | None, About("Only the first N samples.", metavar="N")] = None,
    epochs: Annotated[int | None, About("Tries at each sample.", metavar="N")] = None,
    scorer: Annotated[
        str | None, About("Which score to go by. By default, the first.", metavar="NAME[.KEY]")
    ] = None,
    lower_is_better: Annotated[bool, About("That score is a loss or an error.")] = False,
    no_baseline: Annotated[bool, About("Don't score the model that the run started from.")] = False,
    grader: Annotated[
        str | None, About("A local model for the task's role 'grader'.", metavar="MODEL")
    ] = None,
    system_prompt: Annotated[
        str | None,
        About("For samples that have none. By default, the run's. '' adds none.", metavar="TEXT"),
    ] = None,
    max_new_tokens: Annotated[
        int | None, About("The longest reply. By default the task's, or 256.", metavar="N")
    ] = None,
    temperature: Annotated[float | None, About("By default the task's, or 0.")] = None,
    seed: Annotated[int | None, About("By default the task's, or 0.", metavar="N")] = None,
    device: Device = None,
) -> dict[str, Any]:
    require_extra("inspect")
    require_extra("train")
    from carl.evals.inspecting.running import evaluate

    source = find_model(context.cwd, model, context.warn_of)
    options = {"limit": limit, "epochs": epochs, "max_tokens": max_new_tokens}
    given = {**options, "temperature": temperature, "seed": seed}
    request = Request(
        Spec.parse(task, context.cwd),
        task_arg,
        source,
        start=as_it_began(source) if source.run and not no_baseline else None,
        grader=find_model(context.cwd, grader, context.warn_of) if grader else None,
        scorer=scorer,
        higher_is_better=not lower_is_better,
        system_prompt=source.system_prompt if system_prompt is None else system_prompt,
        options={name: value for name, value in given.items() if value is not None},
        device=setting("device", context.cwd, device),
    )
    return evaluate(request, context)
