"""A run from its loaded model to its verdict. Each part is skipped if it is already on disk."""

import resource
import sys
import time
from typing import Any

from carl.engine.hardware import usable_cores, using_threads
from carl.engine.policy import Policy
from carl.engine.types import Lora, ModelSpec
from carl.runtime.journal import Journal
from carl.runtime.runs import FORMAT, SURFACE
from carl.train.plan import Plan
from carl.train.progress import Progress
from carl.train.schema import Training
from carl.train.trainer import CHECKPOINT, Trainer
from carl.train.verdict import Verdict
from carl_core.errors import CarlError
from carl_core.files import atomic_path, write_json
from carl_core.hashing import derive_seed
from carl_core.trap import TRAP, TRAP_ADVICE

TELEMETRY = "telemetry.json"


def carry_out(plan: Plan, journal: Journal, device: str) -> dict[str, Any]:
    """Returns the fields that finish the run's record."""
    with using_threads(plan.config.training.threads):
        return _carry_out(plan, journal, device)


def _carry_out(plan: Plan, journal: Journal, device: str) -> dict[str, Any]:
    began = time.monotonic()
    policy = _load(plan, journal, device)
    loaded = time.monotonic()
    trainer, verdict = Trainer(plan, policy, journal), Verdict(plan, policy, journal)
    gate, failed = None, True
    try:
        verdict.take_baselines()
        trainer.train()
        result = journal.run.path / ("adapter" if plan.config.model.lora else "model")
        with atomic_path(result) as folder:
            policy.save(folder)
            plan.encoder.chat.save(folder)
        gate, failed = verdict.judge(), False
    finally:
        verdict.book_judges()
        seconds = journal.run.read().get("seconds", 0) + time.monotonic() - loaded
        journal.run.update(seconds=seconds)
        times = {"load_seconds": loaded - began, "work_seconds": seconds}
        write_json(journal.run.path / TELEMETRY, _telemetry(trainer.progress, policy) | times)
        trainer.mirrors.finish(gate, failed=failed)
    return _ending(trainer.progress, gate)


def tidy(journal: Journal) -> None:
    """Once a run is recorded as finished, nothing can resume from its checkpoint."""
    (journal.run.path / CHECKPOINT).unlink(missing_ok=True)


def load_policy(plan: Plan, device: str, earlier: dict[str, Any]) -> Policy:
    """What `earlier` shows was chosen is chosen again, so that resuming changes no result."""
    model, training, chat = plan.config.model, plan.config.training, plan.encoder.chat
    policy = Policy(
        ModelSpec(
            model.base,
            earlier.get("model_commit") or model.revision,
            Lora(**model.lora.model_dump()) if model.lora else None,
            model.start_adapter,
            earlier.get("dtype", model.dtype),
            device,
            derive_seed(training.seed, "adapter"),
            model.quantize,
        ),
        chat.stop_ids,
        chat.context,
        token_budget=training.token_budget or earlier.get("token_budget"),
        plain=training.engine == "plain",
    )
    set_layers(policy, training)
    return policy


def set_layers(policy: Policy, training: Training) -> None:
    compiled, recomputed = bool(training.compile), bool(training.gradient_checkpointing)
    policy.set_layers(compiled=compiled, recomputed=recomputed)


def peak_memory(policy: Policy) -> dict[str, int | None]:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "peak_memory_bytes": peak if sys.platform == "darwin" else peak * 1024,
        "peak_device_bytes": policy.peak_device_bytes(),
    }


def _load(plan: Plan, journal: Journal, device: str) -> Policy:
    surface = journal.run.surface()
    earlier = surface["engine"] or {}
    training = plan.config.training
    doing = "Loading and compiling" if training.compile else "Loading"
    journal.say("activity", f"{doing} {plan.config.model.base}")
    policy = load_policy(plan, device, earlier)
    engine = policy.describe()
    if changed := [key for key in earlier if earlier[key] != engine.get(key)]:
        message = f"Resumed with another {', '.join(changed)}, so rounding may differ."
        journal.warn("carl.run.drift", message)
    write_json(journal.run.path / SURFACE, surface | {"engine": engine})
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
    if (training.threads or 0) > (cores := usable_cores(logical=True)):
        message = f"training.threads is {training.threads}, and there are {cores} cores here."
        journal.warn("carl.engine.threads", f"{message} More threads than cores is slow.")
    return policy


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
    return {
        "format": FORMAT,
        "steps": progress.step,
        "train_seconds": progress.train_seconds,
        "tokens_computed": progress.tokens_computed,
        "tokens_without_sharing": progress.plain_tokens,
        "phase_steps": progress.phase_steps,
        **peak_memory(policy),
    }
