"""What to try after a run, by rules of thumb. The most pressing comes first."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from carl.evals.scorers import LIKELIHOODS, LOWER_IS_BETTER, PASS_FAIL
from carl.train.keys import Keys, scaled

MOVED = 0.1
"""A curve has moved if it changed by this share of its size."""
LEARNED = 0.05
"""A loss that is under this share of where it began has nothing left to teach."""
NEARLY_PERFECT = 0.98
Facts = dict[str, Any]


@dataclass(frozen=True)
class Prediction:
    metric: Any
    value: float
    by: Any


@dataclass(frozen=True)
class Idea:
    statement: str
    assignments: list[str]
    reason: str | None = None
    prediction: Prediction | None = None


def ideas(facts: Facts, keys: Keys) -> Iterator[Idea]:
    for rules in (_faults, _elsewhere, _curves, _otherwise):
        for idea in rules(facts, keys):
            if idea.assignments:
                yield replace(idea, prediction=idea.prediction or _modest(facts["held_out"]))


def rests_on_test_rows(idea: Idea, facts: Facts, keys: Keys) -> bool:
    """Whether the rules need the scores on them to come to this idea."""
    blind = ideas(facts | {"held_out": None, "evaluation": None}, keys)
    return all((each.assignments, each.reason) != (idea.assignments, idea.reason) for each in blind)


def _modest(found: Facts | None) -> Prediction:
    """Rules can't forecast, so they claim the least that would matter: the run's own margin."""
    if not found:
        return Prediction("lift", 0.0, "rules")
    return Prediction("gain", float(f"{max(found['margin'], -found['gain'] / 2):.2g}"), "rules")


def _gentler(keys: Keys, reason: str) -> Idea:
    statement = "A quarter of the learning rate will do better"
    return Idea(statement, scaled(keys, "learning_rate", 0.25), reason)


def _longer(keys: Keys, reason: str) -> Idea:
    return Idea("Training twice as long will do better", scaled(keys, "steps", 2), reason)


def _dropout(keys: Keys, reason: str) -> Idea:
    fits = keys.get("model.lora.dropout") == 0 and keys.get("training.method") == "sft"
    return Idea("Dropout will do better", ["model.lora.dropout=0.1"] * fits, reason)


def _faults(facts: Facts, keys: Keys) -> Iterator[Idea]:
    found, warnings, dev = facts["held_out"], facts["warnings"], facts["dev_scores"]
    if "carl.train.diverged" in warnings:
        yield _gentler(keys, "Training diverged.")
    if {"carl.train.coherence_trap", "carl.train.tied_groups"} & {*warnings}:
        reason = (
            "The completions in a group got the same reward, so GRPO had nothing to learn from."
        )
        yield Idea("Hotter sampling will do better", scaled(keys, "temperature", 1.3), reason)
        yield Idea("Larger groups will do better", scaled(keys, "group_size", 2), reason)
    if "carl.eval.chosen_less_likely" in warnings:
        reason = "The chosen replies became less likely too."
        yield Idea("Twice the beta will do better", scaled(keys, "beta", 2), reason)
    if "carl.config.long_warmup" in warnings:
        reason = "The warm-up outlasted the run, so the learning rate was never reached."
        yield Idea("A shorter warm-up will do better", ["training.warmup=0.1"], reason)
    if found and len(dev) > 2:
        sign = -1 if found["scorer"] in LOWER_IS_BETTER else 1
        best, last = max(dev, key=lambda each: sign * each["score"]), dev[-1]
        if best is not dev[0] and sign * (best["score"] - last["score"]) > found["margin"]:
            reason = (
                f"The dev score was {best['score']:.3g} at step {best['step']}, and ended at "
                f"{last['score']:.3g}."
            )
            yield Idea(
                "Keeping the best weights will do better", ["training.keep_best=true"], reason
            )
    if found and found["verdict"] == "worse":
        scores = f"{found['baseline']:.3g} to {found['candidate']:.3g}"
        yield _gentler(keys, f"Training made the held-out {found['scorer']} worse: from {scores}.")


def _falls_short(facts: Facts) -> bool:
    """Whether an evaluation on other rows is clearly worse than the run's own."""
    own, other = facts["held_out"], facts.get("evaluation")
    if not (own and other and own["scorer"] == other["scorer"]):
        return False
    sign, best = (1, other["high"]) if other["higher_is_better"] else (-1, other["low"])
    return best is not None and bool(sign * (own["candidate"] - best) > own["margin"])


def _elsewhere(facts: Facts, keys: Keys) -> Iterator[Idea]:
    if not (other := facts.get("evaluation")):
        return
    where = f"In evaluation {other['run_id']}"
    if other["collapsed"]:
        yield _gentler(keys, f"{where} the model gives one answer to nearly every prompt.")
    if _falls_short(facts):
        reason = (
            f"{where} the {other['scorer']} score is {other['mean']:.3g}, against "
            f"{facts['held_out']['candidate']:.3g} on the run's own test rows."
        )
        yield _dropout(keys, reason)


def _curves(facts: Facts, keys: Keys) -> Iterator[Idea]:
    found = facts["held_out"] or {}
    perfect = found.get("scorer") in PASS_FAIL and found["candidate"] >= NEARLY_PERFECT
    if perfect and not _falls_short(facts):
        reason = f"It scores {found['candidate']:.0%}, so there is only time left to win."
        kept = Prediction("score", round(found["candidate"] - 0.1, 2), "rules")
        yield Idea(
            "Half the training will do nearly as well", scaled(keys, "steps", 0.5), reason, kept
        )
    for curve in (each for each in facts["curves"] if len(each["means"]) >= 3):
        yield from _shape(curve, keys, found)
    if found and found["scorer"] not in LIKELIHOODS and found["stop_rate"] < 0.5:
        yield _longer(keys, f"Only {found['stop_rate']:.0%} of the replies end in time.")
    if found.get("collapsed"):
        yield _gentler(keys, "The model gives one answer to nearly every prompt.")


def _shape(curve: Facts, keys: Keys, found: Facts) -> Iterator[Idea]:
    means, sign = curve["means"], -1 if curve["measure"] == "loss" else 1
    first, late, last = means[0], means[-1 - len(means) // 3], means[-1]
    name = f"The {curve['method'].upper()} {curve['measure']}"
    whole = f"from {first:.3g} to {last:.3g} in {curve['steps']} steps"

    def progress(since: float) -> float:
        return float(sign * (last - since) / (max(abs(since), abs(last)) or 1))

    if progress(first) < -MOVED:
        yield _gentler(keys, f"{name} went the wrong way, {whole}.")
    elif sign < 0 and last < LEARNED * first:
        yield _dropout(keys, f"{name} fell {whole}: the training rows are learned by heart.")
    elif progress(first) < MOVED:
        # A reward that starts at its best has nowhere to go.
        if sign < 0 or last < 1 - MOVED:
            faster = scaled(keys, "learning_rate", 3)
            reason = f"{name} hardly moved, {whole}."
            yield Idea("Three times the learning rate will do better", faster, reason)
    elif progress(late) > MOVED / 2:
        yield _longer(
            keys, f"{name} was still improving at the end, from {late:.3g} to {last:.3g}."
        )
    elif not found.get("collapsed"):
        reason = f"{name} levelled off at {last:.3g}, so the adapter may be too small."
        wider = [*scaled(keys, "rank", 2), *scaled(keys, "alpha", 2)]
        yield Idea("Twice the rank will do better", wider, reason)


def _otherwise(facts: Facts, keys: Keys) -> Iterator[Idea]:
    found = facts["held_out"]
    if found and found["verdict"] == "better":
        seed = 1 + max(value for key, value in keys.items() if key.endswith(".seed"))
        reason = "The run is better than the untrained model, but one seed may be luck."
        again = Prediction("lift", float(f"{found['gain'] / 2:.2g}"), "rules")
        statement = "Another seed will keep at least half of the gain"
        yield Idea(statement, [f"training.seed={seed}"], reason, again)
    steps = sum(each["steps"] for each in facts["curves"])
    shown = f"the verdict is {found['verdict']}" if found else "there is no verdict"
    if other := facts.get("evaluation"):
        shown += f", evaluation {other['run_id']} scored {other['mean']:.3g}"
    yield _longer(keys, f"After {steps} steps {shown}, and nothing points to a cause.")
