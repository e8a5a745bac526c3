"""A report's numbers, as people read them."""

from dataclasses import dataclass

from carl.research.sweeps.report import Report

BESIDE = {"brier": "Brier score", "roc_auc": "ROC AUC"}
NONE = "-"


@dataclass(frozen=True)
class Figures:
    report: Report

    @property
    def metric(self) -> str:
        return str(self.report["primary_metric"]).replace("_", " ")

    @property
    def scale(self) -> int:
        return 100 if self.report["pass_fail"] else 1

    @property
    def unit(self) -> str:
        return "points" if self.report["pass_fail"] else self.metric

    def score(self, value: float | None) -> str:
        if value is None:
            return NONE
        return f"{value:.1%}" if self.report["pass_fail"] else f"{value:.3f}"

    def amount(self, value: float | None, sign: str = "+") -> str:
        if value is None:
            return NONE
        return f"{value * self.scale:{sign}z.{1 if self.report['pass_fail'] else 3}f}"

    def gain(self, found: Report | None) -> str:
        if not found:
            return NONE
        gain, low, high = (self.amount(found[key]) for key in ("gain", "low", "high"))
        return f"{gain} ({low} to {high})"

    def time(self, result: Report | None) -> str:
        if not result:
            return NONE
        anchor, seconds = self.report["anchor"]["result"], result["train_seconds"]
        if not anchor or anchor is result or not anchor["train_seconds"]:
            return f"{seconds:.1f} s"
        return f"{seconds:.1f} s ({seconds / anchor['train_seconds']:.2f}x)"


def label(row: Report) -> str:
    return f"{row['order']} {row['delta_ref']}"


def verdict(row: Report) -> str:
    """For a row without a comparison, why it has none."""
    if not (found := row["comparison"]):
        return "refused" if row["refusal"] and row["status"] != "skipped" else str(row["status"])
    return "no worse" if found["no_worse"] and found["verdict"] != "better" else found["verdict"]


def decision(row: Report) -> str:
    recorded, proposed = row["decision"], row["proposal"]["decision"]
    if row["overrule"]:
        return f"{recorded} (overruled)"
    if not recorded:
        return NONE if row["interpretation_status"] == "pending" else f"{proposed} (proposed)"
    return str(recorded) if recorded == proposed else f"{recorded} (now {proposed})"


def table(report: Report) -> list[list[str]]:
    """The headings, the control baseline, the anchor, and then the rows."""
    figures, anchor = Figures(report), report["anchor"]["result"]
    beside = BESIDE if report["primary_metric"] == "log_loss" else {}

    def scores(result: Report | None) -> list[str]:
        result = result or {}
        extra = [f"{result[key]:.3f}" if key in result else NONE for key in beside]
        spread = figures.amount(result.get("seed_spread"), "")
        return [figures.score(result.get("score")), spread, *extra]

    headings = ["Row", figures.metric.capitalize(), "Seed SD", *beside.values(), "Gain"]
    return [
        [*headings, "Time", "Verdict", "Decision"],
        ["untrained", *scores(report["control_baseline"]), *[NONE] * 4],
        ["anchor", *scores(anchor), NONE, figures.time(anchor), NONE if anchor else "ready", NONE],
        *(
            [
                *(label(row), *scores(row["result"]), figures.gain(row["comparison"])),
                *(figures.time(row["result"]), verdict(row), decision(row)),
            ]
            for row in report["rows"]
        ),
    ]


def followups(report: Report, row: Report) -> list[str]:
    """The steps of its adequacy plan that have a result."""
    shown = Figures(report)
    return [
        f"With {each['step']}: {shown.score(each['score'])}, a gain of {shown.gain(found)}"
        if (found := each["comparison"])
        else f"With {each['step']}: {each['outcome']}"
        for each in row["adequacy"]
        if each["outcome"] not in ("pending", "done")
    ]


def caption(report: Report) -> str:
    figures, seeds, tried = Figures(report), len(report["seeds"]), report["tried"]
    unit = "in points" if report["pass_fail"] else f"in {figures.metric}"
    counts = f"{report['locked_eval']['rows']} test rows and {seeds} seed{'s' * (seeds > 1)}"
    corrected = f", and are widened for the {tried} changes tried (Holm)" * (tried > 1)
    return (
        f"Gains are over the anchor, {unit}; above zero is better. "
        f"The 95% intervals count the noise of {counts}{corrected}."
    )
