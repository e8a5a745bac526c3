"""The winner against the starting config: fresh seeds, all the training rows, and the test rows."""

from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from carl.data.splits import without_overlap
from carl.evals.judging.backing import objection_over_seeds
from carl.evals.scorers import JUDGE
from carl.research.facts import SCORED, scores_by_id, sentinel_of, told
from carl.research.running import raise_if_not_its_fault
from carl.research.spreading import Work
from carl.research.tuning.record import Confirming, Look, Record, Trial
from carl.research.tuning.start import Start
from carl.runtime.operation import Event
from carl.runtime.project import runs_folder
from carl.runtime.runs import RECORD, Run
from carl.train import launch
from carl_core.seeded import compare_seeded

_NOT_COMPARED: dict[str, Any] = {"comparison": None, "outcome": "unconfirmed", "unscored": 0}


@dataclass
class Confirmation:
    start: Start
    record: Record

    def of(self, winner: Trial, count: int) -> dict[str, Any]:
        """`comparison` is null if a run failed: leaving its seed out would flatter its config."""
        plan = self.start.plan
        first = max(plan.config.training.seed, *(stage.seed for stage in plan.stages)) + 1
        seeds = [*range(first, first + count)]
        if (look := Look(trial=winner.number, seeds=seeds)) not in self.record.all(Look):
            self.record.add(look)
        looks = len(self.record.all(Look))
        sides = {"winner": winner, "start": self.record.trials[0]}
        runs, failure = self._train(sides, seeds)
        gates = {side: [*filter(None, (it.read()["gate"] for it in runs[side]))] for side in runs}
        uses = max((it["test_set_uses"] for own in gates.values() for it in own), default=0)
        return {
            "seeds": seeds,
            "looks": looks,
            "runs": {side: [run.id for run in own] for side, own in runs.items()},
            "failure": failure,
            **(_NOT_COMPARED if failure else self._compare(runs, looks)),
            "untrained": next((gate["baseline"] for gate in gates["start"]), None),
            "gate_failures": [it["reasons"] for it in gates["winner"] if it["fails_run"]],
            "other_uses": max(0, uses - len(self.record.all(Confirming))),
        }

    def _train(
        self, sides: dict[str, Trial], seeds: list[int]
    ) -> tuple[dict[str, list[Run]], dict[str, Any] | None]:
        """None begins after one has failed."""
        places = [(side, seed) for side in sides for seed in seeds]
        ended: dict[tuple[str, int], Run] = {}
        failures: dict[tuple[str, int], dict[str, Any]] = {}

        def work(side: str, seed: int) -> Work[None]:
            run = ended[side, seed] = yield from self._run(sides[side], side, seed)
            if failure := run.read()["failure"]:
                raise_if_not_its_fault(failure)
                message = told(failure["message"], self.start.anchor.root)
                fault = {"code": failure["code"], "message": message}
                failures[side, seed] = {"of": side, "seed": seed, **fault}

        works = (work(*place) for place in places if not failures)
        self.start.runner.side_by_side(partial(next, works, None))
        runs = {side: [ended[side, it] for it in seeds if (side, it) in ended] for side in sides}
        return runs, next((failures[place] for place in places if place in failures), None)

    def _run(self, trial: Trial, side: str, seed: int) -> Work[Run]:
        runner, context = self.start.runner, self.start.runner.context
        known = {(each.trial, each.seed): each.run_id for each in self.record.all(Confirming)}
        run = Run(runs_folder(context.cwd) / known.get((trial.number, seed), "none"))
        earlier = run.read() if (run.path / RECORD).exists() else None
        if earlier and _is_final(earlier):
            return run
        context.emit(Event("info", f"Confirming: the {side}, with seed {seed}."))
        label = f"The {side}, seed {seed}"
        if earlier and (yield from runner.resuming(run, label)):
            return run
        config = self.start.config(trial, **{"training.seed": seed})
        config.name = f"{config.name}-" + ("start" if side == "start" else f"trial-{trial.number}")
        plan = runner.plan(config)
        self.start.check_unchanged(plan)

        def note(run: Run) -> None:
            self.record.add(Confirming(trial=trial.number, seed=seed, run_id=run.id))

        tune = {"id": self.start.id, "trial": trial.number}
        return (yield from runner.training(plan, label, began=note, tune=tune))

    def _compare(self, runs: dict[str, list[Run]], looks: int) -> dict[str, Any]:
        plan, higher = self.start.plan, self.start.dev.higher_is_better
        starts, winners = ([*map(scores_by_id, runs[side])] for side in ("start", "winner"))
        # A test file may repeat a prompt of the dev rows, which chose the winner.
        unseen = without_overlap(plan.sets["test"], plan.sets["dev"].rows, "the dev rows").rows
        scores = {row.id: [run.get(row.id) for run in starts + winners] for row in unseen}
        whole = [id for id, each in scores.items() if None not in each]
        if not whole:
            return _NOT_COMPARED | {"unscored": len(scores)}
        seen = {score for each in scores.values() for score in each if score is not None}

        def compare(ids: list[str], for_start: float, for_winner: float) -> dict[str, Any]:
            (found,) = compare_seeded(
                _filled(starts, ids, for_start),
                [_filled(winners, ids, for_winner)],
                higher_is_better=higher,
                min_gain=plan.config.eval.min_gain,
                tried=looks,
            )
            return asdict(found) | {"pass_fail": seen <= {0, 1}}

        found = compare(whole, 0, 0)
        outcome = found["verdict"]
        some = [id for id, each in scores.items() if set(each) != {None}]
        if outcome != "inconclusive" and some != whole:
            # Which rows a scorer fails on depends on the replies, so those left aren't a fair draw.
            for_start, for_winner = sorted(
                [min(seen), max(seen)], reverse=higher == (outcome == "better")
            )
            if compare(some, for_start, for_winner)["verdict"] != outcome:
                outcome = "unconfirmed"
        result = {"comparison": found, "outcome": outcome, "unscored": len(scores) - len(whole)}
        if outcome == "better" and plan.config.eval.scorer == JUDGE:
            theirs, ours = ([*map(sentinel_of, runs[side])] for side in ("start", "winner"))
            if said := objection_over_seeds(theirs, ours, plan.config.eval.margin):
                return result | {"outcome": "unconfirmed", "objection": said}
        return result


def _filled(runs: list[dict[str, float | None]], ids: list[str], gap: float) -> list[list[float]]:
    return [[gap if (score := run.get(id)) is None else score for id in ids] for run in runs]


def _is_final(record: dict[str, Any]) -> bool:
    return record["status"] in SCORED or launch.is_hopeless(record)
