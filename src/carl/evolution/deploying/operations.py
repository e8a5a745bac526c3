"""`carl evolve approve`, `reject` and `rollback`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from carl.evolution import record as records
from carl.evolution.deploying import authority, flow, undoing
from carl.evolution.record import Evolution
from carl.runtime.access.places import project_of
from carl.runtime.operation import About, Context, Use, operation

Reference = Annotated[str, About("An evolution's id, a unique prefix, or `last`.", positional=True)]
Comment = Annotated[str | None, About("Why. It is kept in the ledger.", metavar="TEXT")]


def _deciding(file: str | None, *, rewrites: bool) -> Iterator[Use]:
    yield from (Use("approve"), Use("write"))
    if file:
        yield Use("read", Path(file))
    if file and rewrites:
        yield Use("write", Path(file))


def _result(evolution: Evolution, **more: Any) -> dict[str, Any]:
    record = evolution.read()
    told = {key: record[key] for key in ("run_id", "target", "state", "outcome")}
    return told | {"deployment": flow.standing(evolution.id), **more}


def _to_approve(context: Context, given: Mapping[str, Any]) -> Iterator[Use]:
    flow.check_canary(given["canary"])
    record = records.find(context, given["evolution"]).read()
    authority.require_approver(context, record)
    yield from _deciding(record["file"], rewrites=not given["canary"])


@operation(_to_approve)
def approve(
    context: Context,
    evolution: Reference,
    canary: Annotated[
        float | None, About("Give it only this share of traffic, such as 0.2.", metavar="SHARE")
    ] = None,
    comment: Comment = None,
) -> dict[str, Any]:
    """Approving a canary promotes it."""
    found = records.find(context, evolution)
    with found.held(), flow.one_at_a_time(found):
        authority.require_approver(context, found.read())
        if not flow.finish(context, found):
            flow.deploy(context, found, context.principal.label, canary)
    return _result(found)


def _to_reject(context: Context, given: Mapping[str, Any]) -> Iterator[Use]:
    record = records.find(context, given["evolution"]).read()
    authority.require_say(context, record["run_id"], record["kind"])
    yield from _deciding(None, rewrites=False)


@operation(_to_reject)
def reject(context: Context, evolution: Reference, comment: Comment = None) -> dict[str, Any]:
    found = records.find(context, evolution)
    with found.held():
        record, known = found.read(), flow.deployment_of(found)
        authority.require_say(context, found.id, record["kind"])
        if known or record["state"] != "awaiting_approval":
            raise undoing.not_waiting(record, known)
        undoing.close(found, "rejected", rejected_by=context.principal.label, comment=comment)
    return _result(found)


def _deployed(context: Context, reference: str | None) -> Evolution:
    if reference is None:
        reference = undoing.newest(project_of(context)).evolution
    return records.find(context, reference)


def _to_roll_back(context: Context, given: Mapping[str, Any]) -> Iterator[Use]:
    it = undoing.on_top(_deployed(context, given["evolution"]).id)
    authority.require_say(context, it.evolution, it.kind)
    yield from _deciding(it.file, rewrites=not it.share)


@operation(_to_roll_back)
def rollback(
    context: Context,
    evolution: Annotated[
        str | None, About("By default, this project's newest deployment.", positional=True)
    ] = None,
    comment: Comment = None,
) -> dict[str, Any]:
    """It ends a canary too. Repeat it to go further back."""
    found = _deployed(context, evolution)
    with found.held(), flow.one_at_a_time(found):
        it = undoing.on_top(found.id)
        authority.require_say(context, it.evolution, it.kind)
        if it.file and not it.share:
            context.require(Use("write", Path(it.file)))
        if found.read()["state"] == "awaiting_approval":
            found.move("deploying")
        undoing.close(found, "deployed")
        config = undoing.undo(context, found, it, comment or f"by {context.principal.label}")
    return _result(found, config=config)
