"""`carl queue proposals`, `propose` and `dismiss`, and their lines in a run's result."""

import shlex
from typing import Any

from carl.cli import wording
from carl.cli.views.parts import Arguments, Parts, View, field, line, paragraph, text, word

_HELPED = {
    "better": "the change helped",
    "worse": "the change did harm",
    "inconclusive": "the change is not shown to help",
}


def _change(proposal: dict[str, Any]) -> str:
    return shlex.join(proposal["settings"])


def _caveat(proposal: dict[str, Any]) -> Parts:
    if proposal["saw_test_rows"]:
        yield field("", "Chosen with the test scores in view, so confirm a gain on fresh rows.")


def left(proposal: dict[str, Any], run_id: str, *, fresh: bool) -> Parts:
    """A command that isn't `fresh` names its proposal, since another may be next by now."""
    of = f", to run {proposal['run_id']}" * (proposal["run_id"] != run_id)
    yield field("Proposal", line(_change(proposal), "bold"), of)
    yield paragraph("", line(proposal["reason"]))
    yield from _caveat(proposal)
    named = f"carl train --from-queue --proposal {proposal['id']}"
    yield field("Try it", line(proposal["command"] if fresh else named))


def taken(proposal: dict[str, Any]) -> Parts:
    source = f", to run {proposal['run_id']} (proposal {proposal['id']})"
    yield field("Change", line(_change(proposal), "bold"), source)
    if found := proposal.get("comparison"):
        scores = " -> ".join(wording.score(found, key) for key in ("baseline", "candidate"))
        yield field("", f"{scores}: {wording.gain(found)}")
        yield field("", word(found["verdict"]), f": {_HELPED[found['verdict']]}")
    if caveat := proposal.get("caveat"):
        yield field("Note", line(caveat if found else f"{caveat} So the two can't be compared."))


def _one(proposal: dict[str, Any], arguments: Arguments) -> Parts:
    by = "CARL's rules" if proposal["author"] == "rules" else proposal["author"]
    about = f"; after run {proposal['run_id']}, by {by}"
    yield field("Proposal", f"{proposal['id']}, ", word(proposal["status"]), line(about))
    yield field("Change", line(_change(proposal), "bold"))
    yield field("Because", line(proposal["reason"]))
    yield from _caveat(proposal)
    if run := proposal["trained_in"]:
        yield field("Run", run + ", which broke off" * (proposal["status"] == "open"))
    if proposal["command"]:
        yield field("Try it", line(proposal["command"]))


def _all(proposals: list[dict[str, Any]], arguments: Arguments) -> Parts:
    if not proposals:
        yield text("No training proposal is open. `carl train` and `carl eval run RUN` leave one.")
    for at, proposal in enumerate(proposals):
        yield from [text("")] * bool(at)
        yield from _one(proposal, arguments)


VIEWS: dict[str, View] = {"queue.proposals": _all, "queue.propose": _one, "queue.dismiss": _one}
