"""`carl eval failures` and `carl data augment`."""

from typing import Any

from rich.text import Text

from carl.cli import wording
from carl.cli.views.parts import Arguments, Parts, View, field, line, text, warnings
from carl.cli.wording import counted

_INDENT = " " * 10


def _failures(found: dict[str, Any], arguments: Arguments) -> Parts:
    yield field("Run", found["run_id"], ", as scored earlier" * found["cached"])
    yield field("Dev rows", f"{found['n']} from {found['data']}")
    start = found["start"]
    was = f", from {wording.score(found | start, 'mean')} before training" if start else ""
    yield field("Score", text(wording.score(found, "mean"), "bold"), f" by {found['scorer']}{was}")
    why = "" if found["pass_fail"] else f"; a row fails if {found['fails_if']}"
    yield field("Failures", f"{found['failures'] or 'none'}{why}")
    if start:
        yield field("Training", f"fixed {start['fixed']} and broke {start['broken']}")
    if found["prompts_open_with"] and found["clusters"]:
        yield field("Prompts", "all open with: ", line(found["prompts_open_with"], "dim"))
    for note in found["notes"]:
        yield field("Note", note)
    yield from warnings(found)
    for cluster in found["clusters"]:
        yield from _cluster(cluster)
    if found["clusters"]:
        aim = f"--run {found['run_id']} --cluster {found['clusters'][0]['id']}"
        yield text("")
        yield field("Next", f"Aim new rows at a cluster: `carl data augment FILE {aim}`")
        yield field("", "Each as ", line(found["row_form"]))


def _cluster(cluster: dict[str, Any]) -> Parts:
    size = f"{counted(cluster['size'], 'row')}, {cluster['share']:.0%} of the failures"
    broken = f"; {cluster['broken']} passed before training" if cluster["broken"] else ""
    yield text("")
    yield Text.assemble(text(f"{cluster['id']:<10}", "bold"), line(cluster["description"], "bold"))
    yield text(f"{_INDENT}{size}{broken}", "dim")
    for example in cluster["examples"]:
        place = f"{example['file']}:" if "file" in example else "line "
        asked = example.get("prompt", example.get("text"))
        yield Text.assemble(_INDENT, line(f"{place}{example['line']}  ", "dim"), line(asked))
        if cluster["kind"] == "confusion" and "score" not in example:
            continue
        shown = ("answer", "chosen", "rejected", "reply", "score", "error")
        parts = [
            Text.assemble((f"{key}: ", "dim"), line(example[key]))
            for key in shown
            if key in example
        ]
        yield Text.assemble(_INDENT, "  ", Text("  ").join(parts))


def _augmented(result: dict[str, Any], arguments: Arguments) -> Parts:
    there = f", {result['already_there']:,} there already" * bool(result["already_there"])
    yield field("Aimed at", f"cluster {result['cluster']} of run {result['run_id']}")
    yield field(
        "Rows", f"{result['rows']:,} given, ", text(f"{result['kept']:,} added", "bold"), there
    )
    for at, each in enumerate(result["drops_by_reason"]):
        lines = ", ".join(dict.fromkeys(str(place["line"]) for place in each["first"][:5]))
        said = line(f"{each['count']:,} for {each['reason']}", "yellow")
        yield field("" if at else "Dropped", said, f" (line {lines})" * bool(lines))
    yield from warnings(result)
    if result["output"]:
        carried = result["output_rows"] - result["model_written"]
        holds = f"{counted(result['model_written'], 'row')} marked as model-written"
        holds += f", and {carried:,} copied from the file that it stands in for" * bool(carried)
        yield field("File", f"{result['output']}: {holds}")
        yield field("Next", "Train with them, on the same test and dev rows:")
        yield field("", result["command"])


VIEWS: dict[str, View] = {"eval.failures": _failures, "data.augment": _augmented}
