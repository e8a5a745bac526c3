"""The ablation's runs, through `carl research sweep`. Whatever is done already is skipped."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from carl_core.files import write_lines
from paper import overlap, tasks

WORK = Path(tempfile.gettempdir()) / "carl-paper"
"""Delete it to measure from nothing."""
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 16
EARLY = {"starts": "on_crystallization", "ramp_steps": 1}
"""The defaults would leave the bonus off, or low, for most of so short a run."""
ARMS: dict[str, dict[str, Any]] = {
    "static": {"kind": "static", "weight": 0.1, "diversity": 0},
    "static_diversity": {"kind": "static", "weight": 0.1, "diversity": 0.05},
    "adaptive": {"kind": "phase_adaptive", "weight": 0.1, "diversity": 0},
    "adaptive_diversity": {"kind": "phase_adaptive", "weight": 0.1, "diversity": 0.05},
    "diversity": {"kind": "static", "weight": 0, "diversity": 0.05},
}
WARM = {"method": "sft", "batch_size": 12, "learning_rate": 1e-3, "warmup": 2, "schedule": "linear"}
GRPO = {
    "method": "grpo",
    "steps": STEPS,
    "batch_size": 4,
    "group_size": overlap.GROUP,
    "max_new_tokens": 7,
    "learning_rate": 2e-4,
    "rewards": ["overlap.py:reward"],
    "best_reward": 1,
    "trap_patience": None,
}


def carl(folder: Path, *arguments: str) -> Any:
    """One command, on one core. Its progress goes to the folder's log."""
    command = [sys.executable, "-m", "carl", *arguments, "--json"]
    settings = os.environ | {"OMP_NUM_THREADS": "1", "CARL_HOME": str(WORK / "home")}
    with (folder / "log").open("a") as log:
        done = subprocess.run(
            command, cwd=folder, env=settings, stdout=subprocess.PIPE, stderr=log, text=True
        )
    if done.returncode:
        raise SystemExit(f"carl {' '.join(arguments)} failed in {folder}: {done.stdout}")
    return json.loads(done.stdout)


def prepare(task: str) -> Path:
    """The task's rows, its warm start, and the anchor's config."""
    folder = WORK / task
    if (folder / "carl.yaml").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    for part, rows in tasks.rows_of(task).items():
        write_lines(folder / f"{part}.jsonl", rows)
    shutil.copy(overlap.__file__, folder)
    shared = {
        "preprocessing": {"system_prompt": tasks.INSTRUCTIONS[task]},
        "eval": {"scorer": "overlap.py:overlap", "max_new_tokens": 7, "gate": "none"},
    }
    warm = {
        "model": {"base": MODEL},
        "data": {"train": "warm.jsonl", "eval": "pilot.jsonl"},
        "training": WARM | {"threads": 1},
    }
    (folder / "warm.yaml").write_text(yaml.safe_dump(shared | warm))
    adapter = carl(folder, "train", "--config", "warm.yaml")["adapter_dir"]
    anchor = {
        "model": {"base": MODEL, "start_adapter": adapter},
        "data": {"train": "train.jsonl", "eval": "test.jsonl"},
        "training": GRPO | {"threads": 1},
    }
    (folder / "carl.yaml").write_text(yaml.safe_dump(shared | anchor))
    return folder


def sweep(task: str, name: str, arms: Mapping[str, Mapping[str, Any]]) -> Any:
    folder = prepare(task)

    def run(verb: str, *arguments: str) -> Any:
        return carl(folder, "research", "sweep", verb, "--sweep-id", name, *arguments)

    if not (folder / "research" / "sweeps" / name).exists():
        run("create")
    queued = {row["delta_ref"] for row in run("list")["rows"]}
    for arm in (each for each in arms if each not in queued):
        setting = f"training.coherence={json.dumps({**arms[arm], **EARLY})}"
        run("add", "--delta", arm, "--set", setting, "--hypothesis", "It raises the held-out score")
    run("execute")
    return run("render")
