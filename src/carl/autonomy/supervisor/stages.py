"""The eight stages. Each can be taken again after a crash, and says which comes next."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from carl.autonomy.sitting import Sitting
from carl.autonomy.supervisor import briefs, checking, facts, forms, needs, results
from carl.autonomy.supervisor.ledgers import Ledgers, Round, Stage, checked, trip_in_words
from carl.autonomy.supervisor.progress import Progress
from carl.autonomy.waiting import Waiting
from carl.autonomy.workers.crew import Crew
from carl.autonomy.workers.roles import READER, WORKERS
from carl.runtime.project import CONFIG_NAME
from carl_core.errors import CarlError

MOST_QUESTIONS = 3
MOST_STALLS = 2
MOST_SETBACKS = 3

Move = tuple[Stage | None, dict[str, Any]]
"""Where to go, and what changes in the ledgers."""


@dataclass
class Stages:
    sitting: Sitting
    crew: Crew
    progress: Progress
    so_far: str
    """The end of the progress file, as this sitting found it."""

    def __post_init__(self) -> None:
        self._note = self.sitting.note

    def interview(self, ledgers: Ledgers) -> Move:
        brief = briefs.interview(self._note.content, ledgers, self.so_far)
        task, form = f"interview.{len(ledgers['questions'])}", forms.goal(may_ask=_may_ask(ledgers))
        # With no answer, the note's own words are the goal.
        said = self.crew.give(READER, task, brief, form) or {}
        if said.get("question"):
            return _ask(ledgers, said["question"], "interview")
        wanted = [*needs.in_wording(self._note.content), *said.get("needs", ())]
        goal = said.get("goal") or ledgers["goal"]
        return "explore", {"goal": goal, "needs": [*dict.fromkeys(wanted)]}

    def explore(self, ledgers: Ledgers) -> Move:
        root = self._note.root
        found = facts.of_the_project(self.crew, str(root), (root / CONFIG_NAME).is_file())
        below = os.path.relpath(self._note.cwd, root)
        left = [f"The note was left in {below}/, so its paths may start there."] * (below != ".")
        return "research", {"facts": [*left, *found]}

    def research(self, ledgers: Ledgers) -> Move:
        found = facts.of_earlier_work(self.crew, ledgers["goal"][:1000])
        return "plan", {"facts": [*ledgers["facts"], *found]}

    def plan(self, ledgers: Ledgers) -> Move:
        note, number = self._note, ledgers["plans"] + 1
        met = needs.met_by(each["milestone"] for each in checked(ledgers))
        unmet = [each for each in ledgers["needs"] if each not in met]
        form = forms.plan(note.root, unmet, self.crew.skills, may_ask=_may_ask(ledgers))
        task = f"plan.{len(ledgers['setbacks'])}.{len(ledgers['questions'])}"
        said = self.crew.give(
            READER, task, briefs.plan(note.content, ledgers, self.so_far, unmet), form
        )
        if not said:
            return self._setback(ledgers, "The model gave no plan that could be checked.")
        if said["question"]:
            return _ask(ledgers, said["question"], "explore")
        if said["impossible"]:
            reason = f"The model found no way to do it: {said['impossible']}"
            return self._give_up([*ledgers["setbacks"], reason], "carl.queue.impossible", reason)
        plan = forms.milestones(said)
        lasting = [each for each in needs.LASTING if each in needs.met_by(plan)]
        titles = [each["title"] for each in plan]
        self.sitting.say(f"Plan {number}: {'; '.join(titles)}")
        self.progress.append(f"plan {number}", (), titles[:1], titles[1:])
        changes = {"plan": plan, "plans": number, "guesses": said["guesses"], "stalls": 0}
        changes["planned"] = [*ledgers.get("planned", ()), plan]
        return "execute", changes | {"needs": [*dict.fromkeys([*ledgers["needs"], *lasting])]}

    def execute(self, ledgers: Ledgers) -> Move:
        note, milestone = self._note, ledgers["plan"][0]
        task, role = checking.task_of(len(ledgers["rounds"])), WORKERS[milestone["worker"]]
        if not self.crew.has_begun(task):
            checking.accept_the_persons_edits(note, str(self.crew.rights.supervisor.session))
        self.sitting.say(f"The {role.name} worker: {milestone['title']}")
        form = forms.report(note.root, may_ask=_may_ask(ledgers))
        brief = briefs.work(note.content, ledgers, self.so_far)
        return "evaluate", {"report": self.crew.give(role, task, brief, form, milestone["skills"])}

    def evaluate(self, ledgers: Ledgers) -> Move:
        round = checking.Judging(self._note, self.crew, ledgers).round()
        outcome, title = round["outcome"], round["milestone"]["title"]
        stalls = ledgers["stalls"] + 1 if outcome == "no_progress" else 0
        plan = ledgers["plan"][outcome == "checked" :]
        changes = {"rounds": [*ledgers["rounds"], round], "stalls": stalls, "plan": plan}
        self._tell(round, len(ledgers["rounds"]) + 1, [each["title"] for each in plan])
        move: Move = ("execute" if plan else "recommend", {})
        if outcome == "tripped":
            trip = trip_in_words(round["trips"][0])
            move = self._setback(ledgers, f"'{title}' was claimed as done, but {trip}.")
            owed = needs.met_by([round["milestone"]]) - {"better_model", "comparing_settings"}
            changes["needs"] = [*dict.fromkeys([*ledgers["needs"], *sorted(owed)])]
        elif stalls >= MOST_STALLS:
            said = f" The worker said: {round['report']['summary']}" if round["report"] else ""
            reason = f"'{title}' made no progress in {MOST_STALLS} rounds.{said}"
            move = self._setback(ledgers, reason)
        elif outcome == "asked" and round["report"]:
            move = _ask(ledgers, round["report"]["question"], "execute")
        return move[0], changes | move[1] | {"report": None}

    def recommend(self, ledgers: Ledgers) -> Move:
        proposal = results.proposal_for(ledgers, self.crew)
        brief = briefs.recommend(self._note.content, ledgers, proposal)
        advice = results.advice(self.sitting, self.crew, brief)
        return "await", {"result": results.finished(ledgers, advice, proposal), "then": None}

    def await_(self, ledgers: Ledgers) -> Move:
        """It is the person's turn: to answer, to retry, or to read the result."""
        if failure := ledgers["failure"]:
            if failure["try"] == self._note.tries:
                self.progress.append(
                    f"failed in try {failure['try']}", (), (), (), [failure["message"]]
                )
                raise CarlError(failure["code"], failure["message"], failure["hint"])
            return "explore", {"failure": None, "excused": len(ledgers["setbacks"])}
        if result := ledgers["result"]:
            self.progress.append("done", [result["summary"]], (), result["next"])
            return None, {}
        *earlier, question = ledgers["questions"]
        id = f"question-{len(earlier) + 1}"
        if not (reply := self._note.reply_to(id)):
            self.progress.append(id, (), (), [f"The person is to answer: {question['text']}"])
            raise Waiting("answer", question["text"], id=id)
        return ledgers["then"], {"questions": [*earlier, question | {"answer": reply["text"]}]}

    def _tell(self, round: Round, number: int, titles: Sequence[str]) -> None:
        title, outcome = round["milestone"]["title"], round["outcome"]
        trips = [f"A check tripped: {trip_in_words(each)}" for each in round["trips"]]
        said = [f"The worker says: {it}" for it in (round["report"] or {}).get("surprises", ())]
        done = [title, *(each["text"] for each in round["evidence"])] * (outcome == "checked")
        self.sitting.say(f"{title}: {outcome.replace('_', ' ')}. {' '.join(trips[:1])}".strip())
        if outcome == "tripped":
            titles = ["A new plan"]
        self.progress.append(f"round {number}", done, titles[:1], titles[1:], [*trips[:3], *said])

    def _setback(self, ledgers: Ledgers, reason: str) -> Move:
        setbacks = [*ledgers["setbacks"], reason]
        if len(setbacks) - ledgers["excused"] < MOST_SETBACKS:
            return "plan", {"setbacks": setbacks, "plan": []}
        message = f"It needed a new plan {MOST_SETBACKS} times. {reason}"
        return self._give_up(setbacks, "carl.queue.replanned", message)

    def _give_up(self, setbacks: list[str], code: str, message: str) -> Move:
        id = self._note.id[:8]
        hint = f"`carl queue show {id}` has what was tried. `carl queue retry {id}` plans anew."
        failure = {"try": self._note.tries, "code": code, "message": message, "hint": hint}
        return "await", {"setbacks": setbacks, "plan": [], "failure": failure}


def _may_ask(ledgers: Ledgers) -> bool:
    return len(ledgers["questions"]) < MOST_QUESTIONS


def _ask(ledgers: Ledgers, question: str, then: Stage) -> Move:
    asked = [*ledgers["questions"], {"text": question, "answer": None}]
    return "await", {"questions": asked, "then": then}
