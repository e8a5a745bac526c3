"""Every call to a chat model: kept under the cap, retried, charged for and recorded."""

from collections.abc import Callable
from dataclasses import asdict, astuple, dataclass, field, replace
from decimal import Decimal

from carl.llm import counting, history
from carl.llm.backend import Adapted, Backend, Call, NoTools
from carl.llm.prices import MILLION
from carl.llm.types import Charge, OnText, Reply, Request, Usage
from carl.llm.waiting import patiently, wait_for
from carl.runtime.operation import Context
from carl_core.errors import CarlError, Refused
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

    @property
    def provider(self) -> str:
        return self.backend.facts.provider

    @property
    def name(self) -> str:
        return self.backend.facts.model

    @property
    def window(self) -> int:
        return self.backend.facts.window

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
            except Adapted:
                continue

    def _attempt(self, given: Request, bill: _Bill, on_text: OnText | None) -> Reply:
        request, digest = history.tidied(given, f"{self.provider}/{self.name}")
        request = replace(request, max_tokens=self._affordable(request))
        call, repeating = Call(capped=self.cap is not None), bill.spoke

        def work(say: OnText) -> Reply:
            call.say = say
            return self.backend.answer(request, call)

        def pass_on(piece: str) -> None:
            nonlocal repeating
            if on_text and piece:
                on_text(RESTART + piece if repeating else piece)
                bill.spoke, repeating = True, False

        self.context.poll()
        try:
            self._reserve(request, bill)
            reply = wait_for(work, self.context.poll, pass_on)
        except BaseException:
            call.abandoned.set()
            self.backend.hang_up()
            raise
        finally:
            usage = self._charge(request, call, bill)
        if reply.stop == "length" and request.max_tokens < self._longest(given):
            cut = f"The reply was cut at {request.max_tokens} tokens to stay within the budget."
            self.context.warn_of(CarlError("carl.budget.shortened", cut))
        self._check_tools(request, reply, call)
        counted = usage.total if call.usage_is_final else None
        return Reply(history.sealed(reply.message, digest, counted, given), reply.stop, usage)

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
        tokens = counting.most_input(request)
        price = price.at(tokens)
        input = tokens * max(price.input, price.cache_write, price.cache_read) / MILLION
        least = input + min(wanted, SHORTEST_REPLY) * price.output / MILLION
        left = self.cap - self.spent
        if least and least > left:
            raise Refused(
                "carl.budget.cap_exceeded",
                f"The next call could cost ${least:.4f}, and ${max(left, Decimal(0)):.4f} is left "
                f"of the budget of ${self.cap:f}.",
                "Go on with a higher --max-budget-usd.",
            )
        return (
            min(wanted, int((left - input) * MILLION // price.output)) if price.output else wanted
        )

    def _reserve(self, request: Request, bill: _Bill) -> None:
        usage = counting.usage_of(request, Call(capped=self.cap is not None, billable=True))
        price, feared = self.backend.facts.price, replace(bill, estimated=True)
        feared.add(usage, price.of(usage) if price else None)
        self.before(feared.charge(self.name))

    def _charge(self, request: Request, call: Call, bill: _Bill) -> Usage:
        usage, price, dollars = counting.usage_of(request, call), self.backend.facts.price, None
        if call.dollars is not None:
            dollars = call.dollars
        elif price or not usage.total:
            dollars = price.of(usage) if price else Decimal(0)
        self.spent += dollars or 0
        bill.attempts += 1
        bill.estimated |= call.billable and not call.usage_is_final
        bill.add(usage, dollars)
        return usage

    def _check_tools(self, request: Request, reply: Reply, call: Call) -> None:
        """For a server that doesn't tell what its template does."""
        unsure = self.backend.facts.calls_tools is None and not reply.message.calls
        if unsure and call.usage and counting.tools_were_dropped(request, call.usage):
            self._warn_of_no_tools("the server counted too few tokens to have shown them to it")

    def _warn_of_no_tools(self, why: str) -> None:
        if not self.warned:
            self.warned = True
            message = f"{self.name} can't call tools, so it can only talk: {why}."
            hint = "Slash commands still work. ibm-granite/granite-4.0-350m is a model that can."
            self.context.warn_of(CarlError("carl.llm.no_tools", message, hint))
