"""What tokens cost. A model that isn't listed has no price: it never borrows a neighbour's."""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from carl.llm.types import Usage

MILLION = 1_000_000


@dataclass(frozen=True)
class Price:
    """Dollars for a million tokens."""

    input: Decimal
    output: Decimal
    cache_read: Decimal
    cache_write: Decimal
    long: "tuple[int, Price] | None" = None
    """Past this many tokens of input, the whole call has another price."""

    def at(self, input_tokens: int) -> "Price":
        return self.long[1] if self.long and input_tokens > self.long[0] else self

    def of(self, usage: Usage) -> Decimal:
        price = self.at(usage.total - usage.output_tokens)
        return (
            usage.input_tokens * price.input
            + usage.output_tokens * price.output
            + usage.cache_read_input_tokens * price.cache_read
            + usage.cache_creation_input_tokens * price.cache_write
        ) / MILLION


FREE = Price(Decimal(0), Decimal(0), Decimal(0), Decimal(0))


class Listed(NamedTuple):
    window: int
    price: Price


def _listed(window: int, rates: str, long: tuple[int, str] | None = None) -> Listed:
    def price(text: str, later: tuple[int, Price] | None = None) -> Price:
        input, output, read, write = map(Decimal, text.split())
        return Price(input, output, read, write, later)

    return Listed(window, price(rates, (long[0], price(long[1])) if long else None))


# Input, output, cache read and cache write, as the genai-prices 0.4.0 package gives them.
LISTED = {
    "claude-fable-5": _listed(1_000_000, "10 50 1 12.5"),
    "claude-fable-5-1": _listed(1_000_000, "10 50 0.25 12.5"),
    "claude-fable-5-2": _listed(1_000_000, "8 40 0.2 10"),
    "claude-haiku-4-5": _listed(200_000, "1 5 0.1 1.25"),
    "claude-haiku-5-5": _listed(1_000_000, "0.1 0.5 0.01 0.125", (100_000, "0.5 2.5 0.05 0.625")),
    "claude-opus-4-5": _listed(200_000, "5 25 0.5 6.25"),
    "claude-opus-4-6": _listed(1_000_000, "5 25 0.5 6.25"),
    "claude-opus-4-7": _listed(1_000_000, "5 25 0.5 6.25"),
    "claude-opus-4-8": _listed(1_000_000, "5 25 0.5 6.25"),
    "claude-opus-5": _listed(1_000_000, "5 25 0.5 6.25"),
    "claude-opus-5-5": _listed(1_000_000, "4 20 0.2 5"),
    "claude-sonnet-4-6": _listed(1_000_000, "3 15 0.3 3.75"),
    "claude-sonnet-5": _listed(1_000_000, "2 10 0.2 2.5"),
    "claude-sonnet-5-5": _listed(1_000_000, "2 10 0.1 2.5"),
    "gpt-4.1": _listed(1_000_000, "2 8 0.5 2"),
    "gpt-4.1-mini": _listed(1_000_000, "0.4 1.6 0.1 0.4"),
    "gpt-4o": _listed(128_000, "2.5 10 1.25 2.5"),
    "gpt-4o-mini": _listed(128_000, "0.15 0.6 0.075 0.15"),
    "gpt-5-mini": _listed(400_000, "0.25 2 0.025 0.25"),
    "gpt-5.4": _listed(1_050_000, "2.5 15 0.25 2.5", (272_000, "5 22.5 0.5 5")),
    "gpt-5.4-mini": _listed(400_000, "0.75 4.5 0.075 0.75"),
    "gpt-5.4-nano": _listed(400_000, "0.2 1.25 0.02 0.2"),
    "gpt-5.5": _listed(1_000_000, "5 30 0.5 5", (272_000, "10 45 1 10")),
    "gpt-6-luna": _listed(1_050_000, "0.1 0.5 0.01 0.125", (272_000, "0.2 0.75 0.02 0.25")),
    "gpt-6.1-terra": _listed(1_050_000, "1 5 0.05 1.25", (272_000, "2 7.5 0.1 2.5")),
    "gpt-6.2-sol": _listed(1_050_000, "2 10 0.1 2.5", (272_000, "4 15 0.2 5")),
    "gpt-6.3-astra": _listed(1_050_000, "8 40 0.4 10", (272_000, "16 60 0.8 20")),
}


def listed(model: str) -> Listed | None:
    return LISTED.get(plain_name(model))


def plain_name(model: str) -> str:
    """As its maker writes it. A gateway may have `anthropic/claude-sonnet-5.5`."""
    name = re.sub(r"^(anthropic|openai)/", "", model)
    # Only Claude's snapshots: OpenAI has priced a dated model apart from its alias.
    return re.sub(r"-\d{8}$", "", name).replace(".", "-") if name.startswith("claude-") else name


def stated(input: Decimal, output: Decimal, provider: str) -> Price:
    """From the two settings. Only Anthropic's protocol has usual rates for its cache."""
    if provider == "anthropic":
        return Price(input, output, input / 10, input * Decimal("1.25"))
    return Price(input, output, input, input)
