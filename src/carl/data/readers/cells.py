"""A workbook's numbers and dates, as their formats show them."""

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal

_TOKEN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|AM/PM|General|E[+-]|y+|m+|d+|h+|s+|.', re.I)
_DIGITS = ("0", "#", "?")
_WIDE = Context(prec=400, rounding=ROUND_HALF_UP)
# Excel shows these two in the order of the reader's own country, so they get the neutral one.
_LOCAL_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}


class UnknownFormat(Exception):
    """The cell can't be shown as the spreadsheet would show it."""


def shown(value: object, code: str) -> str:
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, int | float):
        return _number(value, code)
    if isinstance(value, date | time | timedelta):
        return _moment(value, _LOCAL_DATES.get(code, code))
    return str(value)


def _sections(code: str) -> list[list[str]]:
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _literal(token: str) -> str:
    if token[0] == "[":
        if token[1:2] in ("<", ">", "="):
            raise UnknownFormat
        return token[2:-1].partition("-")[0] if token[1:2] == "$" else ""
    return {'"': token[1:-1], "\\": token[1:], "_": "", "*": ""}.get(token[0], token)


def _number(value: float, code: str) -> str:
    # A spreadsheet shows 15 digits, which is why 0.1 + 0.2 is 0.3 there.
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    sections = _sections(code)
    section = 1 if number < 0 else 2 if number == 0 else 0
    own = section < len(sections)
    tokens = sections[section if own else 0]
    sign, number = "-" if number < 0 and not own else "", abs(number)
    if any(token.lower() in ("general", "@") for token in tokens):
        texts = (f"{number:f}" if t.lower() in ("general", "@") else _literal(t) for t in tokens)
        return sign + "".join(texts).strip()
    if not any(token in _DIGITS for token in tokens):
        return sign + "".join(map(_literal, tokens)).strip()
    if "/" in tokens or any(token.upper() in ("E+", "E-") for token in tokens):
        raise UnknownFormat
    return sign + _laid_out(number.scaleb(2 * tokens.count("%"), _WIDE), tokens).strip()


def _laid_out(number: Decimal, tokens: list[str]) -> str:
    last = max(at for at, token in enumerate(tokens) if token in _DIGITS)
    if tokens[last + 1 : last + 2] == [","]:
        raise UnknownFormat
    point = tokens.index(".") if "." in tokens[: last + 1] else last + 1
    before, after = tokens[:point], tokens[point:]
    places = [token for token in after if token in _DIGITS]
    rounded = number.quantize(Decimal(1).scaleb(-len(places)), context=_WIDE)
    whole, _, fraction = f"{rounded:f}".partition(".")
    whole = whole.lstrip("0").zfill(before.count("0"))
    digits = iter(fraction.rstrip("0").ljust(places.count("0"), "0"))
    right = "".join(next(digits, "") if t in _DIGITS else _literal(t) for t in after)

    slots = [at for at, token in enumerate(before) if token in _DIGITS] or [len(before)]
    grouped = "," in before[slots[0] :]
    left = ["" if t in _DIGITS or (grouped and t == ",") else _literal(t) for t in [*before, "0"]]
    # Digits fill the slots from the right, and the first slot takes all that are left.
    for at in [] if grouped else slots[:0:-1]:
        whole, left[at] = whole[:-1], whole[-1:]
    left[slots[0]] = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole) if grouped else whole
    return "".join(left) + right


def _moment(value: date | time | timedelta, code: str) -> str:
    tokens = _sections(code)[0]
    kinds = [token.lower() for token in tokens]
    hours = int(value.total_seconds() // 3600) if isinstance(value, timedelta) else 0
    day = date(1900, 1, 1)
    if isinstance(value, timedelta):
        if hours < 0 or not {"[h]", "[hh]"} & set(kinds):
            raise UnknownFormat
        value = datetime.combine(day, time()) + value
    elif not isinstance(value, datetime):
        value = datetime.combine(*((day, value) if isinstance(value, time) else (value, time())))
    if code == "General":
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if "0" in kinds:
        raise UnknownFormat
    hour = (value.hour % 12 or 12) if "am/pm" in kinds else value.hour
    numbers = {"d": value.day, "m": value.month, "h": hour, "s": value.second}
    words = {"mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "am/pm": "%p", "yy": "%y"}
    units = [(at, kind.lstrip("[")[0]) for at, kind in enumerate(kinds) if _is_unit(kind)]
    texts = list(map(_literal, tokens))
    for place, (at, unit) in enumerate(units):
        kind = kinds[at].strip("[]")
        beside = "".join(other for _, other in units[max(0, place - 1) : place + 2])
        if kind in words or unit == "y":
            texts[at] = value.strftime(words.get(kind, "%Y"))
        else:
            minutes = unit == "m" and ("hm" in beside or "ms" in beside)
            number = hours if kinds[at][0] == "[" else value.minute if minutes else numbers[unit]
            texts[at] = str(number).zfill(min(2, len(kind)))
    return "".join(texts).strip()


def _is_unit(kind: str) -> bool:
    return kind[0] in "ymdhs" or kind in ("am/pm", "[h]", "[hh]")
