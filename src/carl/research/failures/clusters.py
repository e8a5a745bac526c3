"""Failures in a few groups: by kind, and then by what their prompts share."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from carl.evals.scorers import plain
from carl.research.failures import kinds
from carl.research.failures.answers import final
from carl.research.failures.kinds import CONFUSION, Kind
from carl.research.failures.store import Scored
from carl.research.failures.traits import Trait, telling, traits_of
from carl_core.hashing import hash_value
from carl_core.redaction import excerpt

MOST_CLUSTERS = 8
MOST_TRAITS = 3
_OF_ONE_LABEL = (CONFUSION, "missed_label")


@dataclass(frozen=True)
class Cluster:
    kind: Kind
    rows: list[int]
    """Places among the scored rows."""
    trait: Trait | None = None
    detail: str = ""

    @property
    def id(self) -> str:
        """Of what it shows and not of its rows, so that it is the same in the next run."""
        return hash_value([*self.kind, self.trait and self.trait.key])[:8]

    def description(self, scored: Scored) -> str:
        named = (f"'{excerpt(each, 60)}'" for each in self.kind.about)
        saying = kinds.SAYINGS[self.kind.name]
        said = saying.format(*named, limit=scored.max_new_tokens, scorer=scored.scorer)
        return said + (f", when {self.trait.saying}" if self.trait else "") + f"{self.detail}."


def clusters_of(scored: Scored) -> list[Cluster]:
    """The largest first. Each failure is in just one."""
    fails, _ = kinds.rule(scored)
    groups: defaultdict[Kind, list[int]] = defaultdict(list)
    for at, (row, result) in enumerate(zip(scored.rows, scored.after, strict=True)):
        if fails(result):
            groups[kinds.kind_of(row, result, scored)].append(at)
    _join_lone_confusions(groups)
    traits = traits_of(scored.rows)
    found = [each for kind, rows in groups.items() for each in _parts(kind, rows, traits, scored)]
    found.sort(key=lambda each: (-len(each.rows), each.id))
    if len(found) <= MOST_CLUSTERS:
        return found
    rest = sorted(at for each in found[MOST_CLUSTERS - 1 :] for at in each.rows)
    return [*found[: MOST_CLUSTERS - 1], Cluster(Kind("other"), rest)]


def _join_lone_confusions(groups: defaultdict[Kind, list[int]]) -> None:
    """One row is no pattern, but a label that is in several of them is."""
    lone = [kind for kind, rows in groups.items() if kind.name == CONFUSION and len(rows) == 1]
    while lone:
        counts = Counter((side, kind.about[side]) for kind in sorted(lone) for side in (0, 1))
        (side, label), count = counts.most_common(1)[0]
        if count < 2:
            return
        joined = Kind("overused_label" if side else "missed_label", (label,))
        groups[joined] = sorted(groups.pop(kind)[0] for kind in lone if kind.about[side] == label)
        lone = [kind for kind in lone if kind in groups]


def _parts(kind: Kind, rows: list[int], traits: list[Trait], scored: Scored) -> Iterator[Cluster]:
    left, among = set(rows), set(range(len(scored.rows)))
    if kind.name in _OF_ONE_LABEL:
        # Against the label's other rows, or the words of the label's subject would stand out.
        among = {at for at in among if plain(final(scored.rows[at].gold)) == kind.about[0]}
        detail = f": {len(left)} of the {len(among)} rows with that label"
        if trait := telling(traits, left, among):
            detail += f". In {len(left & trait.rows)} of these {trait.saying}, and in "
            detail += f"{len((among - left) & trait.rows)} of the other {len(among - left)}"
        yield Cluster(kind, rows, detail=detail)
        return
    for _ in range(MOST_TRAITS):
        if not (trait := telling(traits, left, among)):
            break
        hit, others = left & trait.rows, among - trait.rows
        detail = f": {len(hit)} of {len(among & trait.rows)} such rows, against "
        detail += f"{len(left & others)} of {len(others)} others"
        yield Cluster(kind, sorted(hit), trait, detail)
        left, among = left - hit, others
    if left:
        yield Cluster(kind, sorted(left), detail=_usual_reply(kind, left, scored))


def _usual_reply(kind: Kind, rows: set[int], scored: Scored) -> str:
    if kind.name == "highest_loss" or kind.name.startswith("prefers"):
        return ""
    replies = Counter(final(scored.after[at].completion) for at in sorted(rows))
    reply, count = replies.most_common(1)[0]
    is_usual = reply and count >= 3 and 2 * count >= len(rows) and not kind.about
    return f"; {count} of the replies are '{excerpt(reply, 60)}'" if is_usual else ""
