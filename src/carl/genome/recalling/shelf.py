"""The artifacts that fit, as arrays that follow the library by reading only what has changed."""

import sqlite3
from collections.abc import Callable, Sequence

import numpy as np

from carl.genome import trust
from carl.genome.artifact import IN_USE, Artifact
from carl.genome.catalogue import Catalogue
from carl.genome.outcomes import Tally
from carl.genome.recalling.meaning import Meaning, Vectors
from carl.genome.recalling.ranking import Standing

PRIORS = {"better": 0.75, "worse": 0.25}
NO_PRIOR = 0.5
TRUST = Standing._fields.index("trust")


class Shelf:
    """Row `at` of each array is `artifacts[at]`."""

    def __init__(self, wants: Callable[[Artifact], bool], meaning: Callable[[], Meaning]) -> None:
        self._wants, self._meaning = wants, meaning
        self.artifacts: list[Artifact] = []
        self.rows: dict[str, int] = {}
        self._vectors: Vectors = np.zeros((0, 0), np.float32)
        self.standings = np.zeros((0, len(Standing._fields)))
        self._peers = np.zeros(0, np.intp)
        self._peer_numbers: dict[str | None, int] = {None: 0}
        self._of_peers: dict[str, Tally] = {}
        self._counted: dict[str, Tally] = {}
        self._seen = 0

    @property
    def vectors(self) -> Vectors:
        return self._vectors[: len(self.artifacts)]

    def refresh(self, db: sqlite3.Connection) -> None:
        query = "SELECT artifact, change, n, total FROM standings WHERE change > ?"
        if not (changes := {id: rest for id, *rest in db.execute(query, (self._seen,))}):
            return
        since = "id IN (SELECT artifact FROM standings WHERE change > ?)"
        # One that has changed only between these two reads is left for the next time.
        changed = [it for it in Catalogue(db, "").select(since, self._seen) if it.id in changes]
        wanted = {it.id: it for it in reversed(changed) if it.state in IN_USE and self._wants(it)}
        for id in wanted.keys() & self.rows.keys():
            if wanted[id].description != self.artifacts[self.rows[id]].description:
                self._drop(id)
        self._add([each for id, each in wanted.items() if id not in self.rows])
        for each in changed:
            if each.id in wanted:
                at, (_, n, total) = self.rows[each.id], changes[each.id]
                self.artifacts[at] = each
                self.standings[at, :TRUST] = n, total, _prior(each), each.used or each.created
            elif each.id in self.rows:
                self._drop(each.id)
            if peer := _peer(each):
                self._count(peer, each.id, Tally(*changes[each.id][1:]))
        peers = [trust.of(self._of_peers[it]) if it else trust.OWN for it in self._peer_numbers]
        self.standings[:, TRUST] = np.array(peers)[self._peers]
        self._seen = max(change for change, _, _ in changes.values())

    def _count(self, peer: str, id: str, now: Tally) -> None:
        """Keeps up with `trust.tallies`, which would read every peer's artifacts again."""
        whole, before = self._of_peers.get(peer, Tally()), self._counted.get(id, Tally())
        total = whole.total + now.total - before.total
        self._of_peers[peer], self._counted[id] = Tally(whole.n + now.n - before.n, total), now

    def _add(self, new: Sequence[Artifact]) -> None:
        if not new:
            return
        vectors = self._meaning().of_artifacts(new)
        held, needed = len(self.artifacts), len(self.artifacts) + len(new)
        if needed > len(self._vectors):
            room = needed + needed // 4
            self._vectors = np.resize(self._vectors, (room, vectors.shape[1]))
            self.standings = np.resize(self.standings, (room, self.standings.shape[1]))
            self._peers = np.resize(self._peers, room)
        self._vectors[held:needed] = vectors
        for at, each in enumerate(new, held):
            numbers = self._peer_numbers
            self._peers[at] = numbers.setdefault(_peer(each), len(numbers))
            self.rows[each.id] = at
        self.artifacts += new

    def _drop(self, id: str) -> None:
        """The last takes its row."""
        at, last = self.rows.pop(id), self.artifacts.pop()
        if last.id != id:
            self.artifacts[at], self.rows[last.id] = last, at
            for array in (self._vectors, self.standings, self._peers):
                array[at] = array[len(self.artifacts)]


def _peer(artifact: Artifact) -> str | None:
    return trust.key_of(artifact.provenance.peer) or None


def _prior(artifact: Artifact) -> float:
    """What is expected of it before any outcome. A peer's measurement is only that peer's word."""
    told = artifact.provenance
    if told.peer or not told.outcome:
        return NO_PRIOR
    prior = PRIORS.get(told.outcome.get("verdict", ""), NO_PRIOR)
    return prior if told.outcome.get("passed", True) else min(prior, NO_PRIOR)
