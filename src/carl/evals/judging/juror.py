"""One judge: where it answers, and one question put to it."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from pathlib import Path

from carl.evals.judging import cache, questions
from carl.evals.judging.backing import FAILED, REFUSED, UNPARSED
from carl.evals.judging.purse import Purse, stated_cap, unpriced_caution
from carl.evals.judging.questions import Question
from carl.evals.judging.settings import Judge, Member
from carl.llm import choosing
from carl.llm.types import CONTEXT_OVERFLOW, Charge, Message, Model, Request
from carl.runtime.models import find_model
from carl.runtime.operation import Context, Event, Use
from carl_core.errors import CarlError, Refused
from carl_core.hashing import hash_value
from carl_core.redaction import excerpt

REASON_KEPT = 300
FAILURES_IN_A_ROW = 3
ABOUT_ONE_ROW = (CONTEXT_OVERFLOW, "carl.llm.rejected")


@dataclass(frozen=True)
class Word:
    """A judge's word on one question."""

    verdict: str
    """One of the question's choices, or of `ABSTENTIONS`."""
    reason: str


def choice_for(member: Member, context: Context) -> choosing.Choice:
    choice = choosing.choose_exactly(context, member.provider, member.model, member.base_url)
    if member.input_price is None or not _takes_stated_prices(choice, context):
        return choice
    given = (Decimal(str(each)) for each in (member.input_price, member.output_price))
    return replace(choice, input_price=next(given), output_price=next(given))


def _takes_stated_prices(choice: choosing.Choice, context: Context) -> bool:
    """An agent can write the config, and mustn't get round its allowance by naming a low price."""
    if not (context.principal.is_agent and choice.may_cost):
        return True
    # Ollama signs in to its cloud itself.
    return not choosing.has_key(choice.key) and "cloud" not in str(choice.model)


class Juror:
    def __init__(
        self,
        member: Member,
        settings: Judge,
        context: Context,
        purse: Purse,
        on_charge: Callable[[str, Charge], None],
    ) -> None:
        self.name, self._settings, self._purse = member.name, settings, purse
        self._choice = choice_for(member, context)
        self._must_cap = stated_cap(settings, context) is not None or context.principal.is_agent
        self.seats = 1 if member.provider == "local" else settings.concurrency
        self._on_charge = on_charge
        self._idle: list[Model] = []
        self._lock = threading.Lock()
        self._failures: list[str] = []

    @cached_property
    def _identity(self) -> object:
        choice = self._choice
        if choice.provider != "local":
            return [choice.provider, choice.model, choice.base_url]
        # `last`, or a folder, may hold other weights tomorrow.
        source = find_model(choice.cwd, str(choice.model), lambda damage: None)
        return [source.base, source.revision, *_stamps(source.base), *_stamps(source.adapter)]

    def key(self, question: Question) -> str:
        """The text holds the rubric, the row and the answers in their order."""
        return hash_value([self._identity, questions.VERSION, question.system, question.text])

    def begin(self) -> None:
        """A provider that was down for the last batch gets another chance."""
        self._failures = []

    def ask(self, question: Question, context: Context) -> Word:
        """A fault that only the user can mend is raised. Any other is an abstention."""
        if len(failures := self._failures) >= FAILURES_IN_A_ROW:
            return Word(FAILED, failures[-1])
        request = Request(
            question.system, [Message("user", question.text)], (), self._settings.max_reply_tokens
        )
        try:
            model = self._free_model(context)
            try:
                reply = model.complete(request, "verdict")
            finally:
                self._idle.append(model)
        except CarlError as error:
            if error.exit_code != 1 and error.code not in ABOUT_ONE_ROW:
                raise self._reworded(error) from error
            self._failures = failures + [error.message] * (error.code not in ABOUT_ONE_ROW)
            return Word(FAILED, _short(error.message))
        self._failures, text = [], reply.message.text
        if reply.stop == "refusal" or questions.is_refusal(text, question.choices):
            return Word(REFUSED, _short(text))
        cut = reply.stop == "length"
        if not (verdict := questions.verdict_in(text, question.choices, cut=cut)):
            return Word(UNPARSED, _short("Cut off at eval.judge.max_reply_tokens: " * cut + text))
        return Word(*cache.keep(self.key(question), verdict, _short(text)))

    def _free_model(self, context: Context) -> Model:
        """A connection carries one call at a time. None is made until a verdict isn't cached."""
        with self._lock:
            if self._idle:
                return self._idle.pop()
        model = self._connect(context, self._purse.cap)
        if model.is_priced:
            return model
        if self._must_cap:
            hint = (
                "Give it input_price and output_price in eval.judge.models, in dollars for a "
                "million tokens."
                if _takes_stated_prices(self._choice, context)
                else "For an agent, a price in the config doesn't count. Use a model whose price "
                "is known, or ask the person to run this."
            )
            message = "Its price isn't known, so the cap can't be kept."
            raise Refused("carl.budget.price_unknown", message, hint)
        # Before the money is spent. The result says it again.
        code, message = unpriced_caution(self.name)
        context.emit(Event("warning", message, {"code": code, "judge": self.name}))
        return self._connect(context, None)

    def _connect(self, context: Context, cap: Decimal | None) -> Model:
        def settle(charge: Charge) -> None:
            self._on_charge(self.name, charge)
            self._purse.settle(charge)

        # The purse holds the real cap. At its own, a meter would cut a verdict short to save money.
        loose = None if cap is None else Decimal(10**9)
        return choosing.connect(
            context, self._choice, cap=loose, on=settle, before=self._purse.hold
        )

    def _reworded(self, error: CarlError) -> CarlError:
        if error.code == "carl.interrupted":
            return error
        hints = {
            "carl.llm.unknown_model": "Correct its name in eval.judge.models, or in --judge.",
            "carl.budget.cap_exceeded": "The verdicts so far are cached, so going on pays only for "
            "the rest. eval.judge.max_budget_usd, or --max-budget-usd, sets the cap of a command.",
        }
        message = f"Judge {self.name}: {error.message}"
        return type(error)(error.code, message, hints.get(error.code, error.hint))


def uses(member: Member, context: Context) -> Iterator[Use]:
    yield from choosing.uses(choice_for(member, context))


def _stamps(folder: str | None) -> Iterator[object]:
    files = sorted(Path(folder).glob("*")) if folder and Path(folder).is_absolute() else []
    return ([str(it), it.stat().st_size, it.stat().st_mtime_ns] for it in files if it.is_file())


def _short(text: str) -> str:
    return excerpt(" ".join(text.encode(errors="replace").decode().split()), REASON_KEPT)
