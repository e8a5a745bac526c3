"""The budget gate of paid training: a price first, a limit for the whole run, and its bills."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from carl.runtime.access.allowances import in_micro
from carl.runtime.journal import Journal
from carl.runtime.operation import Context, Use
from carl.runtime.runs import RECORD, Run, now, unreadable
from carl.train.schema import Config
from carl.wallet.caps import dollars
from carl_core.errors import Refused

ZERO = Decimal(0)


def usd(amount: Decimal) -> str:
    """Exact to the millionth, and never rounded down."""
    return dollars(in_micro(amount))


def limit_of(config: Config) -> Decimal | None:
    return None if config.training.max_usd is None else Decimal(str(config.training.max_usd))


def unpriced(what: str, why: str, hint: str) -> Refused:
    message = f"The price of {what} isn't known, so no limit could be kept: {why}."
    return Refused("carl.budget.price_unknown", message, hint)


def use(config: Config, host: str) -> Use:
    """The gate decides before the service is asked its price, so it is given the most."""
    if (limit := limit_of(config)) is None:
        raise _no_limit(f"Training at {host}")
    return Use("spend", host=host, dollars=limit)


def less_granted(uses: Iterable[Use], run: Run | None, context: Context) -> Iterator[Use]:
    """For a resume, as of a detached run: a session's allowance pays for a dollar once."""
    taken = spent(run)
    if (grant := _cost(run).get("granted")) and grant["session"] == context.principal.session:
        taken = max(taken, Decimal(grant["usd"]))
    for each in uses:
        yield replace(each, dollars=max(each.dollars - taken, ZERO)) if _is_bill(each) else each


def record_grant(journal: Journal, uses: Iterable[Use]) -> None:
    """`uses` have passed the gate, as they were before `less_granted`."""
    if limits := [each.dollars for each in uses if _is_bill(each)]:
        grant = {"session": journal.context.principal.session, "usd": usd(max(limits))}
        _keep(journal.run, granted=grant, max_usd=grant["usd"])


def spent(run: Run | None) -> Decimal:
    """A bill whose end nobody saw counts as the most that it could come to."""
    try:
        bills = _cost(run).get("bills", [])
        return sum((Decimal(each["usd"] or each["most_usd"]) for each in bills), ZERO)
    except (ArithmeticError, LookupError, TypeError, AttributeError) as error:
        assert run is not None
        raise unreadable(run.path / RECORD, error) from error


@dataclass(frozen=True)
class Quote:
    what: str
    rate: str
    """In words, with whose figure it is."""
    most: Decimal | None
    """None while nothing bounds it."""
    limit: Decimal | None
    spent: Decimal
    per_hour: Decimal | None = None
    seconds: int | None = None
    """The time limit, for the service or the machine to enforce."""
    cards: int | None = None
    """The GPUs of a rented machine."""
    note: str | None = None

    def lines(self) -> list[str]:
        lines = [f"Price: {self.what} at {self.rate}"]
        if self.most is not None:
            line = f"At most ${usd(self.most)}"
            line += f", as it is stopped after {self.seconds // 60} min" if self.seconds else ""
            line += f"; the run's limit is ${usd(self.limit)}" if self.limit is not None else ""
            lines.append(line + f", of which ${usd(self.spent)} is spent" * bool(self.spent))
        return [*lines, *filter(None, [self.note])]

    def described(self) -> dict[str, Any]:
        amounts = {"usd_per_hour": self.per_hour, "most_usd": self.most}
        amounts |= {"max_usd": self.limit, "spent_usd": self.spent}
        exact = {key: None if each is None else usd(each) for key, each in amounts.items()}
        return {"what": self.what, "rate": self.rate, "max_seconds": self.seconds, **exact}

    def objection(self) -> Refused | None:
        """A dry run shows it as a warning."""
        if self.limit is None or self.most is None:
            return _no_limit(self.what)
        if self.spent + self.most <= self.limit:
            return None
        message = f"{self.what} could cost ${usd(self.most)}, and the limit is ${usd(self.limit)}"
        message += f", of which ${usd(self.spent)} is spent." if self.spent else "."
        hint = f"If that is right, pass --max-usd {usd(self.spent + self.most)}"
        shorter = ", or a lower --max-minutes" * ((self.seconds or 0) > 60)
        return Refused("carl.budget.price_too_high", message, f"{hint}{shorter}.")

    def require(self) -> None:
        if objection := self.objection():
            raise objection


def metered(what: str, rate: str, most: Decimal, config: Config, run: Run | None) -> Quote:
    """For a service that bills by use. `most` is for the work that is left."""
    return Quote(what, rate, most, limit_of(config), spent(run))


def hourly(
    what: str,
    per_hour: Decimal,
    source: str,
    config: Config,
    run: Run | None,
    *,
    beyond: int = 0,
    shortest: int = 1,
) -> Quote:
    """With no time limit given, it is as long as the money lasts.

    `beyond` is the seconds that are billed outside the time limit, as for shutting down. In less
    than `shortest` minutes the machine would hardly have started, and the money be wasted.
    """
    if not per_hour.is_finite() or per_hour <= 0:
        why = f"{source} gives {per_hour} an hour"
        raise unpriced(what, why, "Choose a machine that has a price.")
    # As the bill will hold it, or settling could come to more than was quoted.
    per_hour = Decimal(usd(per_hour))
    limit, used, minutes = limit_of(config), spent(run), config.training.max_minutes
    if minutes is None and limit is not None:
        minutes = max(shortest, math.floor(((limit - used) * 3600 / per_hour - beyond) / 60))
    seconds = None if minutes is None else minutes * 60
    most = None if seconds is None else cost_of(per_hour, seconds + beyond)
    rate = f"${usd(per_hour)} an hour, by {source}"
    return Quote(what, rate, most, limit, used, per_hour, seconds)


def cost_of(per_hour: Decimal, seconds: float) -> Decimal:
    """A minute that is begun is paid for."""
    return Decimal(usd(per_hour * math.ceil(seconds / 60) / 60))


def open_bill(journal: Journal, quote: Quote) -> None:
    """Before anything is ordered, so that a crash can't leave it uncounted."""
    replace(quote, spent=spent(journal.run)).require()
    terms = quote.described()
    limit, _ = terms.pop("max_usd"), terms.pop("spent_usd")
    so_far = None if quote.per_hour else usd(ZERO)
    bill = terms | {"opened_at": now(), "seconds": None, "usd": so_far}
    _keep(journal.run, max_usd=limit, bills=[*_cost(journal.run).get("bills", []), bill])
    for line in quote.lines():
        journal.say("info", line)


def charge(run: Run, amount: Decimal) -> None:
    """Add to the newest bill, a metered one, before asking for what costs this much."""
    cost, total = _cost(run), spent(run)
    if total + amount > Decimal(cost["max_usd"]):
        raise Refused(
            "carl.budget.cap_exceeded",
            f"${usd(total)} is spent, and ${usd(amount)} more would pass ${cost['max_usd']}.",
            f"To go on: `carl train --resume {run.id} --max-usd DOLLARS`, with a higher limit.",
        )
    _amend(run, usd=usd(Decimal(cost["bills"][-1]["usd"]) + amount))


def settle(run: Run, seconds: float) -> None:
    """The newest bill, an hourly one, ran for so long. 0 if no machine was ever started."""
    per_hour = Decimal(_cost(run)["bills"][-1]["usd_per_hour"])
    _amend(run, seconds=round(seconds), usd=usd(cost_of(per_hour, seconds)))


def in_words(run: Run) -> str | None:
    if not (cost := _cost(run)).get("bills"):
        return None
    if cost["estimated_usd"] is None:
        return f"Cost: up to ${usd(spent(run))} of ${cost['max_usd']}"
    return f"Cost: about ${cost['estimated_usd']} of ${cost['max_usd']}"


def _no_limit(what: str) -> Refused:
    return Refused(
        "carl.budget.no_limit",
        f"{what} costs money, and the run has no limit.",
        "Pass --max-usd DOLLARS, or set training.max_usd. --dry-run shows the price.",
    )


def _is_bill(each: Use) -> bool:
    # A judge's spending names no host, and has a cap of its own.
    return each.effect == "spend" and each.host is not None


def _cost(run: Run | None) -> dict[str, Any]:
    return (run.read().get("cost") if run else None) or {}


def _amend(run: Run, **fields: Any) -> None:
    *earlier, newest = _cost(run)["bills"]
    _keep(run, bills=[*earlier, newest | fields])


def _keep(run: Run, **fields: Any) -> None:
    cost = {"bills": [], **_cost(run), **fields}
    amounts = [each["usd"] for each in cost["bills"]]
    total = None if None in amounts else usd(sum(map(Decimal, amounts), ZERO))
    run.update(cost=cost | {"estimated_usd": total})
