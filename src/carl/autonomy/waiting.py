"""What a note can wait for. It holds no process meanwhile."""

from typing import Any, Literal

from carl_core.errors import CarlError

WakesOn = Literal["request", "trust", "confirmation", "answer", "setup", "outage"]
PROPOSAL = "proposal"
"""The id of what a note waits for that CARL has only proposed."""
_SHOWN_AS = {"answer": "answer", "setup": "provider", "outage": "provider"}
_OF_THE_PROVIDER = (
    *("carl.llm.unreachable", "carl.llm.unavailable", "carl.llm.rate_limited", "carl.llm.broken"),
    *("carl.llm.no_credit", "carl.llm.no_key", "carl.llm.bad_key", "carl.llm.unknown_model"),
    *("carl.llm.unknown_provider", "carl.llm.unreadable", "carl.budget.price_unknown"),
)


class Waiting(CarlError):
    def __init__(
        self, on: WakesOn, message: str, hint: str | None = None, id: str = "", **more: Any
    ) -> None:
        """`id` is the same each time that the same thing is waited for."""
        super().__init__("carl.queue.waiting", message, hint)
        self.described = {"for": _SHOWN_AS.get(on, "approval"), "on": on, "id": id or on}
        self.described |= {"message": message, "hint": hint or "", **more}


def for_leave(why: str) -> Waiting:
    return Waiting("confirmation", why, "Nothing runs or is spent unless you approve.", PROPOSAL)


def no_provider() -> Waiting:
    return Waiting(
        "setup",
        "A note in prose needs a chat provider, and none is set up.",
        "Run `carl init`; or set ANTHROPIC_API_KEY, and start the heartbeat anew.",
    )


def as_waiting(error: CarlError, *, provider_too: bool = True) -> Waiting | None:
    """None for an error that waiting wouldn't mend."""
    if isinstance(error, Waiting):
        return error
    if error.code == "carl.approval.required":
        request: Any = error.context["approval"]
        return Waiting("request", error.message, id=request["id"], request=request)
    if provider_too and error.code == "carl.llm.no_provider":
        return no_provider()
    if provider_too and error.code in _OF_THE_PROVIDER:
        return Waiting("outage", error.message, error.hint)
    return None
