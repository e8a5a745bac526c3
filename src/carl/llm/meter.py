"""Every call to a chat model: kept under the cap, retried, charged for and recorded."""

from collections.abc import Callable
from dataclasses import asdict, astuple, dataclass, field, replace
from decimal import Decimal
from pathlib import Path

from carl.llm import counting, history, images
from carl.llm.backend import Adapted, Backend, Call, NoImages, NoTools
from carl.llm.prices import MILLION
from carl.llm.types import Charge, Message, OnText, Reply, Request, Usage
from carl.llm.waiting import patiently, wait_for
from carl.runtime import settings
from carl.runtime.operation import Context
from carl.runtime.project import user_state
from carl_core.errors import CarlError, InputError, Refused
from carl_core.steps import Chain

SHORTEST_REPLY = 64
"""In tokens. With less than this, the input would be paid for to no purpose."""
RESTART = "\n\n[The reply broke off, and starts again.]\n\n"


@dataclass
class _Bill:
    """Of one call, over all its attempts."""

    kind: str
    usage: Usage = field(default_factory=Usage)
    dollars: Decimal | None = Decimal(0)
    attempts: int = 0
    estimated: bool = False
    spoke: bool = False

    def add(self, usage: Usage, dollars: Decimal | None) -> None:
        self.usage = Usage(*map(sum, zip(astuple(self.usage), astuple(usage), strict=True)))
        self.dollars = None if dollars is None or self.dollars is None else self.dollars + dollars

    def charge(self, model: str) -> Charge:
        return Charge(self.kind, model, self.usage, self.dollars, self.estimated)


@dataclass
class Meter:
    backend: Backend
    context: Context
    chain: Chain
    cap: Decimal | None
    spent: Decimal
    on: Callable[[Charge], None]
    before: Callable[[Charge], None]
    warned: bool = False
    warned_of_images: bool = False
    shortened: bool = False
    """Whether the cap cut the last reply off."""

    @property
    def provider(self) -> str:
        return self.backend.facts.provider

    @property
    def name(self) -> str:
        return self.backend.facts.model

    @property
    def window(self) -> int:
        return self.backend.facts.window

    @property
    def is_priced(self) -> bool:
        return self.backend.facts.price is not None

    def complete(self, request: Request, kind: str, on_text: OnText | None = None) -> Reply:
        bill, context = _Bill(kind), self.context
        size = {"messages": len(request.messages), "tools": len(request.tools)}
        with self.chain.step("chat", size) as draft:
            try:
                reply = patiently(context, lambda: self._adapting(request, bill, on_text))
            finally:
                dollars = None if bill.dollars is None else f"{bill.dollars:f}"
                draft.details = {"provider": self.provider, "model": self.name, "kind": kind}
                draft.details |= {"usage": asdict(bill.usage), "dollars": dollars}
                draft.details |= {"attempts": bill.attempts, "estimated": bill.estimated}
                if bill.attempts:
                    self.on(bill.charge(self.name))
            draft.output = {"stop": reply.stop, "calls": [it.name for it in reply.message.calls]}
        return reply

    def _adapting(self, request: Request, bill: _Bill, on_text: OnText | None) -> Reply:
        """A backend gives up each thing only once, so this ends."""
        facts = self.backend.facts
        while True:
            request = self._with_what_it_sees(request)
            if facts.calls_tools is False:
                if request.tools:
                    self._warn_of_no_tools(facts.why_not)
                request = history.without_tools(request)
            try:
                return self._attempt(request, bill, on_text)
            except NoTools as refusal:
                if not request.tools:
                    raise
                facts.calls_tools, facts.why_not = False, refusal.message.rstrip(".")
            except NoImages as refusal:
                if not images.count(request.messages):
                    raise
                facts.sees = False
                self._warn_of_no_images(refusal.message)
            except Adapted:
                continue

    def _with_what_it_sees(self, request: Request) -> Request:
        if not images.count(request.messages):
            return request
        facts = self.backend.facts
        if not (seen := facts.sees and facts.calls_tools is not False):
            self._warn_of_no_images("It takes only text.")
        return replace(request, messages=images.sendable(request.messages, seen=seen))

    def _warn_of_no_images(self, why: str) -> None:
        if not self.warned_of_images:
            self.warned_of_images = True
            message = f"{self.name} is told that it can't be shown the tools' images. {why}"
            self.context.warn_of(CarlError("carl.llm.no_images", message))

    def _attempt(self, given: Request, bill: _Bill, on_text: OnText | None) -> Reply:
        request, digest = history.tidied(given, f"{self.provider}/{self.name}")
        request = replace(request, max_tokens=self._affordable(request))
        call, repeating = Call(capped=self.cap is not None), bill.spoke
        self._learn_from(*request.messages, call=call)

        def work(say: OnText) -> Reply:
            call.say = say
            return self.backend.answer(request, call)

        def pass_on(piece: str) -> None:
            nonlocal repeating
            if on_text and piece:
                on_text(RESTART + piece if repeating else piece)
                bill.spoke, repeating = True, False

        self.context.poll()
        # If this refuses, no attempt was made, and none is counted.
        self._reserve(request, bill)
        try:
            reply = wait_for(work, self.context.poll, pass_on)
            call.finished = True
            self._learn_from(reply.message, call=call)
        except BaseException:
            call.abandoned.set()
            self.backend.hang_up()
            raise
        finally:
            usage = self._charge(request, call, bill)
        self.shortened = reply.stop == "length" and request.max_tokens < self._longest(given)
        if self.shortened:
            cut = f"The reply was cut at {request.max_tokens} tokens to stay within the budget."
            self.context.warn_of(CarlError("carl.budget.shortened", cut))
        counted = usage.total if counting.is_counted(request, call) else None
        # For a server that doesn't tell what its template does.
        if counted and not call.shows_tools and counting.tools_were_dropped(request, usage):
            self._warn_of_no_tools("the server counted too few tokens to have shown them to it")
        return Reply(history.sealed(reply.message, digest, counted, given), reply.stop, usage)

    def _learn_from(self, *messages: Message, call: Call) -> None:
        """A call that was made outweighs any count. Each turn has a new meter, so history tells."""
        facts = self.backend.facts
        if facts.calls_tools is None and any(each.calls for each in messages):
            facts.calls_tools = True
        call.shows_tools = bool(facts.calls_tools)

    def _longest(self, request: Request) -> int:
        return min(request.max_tokens, self.backend.facts.longest_reply or request.max_tokens)

    def _affordable(self, request: Request) -> int:
        """The longest reply that is within the cap even if nothing is read from the cache."""
        wanted, price = self._longest(request), self.backend.facts.price
        if self.cap is None:
            return wanted
        if price is None:
            raise Refused(
                "carl.budget.price_unknown",
                f"A budget can't be kept, because the price of {self.name} isn't known.",
                "Give dollars for a million tokens: `carl config set input_price 3` and "
                "`carl config set output_price 15`, or CARL_INPUT_PRICE and CARL_OUTPUT_PRICE.",
            )
        tokens = counting.most_input(request) + images.surcharge(self.name, request.messages)
        price = price.at(tokens)
        input = tokens * max(price.input, price.cache_write, price.cache_read) / MILLION
        least = input + min(wanted, SHORTEST_REPLY) * price.output / MILLION
        left = self.cap - self.spent
        if least and least > left:
            raise Refused(
                "carl.budget.cap_exceeded",
                f"The next call could cost ${least:.4f}, and ${max(left, Decimal(0)):.4f} is left "
                f"of the budget of ${self.cap:f}.",
                self._how_to_go_on(),
            )
        return (
            min(wanted, int((left - input) * MILLION // price.output)) if price.output else wanted
        )

    def _how_to_go_on(self) -> str:
        by_flag = "Go on with a higher --max-budget-usd."
        try:
            value, origin = settings.with_origin("max_budget_usd", self.context.cwd)
        except InputError:
            # Settings that can't be read didn't give this cap.
            return by_flag
        if not value or Decimal(value.removeprefix("$")) != self.cap:
            return by_flag
        if origin == "CARL_MAX_BUDGET_USD":
            return f"The cap comes from {origin}. Raise that, or pass --max-budget-usd."
        command = "carl config set max_budget_usd DOLLARS"
        command += "" if Path(origin).parent == user_state() else " --project"
        return f"The cap is set in {origin}. Raise it with `{command}`, or pass --max-budget-usd."

    def _reserve(self, request: Request, bill: _Bill) -> None:
        usage = counting.usage_of(request, Call(capped=self.cap is not None, billable=True))
        price, feared = self.backend.facts.price, replace(bill, estimated=True)
        feared.add(usage, price.of(usage) if price else None)
        self.before(feared.charge(self.name))

    def _charge(self, request: Request, call: Call, bill: _Bill) -> Usage:
        usage, price, dollars = counting.usage_of(request, call), self.backend.facts.price, None
        estimated = call.billable and not counting.is_counted(request, call)
        # A server that counts nothing may also say that it cost nothing.
        if call.dollars is not None and (call.dollars or not estimated):
            dollars = call.dollars
        elif price or not usage.total:
            dollars = price.of(usage) if price else Decimal(0)
        self.spent += dollars or 0
        bill.attempts += 1
        bill.estimated |= estimated
        bill.add(usage, dollars)
        return usage

    def _warn_of_no_tools(self, why: str) -> None:
        if not self.warned:
            self.warned = True
            message = f"{self.name} can't call tools, so it can only talk: {why}."
            hint = "Slash commands still work. ibm-granite/granite-4.0-350m is a model that can."
            self.context.warn_of(CarlError("carl.llm.no_tools", message, hint))
