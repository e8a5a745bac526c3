"""`carl genome recall`, `rate` and `weights`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from carl.genome import outcomes
from carl.genome.artifact import KINDS, located
from carl.genome.library import Library
from carl.genome.operations import Reference, one_of
from carl.genome.recalling import encoders, saved
from carl.genome.recalling import weights as tuning
from carl.runtime import uses
from carl.runtime.database import transaction
from carl.runtime.extras import require_extra
from carl.runtime.operation import About, Context, Effect, Use, operation
from carl.runtime.project import CONFIG_NAME, find_project
from carl.runtime.yaml_file import read_yaml
from carl_core.errors import InputError
from carl_core.redaction import excerpt
from carl_core.steps import new_id

if TYPE_CHECKING:
    from carl.genome.recalling.ranking import Recall

TOP, MOST = 5, 100


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)


def _config(cwd: Path) -> Path | None:
    project = find_project(cwd)
    return project / CONFIG_NAME if project and (project / CONFIG_NAME).is_file() else None


def _projects_base(cwd: Path) -> str | None:
    if not (file := _config(cwd)):
        return None
    found = read_yaml(file).value
    for key in ("model", "base"):
        found = found.get(key) if isinstance(found, dict) else None
    return located(found, file.parent) if found and isinstance(found, str) else None


def _recall_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Effect | Use]:
    yield "read"
    if arguments["replay"] is not None:
        return
    if not arguments["no_save"]:
        yield "write"
    if not (arguments["base"] or arguments["any_base"]) and (file := _config(context.cwd)):
        yield Use("read", file)
    yield from uses.reading(encoders.chosen(context.cwd))


@operation(_recall_effects)
def recall(
    context: Context,
    task: Annotated[
        str | None, About("What is to be done, or the request itself.", positional=True, piped=True)
    ] = None,
    base: Annotated[
        str | None, About("Only what fits this model. Else, the project's.", metavar="MODEL")
    ] = None,
    any_base: Annotated[bool, About("Whichever model it is for.")] = False,
    kind: Annotated[str | None, About("Only those of this kind.", metavar="KIND")] = None,
    top: Annotated[int | None, About(f"How many to show, if not {TOP}.", metavar="N")] = None,
    no_save: Annotated[bool, About("Keep nothing to replay or to rate by.")] = False,
    replay: Annotated[
        str | None, About("Work out a saved recall again, from its inputs.", metavar="RECALL")
    ] = None,
) -> dict[str, Any]:
    """By meaning, outcomes, recency, nearness in the cache and trust."""
    require_extra("train")
    library = Library(context)
    if replay is not None:
        if any_base or no_save or any(it is not None for it in (task, base, kind, top)):
            raise _invalid("A replay has its own task and options.", "Give --replay alone.")
        return _result(saved.replay(library, replay)) | {"replayed": True}
    if not (task and task.strip()):
        raise _invalid("There is no task.", 'Try: carl genome recall "sort support tickets"')
    if base is not None and (any_base or not base.strip()):
        raise _invalid("Which base model is meant?", "Give either --base MODEL or --any-base.")
    if top is not None and not 1 <= top <= MOST:
        raise _invalid(f"--top is from 1 to {MOST}.", "`carl genome list` shows them all.")
    from carl.genome.recalling.recaller import Recaller

    if not any_base:
        base = located(base, context.cwd) if base else _projects_base(context.cwd)
    recaller = Recaller(library, base, None if kind is None else one_of("--kind", kind, KINDS))
    found = recaller.recall(task, top or TOP, save=not no_save, keep_text=True)
    return _result(found) | {"replayed": False}


def _result(found: "Recall") -> dict[str, Any]:
    ranked = [
        {key: getattr(each.artifact, key) for key in ("id", "name", "kind", "description")}
        | {"base": each.artifact.provenance.base}
        | {key: value for key, value in vars(each).items() if key != "artifact"}
        for each in found.ranked
    ]
    return {
        "id": found.id,
        "task": found.task,
        "time": datetime.fromtimestamp(found.inputs.time, UTC).isoformat(),
        **{k: getattr(found.inputs, k) for k in ("base", "kind", "encoder", "fitting", "weights")},
        "suits": any(each.related for each in found.ranked),
        "ranked": ranked,
    }


@operation({"write"})
def rate(
    context: Context,
    artifact: Reference,
    score: Annotated[float, About("From 0 for badly to 1 for well.", positional=True)],
    recall: Annotated[
        str | None, About("The recall that offered it, whose weights it tunes.", metavar="RECALL")
    ] = None,
) -> dict[str, Any]:
    """An agent has one say on each artifact, and doesn't tune the weights."""
    library, actor = Library(context), context.principal.label
    found, key = library.find(artifact, exact=True), f"rating:{context.call_id or new_id()}"
    if recall is not None:
        offer = saved.find(library, recall)
        # The version that was offered, though its name may have passed to another since.
        offered = [library.find(id, exact=True) for id in offer.artifacts]
        same = [each for each in offered if each.id == found.id]
        if not (same := same or [each for each in offered if each.name == artifact]):
            raise _invalid(
                f"Recall {offer.id} didn't offer {found.label}.",
                f"See `carl genome recall --replay {offer.id}`, or leave out --recall.",
            )
        found, recall, key = same[0], offer.id, f"recall:{offer.id}"
    tuned = outcomes.record(found.id, score, key=f"{key}:{found.id}", actor=actor, recall=recall)
    tally = outcomes.tallies([found.id])[found.id]
    return {"id": found.id, "name": found.name, "score": score, "recall": recall} | {
        "outcomes": {"n": tally.n, "mean": tally.mean},
        "tuned": tuned,
    }


def _weights_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Effect]:
    yield "govern" if arguments["given"] or arguments["reset"] else "read"


@operation(_weights_effects)
def weights(
    context: Context,
    given: Annotated[
        Sequence[str], About("Start again from this; may be repeated.", "--set", "FACTOR=WEIGHT")
    ] = (),
    reset: Annotated[bool, About("Start again from the defaults.")] = False,
) -> dict[str, Any]:
    """They are scaled to a sum of 1. Outcomes keep each within half and twice its start."""
    changes = dict(_weight(part) for each in given for part in each.split(","))
    with transaction() as db:
        if changes or reset:
            start = (tuning.DEFAULTS if reset else tuning.read(db).start) | changes
            if not any(start.values()):
                raise _invalid("The weights can't all be 0.", "Give one of them more.")
            tuning.restart(db, start)
        found = tuning.read(db)
    return {"weights": found.now, "start": found.start, "outcomes": found.lessons}


def _weight(assignment: str) -> tuple[str, float]:
    name, _, number = assignment.partition("=")
    try:
        weight = float(number)
    except ValueError:
        weight = math.nan
    if name.strip() not in tuning.FACTORS or not 0 <= weight <= 1:
        raise _invalid(
            f"--set can't be '{excerpt(assignment, 80)}'.",
            f"Give one of {', '.join(tuning.FACTORS)} a weight from 0 to 1, as in recency=0.05.",
        )
    return name.strip(), weight
