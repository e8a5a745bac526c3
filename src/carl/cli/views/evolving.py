"""`carl evolve run`, `list`, `show` and `targets`."""

from collections import Counter
from decimal import Decimal
from typing import Any

from carl.cli import wording
from carl.cli.views import deploying
from carl.cli.views.files import diff_lines
from carl.cli.views.parts import Arguments, Parts, View, columns, field, line, text, warnings, word

Result = dict[str, Any]

_STOPS = {
    "perfect": "every dev example is right",
    "no_failures": "the examples to learn from show no failure",
    "patience": "the last rounds brought no gain",
    "calls": "the rest of the calls were kept for the verdict",
    "dollars": "the dollars ran out",
}
_ROUNDS = {
    "kept": "gave a candidate",
    "no_gain": "did no better than the parent",
    "unverified": "failed verification three times",
    "nothing_to_mend": "met no failure",
}


def _stands(found: Result) -> str:
    """In one word or two."""
    if found["status"] in ("interrupted", "killed"):
        return str(found["status"])
    status = (found["deployment"] or {}).get("status")
    return str(status or found["outcome"] or found["state"]).replace("_", " ")


def _shown(found: Result, arguments: Arguments) -> Parts:
    if found["status"] == "dry_run":
        yield from _plan(found)
        yield field(
            "Budget", "{calls} calls, ${usd}, {length} characters".format(**found["budget"])
        )
        yield from (text(""), text(found["current"] or "There is no prompt yet.", "dim"), text(""))
        yield text("This was a dry run: no model was called, and nothing was saved.")
        return
    yield field("Evolution", f"{found['run_id']}, ", word(_stands(found)))
    yield from (*_plan(found), *_search(found), *_frontier(found))
    if found["diff"]:
        yield from (text(""), *diff_lines(found["diff"]))
    yield text("")
    if found["gate"]:
        yield from _comparison(found["gate"])
    elif found["outcome"] == "no_candidate":
        yield field("Verdict", "No prompt beat the current one, so the test examples weren't used.")
    if found["deployment"]:
        yield from deploying.deployment(found["deployment"])
    yield from (*warnings(found), *_next(found))


def _plan(found: Result) -> Parts:
    yield field("Target", line(found["target"]))
    if scorer := found["described"].get("scorer"):
        keys = ("run", "adapter", "base", "model", "provider")
        name = next(filter(None, map(found["described"]["model"].get, keys)))
        yield field("Model", line(f"{name}, scored by {scorer}"))
    yield field("Proposer", line(":".join(filter(None, found["proposer"].values()))))
    counts = "{train} to learn from, {dev} to rank by, {test} to test on"
    yield field("Examples", counts.format(**found["examples"]))


def _search(found: Result) -> Parts:
    spent, budget = found["spent"], found["budget"]
    dollars = f"${Decimal(spent['usd']):.4f} of ${budget['usd']}"
    yield field("Spent", f"{spent['calls']} of {budget['calls']} calls, {dollars}")
    results = Counter(each["result"] for each in found["rounds"])
    told = ", ".join(f"{results[key]} {said}" for key, said in _ROUNDS.items() if results[key])
    yield field("Rounds", f"{found['round']}" + f": {told}" * bool(told))
    if found["stopped_by"]:
        yield field("", f"It stopped because {_STOPS[found['stopped_by']]}.")
    if faults := [it["fault"] for each in found["rounds"] for it in each["refused"]]:
        fault, count = Counter(faults).most_common(1)[0]
        yield field("Refused", line(f"{len(faults)} of the proposals; {count} for this: {fault}"))


def _frontier(found: Result) -> Parts:
    if not found["candidates"]:
        return
    names = {found["winner"]: "winner", found["current"]: "current"}
    shown = dict.fromkeys([*found["frontier"], 0])
    yield from (text(""), text("The frontier, on the dev examples:"))
    yield from columns(
        ["prompt", "from", "score", "tokens", "length", ""],
        (
            [
                each["number"],
                "" if each["parent"] is None else each["parent"],
                wording.score(found | each, "score"),
                f"{each['tokens']:.0f}",
                each["length"],
                names.get(each["text"], "")
                + ", beaten" * (each["number"] not in found["frontier"]),
            ]
            for each in (found["candidates"][number] for number in shown)
        ),
    )


def _comparison(gate: Result) -> Parts:
    before, after = (wording.score(gate, key) for key in ("baseline", "candidate"))
    rows = f"{gate['n']} examples: {gate['improved']} improved, {gate['worsened']} worsened"
    yield field("Test", text(f"{before} to {after}", "bold"), f" on {rows}")
    yield field("Gain", wording.gain(gate) + "; lower is better" * (not gate["higher_is_better"]))
    if retain := gate.get("retain"):
        yield field("Retained", wording.gain(retain))
    refused = gate["verdict"] == "better" and not gate["passed"]
    yield field("Verdict", word(gate["verdict"]), ", but it can't be deployed" * refused)
    for reason in gate["reasons"]:
        yield field("", line(reason))
    if (uses := gate.get("test_set_uses") or 0) > 1:
        yield field(
            "Note", f"These test rows have judged {uses} runs. The best of many overstates."
        )


def _next(found: Result) -> Parts:
    id = found["run_id"]
    if found["failure"]:
        yield field("Cause", found["failure"]["message"])
        yield field("Next", found["failure"]["hint"] or "")
    elif found["status"] == "killed":
        yield field("Next", f"`carl evolve run --resume {id}` goes on.")
    elif found["state"] in ("awaiting_approval", "deploying"):
        yield field("Next", f"`carl evolve approve {id}` deploys it; add --canary 0.2 for a share.")
        yield field("", f"`carl evolve reject {id}` turns it down.")


def _listed(found: list[Result], arguments: Arguments) -> Parts:
    if not found:
        yield text("No evolutions yet. Start one with `carl evolve run`.")
        return
    yield from columns(
        ["evolution", "began", "target", "stands", "calls", "gain"],
        (
            [
                each["run_id"],
                wording.local_time(each["created_at"]),
                each["target"],
                word(_stands(each)),
                each["spent"]["calls"],
                wording.gain(each["gate"]) if each["gate"] else "",
            ]
            for each in found
        ),
    )


def _targets(found: list[Result], arguments: Arguments) -> Parts:
    rows = ([each["key"], len(each["text"]), each["about"]] for each in found)
    yield from columns(["target", "length", "what it is"], rows)


VIEWS: dict[str, View] = {
    "evolve.run": _shown,
    "evolve.show": _shown,
    "evolve.list": _listed,
    "evolve.targets": _targets,
}
