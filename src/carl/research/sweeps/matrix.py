"""matrix.md. It follows from the sweep's other files, so a clone makes the same one."""

from collections.abc import Iterator

from carl.research.sweeps import figures
from carl.research.sweeps.figures import Figures
from carl.research.sweeps.forest import Forest
from carl.research.sweeps.report import Report
from carl.research.sweeps.store import IMAGE
from carl.runtime.markdown import code, fenced, plain, table


def prose(text: str) -> str:
    """Our own sentences put commands between backticks."""
    parts = text.split("`")
    if len(parts) % 2 == 0:
        return plain(text)
    return "".join(
        code(part)
        if at % 2
        else " " * part.startswith(" ") + plain(part) + " " * part.endswith(" ")
        for at, part in enumerate(parts)
    )


def document(*blocks: str) -> str:
    return "\n\n".join(filter(None, blocks)) + "\n"


def bullets(lines: list[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def rendered(report: Report) -> str:
    headings, *rows = figures.table(report)
    forest = Forest.of(report)
    return document(
        f"# Sweep {plain(report['sweep_id'])}",
        "<!-- `carl research sweep render` writes this file. Edit queue.yaml instead. -->",
        report["description"] and f"Question: {plain(report['description'])}",
        bullets([*_held(report)]),
        table(headings, rows),
        plain(figures.caption(report)),
        f"![Forest plot of the gains]({IMAGE})" if forest else "",
        fenced("\n".join(forest.text()), "text") if forest else "",
        *(f"## {figures.label(row)}\n\n{bullets([*_row(report, row)])}" for row in report["rows"]),
    )


def _held(report: Report) -> Iterator[str]:
    anchor, lock = report["anchor"], report["locked_eval"]
    promoted = f", with row {report['promoted_row']} promoted" * bool(report["promoted_row"])
    yield f"Status: {report['status']}{promoted}"
    runs = ", ".join(map(code, filter(None, [anchor["run_id"], *anchor["other_seed_run_ids"]])))
    yield f"Anchor: from {plain(anchor['source'])}" + f"; runs {runs}" * bool(runs)
    yield f"Control baseline: {code(report['control_baseline']['model'])}, before this training"
    yield (
        f"Locked: {lock['rows']} test rows ({code(lock['test_set'][:12])}), "
        f"scored by {code(lock['scorer'])} ({code(lock['scorer_hash'][:12])})"
    )
    direction = "higher" if report["higher_is_better"] else "lower"
    yield f"Primary metric: {plain(Figures(report).metric)}; {direction} is better"


def _row(report: Report, row: Report) -> Iterator[str]:
    if row["summary"]:
        yield f"Change ({row['family']}): {code(row['summary'])}"
    if row["hypothesis"]:
        yield f"Hypothesis: {plain(row['hypothesis'])}"
    yield from map(plain, figures.followups(report, row))
    if row["failure"]:
        yield f"Failure: {plain(row['failure'])}"
    proposal = row["proposal"]
    yield f"Proposed: **{proposal['decision']}**. {plain(proposal['reason'])}"
    if overrule := row["overrule"]:
        by = f" by {plain(overrule['by'])}" if overrule["by"] else ""
        yield f"Overruled{by}: **{row['decision']}**. {plain(overrule['reason'])}"
    elif proposal["decision"] == "defer":
        yield f"To settle it: {prose(proposal['next_action'])}"
    for each in row["confounders"]:
        yield f"Confounder{', blocking' * each['blocking']}: {plain(each['message'])}"
    notes = [row["notes"]] if isinstance(row["notes"], str) else row["notes"]
    yield from (f"Note: {plain(note)}" for note in notes if note)
    if row["folder"]:
        yield f"Cards: [{row['folder']}]({row['folder']})"
