"""What the judges did on a set of rows, from the details that each row keeps."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from carl.evals.judging import families
from carl.evals.judging.agreement import agreement, bootstrap
from carl.evals.judging.backing import ABSTENTIONS
from carl.evals.judging.purse import unpriced_caution
from carl.evals.judging.questions import FIRST, SECOND, TIE
from carl.evals.judging.settings import Judge, Member
from carl.evals.judging.voting import VALUES, Vote
from carl_core.comparison import MIN_ROWS

Details = dict[str, Any]
OUTCOMES = ("majority", "tie", "no_verdict", "addressed", "reviewed")
LOW_ALPHA = 0.4
MANY_FLIPS = 0.25


def summarise(rows: Sequence[Details], settings: Judge) -> dict[str, Any]:
    outcomes = Counter(row["outcome"] for row in rows)
    votes = ([it["vote"] for it in row["votes"].values()] for row in rows)
    cast = [[str(VALUES[vote]) for vote in own if vote in VALUES] for own in votes]
    checked = [row["sentinel"] for row in rows if row["sentinel"] is not None]
    return {
        "panel": rows[0]["panel"] if rows else None,
        "mode": settings.mode,
        "bootstrap": bootstrap([row["score"] for row in rows if row["score"] is not None]),
        "agreement": agreement(cast),
        "outcomes": {name: outcomes[name] for name in OUTCOMES},
        "judges": [_of_judge(member, rows) for member in settings.models],
        "sentinel": {
            "name": " and ".join(sorted({row["sentinel_name"] for row in rows})),
            "mean": fmean(checked) if checked else None,
            "errors": len(rows) - len(checked),
            "error": next(filter(None, (row["sentinel_error"] for row in rows)), None),
            "disagreements": sum(row["doubt"] == "disagreement" for row in rows),
        },
        "other_rubric": sum(row["other_rubric"] for row in rows),
    }


def _of_judge(member: Member, rows: Sequence[Details]) -> dict[str, Any]:
    votes: list[Vote] = [row["votes"][member.name] for row in rows if member.name in row["votes"]]
    values = [VALUES[each["vote"]] for each in votes if each["vote"] in VALUES]
    silent = [each for each in votes if each["vote"] in ABSTENTIONS]
    return {
        "name": member.name,
        "family": families.family_of(member),
        "votes": len(values),
        "rate": fmean(values) if values else None,
        **{kind: sum(each["vote"] == kind for each in silent) for kind in ABSTENTIONS},
        "first_abstention": silent[0]["reason"] if silent else None,
        "position": _position([each["picks"] for each in votes if "picks" in each]),
    }


def _position(orders: Sequence[Sequence[str]]) -> dict[str, Any] | None:
    """A judge with no bias picks the first answer in half of its picks, and never flips."""
    if not orders:
        return None
    picks = [pick for both in orders for pick in both if pick != TIE]
    steady = ({FIRST, SECOND}, {TIE})
    return {
        "flipped": sum({*both} not in steady for both in orders),
        "first_share": picks.count(FIRST) / len(picks) if picks else None,
    }


def cautions(found: dict[str, Any], which: str = "") -> Iterator[tuple[str, str]]:
    """Codes and messages. `which` says whose answers they were, as in ` after training`."""
    outcomes, sentinel = found["outcomes"], found["sentinel"]
    if count := outcomes["addressed"]:
        message = f"{count} of the answers{which} addressed the judge, and score 0."
        yield "carl.judge.addressed", message
    if count := outcomes["no_verdict"]:
        message = f"On {count} of the answers{which} too few judges voted, so they have no score."
        yield "carl.judge.no_verdict", message
    for judge in found["judges"]:
        yield from _about_judge(judge, which)
    alpha = found["agreement"]["alpha"]
    if alpha is not None and alpha < LOW_ALPHA and found["agreement"]["rows"] >= MIN_ROWS:
        yield (
            "carl.judge.low_agreement",
            f"Beyond chance, the judges hardly agree{which} (alpha {alpha:z.2f}). Make the rubric "
            "more exact, or use stronger judges.",
        )
    if sentinel["errors"]:
        yield (
            "carl.judge.sentinel_failed",
            f"The sentinel gave {sentinel['errors']} of the answers{which} no score "
            f"({sentinel['error'] or 'None or NaN'}).",
        )
    if count := found["other_rubric"]:
        message = f"{count} rows have rulings under another rubric or mode, which don't count here."
        yield "carl.judge.other_rubric", message


def _about_judge(judge: dict[str, Any], which: str) -> Iterator[tuple[str, str]]:
    if counts := [f"{judge[kind]} {kind}" for kind in ABSTENTIONS if judge[kind]]:
        yield (
            "carl.judge.abstained",
            f"{judge['name']} gave no vote on some answers{which} ({', '.join(counts)}). "
            f"The first time: {judge['first_abstention']!r}",
        )
    if judge["position"] and (flips := judge["position"]["flipped"]) > MANY_FLIPS * judge["votes"]:
        yield (
            "carl.judge.position_bias",
            f"{judge['name']} changed its mind with the order on {flips} of {judge['votes']} "
            f"pairs{which}. Those count as ties.",
        )


def cost_cautions(cost: dict[str, Any]) -> Iterator[tuple[str, str]]:
    return map(unpriced_caution, cost["unpriced"])
