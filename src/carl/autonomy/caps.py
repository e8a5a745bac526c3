"""The most that a note may cost, and how long it may be worked on."""

from carl.autonomy.notes import Note
from carl.runtime.access.allowances import parse_dollars
from carl.runtime.operation import Context
from carl.runtime.settings import setting
from carl_core.errors import InputError, Refused

MOST_MINUTES = 14 * 24 * 60


def by_default(context: Context) -> tuple[str, float]:
    limits = [setting(name, context.cwd) for name in ("note_budget_usd", "max_budget_usd")]
    dollars = min(parse_dollars(each, "A budget of") for each in limits if each)
    return f"{dollars:f}", min(float(setting("note_minutes", context.cwd)), MOST_MINUTES)


def apply(
    context: Context,
    note: Note,
    dollars: str | None,
    minutes: float | None,
    usual: tuple[str, float] | None = None,
) -> None:
    most_dollars, most_minutes = usual or (note.max_budget_usd, note.max_minutes)
    if dollars is not None:
        note.max_budget_usd = f"{parse_dollars(dollars, '--max-budget-usd'):f}"
    if minutes is not None and not 0 < minutes <= MOST_MINUTES:
        raise InputError(
            "carl.usage.invalid",
            "--max-minutes must be above 0, and at most two weeks'.",
            "Try 60.",
        )
    note.max_minutes = minutes or note.max_minutes
    over = float(note.max_budget_usd) > float(most_dollars) or note.max_minutes > most_minutes
    if over and context.principal.is_agent:
        message = f"An agent's note has at most ${most_dollars} and {most_minutes:g} minutes."
        raise Refused("carl.budget.cap_exceeded", message, "Ask for less.")
