"""How artifacts have done in use, from 0 for badly to 1 for well."""

import json
import time
from collections.abc import Iterable
from typing import NamedTuple

from carl.genome.recalling import weights
from carl.runtime.database import transaction
from carl_core.errors import InputError


class Tally(NamedTuple):
    n: int = 0
    total: float = 0.0

    @property
    def mean(self) -> float | None:
        return self.total / self.n if self.n else None


def check_score(score: float) -> None:
    if not 0 <= score <= 1:
        raise InputError("carl.usage.invalid", "A score is from 0 to 1.", "Give 1 for a good one.")


def record(artifact: str, score: float, *, key: str, actor: str, recall: str | None = None) -> bool:
    """`key` names what was judged, such as one answer, so that judging it again replaces it.

    Returns whether it tunes recall's weights.
    """
    check_score(score)
    if is_agent := actor.startswith("agent:"):
        # One say for an agent and its delegates, or a loop could choose what everyone is served.
        key = f"{actor.partition('/')[0]}:{artifact}"
    with transaction() as db:
        # REPLACE would drop the old row without telling the triggers.
        db.execute("DELETE FROM outcomes WHERE key = ?", (key,))
        row = (key, artifact, time.time(), score, actor, recall)
        db.execute("INSERT INTO outcomes VALUES (?, ?, ?, ?, ?, ?)", row)
        return bool(recall and not is_agent and weights.learn(db, key, score, recall, artifact))


def tallies(artifacts: Iterable[str]) -> dict[str, Tally]:
    """Triggers keep these sums, so no outcome is read."""
    query = """SELECT artifact, n, total FROM standings
        WHERE artifact IN (SELECT value FROM json_each(?))"""
    with transaction() as db:
        found = db.execute(query, (json.dumps([*artifacts]),))
        return {id: Tally(n, total) for id, n, total in found}
