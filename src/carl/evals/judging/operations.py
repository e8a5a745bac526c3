"""`carl eval review`."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from carl.data.sources import locate, reading
from carl.runtime.operation import About, Context, Use, operation
from carl_core.errors import InputError, Refused
from carl_core.files import locked

if TYPE_CHECKING:
    from carl.evals.judging.dockets import Docket


def _ids(flag: str, meaning: str) -> About:
    return About(f"{meaning} May be repeated.", flag=flag, metavar="ID")


def _target(context: Context, docket: "Docket", output: str | None) -> Path:
    from carl.evals.judging import versions

    if output is None:
        return versions.usual_path(docket, context.cwd)
    path = context.cwd / Path(output).expanduser()
    if path.exists() or path.with_suffix(versions.IDS).exists() or path.suffix != ".jsonl":
        message = f"{path} is taken, or doesn't end in .jsonl."
        raise InputError("carl.usage.invalid", message, "A new version needs a new .jsonl file.")
    return path


def _effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    from carl.evals.judging import answers, dockets, versions

    if (answering := answers.any_in(arguments)) and context.principal.is_agent:
        raise Refused(
            "carl.review.person_only",
            "Only a person may answer a review, since the answers overrule the judges.",
            "List the rows, and ask the person to run `carl eval review`.",
        )
    yield Use("read")
    # It quotes the rows, so it is no more open than their file is.
    docket = dockets.load(dockets.find(arguments["subject"], context))
    yield from reading(docket.origin.source)
    if answering:
        yield from reading(arguments["answers"] and locate(arguments["answers"], context.cwd))
        target = _target(context, docket, arguments["output"])
        yield from (Use("write"), Use("write", target))
        if docket.origin.is_split:
            yield Use("write", target.with_suffix(versions.IDS))
    elif arguments["output"]:
        # The wizard lists the rows first, and a name that is taken must not cost its answers.
        yield Use("read", context.cwd / Path(arguments["output"]).expanduser())
        _target(context, docket, arguments["output"])


@operation(_effects)
def review(
    context: Context,
    subject: Annotated[
        str, About("A judged run, or the id that a scoring gave.", positional=True)
    ] = "last",
    passes: Annotated[Sequence[str], _ids("--pass", "This answer is right.")] = (),
    fails: Annotated[Sequence[str], _ids("--fail", "This answer is wrong.")] = (),
    ties: Annotated[Sequence[str], _ids("--tie", "It is worth half a point.")] = (),
    drops: Annotated[Sequence[str], _ids("--drop", "Take its row out of the set.")] = (),
    corrections: Annotated[
        Sequence[str], About("Replace its row's reference.", flag="--correct", metavar="ID=TEXT")
    ] = (),
    answers: Annotated[
        str | None, About("Rows of id, and ruling or correction.", metavar="FILE")
    ] = None,
    output: Annotated[str | None, About("Where the new version goes.", metavar="FILE")] = None,
    only_list: Annotated[bool, About("At a terminal, ask nothing.", flag="--list")] = False,
) -> dict[str, Any]:
    arguments = dict(locals())
    from carl.evals.judging import answers as taking
    from carl.evals.judging import dockets, versions

    path, answering = dockets.find(subject, context), taking.any_in(arguments)
    if (only_list and answering) or (output and not (answering or only_list)):
        message = "--list takes no answers, and --output needs some."
        raise InputError("carl.usage.invalid", message, "Answer with --pass ID or --fail ID.")
    if not answering:
        docket = dockets.load(path)
        return _described(docket, None, context) | {"changed": versions.has_changed(docket.origin)}
    with locked(path.parent):
        docket, source = dockets.load(path), answers and locate(answers, context.cwd)
        docket.take(taking.gathered(arguments, source, docket, context.principal.label))
        made = versions.write(docket, _target(context, docket, output), context.poll)
        docket.versions.append(made)
        dockets.save(docket, path)
    return _described(docket, made, context) | {"changed": False}


def _described(docket: "Docket", made: dict[str, Any] | None, context: Context) -> dict[str, Any]:
    rows = [item.model_dump(exclude={"row"}) for item in docket.open]
    # Test rows give the verdict. An agent that read them would be steering by them.
    if context.principal.is_agent and docket.origin.ids is not None:
        for row in rows:
            row |= dict.fromkeys(("question", "reference", "completion"))
            row["votes"] = {name: {"vote": it["vote"]} for name, it in row["votes"].items()}
    return {
        "id": docket.id,
        "subject": docket.subject,
        "data": docket.origin.source,
        "of_completions": docket.origin.ids is None,
        "rubric": docket.rubric,
        "mode": docket.mode,
        "rows": rows,
        "answered": len(docket.answers),
        "versions": docket.versions,
        "new_version": made,
    }
