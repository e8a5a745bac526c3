"""The page of docs/ that explains each command."""

from scripts.references.markdown import Unfit

GUIDES = {
    "a2a.md": "agent queue.reply",
    "agent-suite.md": "eval.agent",
    "backends.md": "backends",
    "backends/slime.md#options": "slime-schema",
    "browser.md": "browser",
    "camp.md": "camp",
    "chat.md": "ask session status",
    "coherence.md#the-test-time-update": "adapt",
    "curation.md": "data.curate",
    "data.md": "data",
    "deploying.md": "evolve.approve evolve.reject evolve.rollback",
    "entitlements.md": "entitlements camp.repin camp.admin.rotate",
    "evaluation.md": "eval",
    "evolve.md": "evolve",
    "export.md": "export push",
    "failures.md": "eval.failures data.augment",
    "files.md": "file context",
    "forwarding.md": "camp.activity contract ledger.replay",
    "foundry.md": "genome.import genome.compose",
    "gate.md": "allowance approval consent identity ledger.policy probe trace",
    "genome.md": "genome",
    "governor.md": "governor",
    "handles.md": "handle secret",
    "hosts.md": "host",
    "hypotheses.md": "hypothesize",
    "inspect.md": "eval.inspect eval.gate",
    "judges.md#review": "eval.review",
    "ledger.md": "ledger",
    "managed.md": "camp.job",
    "mcp-servers.md": "mcp",
    "mcp.md": "mcp.serve",
    "memory.md": "memory rules commit",
    "observe.md": "observe",
    "optimize.md": "optimize",
    "processes.md": "process",
    "proposals.md": "queue.proposals queue.propose queue.dismiss",
    "queue.md": "queue heartbeat",
    "recall.md": "genome.recall genome.rate genome.weights",
    "refining.md": "genome.traffic genome.feedback genome.refine",
    "repl.md": "chat flow",
    "reports.md": "run.diff run.report run.layers",
    "resonants.md": "resonant",
    "sentinels.md": "claim",
    "serving.md": "serve",
    "setup.md": "init env project config trust doctor update completion",
    "sharing.md": "genome.publish genome.search genome.pull genome.peers resonant.publish",
    "skills.md": "skill code",
    "sweeps.md": "research",
    "training.md": "demo train infer run",
    "trajectories.md": "trace.trajectories trace.export queue.hold",
    "tuning.md": "research.tune",
    "wallet.md": "wallet camp.buy camp.admin.sell",
    "watching.md": "presence metrics",
}
"""Commands or groups of them. The longest name that fits counts."""


def guide(name: str) -> str:
    pages = {each: page for page, names in GUIDES.items() for each in names.split()}
    if not (fitting := [each for each in pages if f"{name}.".startswith(f"{each}.")]):
        raise Unfit(f"No page explains {name}. Name one in scripts/references/guides.py.")
    return f"[Guide]({pages[max(fitting, key=len)]})."
