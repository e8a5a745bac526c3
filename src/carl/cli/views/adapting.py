"""`carl adapt`."""

from typing import Any

from carl.cli import wording
from carl.cli.views import judging
from carl.cli.views.parts import Arguments, Parts, View, columns, field, text, warnings, word
from carl.cli.views.runs import show_run
from carl.cli.wording import counted
from carl_core.redaction import excerpt

SHOWN = 10


def _adapted(result: dict[str, Any], arguments: Arguments) -> Parts:
    yield from _answers(result)
    phases = ", ".join(f"{count} {phase}" for phase, count in result["phases"].items())
    yield field("Answers", f"{result['answered']} by run {result['from_run']}: {phases}")
    if held := result["held_out"]:
        yield field("", f"{held} are held-out rows of the run, and are never stepped on.")
    if not (found := result["comparison"]):
        yield field("Outcome", text("never fired", "bold yellow"), f": {_why_not(result)}")
        yield from warnings(result)
        return
    turns = counted(result["turns"], "time")
    steps = counted(result["steps"], "step")
    yield field("Phase", f"turned crystalline {turns}: {steps}, on {result['stepped_on']} answers")
    scores = " -> ".join(wording.score(found, key) for key in ("baseline", "candidate"))
    rows = f"{found['n']} {found['rows']} rows, try {found['tries']} on them"
    yield field("Compared", f"{scores} by {found['scorer']}, on {rows}")
    yield field("Gain", f"{wording.gain(found)}: ", word(found["verdict"]))
    if not result["kept"]:
        yield field("Outcome", text("discarded", "bold yellow"), ": nothing was saved")
        yield from (field("", reason) for reason in found["reasons"])
        yield from judging.spent(result)
        yield from warnings(result)
        return
    how = "better" if found["rule"] == "better" else "no worse, which is not a gain"
    changed = sum(each["adapted_answer"] != each["answer"] for each in result["answers"])
    yield field("Outcome", text("kept", "bold green"), f": shown to be {how}")
    yield field("", f"The copy answers {changed} of the prompts differently.")
    yield text("")
    yield from show_run(result, arguments)


def _why_not(result: dict[str, Any]) -> str:
    usable = [each["kuramoto_r"] for each in result["answers"] if not each["held_out"]]
    if not usable:
        return "every prompt is held out. Give other prompts."
    return (
        f"no answer was crystalline, so no step was taken. The highest R was {max(usable):.4f}, "
        f"and --crystalline-from is {result['options']['crystalline_from']:g}."
    )


def _cut(value: str, room: int) -> str:
    return excerpt(value, room) if len(value) <= room else f"{excerpt(value, room - 1)}…"


def _answers(result: dict[str, Any]) -> Parts:
    rows = [
        (
            each["line"],
            f"{each['kuramoto_r']:.3f}",
            each["step"] or "",
            _cut(each["prompt"], 32),
            _cut(each["answer"], 24),
        )
        for each in result["answers"][:SHOWN]
    ]
    yield from columns(("line", "R", "step", "prompt", "answer"), rows)
    if (more := result["answered"] - SHOWN) > 0:
        yield text(f"and {more} more, which --json lists", "dim")
    yield text("")


VIEWS: dict[str, View] = {"adapt": _adapted}
