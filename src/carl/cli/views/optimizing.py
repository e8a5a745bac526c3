"""`carl optimize`."""

from typing import Any

from rich.text import Text

from carl.cli import wording
from carl.cli.views import judging
from carl.cli.views.parts import Arguments, Parts, View, columns, field, line, text, warnings

_COLOURS = {"kept": "bold green", "worse": "bold red", "unproven": "bold yellow"}


def _optimized(result: dict[str, Any], arguments: Arguments) -> Parts:
    yield from (text(""), *_profile(result["profile"]), text(""))
    if result["status"] == "dry_run":
        yield from _dry_run(result)
        return
    for each in result["tried"]:
        decision = each["decision"]
        shown = text(f"{decision.replace('_', ' '):<13}", _COLOURS.get(decision, "dim"))
        yield Text.assemble(shown, line(each["change"]))
        yield Text.assemble(" " * len(shown), line(each["reason"]))
    yield from (text(""), *warnings(result), *judging.spent(result))
    if result["status"] == "out_of_time":
        again = "The same command" + ", without --fresh," * bool(arguments.get("fresh"))
        yield field("Note", f"The time ran out. {again} goes on from here.")
    if not result["kept"]:
        nothing = "Nothing yet" if result["status"] == "out_of_time" else "Nothing"
        yield field("Kept", f"{nothing}: no change was shown to be both faster and no worse.")
        return
    yield field("Kept", line(" ".join(result["kept"])))
    yield field("Speed-up", f"{result['speedup']:.2f}x in training, on this machine")
    yield field("Train it", line(result["command"]))


def _profile(profile: dict[str, Any]) -> Parts:
    engine = "{device}, {dtype}, token budget {token_budget}, threads {threads}".format(**profile)
    yield field("Profile", f"{engine}: about {wording.duration(profile['train_seconds'])} to train")
    stages = profile["stages"]
    parts = ["sampling", "forward", "logits", "backward", "optimiser", "other"]
    parts = [name for name in parts if any(name in stage["shares"] for stage in stages)]
    yield from columns(
        ["stage", "steps", "a step", *parts],
        (
            [
                stage["method"],
                stage["steps"],
                f"{stage['step_seconds']:.3g} s",
                *(f"{stage['shares'].get(name, 0):.0%}" for name in parts),
            ]
            for stage in stages
        ),
    )


def _dry_run(result: dict[str, Any]) -> Parts:
    for each in result["tried"]:
        if each["decision"] == "skipped":
            yield field("Skips", line(f"{each['change']}. {each['reason']}"))
        else:
            yield field("Tries", line(each["change"]))
    yield field("Dev rows", str(result["dev_rows"]))
    yield from warnings(result)
    yield text("This was a dry run: nothing was trained or saved.")


VIEWS: dict[str, View] = {"optimize": _optimized}
