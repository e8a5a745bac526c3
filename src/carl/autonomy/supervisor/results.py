"""What the person reads afterwards. Only `report` and `next` may be a model's words."""

from typing import Any

from carl.autonomy.sitting import Sitting
from carl.autonomy.supervisor import forms
from carl.autonomy.supervisor.ledgers import Ledgers, check_in_words, checked
from carl.autonomy.supervisor.progress import NAME
from carl.autonomy.workers.crew import Crew
from carl.autonomy.workers.forms import Filled
from carl.autonomy.workers.roles import READER
from carl_core.errors import CarlError

Result = dict[str, Any]
_FOREMOST = ("run", "sweep_row", "search", "optimize", "copy", "comparison")


def proposal_for(ledgers: Ledgers, crew: Crew) -> Result | None:
    """The open proposal of the latest run that the note trained."""
    runs = {each["id"] for each in _evidence(ledgers) if each["kind"] == "run"}
    found = crew.call(READER, "queue.proposals") if runs else []
    return next((each for each in found if each["run_id"] in runs), None)


def advice(sitting: Sitting, crew: Crew, brief: str) -> Filled | None:
    """The work is done and checked, so it doesn't fail for want of a last few cents."""
    try:
        return crew.give(READER, "recommend", brief, forms.ADVICE)
    except CarlError as error:
        if error.code != "carl.budget.cap_exceeded":
            raise
        sitting.context.warn_of(CarlError(error.code, "No budget is left for a written report."))
        return None


def so_far(ledgers: Ledgers) -> Result:
    return {
        "goal": ledgers["goal"],
        "milestones": [
            {"title": each["milestone"]["title"], "worker": each["milestone"]["worker"]}
            | {"check": check_in_words(each["milestone"]), "checked_in": each["check"]}
            | {"only_looked": each["only_looked"]}
            | {"session": each["session"], "said": (each["report"] or {}).get("summary")}
            for each in checked(ledgers)
        ],
        "evidence": _evidence(ledgers),
        "caveats": [*dict.fromkeys(it for each in checked(ledgers) for it in each["caveats"])],
        "setbacks": ledgers["setbacks"],
        "progress_file": str(NAME),
    }


def finished(ledgers: Ledgers, said: Filled | None, proposal: Result | None) -> Result:
    result, steps = so_far(ledgers), [*(said or {}).get("next", ())]
    if proposal:
        steps.append(f"{proposal['reason']} `{proposal['command']}` tries it.")
    return result | {
        "summary": _summary(result),
        "report": said and said["report"],
        "next": steps,
        "proposal": proposal,
        "error": None,
    }


def _evidence(ledgers: Ledgers) -> list[Result]:
    """Of all rounds: a run that was trained and then left behind is one more try."""
    every = (each for round in ledgers["rounds"] for each in round["evidence"])
    return [*{(each["kind"], each["id"]): each for each in every}.values()]


def _summary(result: Result) -> str:
    evidence, looked = result["evidence"], sum(it["only_looked"] for it in result["milestones"])
    count = len(result["milestones"])
    opening = "Its milestone is checked." if count == 1 else f"Its {count} milestones are checked."
    if looked:
        opening = f"{opening[:-1]}; {'it' if count == 1 else looked} only looked."
    foremost = [each for each in evidence if each["kind"] in _FOREMOST] or evidence
    if not foremost:
        return f"{opening} It has no measured result: the report is the model's word."
    if foremost[-1]["kind"] == "sweep_row":
        rows = [each for each in foremost if each["kind"] == "sweep_row" and each["comparison"]]
        better = [each for each in rows if each["comparison"]["verdict"] == "better"]
        if not better:
            return f"{opening} No row of the sweep is shown to be better than its anchor."
        foremost = [max(better, key=lambda each: each["comparison"]["gain"])]
    runs = sum(each["kind"] == "run" and bool(each["gate"]) for each in foremost)
    return f"{opening} {foremost[-1]['text']}" + f" The note trained {runs} runs." * (runs > 1)
