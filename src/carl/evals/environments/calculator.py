"""An environment with one tool, called in plain text so that any model can learn to use it."""

import ast
import operator
import re
from collections.abc import Callable
from decimal import Decimal, localcontext
from fractions import Fraction

from carl.data.rows import Message
from carl.evals.scorers import CHECKS, THOUGHT_END

OPENER = "<calc>"
INSTRUCTION = (
    "To use the calculator, write a sum as <calc>12 * (3 + 4)</calc> and end your reply. "
    "You will be told its result. When you know the answer, say it without the calculator."
)
LONGEST_SUM = 300
MOST_BITS = 2000
DIGITS = 12
_CALL = re.compile(r"<calc>((?:(?!<calc>).)*?)</calc>", re.DOTALL)
_SIGNS = {"\N{MULTIPLICATION SIGN}": "*", "x": "*", "÷": "/", "\N{MINUS SIGN}": "-", "^": "**"}
_OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction | int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_ONLY = "only numbers, brackets and + - * / // % ** are understood"


class Calculator:
    max_turns = 8
    best = 1.0
    system_prompt = INSTRUCTION

    def __init__(self) -> None:
        self._answer: str | None = None
        self._final: str | None = None

    def reset(self, messages: list[Message], answer: str | None) -> list[Message]:
        self._answer = answer
        # A worked example that is used for GRPO begins again from its question.
        worked = (
            at for at, m in enumerate(messages) if m["role"] == "assistant" and _calls(m["content"])
        )
        system, *rest = messages[: next(worked, None)]
        if OPENER not in system["content"]:
            system["content"] += f"\n\n{INSTRUCTION}"
        return [system, *rest]

    def step(self, reply: str) -> str | None:
        if sums := _calls(reply):
            return "\n".join(map(calculate, sums))
        self._final = reply.rpartition(THOUGHT_END)[2]
        return None

    def score(self) -> float:
        return float(self._final is not None and bool(CHECKS["numeric"](self._final, self._answer)))


def _calls(reply: str) -> list[str]:
    return _CALL.findall(reply.rpartition(THOUGHT_END)[2])


def calculate(written: str) -> str:
    """Exactly, and with nothing executed. A fault is told to the model."""
    if len(written) > LONGEST_SUM:
        return f"Error: a sum has at most {LONGEST_SUM} characters."
    text = " ".join(written.translate(str.maketrans(_SIGNS)).replace("$", "").split())
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text).removesuffix("=")
    text = re.sub(r"(?<![\d.])0+(?=\d)", "", text)
    try:
        return _shown(_value(ast.parse(text, mode="eval").body, text))
    except ZeroDivisionError:
        return "Error: division by zero."
    except OverflowError:
        return "Error: too large."
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return f"Error: {_ONLY}."


def _value(node: ast.expr, text: str) -> Fraction:
    match node:
        case ast.Constant(value=int() | float()):
            # From its spelling, since 0.1 is no float.
            spelling = str(ast.get_source_segment(text, node))
            if len(spelling.lower().partition("e")[2].lstrip("+-")) > 3:
                raise OverflowError
            found = Fraction(spelling)
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
            found = _value(operand, text) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.BinOp(left, ast.Pow(), right):
            found = _power(_value(left, text), _value(right, text))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            found = Fraction(_OPERATORS[type(sign)](_value(left, text), _value(right, text)))
        case _:
            raise ValueError(_ONLY)
    if _bits(found) > MOST_BITS:
        raise OverflowError
    return found


def _power(base: Fraction, exponent: Fraction) -> Fraction:
    if (_bits(base) - 1) * abs(exponent) > MOST_BITS or abs(exponent) > MOST_BITS:
        raise OverflowError
    if base < 0 and exponent.denominator != 1:
        raise ValueError("no real result")
    return Fraction(base**exponent)


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def _shown(value: Fraction) -> str:
    if value.denominator == 1:
        return str(value)
    with localcontext(prec=DIGITS + len(str(abs(int(value))))):
        return f"{(Decimal(value.numerator) / value.denominator).normalize():f}"
