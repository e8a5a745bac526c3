"""The final number of a solution, as an exact fraction."""

import re
from fractions import Fraction

_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = re.compile(
    rf"""(?:(?<![\w)])(?P<minus>-)[$€£]?)?
    (?<![\d.])(?P<top>{_DECIMAL})(?P<exponent>[eE][-+]?\d{{1,3}}(?!\d))?
    (?:/(?P<bottom>{_DECIMAL}))?""",
    re.VERBOSE,
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\s*\{\s*(-?[\d.,]+)\s*\}\s*\{\s*([\d.,]+)\s*\}")
# From the surest way of marking an answer to the least.
_MARKED = (
    re.compile(r"\\boxed\s*\{([^{}]*)"),
    re.compile(r"(?<!#)####[ \t]*([-$€£]*[\d.][^\n]*)"),
    re.compile(r"\banswer\**\s*(?:is\b|:|=)[\s:*]*([^\n]*)", re.IGNORECASE),
)
_LONGEST = 100


def final_number(text: str) -> Fraction | None:
    """The last marked answer, or else the last number."""
    text = text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",").replace("\\$", "$")
    text = _LATEX_FRACTION.sub(r"\1/\2", text)
    for pattern in _MARKED:
        for marked in reversed(pattern.findall(text)):
            # "The answer is 3 + 4 = 7. Check: ..." means 7.
            sentence = re.split(r"\.\s", marked)[0]
            if number := _NUMBER.search(sentence.rpartition("=")[2]):
                return _value(number)
    numbers = list(_NUMBER.finditer(text))
    return _value(numbers[-1]) if numbers else None


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text.strip().lstrip("$€£")) is not None


def _value(number: re.Match[str]) -> Fraction | None:
    if len(number[0]) > _LONGEST:
        return None
    top = Fraction(number["top"].replace(",", "") + (number["exponent"] or ""))
    bottom = Fraction((number["bottom"] or "1").replace(",", ""))
    return (-top if number["minus"] else top) / bottom if bottom else None
