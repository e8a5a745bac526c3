"""A run's held-out scores before and after training, and the gate's word on them."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from carl.evals.evaluate import Result, mean_score
from carl.evals.exam import Exam
from carl.evals.gate import Rules, judge, why_unscored, with_retention
from carl.evals.judging import concluding, marks, purse, summary
from carl.evals.judging.panel import Panel
from carl.evals.profiles import cut_off_warning
from carl.evals.scorers import CODE
from carl.runtime.journal import Journal
from carl.runtime.runs import BASELINE, CANDIDATE, RETAIN_BASELINE, RETAIN_CANDIDATE
from carl.train.cautions import panels_of
from carl.train.plan import Plan
from carl.train.schema import Config
from carl_core.errors import CarlError
from carl_core.files import read_lines, write_lines

if TYPE_CHECKING:
    from carl.evals.examinee import Examinee

FILES = {
    "test": (BASELINE, CANDIDATE),
    "retain": (RETAIN_BASELINE, RETAIN_CANDIDATE),
}
NEARLY_ALL_CUT = 0.9
DISPLACED_SHARE = 0.1


def gate_of(
    config: Config,
    exams: Mapping[str, Exam],
    scorings: Mapping[str, tuple[list[Result], list[Result]]],
    retain_margin: float | None,
) -> dict[str, Any]:
    """By a config's rules. `scorings` are before and after, of `test` and of any `retain`."""
    settings, test = config.eval, exams["test"]
    rules = Rules(
        settings.gate,
        test.higher_is_better,
        settings.min_gain,
        settings.margin,
        settings.discontinuity,
        checks_answers=test.checks_answers,
    )
    gate = judge(*scorings["test"], rules)
    if "retain" in scorings:
        higher = exams["retain"].higher_is_better
        rules = replace(rules, higher_is_better=higher, min_gain=0, margin=retain_margin)
        gate = with_retention(gate, *scorings["retain"], rules)
        gate["retain"] |= {"scorer": exams["retain"].scorer_name}
    if test.scorer_name == CODE:
        # A row's answer may be its tests, which no reply would pass by repeating.
        gate["commonest_answer_share"] = None
    return gate | {"scorer": test.scorer_name}


class Verdict:
    def __init__(self, plan: Plan, policy: Callable[[], "Examinee"], journal: Journal) -> None:
        """`policy` gives the weights as they stand when it is called."""
        self._plan, self._policy, self._journal = plan, policy, journal
        self._baselines: dict[str, list[Result]] = {}
        self._pleas = sum(panel.pleas for panel in panels_of(plan))
        """Answers that addressed a judge: an earlier run's, and those that the gate warns of."""

    def take_baselines(self) -> None:
        """Call this first, while the weights are still the starting ones."""
        for name in filter(self._plan.exams.__contains__, FILES):
            path = self._journal.run.path / FILES[name][0]
            if path.exists():
                self._baselines[name] = [Result(**line) for line in read_lines(path)[0]]
                continue
            results = self._baselines[name] = self._score(name, "starting")
            if mean_score(results) is None:
                raise CarlError(
                    "carl.eval.no_scores",
                    f"No {name} row got a score ({why_unscored(results)}).",
                    "Check eval.scorer.",
                )
            write_lines(path, map(asdict, results))

    def judge(self) -> dict[str, Any] | None:
        gate = self._gate() if self._baselines else None
        self.book_judges()
        if pleas := sum(panel.pleas for panel in panels_of(self._plan)) - self._pleas:
            message = f"While it trained, {pleas} answers addressed the judge, and scored 0."
            self._journal.warn("carl.judge.addressed", message)
        return gate

    def book_judges(self) -> None:
        """Add what they have cost to the run's record. They give rewards and dev scores too."""
        if not (costs := [panel.bench.take_cost() for panel in panels_of(self._plan)]):
            return
        earlier = self._journal.run.read().get("judge_cost")
        self._journal.run.update(judge_cost=purse.total([*costs, *filter(None, [earlier])]))
        for code, message in summary.cost_cautions(purse.total(costs)):
            self._journal.warn(code, message)

    def _gate(self) -> dict[str, Any]:
        plan, scorings, judging = self._plan, {}, {}
        for name, before in self._baselines.items():
            scorings[name] = before, self._candidate(name)
            judging[name] = self._judging(name, *scorings[name])
        gate = gate_of(plan.config, plan.exams, scorings, plan.retain_margin) | judging["test"]
        if "retain" in judging:
            gate["retain"] |= judging["retain"]
        self._warn(gate)
        return gate | marks.counted(plan.exams["test"].dataset, self._journal.run)

    def _judging(self, name: str, before: list[Result], after: list[Result]) -> dict[str, Any]:
        exam, run = self._plan.exams[name], self._journal.run
        if not isinstance(panel := exam.measure, Panel):
            return {}
        found = {
            "before": concluding.summarised(panel, before),
            "after": concluding.summarised(panel, after),
        }
        for when, each in found.items():
            which = f"{' to retain rows' * (name == 'retain')} {when} training"
            for code, message in summary.cautions(each, which):
                self._journal.warn(code, message)
        review = concluding.review_of_run(exam, run, before, after) if name == "test" else None
        return {"judging": found | {"review": review}}

    def _candidate(self, name: str) -> list[Result]:
        results = self._score(name, "trained")
        write_lines(self._journal.run.path / FILES[name][1], map(asdict, results))
        return results

    def _score(self, name: str, which: str) -> list[Result]:
        exam = self._plan.exams[name]
        rows = f"{len(exam.rows)} {'held-out' if name == 'test' else name} rows"

        def report(done: int) -> None:
            self._journal.say("activity", f"Evaluating the {which} model: {done}/{rows}")

        results = exam.evaluator(self._policy())(exam.rows, report)
        self._pleas += sum(bool((each.details or {}).get("plea")) for each in results)
        return results

    def _warn(self, gate: dict[str, Any]) -> None:
        test, before, after = self._plan.exams["test"], gate["before"], gate["after"]
        if (after["chosen_loss"] or 0) > (1 + DISPLACED_SHARE) * (before["chosen_loss"] or 0):
            self._journal.warn(
                "carl.eval.chosen_less_likely",
                "The chosen replies became less likely too. Read some answers with `carl infer`; "
                "an SFT stage first, or a higher training.beta, limits this.",
            )
        if isinstance(test.measure, str):
            return
        profiles = {" before training": before, " after": after}
        if message := cut_off_warning(profiles, test.scorer_name, test.max_new_tokens):
            self._journal.warn("carl.eval.cut_off", f"{message} Try a higher eval.max_new_tokens.")
        if 1 - after["stop_rate"] > NEARLY_ALL_CUT:
            self._journal.warn(
                "carl.eval.never_stops",
                f"The trained model ends only {after['stop_rate']:.0%} of its replies. Train for "
                "longer; or, if this is a base model, set preprocessing.chat_template to plain.",
            )
