"""All that the supervisor knows of a note. It is plain JSON, and is saved after each stage."""

from typing import Any, Literal, TypedDict

Stage = Literal[
    "interview", "explore", "research", "plan", "execute", "evaluate", "recommend", "await"
]


class Milestone(TypedDict):
    title: str
    worker: str
    task: str
    skills: list[str]
    calls: list[str]
    files: list[str]
    verdict: str | None
    """These three are its check."""


class Round(TypedDict):
    """One worker's attempt at one milestone."""

    plan: int
    milestone: Milestone
    session: str
    report: dict[str, Any] | None
    outcome: Literal["checked", "tripped", "progress", "no_progress", "asked"]
    check: str | None
    """The id of the step that holds the sentinels' verdict."""
    trips: list[dict[str, str]]
    caveats: list[str]
    evidence: list[dict[str, Any]]
    used: list[str]
    """The steps that met its check, and so can meet no other."""
    only_looked: bool
    """Its check named none of the worker's own tools."""


class Question(TypedDict):
    text: str
    answer: str | None


class Ledgers(TypedDict):
    # The task ledger.
    goal: str
    needs: list[str]
    questions: list[Question]
    facts: list[str]
    """From tools, never from a model."""
    guesses: list[str]
    plan: list[Milestone]
    """What is left of it."""
    plans: int
    planned: list[list[Milestone]]
    """Each plan as it was made. A note from an earlier release may lack it."""
    # The progress ledger.
    rounds: list[Round]
    stalls: int
    setbacks: list[str]
    """Why each new plan was forced."""
    excused: int
    """How many of those came before the person's last retry."""
    # Between two stages.
    report: dict[str, Any] | None
    then: Stage | None
    """Where to go on after `await`. With none, the note is done."""
    failure: dict[str, Any] | None
    result: dict[str, Any] | None


def blank(content: str) -> Ledgers:
    return Ledgers(
        goal=content,
        needs=[],
        questions=[],
        facts=[],
        guesses=[],
        plan=[],
        plans=0,
        planned=[],
        rounds=[],
        stalls=0,
        setbacks=[],
        excused=0,
        report=None,
        then=None,
        failure=None,
        result=None,
    )


def checked(ledgers: Ledgers) -> list[Round]:
    return [each for each in ledgers["rounds"] if each["outcome"] == "checked"]


def check_in_words(milestone: Milestone) -> str:
    parts = [f"a call of {', then '.join(milestone['calls'])} that ends well"]
    parts += [f"the file {name}" for name in milestone["files"]]
    parts += ["a copy whose tests pass"] * ("code.diff" in milestone["calls"])
    verdicts = {"better": "a run that passes its gate", "no_worse": "a run shown to be no worse"}
    return "; ".join([*parts, *filter(None, [verdicts.get(str(milestone["verdict"]))])])


def trip_in_words(trip: dict[str, str]) -> str:
    return f"expected {trip['expected']}; found {trip['found'].rstrip('.')} ({trip['evidence']})"
