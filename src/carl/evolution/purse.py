"""An evolution's dollars. Each is booked before it is spent, so a kill can't hide one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path

from carl.evolution.record import reopened
from carl.llm import choosing
from carl.llm.meter import Meter
from carl.llm.types import Charge, Model, Reply, Request
from carl.runtime.operation import Context
from carl_core.errors import Refused
from carl_core.files import append_line

CHARGES = "charges.jsonl"
OUT_OF_MONEY = "carl.budget.cap_exceeded"


class Purse:
    def __init__(self, folder: Path, most: Decimal) -> None:
        self._file, self.most = folder / CHARGES, most
        self.spent = sum(reopened(self._file, lambda it: Decimal(it["dollars"])), Decimal(0))
        self.held_back = Decimal(0)
        """For the comparison at the end."""

    @property
    def left(self) -> Decimal:
        return max(Decimal(0), self.most - self.held_back - self.spent)

    @contextmanager
    def paying(self) -> Iterator[Callable[[Decimal], None]]:
        """For one piece of work. Each amount that is given takes the place of the one before."""
        booked = Decimal(0)

        def book(dollars: Decimal) -> None:
            nonlocal booked
            if change := dollars - booked:
                append_line(self._file, {"dollars": f"{change:f}"})
                self.spent, booked = self.spent + change, dollars

        yield book

    def connect(self, context: Context, choice: choosing.Choice) -> "Payer":
        return Payer(self, choosing.connect(context, choice), may_cost=choice.may_cost)


class Payer:
    """A chat model whose calls this purse pays for, as it may for others'."""

    def __init__(self, purse: Purse, model: Model, *, may_cost: bool) -> None:
        assert isinstance(model, Meter)
        self._purse, self.model, self._is_capped = purse, model, may_cost or model.is_priced

    def complete(self, request: Request, kind: str) -> Reply:
        purse, meter = self._purse, self.model
        with purse.paying() as book:

            def charged(charge: Charge) -> None:
                book(charge.dollars or Decimal(0))

            meter.cap = purse.most - purse.held_back if self._is_capped else None
            meter.spent = purse.spent
            meter.before = meter.on = charged
            reply = meter.complete(request, kind)
        if meter.shortened:
            # Kept, it would count against the text, also after a resume with more dollars.
            raise Refused(OUT_OF_MONEY, f"Too little is left of ${purse.most:f} for a whole reply.")
        return reply
