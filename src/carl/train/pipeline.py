"""A run from its loaded model to its verdict. Each part is skipped if it is already on disk."""

import resource
import sys
import time
from dataclasses import asdict
from typing import Any

from carl.engine.policy import Policy
from carl.engine.types import Lora, ModelSpec
from carl.evals.evaluate import Evaluator, Result, mean_score
from carl.evals.gate import Rules, judge
from carl.evals.scorers import BuiltIn
from carl.runtime import registry
from carl.runtime.runs import FORMAT
from carl.train import provenance
from carl.train.health import TRAP, TRAP_ADVICE
from carl.train.journal import Journal
from carl.train.plan import Plan
from carl.train.progress import Progress
from carl.train.trainer import CHECKPOINT, Trainer
from carl_core.errors import CarlError
from carl_core.files import atomic_path, read_lines, write_json, write_lines
from carl_core.hashing import derive_seed

BASELINE = "eval_baseline.jsonl"
CANDIDATE = "eval_candidate.jsonl"
TELEMETRY = "telemetry.json"
MANY_CUT, NEARLY_ALL_CUT = 0.2, 0.9


def carry_out(plan: Plan, journal: Journal, device: str) -> dict[str, Any]:
    """Returns the fields that finish the run's record."""
    began = time.monotonic()
    policy = _load(plan, journal, device)
    loaded = time.monotonic()
    settings = plan.config.eval
    assert settings.max_new_tokens
    scorer = plan.scorers.get(str(settings.scorer))
    evaluator = Evaluator(policy, plan.encoder, scorer, settings.max_new_tokens)
    trainer = Trainer(plan, policy, evaluator, journal)
    gate = None
    try:
        baseline = _baseline(plan, evaluator, journal) if "test" in plan.sets else None
        trainer.train()
        with atomic_path(
            journal.run.path / ("adapter" if plan.config.model.lora else "model")
        ) as to:
            policy.save(to)
            plan.encoder.chat.save(to)
        if baseline:
            candidate = _test(plan, evaluator, journal, "Evaluating the trained model")
            write_lines(journal.run.path / CANDIDATE, map(asdict, candidate))
            gate = _judge(plan, evaluator, journal, baseline, candidate)
    finally:
        seconds = journal.run.read().get("seconds", 0) + time.monotonic() - loaded
        journal.run.update(seconds=seconds)
        times = {"load_seconds": loaded - began, "work_seconds": seconds}
        write_json(journal.run.path / TELEMETRY, _telemetry(trainer.progress, policy) | times)
    return _ending(trainer.progress, gate)


def tidy(journal: Journal) -> None:
    """Once a run is recorded as finished, nothing can resume from its checkpoint."""
    (journal.run.path / CHECKPOINT).unlink(missing_ok=True)


def _load(plan: Plan, journal: Journal, device: str) -> Policy:
    model, training, chat = plan.config.model, plan.config.training, plan.encoder.chat
    surface = provenance.read(journal.run)
    # What was chosen for the run before is chosen again, so that resuming changes no result.
    earlier = surface["engine"] or {}
    journal.say("activity", f"Loading {model.base}")
    policy = Policy(
        ModelSpec(
            model.base,
            earlier.get("model_commit") or model.revision,
            Lora(**model.lora.model_dump()) if model.lora else None,
            model.start_adapter,
            earlier.get("dtype", model.dtype),
            device,
            derive_seed(training.seed, "adapter"),
        ),
        chat.stop_ids,
        chat.context,
        token_budget=training.token_budget or earlier.get("token_budget"),
        plain=training.engine == "plain",
    )
    engine = policy.describe()
    if changed := [key for key in earlier if earlier[key] != engine.get(key)]:
        message = f"Resumed with another {', '.join(changed)}, so rounding may differ."
        journal.warn("carl.run.drift", message)
    write_json(journal.run.path / provenance.SURFACE, surface | {"engine": engine})
    journal.say(
        "info",
        f"Training {engine['trainable_parameters']:,} of {engine['parameters']:,} parameters on "
        f"{engine['device']} in {engine['dtype']}, on the {engine['path']} path.",
    )
    if policy.plain_reason:
        journal.warn(
            "carl.engine.plain_path",
            f"This model takes the plain path, which is correct but slower: {policy.plain_reason}.",
        )
    return policy


def _test(plan: Plan, evaluator: Evaluator, journal: Journal, activity: str) -> list[Result]:
    rows = plan.sets["test"].rows
    return evaluator(
        rows, lambda done: journal.say("activity", f"{activity}: {done}/{len(rows)} held-out rows")
    )


def _baseline(plan: Plan, evaluator: Evaluator, journal: Journal) -> list[Result]:
    """Taken first, while the weights are still the starting ones."""
    path = journal.run.path / BASELINE
    if path.exists():
        return [Result(**line) for line in read_lines(path)[0]]
    results = _test(plan, evaluator, journal, "Evaluating the starting model")
    if mean_score(results) is None:
        raise CarlError(
            "carl.eval.no_scores",
            f"No held-out row got a score ({results[0].error or 'None or NaN'}).",
            "Check eval.scorer.",
        )
    write_lines(path, map(asdict, results))
    return results


def _judge(
    plan: Plan,
    evaluator: Evaluator,
    journal: Journal,
    baseline: list[Result],
    candidate: list[Result],
) -> dict[str, Any]:
    settings = plan.config.eval
    rules = Rules(
        settings.gate,
        evaluator.higher_is_better,
        settings.min_gain,
        settings.margin,
        settings.discontinuity,
        checks_answers=isinstance(evaluator.scorer, BuiltIn),
    )
    test_set = plan.describe_data()["test"]["rows_hash"]
    gate = judge(baseline, candidate, rules)
    if evaluator.scorer:
        _warn_of_cut_replies(gate, evaluator.scorer.name, evaluator.max_new_tokens, journal)
    return gate | {
        "scorer": evaluator.scorer.name if evaluator.scorer else settings.scorer,
        "test_set": test_set,
        "test_set_uses": registry.count_test_set_use(test_set, journal.run),
    }


def _warn_of_cut_replies(gate: dict[str, Any], scorer: str, limit: int, journal: Journal) -> None:
    before, after = (1 - gate[when]["stop_rate"] for when in ("before", "after"))
    if scorer != "exact" and max(before, after) > MANY_CUT:
        journal.warn(
            "carl.eval.cut_off",
            f"{before:.0%} of the replies before training and {after:.0%} after were cut off at "
            f"{limit} tokens, which can change their scores. Try a higher eval.max_new_tokens.",
        )
    if after > NEARLY_ALL_CUT:
        journal.warn(
            "carl.eval.never_stops",
            f"The trained model ends only {1 - after:.0%} of its replies. Train for longer; or, if "
            "this is a base model with untrained chat tokens, use its instruct version or set "
            "model.lora to null.",
        )


def _ending(progress: Progress, gate: dict[str, Any] | None) -> dict[str, Any]:
    """A run that ended in the trap fails, unless the held-out rows show it to be better anyway."""
    trapped = any(stage["stopped_by"] == "coherence_trap" for stage in progress.finished_stages)
    if trapped and gate is None:
        raise CarlError(TRAP, "The run stayed in the coherence trap, and was stopped.", TRAP_ADVICE)
    if trapped and gate and not gate["passed"]:
        gate["fails_run"] = True
        gate["reasons"].append("Training was stopped in the coherence trap.")
    status = "gate_failed" if gate and gate["fails_run"] else "completed"
    return {"status": status, "gate": gate, "stages": progress.finished_stages}


def _telemetry(progress: Progress, policy: Policy) -> dict[str, Any]:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "format": FORMAT,
        "steps": progress.step,
        "train_seconds": progress.train_seconds,
        "tokens_computed": progress.tokens_computed,
        "tokens_without_sharing": progress.plain_tokens,
        "phase_steps": progress.phase_steps,
        "peak_memory_bytes": peak if sys.platform == "darwin" else peak * 1024,
        "peak_device_bytes": policy.peak_device_bytes(),
    }
