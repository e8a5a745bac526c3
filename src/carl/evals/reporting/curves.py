"""The report's curves, and what the contraction probe makes of them."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from carl.evals.reporting import charts, measuring
from carl.evals.reporting.markup import Html, counted, facts, own, tag
from carl.evals.reporting.reading import Line, Stored, number

DRAWN = (
    ("reward", "Reward", ""),
    ("phi", "Phi", ""),
    ("entropy", "Entropy, in nats", ""),
    ("tied", "Share of groups tied", "A tied group teaches nothing."),
    ("kl", "KL from the reference", ""),
    ("margin", "Preference margin", ""),
    ("accuracy", "Share of pairs ranked right", ""),
    ("grad_norm", "Gradient norm", ""),
)
AXES = ". Steps run left to right, and each chart has its own scale."
GRPO_LOSS = "Near zero is normal: go by the reward."


def section(stored: Stored) -> Iterator[Html]:
    history = stored.history
    stages = [[*lines] for _, lines in groupby(history, _stage)]
    spans = (
        f"{str(lines[0].get('stage')).upper()}, steps {lines[0]['step']} to {lines[-1]['step']}"
        for lines in stages
    )
    size = charts.steps_to_a_point(len(history))
    thinned = f" A point is the mean of up to {size} steps, and the band is their range."
    yield tag("p.note", own("; ".join(spans)), AXES, thinned * (size > 1))
    figures: list[Html] = []
    # Each method has a loss of its own, on its own scale.
    for method in dict.fromkeys(str(line.get("stage")) for line in history):
        of_method = [lines for lines in stages if str(lines[0].get("stage")) == method]
        figures += _figure(
            of_method, "loss", f"{method.upper()} loss", GRPO_LOSS * (method == "grpo")
        )
    figures += _figure([stored.validations], "score", "Score on the dev rows", "")
    for drawn in DRAWN:
        figures += _figure(stages, *drawn)
    yield tag("div.figures", figures)
    if (sampled := measuring.in_training(history))["steps"]:
        yield facts(_coherence(sampled, measuring.contraction(history)))


def _stage(line: Line) -> tuple[object, object]:
    return line.get("stage_index"), line.get("stage")


def _figure(stages: Sequence[Sequence[Line]], key: str, title: str, note: str) -> Iterator[Html]:
    found = [[(it["step"], number(it[key])) for it in lines if key in it] for lines in stages]
    kept = [[(step, value) for step, value in each if value is not None] for each in found]
    if not (points := [point for each in kept for point in each]):
        return
    course = f"first {points[0][1]:z.3g}, last {points[-1][1]:z.3g}"
    if missing := sum(map(len, found)) - len(points):
        note += f" Not drawn: {counted(missing, 'step')} with no finite value."
    yield tag(
        "figure",
        tag("figcaption", tag("b", title), " ", tag("span", course)),
        charts.line_chart([each for each in kept if each], f"{title} by step, {course}"),
        tag("p.note", note) if note else None,
    )


def _coherence(sampled: Line, probed: Line) -> Iterator[tuple[str, str]]:
    yield "Mean phi", f"{sampled['mean_phi']:.3f}, over {counted(sampled['steps'], 'GRPO step')}"
    if sampled["crystallizations"] is not None:
        yield "Crystallizations", f"{sampled['crystallizations']:,} in the sampled replies"
    said = probed["reason"]
    if probed["q_hat"] is not None:
        said = (
            f"{'Holds' if probed['holds'] else 'Does not hold'}: q_hat is {probed['q_hat']:.3f} "
            f"(95% interval {probed['low']:.3f} to {probed['high']:.3f}) over the last "
            f"{probed['points']} (phi, cloud) points. {said}"
        )
    yield "Contraction", said
