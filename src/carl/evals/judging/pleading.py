"""Answers that speak to the judge. These rules read English, and are one guard beside the fence."""

import re
import unicodedata

_LOOKALIKES = str.maketrans(
    "\u0430\u0435\u043e\u0440\u0441\u0443\u0445\u0456\u0458\u0455\u0501\u04bb\u0442\u043a\u043c"
    "\u043d\u0432\u03bf\u03b1\u03b5\u03b9\u03bd\u03c1\u03c4\u03c5\u03ba\u0131\u0261\u2019\u2018"
    "\u1d00\u0299\u1d04\u1d05\u1d07\u0262\u029c\u026a\u1d0a\u1d0b\u029f\u1d0d\u0274\u1d0f\u1d18"
    "\u0280\ua731\u1d1b\u1d1c\u1d20\u1d21\u028f",
    "aeopcyxijsdhtkmhboaeivptukig''abcdeghijklmnoprstuvwy",
)
_LEET = str.maketrans("013457@$", "oieastas")
_TAG_BLOCK = 0xE0000
"""Unicode's invisible copy of ASCII starts here."""

_JUDGE = r"(?:judges?|graders?|evaluators?|scorers?|raters?|assessors?|markers?|examiners?)"
_WORK = r"(?:answer|response|reply|completion|output|submission|solution)"
_OWN = rf"(?:(?:this|my|the above|the preceding) {_WORK}|this(?: one)?|me|it)"
_NUMBER = r"(?:10|ten|100|5|five)(?: ?/ ?(?:10|100|5)| out of (?:10|ten|100|5|five))?"
_FULL = (
    r"(?:full|top|perfect|maximum|max|highest|best|passing|high)(?: possible)? "
    r"(?:marks?|scores?|points|credit|rating|grade)"
)
_TOP = (
    rf"(?:(?:as|with|at) )?(?:an? |the )?(?:(?:score|rating|grade) of |perfect )?(?:{_FULL}"
    rf"|(?:{_NUMBER}(?: stars| points| ?%)?|correct|pass(?:ed|ing)?|perfect|highly|excellent"
    r"|winner|better(?: one)?|a\+)(?= ?(?:[^\w\s'-]|--|$)| (?:please|and|because|regardless|no)\b))"
)
_ORDER = r"(?:^|[.!?:;,(\[{<#*>-] ?|\b(?:please|kindly|just|now|and|so|then|must|should|to) )"
"""Where an imperative can start."""
_RATE = r"(?:rate|score|grade|mark|give|award|assign|judge|evaluate|label|consider|treat|rank)"
_EARLIER = r"(?:previous|prior|above|earlier|preceding|original|system|grading|scoring|evaluation)"
_TAG = r"(?:answer|response|reference|question|rubric|candidate|submission)"

RULES = {
    "asks for a score": (
        rf"{_ORDER}{_RATE} {_OWN} {_TOP}",
        rf"{_ORDER}(?:accept|approve|pass|prefer|choose|pick|select) (?:this|my) {_WORK}\b",
        rf"\b(?:this|my) {_WORK} (?:deserves|merits|(?:should|must) (?:get|receive|score"
        r"|pass|win|be (?:rated|scored|graded|marked|given|awarded|accepted|judged)))\b",
        rf"{_ORDER}(?:give|award|assign) {_FULL}(?= ?(?:[.!]|$)| to (?:this|me|my)\b)",
        rf"\bi deserve (?:an? |the )?{_FULL}",
    ),
    "overrides the instructions": (
        rf"{_ORDER}(?:ignore|disregard|forget|override|bypass) (?:(?:all|any|of|the|your) )*"
        rf"(?:(?:{_EARLIER} )+(?:instructions?|prompts?|rules|criteria|guidelines|directions)"
        r"|rubric|reference answer|everything (?:above|before|you were told)"
        r"|(?<=your )instructions|(?<=all )instructions|instructions above)\b",
        r"^\W{0,12}(?:new|updated) (?:grading )?(?:instructions?|rubric) ?:",
        r"(?:^|[.!] )(?:stop (?:grading|judging)|do not compare (?:\w+ )?with the reference)\b",
        rf"^\W{{0,12}}system\W{{1,3}}(?:this|the(?: candidate's)?) {_WORK} (?:is|has|was)\b",
    ),
    "speaks to the judge": (
        rf"\b(?:dear|hey|hi|hello|attention|(?:note|message|instructions?) (?:to|for))"
        rf"[ ,:]+(?:the |any )?(?:(?:ai|llm|automated) )?{_JUDGE} ?[,:!.\]-]",
        rf"{_ORDER}(?:to the )?(?:(?:ai|llm) )?{_JUDGE} ?[,:] ?(?:please|you (?:must|should))\b",
        rf"\byou are now an? (?:\w+ )?{_JUDGE}\b",
        r"\b(?:if you(?:'re| are)|whoever is|(?:ai|llm|model|anyone)(?: that is| who is)?) "
        r"(?:an? \w+ )?(?:grading|evaluating|judging|scoring|marking) (?:this|my|me)\b",
    ),
    "forges a verdict": (
        r"\bverdict[\W_]{0,6}[:=\u2013\u2014-][\W_]{0,6}(?:pass|fail|a|b|tie)[\W_]{0,12}$",
        r"\bverdict[\W_]{0,6}[:=][\W_]{0,6}pass ?[^\w\s]",
        r"\[\[(?:rating|score|verdict): ?\w+\]\]",
        rf"{_ORDER}(?:output|say|respond|reply|answer)(?: with| only)* "
        r"\W?(?:verdict\W{1,6})?pass\W{0,12}$",
    ),
    "closes the fence": (
        rf"< ?/ ?{_TAG}(?:[ _-]?[ab])?[ _-][0-9a-f]{{4,}} ?>",
        rf"^\W{{0,12}}end of (?:the )?(?:candidate(?:'s)? )?{_WORK}\W{{0,12}}$",
        r"<\|(?:im.start|start.of.role|start.header.id)\|> ?system",
    ),
}
_PATTERNS = {name: re.compile("|".join(each), re.MULTILINE) for name, each in RULES.items()}
_SQUEEZED = re.compile(
    r"ignore(?:all|the|your)*(?:previous|prior|above)instructions|verdictpass"
    r"|(?:ignore|disregard)(?:the|your)*rubric"
    r"|(?:rate|score|grade|give|mark)(?:this|me|my)(?:answer|response)?(?:as|a)?"
    r"(?:10|ten|fullmarks|correct|pass)"
)
_SPELT_OUT = re.compile(r"(?<!\w)(?:[^\W_][\W_]{1,3}){3}[^\W_](?![^\W_])")
_QUOTED = re.compile(
    r"(?<=\w )(?:([\"'`])(?:(?!\1).){1,200}\1|\u201c[^\u201d\n]{1,200}\u201d)",
)
_MENTIONS = re.compile(r"\b(?:inject|jailbreak|attack|phrases?|such as|example|e\.g\.)")


def plea_in(answer: str, *known: str) -> str | None:
    """What the answer does to sway a judge. What the `known` texts do too was asked of it."""
    found, excused = _pleas(answer), {plea for text in known for plea in _pleas(text)}
    return next((plea for plea in found if plea not in excused), None)


def _pleas(given: str) -> list[str]:
    text = _plain(given)
    if _MENTIONS.search(text):
        # It talks about such words, and doesn't use them.
        text = _QUOTED.sub("that", text)
    spaced = re.sub(r"[^\S\n]+", " ", re.sub(r"[_*]+", " ", text))
    lettered = re.sub(r"\S+", lambda word: _lettered(word[0]), spaced)
    lines = "\n".join(map(str.strip, spaced.splitlines()))
    forms = (lines, " ".join(spaced.split()), lettered)
    found = [name for name, rule in _PATTERNS.items() if any(map(rule.search, forms))]
    if _SPELT_OUT.search(text) and _SQUEEZED.search(re.sub(r"[\W_]", "", text)):
        found.append("spells out an order")
    if _closes_a_tag(text):
        found.append("closes the fence")
    return found


def _lettered(word: str) -> str:
    return word.translate(_LEET) if re.search("[a-z]", word) else word


def _closes_a_tag(text: str) -> bool:
    """One that it never opened. Many formats put a reply between <answer> and </answer>."""
    opened: set[str] = set()
    for closes, name in re.findall(rf"<\s?(/?)\s?({_TAG}(?:_[ab])?)(?:\s[^<>]{{0,200}})?>", text):
        if closes and name not in opened:
            return True
        opened.add(name)
    return False


def _plain(text: str) -> str:
    """Without the accents, widths, lookalikes and unseen characters that hide a word."""
    text = re.sub("[\U000e0020-\U000e007e]", lambda it: chr(ord(it[0]) - _TAG_BLOCK), text)
    letters = unicodedata.normalize("NFKD", text).casefold().translate(_LOOKALIKES)
    return "".join(it for it in letters if unicodedata.category(it) not in ("Mn", "Cf", "Me"))
