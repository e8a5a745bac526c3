"""One cap for all the judges' calls in a command, however many are under way at once."""

import threading
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

from carl.evals.judging.settings import Judge
from carl.llm.types import Charge
from carl.runtime.operation import Context
from carl.runtime.settings import setting
from carl_core.errors import Refused

USUAL_CAP = Decimal(2)
Cost = dict[str, Any]


def stated_cap(settings: Judge, context: Context) -> Decimal | None:
    if settings.max_budget_usd is not None:
        return Decimal(str(settings.max_budget_usd))
    given = setting("max_budget_usd", context.cwd)
    return Decimal(given.removeprefix("$")) if given else None


def cap_of(settings: Judge, context: Context) -> Decimal:
    return USUAL_CAP if (stated := stated_cap(settings, context)) is None else stated


def unpriced_caution(name: str) -> tuple[str, str]:
    return (
        "carl.judge.unpriced",
        f"The price of {name} isn't known, so neither the cost nor the cap covers it. Give it "
        "input_price and output_price in eval.judge.models.",
    )


def total(costs: Sequence[Cost]) -> Cost:
    """With the first one's cap."""
    summed = {key: sum(it[key] for it in costs) for key in ("dollars", "calls", "cached", "tokens")}
    return costs[0] | summed | {"unpriced": sorted({n for it in costs for n in it["unpriced"]})}


def of_command(settings: Judge | None, context: Context) -> dict[str, Cost]:
    """The key that a command of many scorings adds to its result, if judges made any."""
    tallies = Purse.of(settings, context).tallies if settings else []
    return {"judge_cost": total([each.cost() for each in tallies])} if tallies else {}


class Tally:
    """What one panel has asked for."""

    def __init__(self, cap: Decimal) -> None:
        self._cap, self.cached = cap, 0
        self.charges: list[tuple[str, Charge]] = []
        """Each with its judge's name."""

    def cost(self) -> Cost:
        """`dollars` leaves out the `unpriced` judges."""
        return {
            "dollars": float(sum(charge.dollars or 0 for _, charge in self.charges)),
            "cap": float(self._cap),
            "calls": len(self.charges),
            "cached": self.cached,
            "tokens": sum(charge.usage.total for _, charge in self.charges),
            "unpriced": sorted({name for name, charge in self.charges if charge.dollars is None}),
        }


class Purse:
    def __init__(self, cap: Decimal) -> None:
        self.cap, self._own_cap, self._spent = cap, cap, Decimal(0)
        self.tallies: list[Tally] = []
        self._held: dict[int, Decimal] = {}
        """By thread: the most that its call may cost."""
        self._changed = threading.Condition()

    @staticmethod
    def of(settings: Judge, context: Context) -> "Purse":
        """The test rows, the retain rows and a reward may each have a panel. They share it."""
        cap, step = cap_of(settings, context), context.chain.parent
        return _of_step(step, cap) if step else Purse(cap)

    def allow(self, more: Decimal) -> bool:
        """For a command with this much left of its own budget: whether that is the lower cap."""
        self.cap = min(self._own_cap, self._spent + more)
        return self.cap < self._own_cap

    def new_tally(self) -> Tally:
        self.tallies.append(tally := Tally(self.cap))
        return tally

    def hold(self, feared: Charge) -> None:
        me, most = threading.get_ident(), feared.dollars or Decimal(0)
        with self._changed:
            while most > (left := self._left(me)) and most:
                # Most calls cost less than they hold. Two retries mustn't wait on each other.
                if me in self._held or not self._held:
                    raise self._refusal(most, left)
                self._changed.wait()
            self._held[me] = most

    def settle(self, charge: Charge) -> None:
        with self._changed:
            self._held.pop(threading.get_ident(), None)
            self._spent += charge.dollars or 0
            self._changed.notify_all()

    def _left(self, me: int) -> Decimal:
        return self.cap - self._spent - sum(it for who, it in self._held.items() if who != me)

    def _refusal(self, most: Decimal, left: Decimal) -> Refused:
        return Refused(
            "carl.budget.cap_exceeded",
            f"The judges have cost ${self._spent:.4f}. The next call could cost ${most:.4f}, and "
            f"${max(left, Decimal(0)):.4f} is left of the cap of ${self.cap:f}.",
        )


@lru_cache(maxsize=64)
def _of_step(step: str, cap: Decimal) -> Purse:
    return Purse(cap)
