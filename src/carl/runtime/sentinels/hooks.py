"""What the gate calls around each step of an agent."""

from collections.abc import Mapping, Sequence
from typing import Any

from carl.runtime.operation import Context, Use


def before_step(context: Context) -> None:
    """The first step of a session takes its baseline."""


def after_step(
    context: Context, name: str, arguments: Mapping[str, Any], uses: Sequence[Use], result: Any
) -> None:
    """A result is a claim too. Raises `Refused` if it doesn't hold."""
