"""`carl data check` and `convert`."""

import json
from typing import Any

from rich.text import Text

from carl.cli.views.parts import Arguments, Parts, View, field, text, warnings
from carl.cli.wording import counted

OPEN, CLOSE = "«", "»"
MOST_REASONS = 20
_EDGE = 300


def _checked(report: dict[str, Any], arguments: Arguments) -> Parts:
    yield field("Data", report["source"])
    if report["shape"]:
        columns = ", ".join(f"{part}={name}" for part, name in report["columns"].items())
        yield field("Shape", text(report["shape"].replace("_", " "), "bold"), f" ({columns})")
    if report["unused_columns"]:
        yield field("Unused", _cut(", ".join(report["unused_columns"])))
    yield field("Rows", _counts(report))
    yield from _drops(report)
    if count := report["duplicates"]:
        yield field(
            "Repeats", f"{counted(count, 'row')}, {_places(report['first_duplicates'], count)}"
        )
    else:
        yield field("Repeats", "none")
    if count := report["model_written"]:
        yield field("Marked", f"{counted(count, 'row')} as model-written")
    if count := report["without_reply"]:
        yield field(
            "No reply", f"{counted(count, 'row')}. Only GRPO, with a reward, can train on a prompt."
        )
        if report["shape"] == "prompts" and report["unused_columns"]:
            yield field("", "If a column holds the replies, name it with --columns answer=COLUMN.")
    if held := report["eval"]:
        yield from _held_out(held)
    for note in report["notes"]:
        yield field("Note", note)
    yield from warnings(report)
    if report["tokens"]:
        yield from _tokens(report["tokens"])
    elif report["first_row"]:
        yield field("First row", _cut(json.dumps(report["first_row"], ensure_ascii=False)))
    refusals = list(filter(None, [report["refusal"], held and held["refusal"]]))
    for refusal in refusals:
        # The drops are listed above already.
        cause = refusal["message"].partition(" can't be used: ")
        said = cause[0] + " can't be used." * bool(cause[1])
        yield field("Training", text("would refuse this. ", "bold red"), said)
    for hint in dict.fromkeys(refusal["hint"] for refusal in refusals):
        yield field("Next", hint)
    if not refusals and not report["tokens"]:
        yield field("Next", "Add --model to see lengths, and which tokens are trained.")


def _counts(report: dict[str, Any]) -> str:
    rows, kept = report["rows"], report["kept"]
    return f"{rows:,} read, {kept:,} kept, {rows - kept:,} dropped"


def _places(first: list[dict[str, Any]], count: int) -> str:
    def one(place: dict[str, Any]) -> str:
        file = f"{place['file']}:" if "file" in place else ""
        same = f" (as {place['same_as']})" if "same_as" in place else ""
        return f"{file}{place['line']}{same}"

    lead = "at" if "file" in first[0] else "lines" if count > 1 else "line"
    return f"{lead} {', '.join(map(one, first[:5]))}{', ...' * (count > 5)}"


def _drops(report: dict[str, Any]) -> Parts:
    reasons = report["drops_by_reason"]
    for at, each in enumerate(reasons[:MOST_REASONS]):
        said = text(f"{each['count']:,} for {each['reason']}", "yellow")
        yield field("" if at else "Dropped", said, f", {_places(each['first'], each['count'])}")
    if len(reasons) > MOST_REASONS:
        yield field("", f"and {len(reasons) - MOST_REASONS} more reasons, which --json lists")


def _held_out(held: dict[str, Any]) -> Parts:
    yield field("Eval", f"{held['source']}: {_counts(held)}")
    yield from _drops(held)
    if count := held["overlap"]:
        said = text(
            f"{counted(count, 'row')} of it with a prompt that is also trained on", "yellow"
        )
        yield field("Overlap", said, f", {_places(held['first_overlaps'], count)}")
        yield field("", "Training leaves those out of the verdict.")
    else:
        yield field("Overlap", "none")


def _tokens(tokens: dict[str, Any]) -> Parts:
    yield field("Model", tokens["model"], ", in a plain format" * (tokens["template"] == "plain"))
    for label, key in (("Tokens", "lengths"), ("Trained", "trained")):
        if tokens[key]:
            yield field(label, ", ".join(f"{name} {n:,}" for name, n in tokens[key].items()))
    if count := tokens["over_max_length"]:
        yield field("Too long", f"{counted(count, 'row')} over {tokens['max_length']:,} tokens")
    for sample in tokens["samples"]:
        for sequence in sample["sequences"]:
            kind = "" if sequence["kind"] == "example" else f", {sequence['kind']}"
            heading = (
                f"{_places([sample], 1).removeprefix('at ')}{kind}, {sequence['tokens']} tokens"
            )
            yield text(f"\n{heading}; those in {OPEN}{CLOSE} are trained", "dim")
            yield Text.assemble(*map(_span, sequence["spans"]))
    if tokens["samples"]:
        yield text("")


def _span(span: dict[str, Any]) -> Text:
    said = _cut(span["text"])
    return text(f"{OPEN}{said}{CLOSE}", "bold green") if span["trained"] else text(said)


def _cut(said: str) -> str:
    left_out = len(said) - 2 * _EDGE
    return said if left_out < 50 else f"{said[:_EDGE]} [{left_out:,} characters] {said[-_EDGE:]}"


def _converted(result: dict[str, Any], arguments: Arguments) -> Parts:
    yield text(f"Wrote {counted(result['kept'], 'row')} to {result['output']}")


VIEWS: dict[str, View] = {"data.check": _checked, "data.convert": _converted}
