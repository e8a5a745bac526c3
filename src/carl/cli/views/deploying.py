"""`carl evolve approve`, `reject` and `rollback`."""

from typing import Any

from carl.cli.views.parts import Arguments, Parts, View, field, line, text

Shown = dict[str, Any]
_COLOURS = {"live": "green", "canary": "cyan", "withdrawn": "red"}


def deployment(it: Shown) -> Parts:
    status, id = it["status"], it["evolution"]
    share = f", for {it['share'] * 100:.3g}% of traffic" if status == "canary" else ""
    why = f": {it['why']}" if it["why"] else ""
    shown = text(status.replace("_", " "), f"bold {_COLOURS.get(status, 'yellow')}")
    yield field("Deployed", shown, line(share + why))
    approver = f"by {it['approved_by']}, at the level {it['autonomy']}; block {it['block'][:8]}"
    yield field("Approved", line(approver))
    yield field("Artifact", line(f"{it['name']} ({it['artifact'][:12]})"))
    if it["arms"]:
        arms = "; ".join(_arm(name, arm) for name, arm in it["arms"].items())
        yield field("Outcomes", line(arms))
    if it["edited"]:
        yield field("Config", "Its prompt has been edited since. This one is still what is served.")
    if status == "pending":
        yield field("Next", f"It was cut short. `carl evolve approve {id}` finishes it.")
    if status == "canary":
        yield field("Next", f"`carl evolve approve {id}` promotes it, and `rollback` ends it.")


def _arm(name: str, arm: Shown) -> str:
    return f"{name} {arm['mean']:.2f} over {arm['n']}" if arm["n"] else f"{name} none yet"


def _approved(result: Shown, arguments: Arguments) -> Parts:
    it = result["deployment"]
    yield field("Target", line(result["target"]))
    yield from deployment(it)
    if it["status"] == "live":
        if it["file"]:
            yield field("Serve", line(f"Ask `carl serve` for the model {it['name']}."))
        yield field("Undo", f"carl evolve rollback {result['run_id']}")


def _rejected(result: Shown, arguments: Arguments) -> Parts:
    yield line(f"Evolution {result['run_id']} is rejected, and {result['target']} is unchanged.")


def _rolled_back(result: Shown, arguments: Arguments) -> Parts:
    yield line(f"Evolution {result['run_id']} is rolled back from {result['target']}.")
    if result["config"] == "restored":
        yield line(f"{result['deployment']['file']} has the earlier prompt again.")


VIEWS: dict[str, View] = {
    "evolve.approve": _approved,
    "evolve.reject": _rejected,
    "evolve.rollback": _rolled_back,
}
