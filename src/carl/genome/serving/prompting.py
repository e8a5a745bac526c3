"""The deployed prompt that a request is to be given."""

from dataclasses import dataclass

from carl.genome.artifact import Artifact
from carl.genome.library import Library
from carl.genome.sources import WEIGHTS
from carl.runtime.database import transaction
from carl.runtime.deployments import canaries, edits, table
from carl.runtime.deployments.table import Deployment
from carl_core.errors import CarlError, InputError


@dataclass(frozen=True)
class Prompt:
    text: str
    artifact: str


@dataclass(frozen=True)
class Route:
    """What a request's `model` leads to."""

    adapter: Artifact | None = None
    named: Artifact | None = None
    """The prompt, if it was asked for by its own name."""
    prompt: Prompt | None = None
    canary: Deployment | None = None

    def prompt_for(self, request: str) -> Prompt | None:
        """Call it only for a request that will be given the text: it enters the canary's test."""
        if self.canary:
            with transaction() as db:
                if canaries.enter(db, self.canary, request):
                    return Prompt(self.canary.text, self.canary.artifact)
        return self.prompt


def edited(base: str) -> dict[str, CarlError]:
    """By evolution: this model's prompts whose configs now hold another."""
    with transaction() as db:
        live = table.select(
            db, "status = 'live' AND json_extract(record, '$.model.base') = ?", base
        )
    return {it.evolution: notice for it in live if (notice := edits.notice_of(it))}


def _weights(it: Deployment) -> str | None:
    return (it.model or {}).get("adapter_sha256")


def of_adapter(adapter: Artifact | None) -> Route:
    if not adapter or WEIGHTS not in adapter.files:
        return Route(adapter)
    with transaction() as db:
        found = table.for_weights(db, adapter.files[WEIGHTS]["sha256"])
    live = next((Prompt(it.text, it.artifact) for it in found if it.status == "live"), None)
    return Route(adapter, None, live, next((it for it in found if it.status == "canary"), None))


def of_prompt(library: Library, artifact: Artifact) -> Route | None:
    """None unless a deployment put it there. The text is the table's, and never the library's."""
    with transaction() as db:
        found = [it for it in table.with_artifact(db, artifact.id) if it.model]
    own = [it for it in found if it.artifact == artifact.id]
    if own and own[0].status in ("withdrawn", "rolled_back"):
        return None
    if not (found := own or [it for it in found if it.replaced == artifact.id]):
        return None
    it, adapter = found[0], None
    if (weights := _weights(it)) and not (adapter := library.with_file(weights)):
        raise InputError(
            "carl.genome.not_found",
            f"{artifact.label} was evolved with an adapter that is not in the library.",
            "Keep that with `carl genome add RUN`.",
        )
    with transaction() as db:
        after = table.select(db, "status = 'canary'")
    alike = (each for each in after if each.replaced == artifact.id and each.model == it.model)
    prompt = Prompt(it.text if own else it.before, artifact.id)
    return Route(adapter, artifact, prompt, next(alike, None))
