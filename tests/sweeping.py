"""A sweep for a test to work on, through the real command."""

import json
import random
import secrets
from pathlib import Path

import pytest
import yaml

from tests import tiny

SHORT = {"steps": 2, "learning_rate": 1e-2}


class Sweeping:
    def __init__(self, carl, name="s"):
        self.carl, self.name = carl, name

    @property
    def folder(self):
        return Path.cwd() / "research" / "sweeps" / self.name

    def __call__(self, verb, *words):
        return self.carl("research", "sweep", verb, "--sweep-id", self.name, *words, "--json")

    def ok(self, verb, *words):
        done = self(verb, *words)
        assert done.code == 0, done.out
        return done.json

    def refused(self, verb, *words):
        done = self(verb, *words)
        assert done.code == 2, done.out
        return done.error

    def shown(self, verb, *words):
        return self.carl("research", "sweep", verb, "--sweep-id", self.name, *words).out

    def add(self, delta, *settings, flags=()):
        sets = [word for each in settings for word in ("--set", each)]
        return self.ok("add", "--delta", delta, *sets, *flags)

    def read(self, name):
        return yaml.safe_load((self.folder / name).read_text())

    def replace(self, name, old, new):
        text = (self.folder / name).read_text()
        assert old in text
        (self.folder / name).write_text(text.replace(old, new, 1))

    def edit_row(self, order, **values):
        queue = self.read("queue.yaml")
        next(row for row in queue["rows"] if row["order"] == order).update(values)
        (self.folder / "queue.yaml").write_text(yaml.safe_dump(queue, sort_keys=False))

    def problems(self):
        done = self("validate")
        assert done.code == (3 if done.json["problems"] else 0)
        return [each["code"] for each in done.json["problems"]]

    def files(self):
        return {each: each.read_bytes() for each in self.folder.rglob("*") if each.is_file()}

    def pretend(self, order, accuracy, variant=None, **facts):
        """Export runs of a chosen accuracy, as if they had been made in another clone."""
        definition, queue = self.read("sweep.yaml"), self.read("queue.yaml")
        row = next((each for each in queue["rows"] if each["order"] == order), {})
        role = {"sweep_id": self.name, "order": order, "overrides": row.get("overrides", {})}
        count, ids = definition["locked_eval"]["rows"], []
        for seed in definition["seeds"]:
            ids.append(f"f{secrets.token_hex(4)}f")
            luck = random.Random(f"{order} {variant} {seed}")
            run = {
                "format": 1,
                "run_id": ids[-1],
                "status": "completed",
                "seed": seed,
                "role": role | {"variant": variant or {}},
                **dict.fromkeys(("data", "anchor_data"), definition["anchor"]["data"]),
                "keys": {},
                "evaluation": {},
                "files": {},
                "environment": {"torch": "2"},
                "steps": 10,
                "train_seconds": 100,
                "trainable_parameters": 1,
                "instability": {"level": "steady", "score": 0, "steps": 10, "loss_jump": 0}
                | {"relapse": 0, "gradient_spike": 1, "jump_step": None, "spike_step": None}
                | {"spike_module": None},
                "warnings": [],
                "failure": None,
                "untrained": 0.1,
                "beside": {"phi": luck.random()},
                "collapsed": False,
                "retained": [],
                "scores": [at / count + luck.gauss(0, 0.002) < accuracy for at in range(count)],
            }
            with (self.folder / "registry.jsonl").open("a") as file:
                print(json.dumps(run | facts), file=file)
        fields = {"run_id": ids[0], "other_seed_run_ids": ids[1:]}
        if variant:
            self.edit_row(order, followup_run_ids=row["followup_run_ids"] + ids)
        elif row:
            self.edit_row(order, **fields, folder=f"rows/{order:02}")
        else:
            definition["anchor"] |= fields
            (self.folder / "sweep.yaml").write_text(yaml.safe_dump(definition))


@pytest.fixture
def sweep(carl, project):
    project(training=SHORT)
    return Sweeping(carl)


@pytest.fixture
def judged(carl, project, scratch):
    """A sweep with 500 test rows, whose anchor scored 60%."""
    project(training=SHORT, data={"eval_fraction": 0.8})
    tiny.write_rows(scratch / "train.jsonl", tiny.sorting_rows(700))
    sweep = Sweeping(carl)
    sweep.ok("create")
    sweep.pretend(None, 0.6)
    return sweep
