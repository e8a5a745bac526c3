"""Finding personal data. A shape that other things share counts only with words that name it."""

import ipaddress
import re
from collections.abc import Callable, Collection, Iterator
from typing import Literal, NamedTuple, get_args

Kind = Literal["email", "phone", "ssn", "card", "ip", "date_of_birth"]
KINDS: tuple[Kind, ...] = get_args(Kind)

CONTEXT = 64
"""How many characters either side can say what a number is."""

Test = Callable[[str], re.Match[str] | None]


class Found(NamedTuple):
    start: int
    end: int
    kind: Kind


def _ending(pattern: str) -> Test:
    return re.compile(rf"(?:{pattern})\Z", re.IGNORECASE).search


def _cue(words: str, fillers: str = "", gap: str = r"[\W_]") -> Test:
    """Whether a text ends in one of `words`, with nothing of substance after it."""
    usual = "is|was|it|it's|s|my|the|number|num|no|nr|please|sure|yes|ok|of|course"
    return _ending(rf"(?<![a-z])(?:{words})(?:{gap}{{1,8}}(?:{usual}{fillers})){{0,5}}{gap}{{0,8}}")


_REFERENCE = _cue(
    "order|invoice|tracking|ticket|sku|part|serial|ref|reference|isbn|ean|upc|imei|item|model"
    "|product|transaction|confirmation|booking|po|seed|rng|timestamp",
    "|id|code",
    r"(?:[\s:#=(_\"'-]|(?<=no)\.)",
)
_AFTER_OPERATOR = _ending(r"\d ?[=*+^×÷<>] ?")  # noqa: RUF001
_BEFORE_OPERATOR = re.compile(r"( ?)[*+^×÷]\1[\d(]| ?=").match  # noqa: RUF001
_PHONE_CUE = _cue(
    "(?:tele|cell|mobile)?phone|tel|mobile|cell|fax|whatsapp|call|dial|(?:my|his|her|our) number"
    "|(?:text|reach|contact|ring) (?:me|us|him|her|them)|reached|contact number",
    "|me|us|him|her|them|back|at|on",
)
_SSN_CUE = _cue("ssn|social security|social|itin|ss")
_CARD_CUE = _cue("card|cc|visa|mastercard|amex")
_IP_CUE = _cue(
    "ip|ipv4|addr|address|host|server|dns|gateway|ping|ssh|from|connect|nameserver", "|at|to"
)
_VERSION = _ending(
    r"(?<![a-z])(?:v|ver|version|release|build|firmware|section|chapter|clause|oid|rev)"
    r"(?: is| to| of| number)?[\W_]{0,6}|\w[=~<>]=|(?-i:[A-Z][A-Za-z]+/)|[a-z]-"
)
_BIRTH = r"born|d\.?o\.?b|date[ _-]?of[ _-]?birth|birth[ _-]?(?:date|day)|b-?day"
_BIRTH_CUE = _ending(
    rf"(?<![a-z])(?:{_BIRTH})(?![a-z])(?:[\W_]{{1,8}}"
    r"(?:is|was|it|s|on|the|as|sure|yes|please|[dmy]{1,4}|[a-z]+day|falls|listed|given|recorded"
    r"|(?:in|at|of|for) [^\d.;\n]{1,30}?))"
    r"{0,5}[\W_]{0,8}"
)
_BIRTH_AFTER = re.compile(rf"\W{{1,3}}(?:is (?:my|his|her|their) |(?<=\())(?:{_BIRTH})", re.I).match

# ASCII boundaries, since Chinese and Japanese put no space around a number.
_START = r"(?<![A-Za-z0-9])(?<![0-9][.-])"
_END = r"(?![A-Za-z0-9]|[.-][0-9])"
_GAP = r"[ .\xa0\u2010-\u2013-]"
_DASH = r"[\u2010-\u2013-]"
_LETTER = r"A-Za-z0-9\xc0-\xd6\xd8-\xf6\xf8-\u024f\u0400-\u04ff"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY = r"[0-3]?\d(?:st|nd|rd|th)?"
_DATE = (
    r"\d{4}[-/.][01]?\d[-/.][0-3]?\d(?:[T ]\d\d:\d\d:\d\d(?:\.\d+)?Z?)?"
    r"|[0-3]?\d[-/. ][0-3]?\d[-/. ](?:\d{4}|\d\d)|(?:19|20)\d\d[01]\d[0-3]\d"
    rf"|{_DAY}(?: of)?[ /-]?{_MONTH},?[ /-]?(?:\d{{4}}|\d\d)|{_MONTH} (?:the )?{_DAY},? \d{{4}}"
)
_NOT_A_DOMAIN = re.compile(
    r"^(?:self|np|torch)\.|\.(?:png|jpe?g|gif|svg|webp|js|css|json|service|weight|shape)$", re.I
).search
_ISSUER = re.compile(
    r"4.{12}(?:...){0,2}$|(?:5[0-8]|2[2-7]|6.|35).{14,17}$|3[04678].{12,13}$"
).match


def _digits(text: str) -> str:
    return re.sub(r"\D", "", text)


def _email(text: str, before: str, after: str) -> bool:
    name, _, domain = text.partition("@")
    return not (name == "git" or _NOT_A_DOMAIN(domain) or re.match(r"\((?:\)|\w[,)])", after))


def _is_something_else(before: str, after: str) -> bool:
    return bool(_REFERENCE(before) or _AFTER_OPERATOR(before) or _BEFORE_OPERATOR(after))


def _in_a_list(text: str, before: str, after: str) -> bool:
    """Groups that only spaces join may be part of a row of numbers."""
    spaced = text.replace(" ", "").isdigit() and " " in text
    return spaced and bool(re.search(r"(?:\d |\[)\Z", before) or re.match(r" \d+ \d|\]", after))


def _card(text: str, before: str, after: str) -> bool:
    digits = _digits(text)
    luhn = sum(sum(divmod(int(d) * (1 + at % 2), 10)) for at, d in enumerate(reversed(digits)))
    if luhn % 10:
        return False
    if _CARD_CUE(before):
        return True
    return bool(_ISSUER(digits)) and (text != digits or not _is_something_else(before, after))


def _ssn(text: str, before: str, after: str) -> bool:
    if _SSN_CUE(before):
        return True
    issued = re.fullmatch(rf"(?!000|666)...{_DASH}(?!00)..{_DASH}(?!0000)....", text)
    return bool(issued) and not _is_something_else(before, after)


def _formatted_phone(text: str, before: str, after: str) -> bool:
    if not 10 <= len(_digits(text)) <= 17:
        return False
    if _PHONE_CUE(before):
        return True
    a_term = re.search(r"[\d)] ?\Z", before) or text.endswith("00000")
    if re.fullmatch(r"\+\d+", text) and a_term:
        return False
    round_numbers = re.fullmatch(r"\d+0 \d+0 \d+0", text)
    return not (
        round_numbers or _is_something_else(before, after) or _in_a_list(text, before, after)
    )


def _named_phone(text: str, before: str, after: str) -> bool:
    if not (7 <= len(_digits(text)) <= 15 and _PHONE_CUE(before)) or _BEFORE_OPERATOR(after):
        return False
    return not re.match(
        r"\d{4}[-.]\d\d[-.]\d\d\b|\d\d?[-.]\d\d?[-.]\d{4}\b|\d+\.\d+$|\d+00000$", text
    )


def _address(text: str) -> bool:
    """Whether it is an IP address that could be someone's."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    return not (address.is_loopback or address.is_unspecified or text.startswith("255."))


def _ipv4(text: str, before: str, after: str) -> bool:
    if not _address(text):
        return False
    if _IP_CUE(before) or before.endswith("://"):
        return True
    # 1.2.3.4 is more often a version or a section.
    return len(text) > len("1.2.3.4") and not _VERSION(before)


def _ipv6(text: str, before: str, after: str) -> bool:
    a_slice = re.search(r"[\w)\]]\[\Z", before) and text.count(":") == 2
    return _address(text) and not a_slice and any(map(str.isdigit, text))


def _birth_date(text: str, before: str, after: str) -> bool:
    return bool(_BIRTH_CUE(before) or _BIRTH_AFTER(after))


class _Rule(NamedTuple):
    kind: Kind
    shape: re.Pattern[str]
    holds: Callable[[str, str, str], bool]
    """Given the match, and the text before and after it."""


def _number(kind: Kind, shape: str, holds: Callable[[str, str, str], bool]) -> _Rule:
    return _Rule(kind, re.compile(rf"(?=[\d(+]){_START}(?:{shape}){_END}", re.I), holds)


# Where two overlap, the earlier wins. Every repeat is bounded, so time is linear in the text.
_RULES = [
    _Rule(
        "email",
        re.compile(
            rf"(?<![{_LETTER}_])[{_LETTER}_][{_LETTER}_.%+'-]{{0,63}}@"
            rf"(?:[{_LETTER}-]{{1,63}}\.){{1,8}}[A-Za-z]{{2,24}}(?![A-Za-z0-9_])"
        ),
        _email,
    ),
    _Rule(
        "ip",
        re.compile(
            r"(?<![a-z0-9])(?<![0-9a-f]{4}:)(?:[23f][0-9a-f]{3}(?::[0-9a-f]{0,4}){1,6}"
            r":(?:[0-9a-f]{1,4}|(?<=::))|::ffff:[\d.]{6,14}\d)(?![a-z0-9]|:[0-9a-f])",
            re.I,
        ),
        _ipv6,
    ),
    _Rule(
        "ip",
        re.compile(r"(?<![A-Za-z0-9])(?<!\d\.)(?:\d{1,3}\.){3}\d{1,3}(?![A-Za-z0-9]|\.\d)"),
        _ipv4,
    ),
    _Rule("date_of_birth", re.compile(rf"{_START}(?:{_DATE})(?![a-z0-9])", re.I), _birth_date),
    _number("card", rf"\d{{4}}({_GAP})\d{{4}}\1\d{{4}}\1\d{{4}}\1\d{{3}}", _card),
    _number(
        "card",
        rf"\d{{4}}({_GAP})(?:\d{{4}}\1\d{{4}}\1\d{{1,4}}|\d{{6}}\1\d{{4,5}})|\d{{13,19}}",
        _card,
    ),
    _number("ssn", rf"\d{{3}}{_GAP}?\d\d{_GAP}?\d{{4}}", _ssn),
    _number(
        "phone",
        rf"(?:\+?1{_GAP}?)?(?:\(\d{{3}}\){_GAP}?|\d{{3}}{_GAP})\d{{3}}{_GAP}\d{{4}}(?:x\d{{1,5}})?"
        rf"|\+[1-9](?:\d{{9,14}}|\d{{0,2}}(?:[ -]?\(\d{{1,4}}\))?"
        r"[ -]?\d{1,8}(?:[ -]\d{2,8}){1,4}"
        r"|\d{0,2}(?:\.\d{1,4}){3,5})"
        r"|\(?0[1-9]\d{0,3}\)?[ -](?:\d{3,4}[ -]\d{3,4}|\d{6,8})|0[1-9](?:[ .]\d\d){4}",
        _formatted_phone,
    ),
    _number(
        "phone",
        rf"\+?\(?\d{{1,15}}\)?(?:{_GAP}?\(\d{{1,4}}\)\d{{0,4}})?(?:{_GAP}\d{{1,8}}){{0,5}}",
        _named_phone,
    ),
]
_SIGNS = {
    "email": re.compile("@"),
    "ip": re.compile(r"\d\.\d+\.\d|::|:\w+:"),
    "date_of_birth": re.compile(_BIRTH, re.I),
    # Seven digits close together, which few sums have.
    "number": re.compile(r"\d(?:[ ().\xa0\u2010-\u2013-]{0,3}\d){6}"),
}


def find(text: str, kinds: Collection[Kind], lead: str = "") -> list[Found]:
    """In order. `lead` is what came just before the text, such as its column's name."""
    lead = lead[-CONTEXT:]
    whole = f"{lead}\n{text}"
    signs = {name: sign.search(whole) for name, sign in _SIGNS.items()}
    found: list[Found] = []
    taken = bytearray(len(text))
    for rule in _RULES:
        if rule.kind in kinds and signs.get(rule.kind, signs["number"]):
            for start, end in _spans(rule, whole, len(lead) + 1):
                if not any(taken[start:end]):
                    taken[start:end] = b"\1" * (end - start)
                    found.append(Found(start, end, rule.kind))
    return sorted(found)


def _spans(rule: _Rule, whole: str, offset: int) -> Iterator[tuple[int, int]]:
    at = offset
    while match := rule.shape.search(whole, at):
        start, end = match.span()
        if rule.holds(match[0], whole[max(0, start - CONTEXT) : start], whole[end : end + CONTEXT]):
            yield start - offset, end - offset
            at = end
        else:
            # A card may start inside a match that wasn't one, as in "2024 4111 1111 1111 1111".
            at = start + 1 if rule.kind == "card" else end


def mark(kind: Kind) -> str:
    return f"[{kind.upper()}]"


def replaced(text: str, found: list[Found]) -> str:
    pieces, at = [], 0
    for each in found:
        pieces += [text[at : each.start], mark(each.kind)]
        at = each.end
    return "".join([*pieces, text[at:]])


def scrubbed(text: str) -> str:
    """For a name or a message that is about to be shown or stored."""
    return replaced(text, find(text, KINDS))
