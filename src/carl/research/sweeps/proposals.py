"""Keep, reject or defer: what the evidence says of a row, and what to do about it."""

import math
from statistics import NormalDist
from typing import NamedTuple

from carl.research.sweeps.confounders import COMPUTED, DRIFTS, HARMS
from carl.research.sweeps.evidence import Evidence, Finding, Trial
from carl.research.sweeps.schema import Confounder, Decision, Step
from carl.research.sweeps.sweep import DIVERGED
from carl.train.keys import written


class Proposal(NamedTuple):
    decision: Decision
    reason: str
    next_action: str
    """For `defer`, what would settle it."""


def propose(evidence: Evidence, finding: Finding) -> Proposal:
    if waiting := _without_a_result(evidence, finding):
        return waiting
    assert finding.comparison is not None
    verdict, sweep, order = finding.comparison.verdict, evidence.sweep, finding.row.order
    clearly_worse = verdict == "worse" and not finding.no_worse
    blocking = [each for each in finding.confounders if each.blocking]
    if blocking := [each for each in blocking if not (clearly_worse and each.code in HARMS)]:
        reason = " ".join(["It is confounded.", *(each.message for each in blocking)])
        return Proposal("defer", reason, _clearing(evidence, finding, blocking[0]))
    promote = f"To build on it: `{sweep.command('promote', '--row', order)}`."
    if verdict == "better":
        return Proposal("keep", "It is isolated, and better than the anchor.", promote)
    if finding.no_worse:
        gained = "".join(f", and {each}" for each in finding.gained)
        return Proposal("keep", f"It is isolated, and shown to be no worse{gained}.", promote)
    if clearly_worse:
        return _of_worse(evidence, finding)
    return Proposal("defer", "It can't be told from the anchor.", _telling(evidence, finding))


def step_in_words(step: Step) -> str:
    if isinstance(step, str):
        return step
    return ", ".join(f"{key}={written(value) or 'null'}" for key, value in step.items())


def _without_a_result(evidence: Evidence, finding: Finding) -> Proposal | None:
    row, sweep = finding.row, evidence.sweep
    execute = sweep.command("execute", "--row", row.order)
    if finding.status == "skipped":
        return Proposal("defer", "It was skipped.", "Set its status to ready, to run it.")
    if error := finding.refusal:
        return Proposal("defer", error.message, error.hint or "")
    if finding.status == "failed" and DIVERGED in sweep.failures(row):
        return Proposal("defer", "It diverged.", "Try a lower learning rate, in a new row.")
    if finding.status == "failed":
        return Proposal("defer", "It failed.", f"Mend the cause, and then `{execute}`.")
    if row.is_screen and finding.status == "screened":
        action = f"To judge it, set its execution_policy to benchmark_full, and then `{execute}`."
        return Proposal("defer", "A screen is only diagnostic.", action)
    if finding.status != "completed":
        return Proposal("defer", "It has no result yet.", f"`{execute}`.")
    if not evidence.anchor:
        return Proposal("defer", "The anchor has no result yet.", f"`{sweep.command('execute')}`.")
    if not finding.comparison:
        reason = "Too few of the locked test rows got a score."
        return Proposal("defer", reason, f"Read its runs' logs, and then `{execute} --rerun`.")
    return None


def _clearing(evidence: Evidence, finding: Finding, confounder: Confounder) -> str:
    sweep = evidence.sweep
    row, anchor = (
        sweep.command("execute", "--row", each, "--rerun") for each in (finding.row.order, "anchor")
    )
    if confounder.code in DRIFTS:
        return f"Undo the drift, and then `{row}`. Or bring the anchor up to date: `{anchor}`."
    if confounder.code not in COMPUTED:
        return "Rule that out, and take it off the row's confounders."
    return {
        "one_seed": f"Add seeds to sweep.yaml, and then `{sweep.command('execute')}`.",
        "seed_dropped": "Put those seeds back.",
        "not_isolated": "Set those keys in the config of a new sweep, so that they can't follow.",
        "no_effect": "See why the change had no effect here.",
        "unscored_rows": f"See why the scorer failed, in the runs' logs, and then `{row}`.",
    }.get(confounder.code, "Try a smaller step of the same change, in a new row.")


def _of_worse(evidence: Evidence, finding: Finding) -> Proposal:
    follow_up = evidence.sweep.command("execute", "--row", finding.row.order, "--followup")

    def those(*outcomes: str) -> list[Trial]:
        return [each for each in finding.trials if each.outcome in outcomes]

    def named(trials: list[Trial]) -> str:
        return "; ".join(step_in_words(each.step) for each in trials)

    if saved := those("not worse"):
        reason = f"It is worse as it stands, but not clearly so with {named(saved)}."
        return Proposal("defer", reason, "Try it again in a sweep whose anchor has that setting.")
    once = "It did worse once, which is not enough"
    if not finding.trials:
        action = f"Give it a parameter_adequacy_plan, and then `{follow_up}`."
        return Proposal("defer", f"{once}: it has no adequacy plan.", action)
    if drifted := those("confounded"):
        reason = f"{once}: the data or packages drifted before {named(drifted)} ran."
        return Proposal("defer", reason, f"Undo the drift, and then `{follow_up} --rerun`.")
    if due := those("pending", "failed"):
        by_hand = all(isinstance(each.step, str) for each in due)
        action = "Do that, and start its line with [x]." if by_hand else f"`{follow_up}`."
        return Proposal("defer", f"{once}. Still to try: {named(due)}.", action)
    if finding.gained:
        reason = f"It is worse, but {' and '.join(finding.gained)}."
        return Proposal("defer", reason, "Say whether that is worth it, with `decide --decision`.")
    reason = "It is isolated and clearly worse, gains nothing, and its adequacy plan is done."
    return Proposal("reject", reason, "Nothing more.")


def _telling(evidence: Evidence, finding: Finding) -> str:
    """What it would take, four times in five, if the gain is as it now seems."""
    found, sweep, margin = finding.comparison, evidence.sweep, evidence.margin or 0
    assert found is not None
    excess = found.gain - evidence.settings.min_gain
    goal, distance = "no worse", found.gain + margin
    if excess > margin or -found.gain > distance:
        goal, distance = ("better", excess) if excess > margin else ("worse", -found.gain)
    if distance <= 0:
        return "Try a larger step of the same change, in a new row."
    point = NormalDist().inv_cdf((1 + found.confidence) / 2)
    allowed = distance / (point + NormalDist().inv_cdf(0.8))
    # With few seeds, most of an interval's width is doubt about how much they vary.
    reach = point * math.hypot(found.row_error, found.seed_error)
    is_doubt = found.high - found.low > 3 * reach
    count = len(sweep.definition.seeds)
    seeds = f"list {2 * count} seeds in sweep.yaml, then `{sweep.command('execute')}`"
    if found.row_error < allowed and (is_doubt or found.seed_error > found.row_error):
        return f"More seeds may show whether it is {goal}: {seeds}."
    # The rows get what the seeds leave of the error that is allowed, and at least half.
    share = max(allowed**2 - found.seed_error**2, allowed**2 / 2)
    rows = float(f"{max(found.n * found.row_error**2 / share, 1.5 * found.n):.2g}")
    needed = max(2 * count, math.ceil(count * 2 * found.seed_error**2 / allowed**2))
    more = f" and {needed} seeds" * (is_doubt or 2 * found.seed_error**2 > allowed**2)
    return f"A new sweep with about {rows:,.0f} test rows{more} would show whether it is {goal}."
