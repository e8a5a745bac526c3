"""Run folders with chosen contents, for what reads runs. Their verdicts come from the real gate."""

import os
from dataclasses import asdict
from pathlib import Path

import yaml

from carl.evals.evaluate import Result
from carl.evals.gate import Rules, judge, with_retention
from carl.runtime import registry
from carl.runtime.runs import BASELINE, CANDIDATE, CONFIG, HISTORY, RETAIN_BASELINE, SURFACE
from carl_core.files import write_json, write_lines

NEWER = ("prompt", "pieces", "phis", "multiscale", "cloud", "crystallizations", "details")


def results(scores, when, **changes):
    def result(at, score):
        said = {"pieces": [when, f" reply{at}"], "phis": [0.5, 0.95], "crystallizations": 1}
        said |= {"completion": f"{when} reply{at}", "prompt": f"question {at}?", "stopped": True}
        said |= {"answer": f"answer {at}", "phi": 0.725, "discontinuity": 0.3}
        return Result(f"row{at}", at + 1, score, **said | changes)

    return [result(at, score) for at, score in enumerate(scores)]


def sft(*losses):
    return [{"stage": "sft", "stage_index": 0, "loss": loss} for loss in losses]


def grpo(phis, index=1):
    step = {"stage": "grpo", "stage_index": index, "loss": 0.0, "reward": 0.5, "cloud": 0.4}
    return [step | {"phi": phi, "crystallizations": 2} for phi in phis]


def store(
    before=None,
    after=None,
    *,
    history=(),
    scorer="exact",
    retain=None,
    config=None,
    surface=None,
    older=False,
    **record,
):
    """`before` and `after` are scores or `Result`s. An `older` run has fewer keys."""
    files, gate = {}, None
    for name, given, when in ((BASELINE, before, "old"), (CANDIDATE, after, "new")):
        if given:
            files[name] = given if isinstance(given[0], Result) else results(given, when)
    if after:
        rules = Rules("metric", higher_is_better=scorer != "loss")
        gate = judge(files[BASELINE], files[CANDIDATE], rules) | {"scorer": scorer}
    if retain:
        kept = [results(scores, "kept") for scores in retain]
        files[RETAIN_BASELINE], files["retain_candidate.jsonl"] = kept
        gate = with_retention(gate, *kept, Rules("metric"))
        gate["retain"]["scorer"] = "exact"
    settings = {"model": {"base": "some/model"}, "eval": {"scorer": scorer, "max_new_tokens": 8}}

    def fill(run):
        (run.path / CONFIG).write_text(yaml.safe_dump(settings | (config or {})))
        write_json(run.path / SURFACE, {"format": 1, "data": {}, "engine": None} | (surface or {}))
        timed = ({"step": n, "step_seconds": os.urandom(1)[0]} for n in range(1, len(history) + 1))
        write_lines(run.path / HISTORY, map(dict.__or__, timed, history))
        for name, rows in files.items():
            lines = map(asdict if older else vars, rows)
            gone = NEWER if older else ()
            write_lines(run.path / name, ({k: it[k] for k in it if k not in gone} for it in lines))

    fields = {"name": "made", "model": "some/model", "method": "sft", "status": "completed"}
    fields |= {"step": len(history), "total_steps": len(history), "gate": gate}
    return registry.create(Path.cwd(), fill, **fields | record)
