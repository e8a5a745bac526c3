"""HTML in which text stays text: whatever isn't `Html` is masked and escaped."""

import html
import re
from collections.abc import Iterable, Sequence

from carl_core.redaction import excerpt

LONGEST = 4000
# Control characters but tab and newline, marks that reorder text, and lone surrogates.
_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Html(str):
    """Markup that was made here. Anything derived from one is a plain `str` again."""


Content = str | Iterable["Content"] | None


def cut(value: object, length: int = LONGEST) -> str:
    whole = str(value)
    return excerpt(whole, length) + f" … [{len(whole):,} characters in all]" * (len(whole) > length)


def join(*content: Content) -> Html:
    parts: list[str] = []
    for each in content:
        if isinstance(each, Html):
            parts.append(each)
        elif isinstance(each, str):
            parts.append(_escaped(each))
        elif each is not None:
            parts.append(join(*each))
    return Html("".join(parts))


def tag(name: str, /, *content: Content, **attributes: object) -> Html:
    """`name` may end in classes, as `p.note` does."""
    element, *classes = name.split(".")
    named = ({"class": " ".join(classes)} if classes else {}) | attributes
    listed = "".join(
        f' {key.replace("_", "-")}="{_escaped(str(value))}"' for key, value in named.items()
    )
    return Html(f"<{element}{listed}>{join(*content)}</{element}>")


def own(value: object, length: int = 1000) -> Html:
    """A user's or a model's text, whose direction can't spread to the words around it."""
    return tag("bdi", cut(value, length))


def facts(pairs: Iterable[tuple[str, Content]]) -> Html:
    return tag("dl.facts", ((tag("dt", name), tag("dd", value)) for name, value in pairs))


def table(headings: Sequence[str], rows: Iterable[Sequence[Content]]) -> Html:
    head = tag("tr", (tag("th", each, scope="col") for each in headings))
    body = (
        tag("tr", tag("th", first, scope="row"), (tag("td", each) for each in rest))
        for first, *rest in rows
    )
    return tag("table", tag("thead", head), tag("tbody", body))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def _escaped(text: str) -> str:
    shown = cut(text, 2 * LONGEST).replace("\r\n", "\n")
    return html.escape(_UNSEEN.sub(lambda it: it[0].encode("unicode_escape").decode(), shown))
