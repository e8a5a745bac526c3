"""What a model hands in at each stage."""

from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, FiniteFloat

from carl.agent.catalogue import tool_name
from carl.autonomy.supervisor import needs
from carl.autonomy.supervisor.ledgers import Milestone
from carl.autonomy.supervisor.needs import Need
from carl.autonomy.workers.forms import Fields, Filled, Form
from carl.autonomy.workers.roles import WORKERS
from carl.runtime.access.places import Places
from carl.runtime.index import OPERATIONS
from carl_core.paths import real

MOST_MILESTONES = 8
Line = Annotated[str, Field(min_length=1, max_length=1000)]
Text = Annotated[str, Field(min_length=1, max_length=8000)]
_ASKING = "Only if you can't go on without the person, who may be away for hours. Else leave out."
_OPERATIONS = {tool_name(name): name for name in OPERATIONS}


class Goal(Fields):
    goal: Line = Field(description="What the person wants, and how one will know, in a sentence.")
    needs: list[Need] = Field(
        [],
        description="The work without which it isn't done. better_model only if a model must pass "
        "its gate; to find out whether something helps is just training.",
    )
    question: Line | None = Field(None, description=_ASKING)


class Step(Fields):
    title: Annotated[str, Field(min_length=1, max_length=120)]
    worker: Literal["data", "eval", "train", "optimize", "code"]
    task: Text = Field(description="All that the worker needs to know.")
    calls: list[str] = Field(
        [], max_length=6, description="The check: tools that it must have called, in this order."
    )
    files: list[Line] = Field([], max_length=20, description="The check: files it must write.")
    verdict: Literal["better", "no_worse"] | None = Field(
        None, description="The check: what its run must show. Leave out, unless the goal needs it."
    )
    skills: list[str] = Field([], max_length=5, description="To load for the worker.")


class Plan(Fields):
    milestones: list[Step] = Field([], max_length=MOST_MILESTONES)
    guesses: list[Line] = Field([], max_length=10, description="What you assume, and didn't see.")
    question: Line | None = Field(None, description=_ASKING)
    impossible: Line | None = Field(None, description="Why, if these workers can't do it at all.")


class RunResult(Fields):
    id: Annotated[str, Field(min_length=4, max_length=64)]
    verdict: Literal["better", "worse", "inconclusive"] | None = None
    gain: FiniteFloat | None = None


class Report(Fields):
    done: bool = Field(description="Whether the whole milestone is done.")
    summary: Text = Field(description="What you did and found, for whoever goes on from here.")
    runs: list[RunResult] = Field([], max_length=50, description="As their `gate` gives them.")
    files: list[Line] = Field([], max_length=50, description="That you wrote in the project.")
    surprises: list[Line] = Field([], max_length=5, description="What nobody expected.")
    question: Line | None = Field(None, description=_ASKING)


class Advice(Fields):
    report: Text = Field(description="The answer to the note, from the evidence, in a few lines.")
    next: list[Line] = Field([], max_length=3, description="What to try next, and why.")


ADVICE = Form("recommend", "Tell the person what was found. This ends your task.", Advice)


def goal(*, may_ask: bool) -> Form:
    fault = partial(_asks_too_much, may_ask=may_ask)
    return Form("state_goal", "Say what the note is for. This ends your task.", Goal, fault)


def plan(root: Path, unmet: Sequence[str], skills: Collection[str], *, may_ask: bool) -> Form:
    def fault(given: Plan) -> str | None:
        if given.question or given.impossible:
            return _asks_too_much(given, may_ask=may_ask)
        if not given.milestones:
            return "A plan has at least one milestone."
        steps = milestones(given.model_dump())
        faults = [found for each in steps if (found := _of_milestone(each, root, skills))]
        missing = [need for need in unmet if need not in needs.met_by(steps)]
        faults += [f"The note needs {needs.in_words(each)}." for each in missing]
        return " ".join(faults) or None

    return Form("submit_plan", "Hand in the plan. This ends your task.", Plan, fault)


def report(root: Path, *, may_ask: bool) -> Form:
    def fault(given: Report) -> str | None:
        return _elsewhere(given.files, root) or _asks_too_much(given, may_ask=may_ask)

    return Form(
        "report", "Report once the tools have returned. This ends your task.", Report, fault
    )


def milestones(filled: Filled) -> list[Milestone]:
    found: list[Milestone] = []
    for each in filled["milestones"]:
        calls = [_OPERATIONS.get(name, name.replace(" ", ".")) for name in each["calls"]]
        calls = calls or [WORKERS[each["worker"]].first[0]]
        # Without this, a copy would count as work whatever its tests say.
        calls += ["code.diff"] * (each["worker"] == "code" and "code.diff" not in calls)
        found.append(each | {"calls": calls})
    return found


def _of_milestone(milestone: Milestone, root: Path, skills: Collection[str]) -> str | None:
    role = WORKERS[milestone["worker"]]
    if foreign := [name for name in milestone["calls"] if name not in role.operations]:
        own = ", ".join([*role.first, *role.more])
        return f"The {role.name} worker can't call {foreign[0]}. Its own tools are {own}."
    if unknown := [name for name in milestone["skills"] if name not in skills]:
        return f"There is no skill '{unknown[0]}'."
    if milestone["verdict"] and "training" not in needs.met_by([milestone]):
        return f"Only a milestone that trains has a verdict, and '{milestone['title']}' doesn't."
    if role.name == "code" and milestone["files"]:
        return "The code worker writes in a copy, so its milestone has no `files`."
    return _elsewhere(milestone["files"], root)


def _elsewhere(files: Sequence[str], root: Path) -> str | None:
    """The sentinels read them, and a trip would tell of what they hold."""
    for name in files:
        if "\0" in name or Places(root).of(real(root / name)) not in ("project", "protected"):
            return f"{name} isn't one of the project's own files."
    return None


def _asks_too_much(given: Goal | Plan | Report, *, may_ask: bool) -> str | None:
    if given.question and not may_ask:
        return "The person has been asked enough. Make an assumption, and say so."
    return None
