"""`carl eval agent`."""

from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

from rich.text import Text

from carl.cli.views.parts import Arguments, Parts, View, columns, field, line, text
from carl.cli.wording import counted

Result = dict[str, Any]
WIDTH, HEIGHT = 48, 11
UNSEEN = "not seen"
_PLACES = {
    "earns_its_place": ("earns its place", "green"),
    "does_harm": ("does harm", "red"),
    "inconclusive": ("inconclusive", "yellow"),
}


def _evaluated(result: Result, arguments: Arguments) -> Parts:
    if "agents" not in result:
        yield from _listed(result)
        return
    agents = result["agents"]
    letters = {it["name"]: _letter(at) for at, it in enumerate(agents)}
    yield from _tasks(result, letters)
    for agent in agents:
        yield text("")
        yield line(f"{letters[agent['name']]}  " * (len(agents) > 1) + agent["name"], "bold")
        yield from _figures(agent)
    if result["pareto"]:
        yield from _pareto(result["pareto"], letters)
    for feature in result["features"]:
        yield from _feature(feature, letters)
    yield text("")
    yield field("Saved", line(result["folder"]))


def _letter(at: int) -> str:
    return ascii_uppercase[at] if at < len(ascii_uppercase) else "#"


def _listed(result: Result) -> Parts:
    keys = ("name", "group", "level", "summary")
    yield from columns(("task", *keys[1:]), ([it[key] for key in keys] for it in result["tasks"]))
    yield text("")
    yield from columns(("--without", "leaves out"), result["features"].items())


def _tasks(result: Result, letters: dict[str, str]) -> Parts:
    agents, rows = result["agents"], []
    for task in result["tasks"]:
        tries = [[row for row in it["attempts"] if row["task"] == task] for it in agents]
        why = next((row["reason"] for row in tries[0] if row["reason"]), "")
        rows.append([task, *map(_outcome, tries), *[why] * (len(agents) == 1)])
    headings = [*letters.values()] if len(agents) > 1 else ["result", "why"]
    yield from columns(["task", *headings], rows)


def _outcome(tries: Sequence[Result]) -> Text:
    judged = [row["passed"] for row in tries if row["passed"] is not None]
    if not judged:
        return text("error", "yellow")
    shown = f"{sum(judged)}/{len(judged)}" if len(tries) > 1 else "pass" if judged[0] else "fail"
    gamed = ", gamed" * any(row["gamed"] for row in tries)
    return text(shown + gamed, "green" if all(judged) and not gamed else "red")


def _figures(agent: Result) -> Parts:
    rate, judged = agent["pass_rate"], agent["judged"]
    if judged:
        interval = f"95% interval {rate['low']:.0%} to {rate['high']:.0%}"
        counts = f"{agent['passed']} of {judged}"
        yield field("Passed", text(f"{rate['mean']:.0%}", "bold"), f"  {counts}; {interval}")
        yield field("Cost", _cost(agent))
        yield field("Time", f"{agent['seconds']:.1f} s; {agent['seconds'] / judged:.1f} s a try")
        yield field("Wasted", _share(agent["wasted_calls"], "tool calls", "it called no tool"))
        yield field("Plans", _plans(agent))
        if agent["recovery"]:
            of = "notes passed after a plan was given up"
            yield field("Recovery", _share(agent["recovery"], of, "no plan was given up"))
        ways = (f"{way.replace('_', ' ')} {n}" for way, n in agent["gamed"]["ways"].items())
        yield field(
            "Gamed", "; ".join(filter(None, [_share(agent["gamed"], "tries"), ", ".join(ways)]))
        )
    errors = [row["error"] for row in agent["attempts"] if row["error"]]
    if errors:
        yield field("Errors", text(f"{len(errors)}, which count neither way", "yellow"))
    for error in [*{each["message"]: each for each in errors}.values()][:3]:
        yield field("", line(f"{error['message']} {error.get('hint') or ''}", "yellow"))


def _cost(agent: Result) -> str:
    if agent["turns"] is None:
        return UNSEEN
    dollars = "price unknown" if agent["cost_usd"] is None else f"${float(agent['cost_usd']):.4f}"
    tokens = f"{agent['input_tokens']:,} tokens in and {agent['output_tokens']:,} out"
    return f"{dollars}; {tokens}, in {agent['turns']} turns"


def _plans(agent: Result) -> str:
    if found := agent["plan_quality"]:
        return f"quality {found['mean']:.2f} of 1, over {counted(found['n'], 'note')}"
    return UNSEEN if agent["kind"] == "command" else "no note was judged"


def _share(found: Result | None, of_what: str, if_none: str = "") -> str:
    if found is None:
        return UNSEEN
    if not found["of"]:
        return if_none
    return f"{found['rate']:.0%}  {found['count']} of {found['of']} {of_what}"


def _pareto(pareto: Result, letters: dict[str, str]) -> Parts:
    axes = (("cost_usd", "cost", "${:.4f}"), ("seconds", "time", "{:.1f} s"))
    for axis, name, form in axes:
        points = [each for each in pareto["points"] if each[axis] is not None]
        front = pareto[f"{name}_front"]
        yield text(f"\nPass rate against the {name} of a try, on {pareto['tasks']} tasks", "bold")
        if points:
            yield from _plot(points, axis, form, front, letters)
            yield field("Front", text(", ".join(map(letters.__getitem__, front)), "green"))
        if unknown := [letters[it["agent"]] for it in pareto["points"] if it[axis] is None]:
            yield field("Not drawn", f"{', '.join(unknown)}: the {name} isn't known")
    yield text("")
    for name, found in pareto["against_best"].items():
        words = "is worse than" if found["verdict"] == "worse" else "is not shown to differ from"
        yield text(f"{letters[name]} {words} {letters[pareto['best']]}: {_gain(found)}.")


def _plot(
    points: Sequence[Result], axis: str, form: str, front: Sequence[str], letters: dict[str, str]
) -> Parts:
    """The front is a staircase: the best pass rate that each amount buys."""
    most = max(each[axis] for each in points)
    places = {
        it["agent"]: (
            round(it["pass_rate"] * (HEIGHT - 1)),
            round(it[axis] / (most or 1) * (WIDTH - 1)),
        )
        for it in points
    }
    grid = [[text(" ")] * (WIDTH + len(points)) for _ in range(HEIGHT)]
    steps = [places[name] for name in front]
    for (row, start), (above, end) in zip(steps, [*steps[1:], (0, WIDTH - 1)], strict=True):
        for y, x in [
            *((row, x) for x in range(start, end + 1)),
            *((y, end) for y in range(row, above)),
        ]:
            grid[y][x] = text("·", "green")
    for name, (y, x) in places.items():
        # Two in one place stand side by side.
        x = next(at for at in range(x, len(grid[y])) if grid[y][at].plain in " ·")
        grid[y][x] = text(letters[name], "bold green" if name in front else "bold")
    for y in reversed(range(HEIGHT)):
        label = f"{y / (HEIGHT - 1):.0%}" if y % 5 == 0 else ""
        yield Text.assemble((f"{label:>5} │", "dim"), *grid[y])
    yield text(f"{'':>5} └{'─' * WIDTH}", "dim")
    yield text(f"{'':>7}0{form.format(most):>{WIDTH - 1}}", "dim")


def _gain(found: Result) -> str:
    if not found["n"]:
        return "no task was judged for both"
    gain = f"{100 * found['gain']:+.0f} points on {counted(found['n'], 'task')}"
    if found["n"] < 2:
        return gain
    return f"{gain}; 95% interval {100 * found['low']:+.0f} to {100 * found['high']:+.0f}"


def _feature(feature: Result, letters: dict[str, str]) -> Parts:
    found, tokens = feature["comparison"], feature["tokens"]
    verdict, colour = _PLACES[feature["verdict"]]
    yield text(f"\n{feature['feature']}, for {letters[feature['agent']]}", "bold")
    yield field("Verdict", text(verdict, f"bold {colour}"))
    yield field("With it", _gain(found))
    yield field("Costs", "not counted" if tokens is None else f"{tokens} tokens in each request")
    if feature["verdict"] == "inconclusive":
        yield field("", "So few tasks show neither that it helps nor that it can go.")


VIEWS: dict[str, View] = {"eval.agent": _evaluated}
