"""The final number of a solution, as an exact fraction."""

import re
from fractions import Fraction

_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = re.compile(
    rf"""(?:(?<![\w)])(?P<minus>-)[$€£]?)?
    (?<![\d.])(?:(?P<whole>\d+)[ ](?=\d+/\d))?
    (?P<top>{_DECIMAL})(?P<exponent>[eE][-+]?\d{{1,3}}(?!\d))?
    (?:/(?P<bottom>{_DECIMAL}))?""",
    re.VERBOSE,
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\s*\{\s*(-?[\d.,]+)\s*\}\s*\{\s*([\d.,]+)\s*\}")
_BOXED = re.compile(r"\\boxed\s*\{((?:[^{}]|\{[^{}]*\})*+)")
# From the surer way of marking an answer to the less sure. "1. " opens a list, not an answer.
_MARKED = (
    re.compile(r"(?<!#)####[ \t]*(?!\d+\. +\w)([-$€£]*[\d.][^\n]*)"),
    re.compile(r"\banswer\**\s*(?:is\b|:|=)[ \t:*]*+(?:\s++(?!\d+[.)] ))?([^\n]*)", re.IGNORECASE),
)
_OPERATION = re.compile(r"\s*(?:[-+*/x\N{MULTIPLICATION SIGN}÷]|\\times)\s*[$€£]?\d")
_LONGEST = 100


def final_number(text: str) -> Fraction | None:
    """The last marked answer, or else the last number."""
    text = text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",").replace("\\$", "$")
    text = _LATEX_FRACTION.sub(r" \1/\2", text)
    if boxes := _BOXED.findall(text):
        result = boxes[-1].rpartition("=")[2]
        numbers = list(_NUMBER.finditer(result))
        symbolic = len(numbers) != 1 or "\\sqrt" in result or "\\pi" in result
        return None if symbolic else _value(numbers[0])
    for pattern in _MARKED:
        for marked in reversed(pattern.findall(text)):
            # "The answer is 3 + 4 = 7. Check: ..." means 7, and so does "3 + 4, which is 7".
            result = re.split(r"\.\s", marked)[0].rpartition("=")[2]
            if numbers := list(_NUMBER.finditer(result)):
                return _value(numbers[-1 if _OPERATION.match(result, numbers[0].end()) else 0])
    numbers = list(_NUMBER.finditer(text))
    return _value(numbers[-1]) if numbers else None


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text.strip().lstrip("$€£")) is not None


def _value(number: re.Match[str]) -> Fraction | None:
    if len(number[0]) > _LONGEST:
        return None
    top = Fraction(number["top"].replace(",", "") + (number["exponent"] or ""))
    if not (bottom := Fraction((number["bottom"] or "1").replace(",", ""))):
        return None
    size = int(number["whole"] or 0) + top / bottom
    return -size if number["minus"] else size
