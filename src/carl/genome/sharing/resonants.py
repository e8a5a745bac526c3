"""Resonants on their way out of the trainer's store, and into it."""

from pathlib import Path
from typing import Any

from carl.genome import sources, store
from carl.genome.artifact import SHORT, STATES, Artifact, Provenance, content_id
from carl.genome.library import Library
from carl.genome.sharing import vetting
from carl.runtime.operation import Context
from carl.runtime.prefixes import refuse_several
from carl.train.resonants import store as heads
from carl_core import eml
from carl_core.errors import CarlError, InputError
from carl_core.redaction import excerpt

SLIME = "slime"
NO_LICENCE = "proprietary"
"""What holds where none is granted."""


def choose(context: Context, reference: str | None, run: str | None) -> tuple[str, str | None]:
    """The head's hash, and the whole id of its slime run."""
    if run is None:
        if reference is None:
            hint = "Give a resonant, as `carl resonant list` shows them, or --slime-run-id RUN."
            raise InputError("carl.usage.invalid", "Which resonant?", hint)
        return heads.find(reference).id, None
    heads.check_labels(None, [run])
    if reference is None:
        everything = heads.everything(lambda _, fault: context.warn_of(fault))
        among = [each for each in everything if SLIME in each.record["tags"]]
    else:
        among = [heads.find(reference)]
    # By its sources and not its tags, which a pulled one has from its publisher.
    fitted = [(each.id, id) for each in among for id in _runs(each)]
    if reference is not None and not fitted:
        # It was fitted on a file, which a slime run outside CARL may have written.
        return among[0].id, run
    found = fitted[:1] if run == "last" else [it for it in fitted if it[1].startswith(run)]
    refuse_several("carl.resonant.ambiguous", run, sorted({id for _, id in found}))
    if found:
        return found[0]
    raise InputError(
        "carl.resonant.not_found",
        f"No resonant of the slime run '{excerpt(run, 80)}' was saved."
        if reference is None
        else f"Resonant {among[0].id[:SHORT]} was not fitted on the run '{excerpt(run, 80)}'.",
        f"Set training.backend_options.save_resonant, or: carl resonant fit RUN --tag {SLIME}",
    )


def _runs(resonant: heads.Resonant) -> list[str]:
    known = resonant.record["provenance"]["sources"]
    return [each["run_id"] for each in reversed(known) if each.get("run_id")]


def entered(library: Library, head: str, run: str | None, given: dict[str, str | None]) -> Artifact:
    """As the library has it, added now if need be. `given`: a name, description and licence."""
    context = library.context
    found = sources.find(context, "resonant", head)
    with store.scratch() as folder:
        id = content_id("resonant", store.stage(found.content, folder))
    if known := next((each for each in library.all("resonant", STATES) if each.id == id), None):
        has = {"name": known.name, "description": known.description}
        has["licence"] = known.provenance.licence
        if differing := [key for key, value in given.items() if value not in (None, has[key])]:
            message = f"It is in the library as {known.label}, with another {differing[0]}."
            raise InputError("carl.genome.exists", message, f"Leave out --{differing[0]}.")
        return known
    resonant = heads.find(head)
    names = [each.replace(":", "-") for each in resonant.record["names"]]
    name = given["name"] or next(iter(names), f"{SLIME if run else 'resonant'}-{head[:SHORT]}")
    origin = f", from the slime run {run}" if run else ""
    description = f"A head for the eml coherence reward{origin}: {eml.formula(resonant.head.tree)}"
    provenance = Provenance(
        context.principal.label, licence=given["licence"] or NO_LICENCE, **found.provenance
    )
    try:
        return library.add(
            "resonant",
            found.content,
            name,
            given["description"] or description[:1000],
            provenance,
            details=found.details,
        )
    except InputError as error:
        if error.code == "carl.genome.name_taken":
            error.hint = "Choose another with --name."
        raise


def id_of(folder: Path) -> str:
    return eml.digest(vetting.head_in(folder))


def install(context: Context, artifact: Artifact) -> str:
    """Returns what `training.coherence.resonant` can call it. A known head stays as it is."""
    with store.opened(artifact) as folder:
        head = vetting.head_in(folder)
    damaged: dict[str, CarlError] = {}
    known = {it.id: it.record for it in heads.everything(damaged.__setitem__)}
    if (digest := eml.digest(head)) in known:
        return str(next(iter(known[digest]["names"]), digest[:SHORT]))
    # Its publisher's measures aren't taken over, so training warns that it is untried.
    provenance: dict[str, Any] = {"made_by": "pull", "actor": context.principal.label}
    provenance |= {"peer": artifact.provenance.peer, "parents": [], "held_out": None}
    # A name wins over a prefix of a hash, and a damaged file's names can't be read.
    is_free = not damaged and not any(
        artifact.name in each["names"] or id.startswith(artifact.name) for id, each in known.items()
    )
    if not is_free:
        message = f"A config may mean another resonant by '{artifact.name}', and goes on doing so."
        hint = f"Call this one {digest[:SHORT]}."
        context.warn_of(CarlError("carl.resonant.name_taken", message, hint))
    name, tags = artifact.name if is_free else None, artifact.details.get("tags", ())
    heads.save(head, provenance, context.warn_of, name=name, tags=tags)
    return name or digest[:SHORT]
