"""The final number of a solution, as an exact fraction."""

import re
from collections.abc import Iterator
from fractions import Fraction

_DECIMAL = r"(?:\d{1,3}(?:,\d\d){0,5}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_NUMBER = re.compile(
    rf"""(?:(?<![\w)])(?P<minus>-)[$€£]?)?
    (?<![\d.])(?:(?P<whole>\d+)[ ](?=\d+/\d))?
    (?P<top>{_DECIMAL})(?P<exponent>[eE][-+]?\d{{1,3}}(?!\d))?
    (?:(?:/|[ ]/[ ])(?P<bottom>{_DECIMAL}))?
    (?:[ ](?P<scale>(?i:{"|".join(_SCALES)}))\b)?""",
    re.VERBOSE,
)
_TIMES = r"(?:[x*\N{MULTIPLICATION SIGN}]|\\times|\\cdot)"
# Other ways to spell a number, as the way that `_NUMBER` reads.
_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\N{MINUS SIGN}|(?<![\w)])\N{EN DASH}(?=[$\d])", "-"),
        (r"\\\$", "$"),
        (r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u00a0\u2009\u202f]| (?=0))(?=\d{3}(?!\d))", ","),
        (r"\\[dt]?frac\s?(\d)(\d)", r"\\frac{\1}{\2}"),
        (r"(-?)\\[dt]?frac\s*\{\s*(-?[\d.,]+)\s*\}\s*\{\s*([\d.,]+)\s*\}", r" \1\2/\3"),
        (rf"(?<=\d) ?{_TIMES} ?10\^\{{?([-+]?\d{{1,3}})\}}?", r"e\1"),
        (r"(?i)\b(?:is|equals|be) (?:minus|negative) (?=[$\d])", "is -"),
        # A time or a ratio is not one number.
        (r"\b\d+(?::\d+)+", ""),
        # The power of a unit, as in cm^2, is no number of its own.
        (r"(?<=[A-Za-z}])\^\{?[23]\}?", ""),
    )
]
_POWER = re.compile(r"(?<![\w.,^])(\d{1,6})\^(?:(\d\d?)\b(?!\.\d)|\{(\d\d?)\})")
_BOXED = re.compile(r"\\boxed\s*\{((?:[^{}]|\{[^{}]*\})*+)")
_REST_OF_LINE = r"[ \t:*]*+(?:\s++(?!\d+[.)] ))?([^\n]*)"
# From the surer way of marking an answer to the less sure. "1. " opens a list, not an answer.
_MARKED = (
    re.compile(r"(?<!#)####[ \t]*(?!\d+\. +\w)([-$€£]*[\d.][^\n]*)"),
    re.compile(r"<answer>\s*([^<]*)", re.IGNORECASE),
    re.compile(rf"\banswer\**\s*(?:is\b(?! not\b)|=){_REST_OF_LINE}", re.IGNORECASE),
)
_LABEL = re.compile(rf"\banswer\**\s*:{_REST_OF_LINE}", re.IGNORECASE)
_OPERATION = re.compile(rf"\s*(?:[-+/÷]|{_TIMES})\s*[$€£]?\d")
_SENTENCE_END = re.compile(r"[.!?]\s|\n")
_CLAUSE_END = re.compile(r"[,;]\s| (?:so|which|leaving|giving|for a total) ")
# Ordinals, digits in a name such as mp3, and remarks in brackets.
_ASIDE = re.compile(r"\b\d+(?:st|nd|rd|th)\b|\b[A-Za-z]{2,}\d+\b|(?<!\\)\([^()]*\)")
_BOLD = re.compile(r"\*\*([^*]+)\*\*")
_UNITS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = dict(zip(f"{_UNITS} {_TENS}".split(), [*range(20), *range(20, 100, 10)], strict=True))
_WORD = "|".join([*_WORDS, "hundred", *_SCALES])
_IN_WORDS = re.compile(
    rf"\b(?:minus |negative )?(?:{_WORD})(?:(?:[ -]|(?<=[dn]) and )(?:{_WORD}))*\b", re.IGNORECASE
)
_LONGEST = 100


def final_number(text: str) -> Fraction | None:
    """The last marked answer; or else what the last sentence with a number in it arrives at."""
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    text = _POWER.sub(lambda power: str(int(power[1]) ** int(power[2] or power[3])), text)
    if boxes := _BOXED.findall(text):
        result = boxes[-1].rpartition("=")[2]
        numbers = list(_NUMBER.finditer(result))
        symbolic = len(numbers) != 1 or "\\sqrt" in result or "\\pi" in result
        return None if symbolic else _value(numbers[0])
    for marked in _marked(text):
        if _NUMBER.search(result := marked.rpartition("=")[2]):
            return _leading(result)
        if words := _IN_WORDS.match(marked):
            return _spelt_out(words[0])
    for sentence in reversed(_SENTENCE_END.split(text)):
        if _NUMBER.search(sentence):
            return _conclusion(sentence)
    words_found = _IN_WORDS.findall(text)
    # "No one knows" holds no number.
    vague = words_found == ["one"] and len(text.split()) > 1
    return _spelt_out(words_found[-1]) if words_found and not vague else None


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text.strip().lstrip("$€£")) is not None


def is_formula(text: str) -> bool:
    """Such as `2x + 1`, whose last number is not its value."""
    wordless = not re.search(r"[A-Za-z]{3}|[=#]", text) and not is_number(text)
    return wordless and bool(re.search(r"[A-Za-z] ?[-+] ?\d|\d ?[-+] ?[A-Za-z]", text))


def _marked(text: str) -> Iterator[str]:
    """The sentences that are given as the answer, the surest first."""
    for pattern in _MARKED:
        yield from (_SENTENCE_END.split(found)[0] for found in reversed(pattern.findall(text)))
    for label in list(_LABEL.finditer(text))[-1:]:
        # "Answer:" may as well open the working, as in "Answer: She has 16 eggs. She eats 3."
        sentence = _SENTENCE_END.split(label[1])[0]
        opening = _NUMBER.match(stated := sentence.lstrip("$€£\\( "))
        stands_alone = opening and not _OPERATION.match(stated, opening.end())
        if stands_alone or not _NUMBER.search(text, label.start(1) + len(sentence)):
            yield sentence


def _leading(text: str) -> Fraction | None:
    """Both "7 apples in 2 bags" and "3 + 4, which is 7" mean 7."""
    numbers = list(_NUMBER.finditer(text))
    return _value(numbers[-1 if _OPERATION.match(text, numbers[0].end()) else 0])


def _conclusion(sentence: str) -> Fraction | None:
    if _NUMBER.search(plain := _ASIDE.sub(" ", sentence)):
        sentence = plain
    clause = [part for part in _CLAUSE_END.split(sentence) if _NUMBER.search(part)][-1]
    stressed = [part for part in _BOLD.findall(clause) if is_number(part)]
    _, equals, result = clause.rpartition("=")
    if equals and _NUMBER.search(result):
        return _leading(result)
    return _value(list(_NUMBER.finditer(stressed[-1] if stressed else clause))[-1])


def _value(number: re.Match[str]) -> Fraction | None:
    if len(number[0]) > _LONGEST:
        return None
    top = Fraction(number["top"].replace(",", "") + (number["exponent"] or ""))
    if not (bottom := Fraction((number["bottom"] or "1").replace(",", ""))):
        return None
    size = (int(number["whole"] or 0) + top / bottom) * _SCALES.get(str(number["scale"]).lower(), 1)
    return -size if number["minus"] else size


def _spelt_out(phrase: str) -> Fraction | None:
    if len(phrase) > _LONGEST:
        return None
    total = group = 0
    for word in re.split("[ -]", phrase.lower()):
        if word == "hundred":
            group = (group or 1) * 100
        elif word in _SCALES:
            total, group = total + (group or 1) * _SCALES[word], 0
        else:
            group += _WORDS.get(word, 0)
    sign = -1 if phrase.lower().startswith(("minus", "negative")) else 1
    return Fraction(sign * (total + group))
