"""The one thing that a sweep needs next."""

from collections.abc import Iterator
from typing import Any

from carl.research.sweeps.report import Report
from carl.research.sweeps.sweep import Sweep

Advice = tuple[str, Report | None, str, str]
"""The action, its row, why, and the command."""


def next_step(sweep: Sweep, found: Report) -> dict[str, Any]:
    action, row, why, command = next(_in_order(sweep, found))
    return {"sweep_id": sweep.id, "action": action, "row": row, "why": why, "command": command}


def _in_order(sweep: Sweep, found: Report) -> Iterator[Advice]:
    rows = [row for row in found["rows"] if row["status"] != "skipped"]
    if sweep.is_finished:
        command = f"carl research sweep create --sweep-id NEW --parent {sweep.id}"
        yield "create", None, "This sweep is finished.", command
    if not rows:
        command = sweep.command("add", "--delta learning_rate --hypothesis TEXT")
        yield "add", None, "It has no rows. research/deltas.yaml lists changes to try.", command
    for row in rows:
        if row["refusal"]:
            yield "mend", row, row["refusal"], sweep.command("validate")
    for row in rows:
        if row["status"] == "running":
            yield "wait", row, "It is training.", "carl run wait last"
    for row in rows:
        if row["status"] in ("ready", "interrupted"):
            why = "It has not run." if row["status"] == "ready" else "It has seeds still to run."
            yield "execute", row, why, sweep.command("execute")
    if not found["anchor"]["result"] and any(row["result"] for row in rows):
        yield "execute", None, "The anchor has seeds still to run.", sweep.command("execute")
    open_rows = [row for row in rows if not row["overrule"]]
    for row in open_rows:
        if "--followup`" in row["proposal"]["next_action"] and row["adequacy"]:
            command = sweep.command("execute", "--row", row["order"], "--followup")
            yield "followup", row, row["proposal"]["reason"], command
    for row in open_rows:
        if row["decision"] != row["proposal"]["decision"]:
            yield "decide", row, "Its decision is not yet recorded.", sweep.command("decide")
    if kept := [row for row in rows if row["decision"] == "keep" and row["comparison"]]:
        best = max(kept, key=lambda row: row["comparison"]["gain"])
        command = sweep.command("promote", "--row", best["order"])
        yield "promote", best, "Of the rows that are kept, it gained most.", command
    why = "No row is kept. Add another, settle a deferred one, or finish."
    yield "finish", None, why, sweep.command("decide", "--finish")
