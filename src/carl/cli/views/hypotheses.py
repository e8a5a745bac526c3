"""`carl hypothesize`, and `carl infer --propose-hypothesis`."""

from typing import Any

from carl.cli.views.parts import Arguments, Parts, View, field, line, text
from carl.cli.views.sessions import dollars

_BY = {"model": "the chat model's guess", "rules": "a rule of thumb", "agent": "an agent's guess"}
_OVER = {"gain": "the same training without the change", "lift": "the untrained model"}
_MAIN = ("method", "steps", "epochs", "learning_rate", "rewards")
_LOSSES = ("loss", "log_loss", "bits_per_character")
_STYLES = {"held": "bold green", "refuted": "bold red", "undecided": "bold yellow"}


def _predicted(claim: dict[str, Any], scorer: str) -> str:
    value, metric = claim["predicted"], claim["metric"]
    if metric == "score":
        words = f"a held-out score of at {'most' if scorer in _LOSSES else 'least'} {value:g}"
    else:
        words = f"{f'a gain of at least {value:g}' if value else 'some gain'} over {_OVER[metric]}"
    by = _BY.get(claim["predicted_by"])
    return f"{words}, by {scorer}" + f" ({by})" * bool(by)


def _judged(found: dict[str, Any]) -> Parts:
    claim = found["hypothesis"]
    yield field("Run", f"{found['run_id']}: ", line(claim["statement"]))
    yield field("Predicted", line(_predicted(claim, found["scorer"])))
    if measured := found["measured"]:
        value, low, high = (
            "?" if measured[key] is None else f"{measured[key]:z.3f}"
            for key in ("value", "low", "high")
        )
        against = f", against run {found['against']}" * bool(found["against"])
        interval = f"(95% interval {low} to {high}) on {measured['n']} rows"
        yield field("Measured", f"{value} {interval}{against}")
    outcome = found["outcome"]
    yield field("Outcome", text(outcome, _STYLES[outcome]), ". ", line(found["why"]))


def _value(value: object) -> str:
    return "none" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def _worth_showing(changes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Another method brings or drops dozens of keys, most of them at their defaults."""
    if not any(each["key"].endswith(".method") for each in changes):
        return changes
    return [
        each
        for each in changes
        if None not in (each["from"], each["to"])
        or not each["key"].startswith("training.")
        or (each["to"] is not None and each["key"].endswith(_MAIN))
    ]


def _hypothesis(result: dict[str, Any], arguments: Arguments) -> Parts:
    if "outcome" in result:
        yield from _judged(result)
        return
    if earlier := (result["facts"] or {}).get("prediction"):
        yield from (*_judged(earlier), text(""))
    claim = result["hypothesis"]
    yield field("Idea", line(claim["statement"], "bold"))
    if claim["reason"]:
        yield field("Because", line(claim["reason"]))
    for at, each in enumerate(_worth_showing(result["changes"])):
        change = f"{each['key']}: {_value(each['from'])} -> {_value(each['to'])}"
        yield field("" if at else "Changes", line(change))
    yield field("Predicts", line(_predicted(claim, result["scorer"])))
    if result["cost"]["calls"]:
        yield field("Cost", dollars(result["cost"]["cost_usd"]))
    yield field("Test it", line(result["command"]))
    yield field("Then", "carl hypothesize --check last")


VIEWS: dict[str, View] = {"hypothesize": _hypothesis, "infer": _hypothesis}
