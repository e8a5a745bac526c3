"""What a history shows, in plain words. Each stage is judged by itself."""

import math
from collections.abc import Iterator
from typing import Any

from carl.evals.observing import level_rules, own, sampling_rules
from carl.evals.observing.finding import Finding, number
from carl.evals.observing.history import History, Stage
from carl_core.curves import largest_jump, noise

LEAST_POINTS = 8
LONG_ENOUGH = 30
"""Steps, before a flat curve is called flat."""
_NEEDS = {
    "tied groups": ("tied", "reward_std"),
    "collapse": ("entropy", "phi"),
    "truncation": ("truncated",),
}


def findings(history: History) -> list[dict[str, Any]]:
    """Problems first. `healthy` is said only of a history that has none, in any stage."""
    stages: list[Stage | None] = [*history.stages] or [None]
    found = [
        (index, each)
        for index, stage in enumerate(stages)
        for each in _of_stage(stage, [*_of_ending(history)] * (index == len(stages) - 1))
    ]
    if any(each.level == "problem" for _, each in found):
        found = [(index, each) for index, each in found if each.kind != "healthy"]
    found.sort(key=lambda pair: ("problem", "ok", "note").index(pair[1].level))
    return [
        {
            "code": f"carl.observe.{each.kind}",
            "message": _where(history, index) + each.message(ours=history.kind == own.KIND),
            "level": each.level,
            "stage_index": index,
        }
        for index, each in found
    ]


def _where(history: History, index: int) -> str:
    if len(history.stages) < 2:
        return ""
    name = history.stages[index].name
    return f"Stage {index + 1}{f' ({name})' if name else ''}: "


def _of_ending(history: History) -> Iterator[Finding]:
    """What our own trainer saw, and no curve holds."""
    if history.diverged:
        step = history.stages[-1].last_step + 1 if history.stages else 1
        yield Finding("divergence", f"Training stopped at step {step}. {history.diverged}")
    elif history.cut_short:
        evidence = f"The run {history.cut_short} before it had finished."
        advice = f"`carl run show {history.run_id}` says more, and how to go on."
        yield Finding("unfinished", evidence, advice=advice)
    if (held_out := history.held_out or {}).get("collapsed"):
        evidence = "On the held-out rows, the model gives one answer to nearly every prompt."
        advice = "Try a lower training.learning_rate, and check that the rows' answers vary."
        yield Finding("collapse", evidence, advice=advice)
    elif held_out.get("verdict") == "worse":
        evidence = "On the held-out rows, the model is worse than before training."
        yield Finding("worse", evidence, advice=f"`carl run show {history.run_id}` has the scores.")


def _of_stage(stage: Stage | None, ending: list[Finding]) -> list[Finding]:
    if not stage:
        advice = "Look again once it has taken some."
        return ending or [Finding("too_little_data", "No steps are logged yet.", "note", advice)]
    stalls = [*sampling_rules.stalls(stage)]
    found = [
        *level_rules.divergence(stage, collapsed=any(it.kind == "collapse" for it in stalls)),
        *stalls,
        *sampling_rules.truncation(stage),
        *level_rules.overfitting(stage),
    ]
    found += [each for each in ending if all(each.kind != other.kind for other in found)]
    if all(each.level != "problem" or each.kind == "unfinished" for each in found):
        found.append(_without_faults(stage))
    return [*found, *sampling_rules.loss_near_zero(stage)]


def _without_faults(stage: Stage) -> Finding:
    curve, name = stage[stage.measure], stage.measure
    if sampling_rules.lacks_its_reward(stage):
        evidence = "Too little to judge: the loss begins at about zero, and the log has no reward."
        advice = "For GRPO, log it as `reward`. For SFT, check that any tokens are trained on."
        return Finding("too_little_data", evidence, "note", advice)
    if len(curve) < LEAST_POINTS:
        evidence = f"Too little to judge: it takes {LEAST_POINTS} values of the {name}, and the log"
        advice = "Train for longer, or log more often."
        return Finding("too_little_data", f"{evidence} has {len(curve)}.", "note", advice)
    width = max(2, len(curve) // 5)
    first, last = curve.first(width), curve.last(width)
    gain = last - first if stage.is_rl else first - last
    doubt = 2 * noise(curve.values) * math.sqrt(2 / width)
    moved = f"from {number(first)} to {number(last)} (means of {width} points at each end)"
    if is_clear := abs(gain) > max(doubt, 0.01 * abs(first)):
        trend = f"The {name} {'rose' if last > first else 'fell'} {moved}."
    else:
        trend = f"The {name} went {moved}, which is no clear change."
    stands = sampling_rules.standing(stage)
    has_room = not stands or stands.is_short(sampling_rules.SOLVED) or not stands.known
    size = max(abs(first), abs(last)) if not stands or not stands.known else stands.best
    # Flat is a claim too, so even the most that the noise could hide must be little.
    flat = has_room and gain <= doubt and gain + doubt <= 0.05 * size
    if has_room and gain < -max(2 * doubt, 0.05 * size):
        advice = "That is the wrong way: try a lower learning rate, and check the data."
        return Finding("no_progress", f"It is not learning. {trend}", advice=advice)
    if flat and curve.steps[-1] - curve.steps[0] >= LONG_ENOUGH - 1:
        return Finding("no_progress", f"It is not learning. {trend}")
    if has_room and gain < -max(doubt, 0.05 * size):
        evidence = f"Too little to judge. {trend} That is the wrong way, but may yet be noise."
        return Finding("too_little_data", evidence, "note", "Look again after more steps.")
    if flat and not stage.is_rl:
        evidence = f"Too little to judge. {trend} It may still be warming up."
        return Finding("too_little_data", evidence, "note", "Look again after more steps.")
    opening = "No sign of trouble" + ", nor yet of learning" * (has_room and not is_clear)
    signs = " ".join(sampling_rules.early_signs(stage)) if has_room else ""
    if signs and not is_clear:
        evidence = f"Too little to judge. {trend} {signs}"
        return Finding("too_little_data", evidence, "note", "Look again after more steps.")
    evidence = f"{opening}. {trend} {signs}".rstrip() + _spike(stage) + _unchecked(stage)
    return Finding("healthy", evidence, "ok")


def _spike(stage: Stage) -> str:
    if stage.is_rl:
        return ""
    loss = stage["loss"]
    jump, at = largest_jump(loss.values)
    if at is None or jump < 1:
        return ""
    return f" It spiked to {number(loss.values[at])} at step {loss.steps[at]}."


def _unchecked(stage: Stage) -> str:
    needs = (_NEEDS if stage.is_rl else {}) | {"overfitting": ("eval_loss", "eval_score")}
    missing = [name for name, any_of in needs.items() if all(len(stage[it]) < 2 for it in any_of)]
    return f" Not checked, as the log lacks the numbers: {', '.join(missing)}." if missing else ""
