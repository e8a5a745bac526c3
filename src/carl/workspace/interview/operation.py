"""`carl env`."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from carl.runtime.extras import require_extra
from carl.runtime.operation import About, ColumnNames, Context, Event, Use, operation
from carl.runtime.project import CONFIG_NAME, find_project
from carl.workspace import projects
from carl.workspace.interview.drafts import Draft
from carl_core.errors import CarlError, InputError
from carl_core.paths import real

if TYPE_CHECKING:
    from carl.workspace.interview.questions import Interview, Question

NAMES = ("mode", "dataset", "columns", "method", "compute", "stages", "reward", "gate")
Answers = dict[str, str]


def _target(context: Context, output: str | None) -> Path:
    if output:
        return real(context.cwd / Path(output).expanduser())
    return real((find_project(context.cwd) or context.cwd) / CONFIG_NAME)


def _effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    from carl.data.sources import locate, reading
    from carl.evals.user_scorer import split_reference

    yield Use("write", target := _target(context, arguments["output"]))
    # The names of the files here are offered as datasets.
    yield Use("read", context.cwd, screened=True)
    saved = {} if arguments["restart"] else Draft(context, target).load(quietly=True)
    answers = saved | {name: arguments[name] for name in NAMES if arguments[name] is not None}
    if dataset := answers.get("dataset"):
        yield from reading(locate(dataset, context.cwd))
    if reference := split_reference(answers.get("reward", "")):
        yield Use("read", context.cwd / reference[0].expanduser())
    if (compute := answers.get("compute", "cpu")) not in ("cpu", "mps", "cuda"):
        yield Use("read", context.cwd / Path(compute).expanduser() / "config.json")


@operation(_effects)
def env(
    context: Context,
    mode: Annotated[str | None, About("lora, qlora or full.", metavar="MODE")] = None,
    dataset: Annotated[
        str | None, About("A file, a folder or a Hub dataset.", metavar="DATA")
    ] = None,
    columns: ColumnNames = None,
    method: Annotated[str | None, About("sft, dpo, grpo or cascade.", metavar="METHOD")] = None,
    compute: Annotated[
        str | None,
        About(
            "cpu, mps or cuda, which picks a model; or a model's Hub id or folder.", None, "WHAT"
        ),
    ] = None,
    stages: Annotated[str | None, About("For a cascade: sft,grpo.", metavar="A,B")] = None,
    reward: Annotated[
        str | None, About("For GRPO: a scorer, or file.py:function.", metavar="SCORER")
    ] = None,
    gate: Annotated[
        str | None, About("metric, report, crystallization or none.", metavar="GATE")
    ] = None,
    output: Annotated[str | None, About("Write this, not carl.yaml.", metavar="FILE")] = None,
    force: Annotated[bool, About("Replace the file if it exists.")] = False,
    restart: Annotated[bool, About("Forget the answers that were saved.")] = False,
    step: Annotated[bool, About("Save the answers and show the next question. Write no file.")] = (
        False
    ),
) -> dict[str, Any]:
    """Only `dataset` is needed: the other answers default to what suits its rows."""
    from carl.workspace.interview import survey, writing
    from carl.workspace.interview.questions import Interview

    flags = zip(NAMES, (mode, dataset, columns, method, compute, stages, reward, gate), strict=True)
    given = {name: answer for name, answer in flags if answer is not None}
    if "stages" in given:
        given.setdefault("method", "cascade")
    _check_target(target := _target(context, output), force)
    draft = Draft(context, target)
    saved = _still_meant({} if restart else draft.load(), given, context)
    interview = Interview(context, columns=(saved | given).get("columns"))
    try:
        question = _answer(interview, given, saved, context, defaults=not step)
    finally:
        draft.save(saved)
    resumed = [name for name in interview.answers if name in saved and name not in given]
    if resumed and not step:
        kept = ", ".join(f"{name} {saved[name]}" for name in resumed)
        context.emit(Event("info", f"From last time: {kept}. --restart forgets them."))
    if question and not step:
        raise InputError(
            "carl.env.incomplete",
            f"An answer is missing, and the others are saved. {question.prompt}",
            question.hint,
        )
    result = {"answers": interview.answers, "question": question and question.to_dict()}
    text = None if question else writing.config_text(interview, target.parent)
    if text and not step:
        writing.write(target, text)
        draft.save({})
        survey.release()
        _warn(interview, context)
    return {**result, "resumed": resumed, "config": text, "file": None if step else str(target)}


def _check_target(target: Path, force: bool) -> None:
    if target == real(Path.home()) / CONFIG_NAME:
        raise InputError(
            "carl.project.home",
            f"Your home folder is never a project, so `carl train` would not read {target}.",
            "Go to a folder of its own: `carl project init my-project` makes one.",
        )
    if target.is_dir():
        raise InputError("carl.usage.invalid", f"{target} is a folder.", "Give --output a file.")
    if os.path.lexists(target) and not (force or projects.is_starter(target)):
        raise InputError(
            "carl.env.exists",
            f"{target} already exists.",
            "Pass --force to replace it, or --output FILE to write another.",
        )


def _still_meant(saved: Answers, given: Answers, context: Context) -> Answers:
    from carl.data.sources import locate

    if "dataset" in given and locate(given["dataset"], context.cwd) != saved.get("dataset"):
        return {name: answer for name, answer in saved.items() if name in ("mode", "compute")}
    return saved


def _answer(
    interview: "Interview", given: Answers, saved: Answers, context: Context, *, defaults: bool
) -> "Question | None":
    """The first question that is left open. `saved` gains each answer that is accepted."""
    for question in interview:
        name, answer = question.name, None
        if name in given:
            answer = saved[name] = question.accept(given[name])
        elif name in saved:
            try:
                answer = question.accept(saved[name])
            except InputError as error:
                del saved[name]
                message = f"The saved {name} no longer fits. {error.message}"
                context.warn_of(CarlError("carl.env.stale", message))
        if answer is None and (defaults or not question.is_open):
            answer = question.default
        if answer is None:
            return question
        interview.answers[name] = answer
    for name in sorted(given.keys() - interview.answers.keys()):
        raise InputError(
            "carl.env.invalid",
            f"--{name} doesn't apply to {' then '.join(interview.methods)}.",
            "Leave it out, or pass another --method.",
        )
    return None


def _warn(interview: "Interview", context: Context) -> None:
    from carl.data.doubts import DOUBTFUL

    dataset = interview.survey.dataset
    if dataset.dropped:
        message = f"Rows will be dropped: {dataset.describe_drops()}."
        context.warn_of(CarlError("carl.data.dropped", message))
    for doubt in dataset.doubts:
        context.warn_of(CarlError(DOUBTFUL, doubt))
    for extra in ["train", *["quantize"] * (interview.answers["mode"] == "qlora")]:
        try:
            require_extra(extra)
        except CarlError as error:
            context.warn_of(error)
