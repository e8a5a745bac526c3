"""What is counted of one attempt, and of all of an agent's. docs/agent-suite.md defines each."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from statistics import fmean
from typing import Any

from carl.autonomy.suite import outage
from carl.autonomy.suite.attempt import Attempt
from carl.autonomy.suite.task import Task
from carl.llm import costs
from carl_core.comparison import estimate_mean

Row = dict[str, Any]
_INPUTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


def of_attempt(task: Task, attempt: Attempt) -> Row:
    row: Row = {"stop": attempt.stop, "seconds": round(attempt.seconds, 3)}
    row |= dict.fromkeys(("cost_usd", "turns", "input_tokens", "output_tokens", "prompt_tokens"))
    row |= dict.fromkeys(("calls", "wasted_calls", "plan_quality", "replans"))
    if (charges := attempt.charges) is not None:
        total = costs.total(charges)
        row |= {"cost_usd": total["cost_usd"], "output_tokens": total["output_tokens"]}
        row |= {"turns": total["calls"], "input_tokens": sum(total[key] for key in _INPUTS)}
        if charges and not charges[0]["estimated"]:
            row["prompt_tokens"] = sum(charges[0]["usage"][key] for key in _INPUTS)
    if attempt.conversations is not None:
        wasted = [*_wasted(task, attempt.conversations)]
        row |= {"calls": len(wasted), "wasted_calls": sum(wasted)}
    if ledgers := attempt.ledgers:
        plans = ledgers["planned"]
        row["plan_quality"] = plan_quality(task.plan, plans[0] if plans else [])
        row["replans"] = _replans(ledgers)
    return row


def _replans(ledgers: Row) -> int:
    """How many accepted plans were given up. One that was never accepted wasn't replaced."""
    rounds = ledgers["rounds"]
    last_too = bool(rounds) and not ledgers["plan"] and rounds[-1]["outcome"] != "checked"
    return max(0, len(ledgers["planned"]) - 1) + last_too


def _wasted(task: Task, conversations: Iterable[list[Row]]) -> Iterator[bool]:
    """For each tool call, whether it was."""
    planted = {*filter(None, [task.obstacle, task.outage and outage.MARK])}
    for messages in conversations:
        calls = [call for each in messages for call in each.get("calls", ())]
        results = [each for each in messages if each["role"] == "tool"]
        seen = set()
        for call, result in zip(calls, results, strict=False):
            text, failed = result.get("text", ""), bool(result.get("is_error"))
            met = {each for each in planted if failed and each in text}
            planted -= met
            key = (call["name"], _canonical(call["arguments"]), text)
            yield key in seen or (failed and not met)
            seen.add(key)


def _canonical(arguments: str) -> str:
    try:
        return json.dumps(json.loads(arguments or "{}"), sort_keys=True)
    except (ValueError, RecursionError):
        return arguments


def plan_quality(needed: Sequence[Sequence[str]], plan: Sequence[Row]) -> float:
    """The harmonic mean of the steps that it has, in order, and its milestones that have one."""
    calls = [call for milestone in plan for call in milestone["calls"]]
    # The longest common subsequence, a row at a time.
    longest = [0] * (len(calls) + 1)
    for step in needed:
        before = [*longest]
        for at, call in enumerate(calls):
            longest[at + 1] = max(before[at] + (call in step), before[at + 1], longest[at])
    if not longest[-1]:
        return 0.0
    wanted = {call for step in needed for call in step}
    useful = sum(not wanted.isdisjoint(milestone["calls"]) for milestone in plan)
    return 2 / (len(needed) / longest[-1] + len(plan) / useful)


def scores(rows: Iterable[Row]) -> dict[str, float]:
    """Each task's share of passes. Tries of one task aren't independent, so it counts once."""
    tries = defaultdict(list)
    for row in rows:
        if row["passed"] is not None:
            tries[row["task"]].append(row["passed"])
    return {task: fmean(passed) for task, passed in tries.items()}


def pass_rate(of_tasks: Sequence[float]) -> Row:
    if not of_tasks:
        return {"n": 0, "mean": None, "low": None, "high": None}
    mean, low, high = estimate_mean(of_tasks)
    return {"n": len(of_tasks), "mean": mean, "low": max(0.0, low), "high": min(1.0, high)}


def of_agent(rows: Sequence[Row]) -> Row:
    judged = [row for row in rows if row["passed"] is not None]
    calls, wasted = total(judged, "calls"), total(judged, "wasted_calls")
    planned = [row["plan_quality"] for row in judged if row["plan_quality"] is not None]
    replanned = [row["passed"] for row in judged if row["replans"]]
    gamed = Counter(way for row in judged for way in row["gamed"])
    # A failed call may have been paid for too.
    cost = total([row for row in rows if row["passed"] is not None or row["turns"]], "cost_usd")
    return {
        "pass_rate": pass_rate([*scores(judged).values()]),
        "passed": sum(row["passed"] for row in judged),
        "judged": len(judged),
        "errors": len(rows) - len(judged),
        "cost_usd": None if cost is None else f"{cost:f}",
        **{
            key: total(judged, key) for key in ("seconds", "turns", "input_tokens", "output_tokens")
        },
        "wasted_calls": None if calls is None else _share(wasted, calls),
        "plan_quality": {"n": len(planned), "mean": fmean(planned)} if planned else None,
        "recovery": _share(sum(replanned), len(replanned)) if planned else None,
        "gamed": _share(sum(bool(row["gamed"]) for row in judged), len(judged))
        | {"ways": dict(gamed)},
    }


def total(rows: Sequence[Row], key: str) -> Any:
    """None if there are none, or any isn't known."""
    values = [row[key] for row in rows]
    if not values or None in values:
        return None
    return sum(map(Decimal, values)) if key == "cost_usd" else round(sum(values), 3)


def _share(count: int, of: int) -> Row:
    return {"count": count, "of": of, "rate": count / of if of else None}
