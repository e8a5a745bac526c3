"""`carl presence` and `carl metrics serve`."""

from typing import Any

from carl.cli.views.parts import Arguments, Parts, View, field, line, text


def _presence(found: dict[str, Any], arguments: Arguments) -> Parts:
    yield field("Steps", f"of session {found['chain']}" if found["chain"] else "everyone's")
    if not found["has_data"]:
        yield field("R", text("no data", "yellow"), ": there are no steps to measure")
        return
    r, samples = found["kuramoto_r"], found["samples"]
    if found["source"] == "steps":
        yield field("R", text(f"{r:.3f}", "bold"), f", the mean of the last {samples} with one")
    else:
        stands_in = f" of the last {samples} steps. None carries an R, so this stands in for it"
        yield field("Success", text(f"{r:.0%}", "bold"), stands_in)
    yield field("Window", f"{found['window']} steps")
    if found["phase"]:
        yield field("Phase", found["phase"])
    if found["constant"]:
        measured = found["source"] == "steps"
        why = "R never varied, so check what measures it" if measured else "all ended the same way"
        yield field("Constant", text(why, "yellow" if measured else ""))
    shapes = {
        "phi": "phi {:.3f}",
        "cloud": "cloud {:.3f}",
        "success_rate": "{:.0%} ok",
        "latency": "{:.3g} s a step",
    }
    known = {key: value for key, value in found["channel"].items() if value is not None}
    yield field("Channel", ", ".join(shapes[key].format(value) for key, value in known.items()))
    for label, key in (("Recent", "recent_actions"), ("Denied", "recent_denials")):
        for at, step in enumerate(found[key]):
            told = f"{step['id']}  {step['actor']}  {step['action']}  {step['code'] or 'ok'}"
            yield field("" if at else label, line(told))


def _served(result: dict[str, Any], arguments: Arguments) -> Parts:
    yield text(f"Stopped serving {result['url']}")


VIEWS: dict[str, View] = {"presence": _presence, "metrics.serve": _served}
