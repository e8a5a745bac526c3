"""Every operation by name. Its module is imported only when it is asked for."""

from importlib import import_module
from typing import NamedTuple

from carl.runtime.operation import Operation
from carl_core.errors import InputError, nearest


class Entry(NamedTuple):
    package: str
    attribute: str
    summary: str
    command: bool = True
    """False for one that is of no use in a process that ends at once."""


OPERATIONS = {
    "demo": Entry("train", "demo", "Post-train a small model on a bundled task. No key, no GPU."),
    "train": Entry("train", "train", "Train a model, then check on held-out rows that it helped."),
    "data.check": Entry("data", "check", "Show what CARL makes of a dataset, and what it drops."),
    "data.convert": Entry("data", "convert", "Write a dataset's rows in the canonical shape."),
    "data.curate": Entry("data.curation", "curate", "Filter, de-duplicate and redact a dataset."),
    "eval.run": Entry("evals", "run_eval", "Score a run, an adapter or any model on a dataset."),
    "eval.score": Entry("evals", "score", "Score a file of completions against their answers."),
    "eval.compare": Entry("evals", "compare", "Say whether one set of scores beats another."),
    "infer": Entry("ship", "infer", "Ask a run's model something, and watch it answer."),
    "export": Entry("ship", "export", "Write a run as an adapter, a merged model or GGUF."),
    "push": Entry("ship", "push", "Upload a run to the Hugging Face Hub, with a model card."),
    "run.list": Entry("runtime", "list_runs", "List runs, newest first."),
    "run.show": Entry("runtime", "show_run", "Show a run's status, result and warnings."),
    "run.logs": Entry("runtime", "run_logs", "Print a run's log."),
    "run.stop": Entry("runtime", "stop_run", "Stop a run so that it can be resumed."),
    # Who may do what.
    # The ledger.
    "ledger.status": Entry("runtime.ledger", "status", "Show the ledger's size, key and head."),
    "ledger.show": Entry("runtime.ledger", "show", "List the latest blocks, or show one."),
    "ledger.verify": Entry("runtime.ledger", "verify", "Check the ledger, or an export of one."),
    "ledger.export": Entry("runtime.ledger", "export", "Write the ledger for others to verify."),
    # Sentinels.
    # Data and secret handles.
    # Process handles.
    # Watching.
    "presence": Entry("runtime.watching", "presence", "Show how coherent recent steps are."),
    "metrics.serve": Entry("runtime.watching", "serve_metrics", "Serve metrics for Prometheus."),
}

GROUPS = {
    "data": "Check, convert and curate datasets.",
    "eval": "Score models and completions, and compare the scores.",
    "metrics": "Let Prometheus watch steps, runs and coherence.",
    "run": "List, inspect and stop runs.",
    "ledger": "Read, verify and export the signed record of what was done.",
}


def load(name: str) -> Operation:
    if name not in OPERATIONS:
        raise InputError(
            "carl.usage.unknown_command",
            f"There is no operation '{name}'.",
            f"Did you mean '{nearest(name, OPERATIONS, cutoff=0)}'?",
        )
    entry = OPERATIONS[name]
    found: Operation = getattr(import_module(f"carl.{entry.package}.operations"), entry.attribute)
    return found
