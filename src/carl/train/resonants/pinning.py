"""From what a config calls a resonant to the one head that it means."""

from collections.abc import Iterator, Sequence

from carl.runtime.operation import Context, Event
from carl.train.resonants import store
from carl.train.schema import Coherence, Stage
from carl_core.eml import inputs_of


def pin(settings: Coherence, context: Context) -> None:
    """Replace a resonant's name by its hash, so that the resolved config means one thing."""
    if settings.kind != "eml":
        return
    found = store.find(settings.resonant or "last")
    if settings.resonant is None:
        names = "".join(f" ({name})" for name in found.record["names"])
        message = (
            f"The eml reward names no resonant, so the newest is used: {found.id[: store.SHORT]}"
            f"{names}. To choose one, set training.coherence.resonant."
        )
        context.emit(Event("info", message))
    settings.resonant = found.id


def doubts(stages: Sequence[Stage]) -> Iterator[tuple[str, str]]:
    """Codes and messages, for stages that have been pinned."""
    used = (stage.coherence.resonant for stage in stages if stage.method == "grpo")
    for found in map(store.find, dict.fromkeys(filter(None, used))):
        ranking = (found.record["provenance"].get("held_out") or {}).get("ranking_against_chance")
        if not inputs_of(found.head.tree):
            doubt = "is a constant, so it favours no completion"
        elif not ranking or ranking["verdict"] != "better":
            doubt = "was not shown to rank a group's completions, so its bonus may be only noise"
        else:
            continue
        yield "carl.resonant.unproven", f"Resonant {found.id[: store.SHORT]} {doubt}."
