"""What judges did, and `carl eval review`."""

import shlex
from typing import Any

from rich.text import Text

from carl.cli import wording
from carl.cli.views.parts import Arguments, Parts, View, columns, field, line, text, word

SHOWN = 300
OUTCOMES = {
    "tie": "tied (half a point)",
    "no_verdict": "with no verdict (no score)",
    "addressed": "addressed the judge",
    "reviewed": "ruled on by a person",
}
DOUBTS = {
    "disagreement": "judges and sentinel disagree",
    "tie": "the judges are split",
    "no_verdict": "too few judges voted",
}


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.0%}"


def judged(found: dict[str, Any]) -> Parts:
    """Of one model's answers, or of one model's against another's."""
    if drawn := found["bootstrap"]:
        of = "the candidate's share" if found["mode"] == "head_to_head" else "the judged score"
        scale = drawn | {"pass_fail": not found["outcomes"]["tie"]}
        low, high = (wording.score(scale, key) for key in ("low", "high"))
        yield field("Bootstrap", f"95% interval {low} to {high}, of {of}")
    else:
        yield field("Bootstrap", "none, since no two rows score differently")
    agreed = found["agreement"]
    if agreed["rows"]:
        beyond = "every vote is the same, so chance can't be told apart"
        if agreed["alpha"] is not None:
            beyond = f"{agreed['alpha']:z.2f} beyond chance (Krippendorff's alpha)"
        yield field("Agreement", f"{agreed['raw']:.0%} of pairs of votes; {beyond}")
    if counts := [f"{n} {how}" for key, how in OUTCOMES.items() if (n := found["outcomes"][key])]:
        yield field("Answers", ", ".join(counts))
    yield from (Text(" " * 10) + row for row in _judges(found) if isinstance(row, Text))
    if found["mode"] != "head_to_head" and (sentinel := found["sentinel"])["mean"] is not None:
        differs = f"it disagrees with the judges on {sentinel['disagreements']}"
        yield field(
            "Check", f"{sentinel['mean']:.3f} by the sentinel {sentinel['name']}; {differs}"
        )
    if found.get("cost"):
        yield cost(found["cost"])
    yield from review_due(found.get("review"))


def _judges(found: dict[str, Any]) -> Parts:
    counts, pairwise = ("votes", "refused", "unparsed", "failed"), found["mode"] != "grade"
    headings = ["judge", "family", "wins" if pairwise else "passes", *counts]
    rows = []
    for judge in found["judges"]:
        row = [judge["name"], judge["family"], _share(judge["rate"]), *(judge[k] for k in counts)]
        position = judge["position"] or {"flipped": "-", "first_share": None}
        rows.append(row + [position["flipped"], _share(position["first_share"])] * pairwise)
    # A judge's name is often longer than a column may be, so it comes last.
    last = [[*row[1:], row[0]] for row in rows]
    return columns([*headings[1:], *["flipped", "picks first"] * pairwise, headings[0]], last)


def cost(found: dict[str, Any]) -> Text:
    calls = f"{found['calls']} calls to judges; {found['cached']} verdicts were cached"
    amount = f"${found['dollars']:.4f} (a command's cap is ${found['cap']:g})"
    return field("Cost", "at least " * bool(found["unpriced"]), f"{amount}, for {calls}")


def spent(result: dict[str, Any]) -> Parts:
    if result.get("judge_cost"):
        yield cost(result["judge_cost"])


def review_due(review: dict[str, Any] | None) -> Parts:
    if review and review["rows"]:
        command = f"`carl eval review {review['id']}`"
        yield field("Review", f"{review['rows']} answers are in doubt: {command}")


def sentinel_word(found: dict[str, Any]) -> Parts:
    """Beside a comparison of judged scores."""
    if not (sentinel := found.get("sentinel")):
        return
    scores = " -> ".join(wording.score(sentinel, key) for key in ("baseline", "candidate"))
    told = f"{sentinel['scorer']}, {scores}: {wording.gain(sentinel)}, "
    yield field("Sentinel", told, word(sentinel["verdict"]))


def item(row: dict[str, Any], length: int | None = SHOWN) -> Parts:
    def cut(value: str) -> Text:
        return line(value if not length or len(value) <= length else f"{value[:length]}...")

    yield Text.assemble((row["id"], "bold"), f"  line {row['line']}: {DOUBTS[row['doubt']]}")
    for label, key in (("Question", "question"), ("Reference", "reference")):
        if row[key]:
            yield field(label, cut(row[key]))
    if row["completion"] is not None:
        yield field("Answer", cut(row["completion"]))
    checked = "no score" if row["sentinel"] is None else f"{row['sentinel']:.2g}"
    judges = "no score" if row["score"] is None else f"{row['score']:g}"
    plea = f", since it {row['plea']}" if row["plea"] else ""
    yield field("Scores", f"judges {judges}{plea}; {row['sentinel_name']} {checked}")
    for name, vote in row["votes"].items():
        yield field("", text(f"{name}: {vote['vote']}. ", "dim"), cut(vote.get("reason", "")))


def _reviewed(found: dict[str, Any], arguments: Arguments) -> Parts:
    made, rows = found["new_version"], found["rows"]
    yield field("Review", f"{found['id']}, of {found['subject']}")
    for row in [] if made else rows:
        yield from (text(""), *item(row))
    if rows and not made:
        yield from (text(""), field("Rubric", line(found["rubric"])))
    yield field("Rows", f"{len(rows)} in doubt, {found['answered']} answered")
    if made:
        yield field("Wrote", f"{made['path']}: version {made['version']}, {made['rows']} rows")
        hashes = f"{made['test_set'][:12]}, descended from {made['descends_from'][:12]}"
        yield field("Hash", hashes)
        yield from _next(found, made)
        return
    for version in found["versions"][-1:]:
        yield field("Newest", version["path"])
    if found["changed"]:
        yield field("Next", f"{found['data']} has changed. Put it back, or score it again.")
    elif rows:
        flags = "--pass ID, --fail ID, --drop ID or --correct ID=TEXT"
        yield field("Next", f"Answer with `carl eval review {found['id']}` and {flags}.")


def _next(found: dict[str, Any], made: dict[str, Any]) -> Parts:
    path = shlex.quote(made["path"])
    if found["of_completions"]:
        yield field("Next", f"Score {path} with the same judges and rubric.")
        return
    ids = f" --set data.eval_ids={shlex.quote(made['ids'])}" if made["ids"] else ""
    yield field("Next", f"`carl eval run RUN --data {path}`, with and without --before;")
    yield field("", f"or `carl train --set data.eval={path}{ids}`.")


VIEWS: dict[str, View] = {"eval.review": _reviewed}
