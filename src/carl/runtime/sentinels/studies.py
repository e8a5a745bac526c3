"""A study is a sweep or a search: many runs from one step, whose output can't list them all."""

from typing import Any

from carl_core.steps import Step

EXECUTE = "research.sweep.execute"
TUNE = "research.tune"
STAND_INS = {"loss": "bits_per_character", "preference": "log_loss"}
"""A study scores by these, which mean the same under any tokenizer."""

Study = tuple[str, str]


def of_run(record: dict[str, Any]) -> Study | None:
    if sweep := record.get("sweep"):
        return "sweep", sweep["sweep_id"]
    return ("tune", record["tune"]["id"]) if record.get("tune") else None


def of_step(step: Step) -> Study | None:
    """None also for one that was killed, which has no output."""
    output = step.output if isinstance(step.output, dict) else {}
    if step.action.startswith("research.sweep.") and output.get("sweep_id"):
        return "sweep", output["sweep_id"]
    return ("tune", output["tune_id"]) if step.action == TUNE and output.get("tune_id") else None


def worked_on(step: Step, record: dict[str, Any]) -> bool:
    """A call that is made again after a crash also answers for what its first try did."""
    if step.id in record.get("step_ids", ()):
        return True
    call = (step.details.get("call_id"), step.chain)
    return bool(call[0]) and call == (record.get("call_id"), record.get("session"))
