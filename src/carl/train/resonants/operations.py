"""`carl resonant fit`, `list`, `eval` and `compose`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

from carl.data.sources import reading
from carl.runtime.operation import About, Context, Event, Use, operation
from carl.runtime.runs import Run
from carl.train.resonants import evidence, fitting, groups, store
from carl_core import eml
from carl_core.comparison import MIN_ROWS
from carl_core.errors import CarlError, InputError

Reference = Annotated[
    str, About("A name, a hash, a unique prefix of one, or `last`.", positional=True)
]
Sources = Annotated[
    Sequence[str],
    About("Runs with a GRPO stage, or files of rewarded completions.", positional=True),
]
Name = Annotated[str | None, About("What to call it, as in a config.", metavar="NAME")]
Tags = Annotated[
    Sequence[str], About("A label to list it by; may be repeated.", flag="--tag", metavar="TAG")
]


def _usage(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)


def _reads(context: Context, references: Sequence[str]) -> Iterator[Use]:
    yield Use("read")
    for reference in references:
        found = groups.find(reference, context)
        yield from reading(str(found.path) if isinstance(found, Run) else found)


def _fit_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    yield Use("write")
    yield from _reads(context, arguments["sources"] or ["last"])


@operation(_fit_effects, stops_safely=True)
def fit(
    context: Context,
    sources: Sources = (),
    name: Name = None,
    tags: Tags = (),
    depth: Annotated[int, About("The deepest tree to try, 1 to 4.", metavar="N")] = eml.MAX_DEPTH,
    shape: Annotated[
        str | None, About("Keep this one's tree, and fit only its constants.", metavar="RESONANT")
    ] = None,
    seed: Annotated[int, About("Chooses the sample that is searched on.", metavar="N")] = 0,
) -> dict[str, Any]:
    """With no sources, it takes the newest training run."""
    store.check_labels(name, tags)
    if not 1 <= depth <= eml.MAX_DEPTH:
        raise _usage(f"--depth must be from 1 to {eml.MAX_DEPTH}.", "Try --depth 3.")
    parents = [] if shape is None else [store.find(shape)]
    tree = parents[0].head.tree if parents else None
    if tree and eml.depth(tree) > depth:
        raise _usage(f"That shape is deeper than --depth {depth}.", "Leave --depth out.")
    read = groups.read(sources or ["last"], context)
    taught, held = _split(read)
    context.emit(Event("activity", f"Fitting a head to {len(taught)} groups"))
    head = fitting.fit_head(taught, seed, depth, tree, context.poll)
    provenance = _provenance("fit", parents, context)
    provenance["sources"] += [source.describe() for source in read]
    provenance |= {"seed": seed, "fitted_groups": len(taught)}
    provenance["held_out"] = evidence.assess(head, held, taught)
    return store.save(head, provenance, context.warn_of, name=name, tags=tags).describe()


def _split(sources: Sequence[groups.Source]) -> tuple[list[groups.Group], list[groups.Group]]:
    taught: list[groups.Group] = []
    held: list[groups.Group] = []
    for group in (each for source in sources for each in source.groups):
        (held if groups.is_held_out(group) else taught).append(group)
    if len(taught) + len(held) < MIN_ROWS or not (taught and held):
        raise InputError(
            "carl.resonant.too_few_groups",
            f"There are {len(taught)} groups to fit on and {len(held)} to hold out. A fit needs "
            f"{MIN_ROWS} in all, and some of each.",
            "Train for more GRPO steps, or give more runs.",
        )
    return taught, held


def _provenance(how: str, parents: Sequence[store.Resonant], context: Context) -> dict[str, Any]:
    return {
        "made_by": how,
        "actor": context.principal.label,
        "parents": [each.id for each in parents],
        "sources": [it for each in parents for it in each.record["provenance"]["sources"]],
        "held_out": None,
    }


@operation({"read"}, exit_code=lambda found: 0 if all(it["verified"] for it in found) else 3)
def list_resonants(
    context: Context,
    tag: Annotated[str | None, About("Only those with this tag.", metavar="TAG")] = None,
) -> list[dict[str, Any]]:
    damaged: list[dict[str, Any]] = []

    def note(digest: str, fault: CarlError) -> None:
        damaged.append({"id": digest, "verified": False, "problem": fault.to_dict()})

    found = store.everything(note)
    return [it.describe() for it in found if tag is None or tag in it.record["tags"]] + damaged


@operation(lambda context, arguments: _reads(context, arguments["sources"]))
def evaluate(
    context: Context,
    resonant: Reference,
    sources: Sources = (),
    at: Annotated[
        str | None, About("A point: multiscale, cloud and discontinuity.", metavar="M,C,D")
    ] = None,
) -> dict[str, Any]:
    """With no sources and no point, it shows the resonant as it was stored."""
    found = store.find(resonant)
    result = found.describe() | {"point": None, "evaluation": None}
    if at is not None:
        point = _point(at)
        result["point"] = dict(zip(eml.INPUTS, point, strict=True)) | {
            "value": eml.evaluate(found.head.tree, point),
            "share": found.head.share(point),
            "reward": found.head.predict(point),
        }
    if sources:
        result["evaluation"] = _on_unseen_groups(found, groups.read(sources, context))
    return result


def _point(written: str) -> list[float]:
    try:
        point = [float(part) for part in written.split(",")]
    except ValueError:
        point = [math.nan]
    if len(point) != len(eml.INPUTS) or not all(0 <= value <= 1 for value in point):
        raise _usage(
            f"--at takes {', '.join(eml.INPUTS)}: three numbers from 0 to 1.",
            "Try --at 0.9,0.7,0.3.",
        )
    return point


def _on_unseen_groups(found: store.Resonant, read: Sequence[groups.Source]) -> dict[str, Any]:
    taught: list[groups.Group] = []
    unseen: list[groups.Group] = []
    for source in read:
        was_used = source.is_among(found.record["provenance"]["sources"])
        for group in source.groups:
            (taught if was_used and not groups.is_held_out(group) else unseen).append(group)
    if not unseen:
        raise InputError(
            "carl.resonant.too_few_groups",
            "The resonant was fitted on every one of these groups.",
            "Give another run.",
        )
    # On new sources the rivals are fitted to the scored groups themselves, which favours them.
    known = taught if all(map(groups.is_held_out, unseen)) and taught else taught + unseen
    described = {"sources": [source.describe() for source in read], "left_out": len(taught)}
    return described | evidence.assess(found.head, unseen, known)


@operation({"read", "write"})
def compose(
    context: Context, first: Reference, second: Reference, name: Name = None, tags: Tags = ()
) -> dict[str, Any]:
    """The new head is eml(first, second): it rises with the first, and falls with the second."""
    parents = [store.find(first), store.find(second)]
    head = eml.compose(*(each.head for each in parents))
    provenance = _provenance("compose", parents, context)
    return store.save(head, provenance, context.warn_of, name=name, tags=tags).describe()
