"""Evolutions that wait for approval, as a search leaves them."""

import json
from pathlib import Path

from carl.evolution import record
from carl.evolution.deploying import configs
from carl.runtime import deployments, gate
from carl.runtime.principal import person
from carl_core.hashing import hash_file

KEY = "config:carl.yaml"
CONFIG = """\
# Our router.
name: router
model: {base: org/model}  # small
data:
  train: rows.csv
preprocessing:
  system_prompt: Old.  # by Ann
training:
  learning_rate: 3e-5
"""
BETTER = {"n": 60, "gain": 0.3, "low": 0.1, "high": 0.5, "verdict": "better", "passed": True}


def configure(text=CONFIG):
    Path("carl.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())


def prompt():
    return configs.prompt_in(Path("carl.yaml").absolute())


def live(key=KEY):
    return deployments.text_for(Path.cwd(), key, None, None)


def waiting(winner="New.", *, base="org/model", adapter=None, by=None, **fields):
    if not Path("carl.yaml").exists():
        configure()
    weights = adapter and hash_file(adapter / "adapter_model.safetensors")
    model = {"base": str(base), "revision": None, "adapter": adapter and str(adapter), "run": None}
    told = {
        "method": record.METHOD,
        "status": "completed",
        "state": "awaiting_approval",
        "outcome": None,
        "project": str(Path.cwd()),
        "kind": "task",
        "target": KEY,
        "file": str(Path("carl.yaml").absolute()),
        "name": "router",
        "started_by": by or {"label": person().label, "session": None},
        "described": {"model": model | {"adapter_sha256": weights}},
        "current": prompt(),
        "winner": winner,
        "gate": BETTER,
    }
    (evolution := record.new()).begin(**told | fields)
    return evolution


def of_agent(key, winner):
    current = next(it["text"] for it in gate.call("evolve.targets") if it["key"] == key)
    told = {"kind": "agent", "target": key, "name": key, "file": None, "described": {}}
    return waiting(winner, current=current, **told)


def approve(evolution, **more):
    return gate.call("evolve.approve", evolution=evolution.id, **more)["deployment"]


def blocks(action):
    """Straight from the ledger's file, so that looking finishes nothing."""
    lines = (record.user_state() / "ledger" / "chain.jsonl").read_text().splitlines()
    return [it for line in lines if (it := json.loads(line)["step"])["action"] == action]


def in_library(name="router.prompt"):
    found = gate.call("genome.show", artifact=name)
    folder = record.user_state() / "genome" / "objects" / found["id"]
    return next(folder.glob("*.md")).read_bytes().decode()
