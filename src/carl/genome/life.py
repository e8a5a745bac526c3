"""The moves of an artifact's life. Each takes artifacts as they stand in its transaction."""

from dataclasses import replace

from carl.genome import store
from carl.genome.artifact import IN_USE, SHORT, Artifact, as_kept, check_labels, check_provenance
from carl.genome.catalogue import Catalogue
from carl.runtime.deployments import table
from carl_core.errors import InputError, Refused


def _bad_move(message: str, hint: str) -> InputError:
    return InputError("carl.genome.bad_move", message, hint)


def now(rows: Catalogue, artifact: Artifact) -> Artifact:
    return rows.get(artifact.id) or artifact


def _require_undeployed(rows: Catalogue, artifact: Artifact) -> None:
    """Or the library and what is in effect would disagree."""
    if rows.is_deploying or artifact.kind not in ("prompt", "skill"):
        return
    for it in table.select(rows.db, table.status_in(table.OPEN)):
        if artifact.name == it.name or artifact.id == it.canary_artifact:
            raise Refused(
                "carl.genome.deployed",
                f"{artifact.label} is a version of {it.target}, which has a deployment in effect.",
                f"Undo that with `carl evolve rollback {it.evolution}`.",
            )


def check_addition(rows: Catalogue, new: Artifact) -> Artifact | None:
    """Returns what it is to supersede."""
    old, known = rows.get(new.provenance.supersedes), rows.get(new.id)
    if not old or new.id in (old.id, old.successor):
        if not known:
            rows.require_free(new.name)
        return None
    _require_undeployed(rows, old)
    _require_alike(old, new)
    if old.successor:
        raise _bad_move(
            f"{old.label} has been superseded already, by {old.successor[:SHORT]}.",
            f"Supersede its newest version, by the name {old.name}.",
        )
    rows.require_free(new.name, old.id, new.id)
    return old


def _require_alike(old: Artifact, new: Artifact) -> None:
    """Whoever asks for the one will be given the other."""
    if old.kind != new.kind:
        message = (
            f"{old.label} is of the kind {old.kind}, and its successor of the kind {new.kind}."
        )
        raise _bad_move(message, "Choose one of the same kind.")
    if old.kind == "adapter" and not old.fits(str(new.provenance.base)):
        message = f"{old.label} adapts {old.provenance.base}, not {new.provenance.base}."
        raise _bad_move(message, "Keep them apart, under two names.")


def enter(rows: Catalogue, new: Artifact) -> Artifact:
    old, known = check_addition(rows, new), rows.get(new.id)
    if not old:
        return known or rows.insert(new, "pulled" if new.provenance.peer else "added")
    state = "refined" if old.state in IN_USE else old.state
    rows.move(old, state, f"superseded by {new.id[:SHORT]}", successor=new.id, pinned=False)
    entered, why = known or rows.insert(new, "added"), f"supersedes {old.id[:SHORT]}"
    inherited = {"previous": old.id, "pinned": old.pinned or entered.pinned, "successor": None}
    return rows.move(entered, "adopted", why, **inherited)


def adopt(rows: Catalogue, artifact: Artifact) -> Artifact:
    artifact = now(rows, artifact)
    if artifact.state not in IN_USE:
        _require_undeployed(rows, artifact)
    if store.where(artifact.id) == "gone":
        raise store.gone(artifact)
    if (holder := rows.holder(artifact.name)) and holder.id != artifact.id:
        raise _bad_move(
            f"The name '{artifact.name}' now belongs to another artifact.",
            f"Use `carl genome rollback {artifact.name}`, or retire that one first.",
        )
    return rows.move(artifact, "adopted", "by hand", successor=None)


def amend(
    rows: Catalogue, artifact: Artifact, description: str | None, licence: str | None
) -> Artifact:
    """These two are somebody's word, and may be mistaken. The rest of a record never changes."""
    told, changes = artifact.provenance, []
    if description is not None and as_kept(description) != artifact.description:
        check_labels(artifact.name, description)
        artifact = replace(artifact, description=as_kept(description))
        changes.append("described anew")
    if licence not in (None, told.licence):
        if told.peer:
            message = f"The licence of {artifact.label} is its publisher's to give."
            raise _bad_move(message, "Leave out --licence.")
        artifact = replace(artifact, provenance=replace(told, licence=str(licence)))
        check_provenance(artifact.kind, artifact.provenance)
        changes.append(f"its licence was {told.licence}")
    if changes:
        rows.rewrite(artifact, "; ".join(changes))
        store.write_record(artifact)
    return artifact


def archive(rows: Catalogue, artifact: Artifact) -> Artifact:
    _require_undeployed(rows, artifact)
    artifact = _unpinned(now(rows, artifact))
    if artifact.state == "retired":
        raise _bad_move(f"{artifact.label} is retired.", "`carl genome gc` deletes its files.")
    return rows.move(artifact, "archived", "by hand")


def retire(rows: Catalogue, artifact: Artifact, successor: Artifact | None) -> Artifact:
    _require_undeployed(rows, artifact)
    artifact = _unpinned(now(rows, artifact))
    if not successor:
        return rows.move(artifact, "retired", "by hand")
    _require_alike(artifact, successor)
    if artifact.id in (each.id for each in rows.line_from(now(rows, successor))):
        raise _bad_move(f"{successor.label} leads back to {artifact.label}.", "Choose another.")
    if successor.owner not in (None, artifact.owner):
        message = (
            f"{successor.label} is private, so not all users of {artifact.name} could have it."
        )
        raise _bad_move(message, "Choose one that is open to them.")
    return rows.move(artifact, "retired", f"for {successor.id[:SHORT]}", successor=successor.id)


def _unpinned(artifact: Artifact) -> Artifact:
    if artifact.pinned:
        hint = f"First run `carl genome pin {artifact.name} --off`."
        raise _bad_move(f"{artifact.label} is pinned.", hint)
    return artifact


def before(rows: Catalogue, artifact: Artifact) -> Artifact:
    """What `rollback` would bring back."""
    _require_undeployed(rows, artifact)
    artifact = now(rows, artifact)
    if artifact.successor:
        message = f"{artifact.label} is not the newest version."
        raise _bad_move(message, f"Roll back by the name {artifact.name}.")
    earlier = rows.get(artifact.previous)
    if not earlier or earlier.successor != artifact.id:
        raise _bad_move(
            f"{artifact.label} has no earlier version to go back to.",
            f"To stop using it, run `carl genome retire {artifact.name}`.",
        )
    if store.where(earlier.id) == "gone":
        raise store.gone(earlier)
    rows.require_free(earlier.name, artifact.id)
    return earlier


def rollback(rows: Catalogue, artifact: Artifact) -> tuple[Artifact, Artifact]:
    """Returns the version that is back, and the one that is retired for it."""
    artifact, earlier = now(rows, artifact), before(rows, artifact)
    undone = rows.move(artifact, "retired", "rolled back", successor=earlier.id, pinned=False)
    why = f"{artifact.id[:SHORT]} was rolled back"
    return rows.move(earlier, "adopted", why, successor=None, pinned=artifact.pinned), undone
