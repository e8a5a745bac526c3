"""The words of an HTML page or a Word document, with headings as in Markdown."""

import re
from html.parser import HTMLParser

_UNSEEN = {"script", "style", "template", "noscript", "svg", "nav"}
_PARAGRAPHS = {"p", "pre", "table", "ul", "ol", "dl", "blockquote", "section", "article", "title"}
_LINES = {"br", "div", "li", "tr", "dt", "dd", "hr", "header", "footer", "figcaption", "caption"}


class Page(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self._parts: list[str] = []
        self._unseen: list[str] = []
        self._verbatim = False

    def text_of(self, html: str) -> str:
        # A last tag flushes the text. `close` takes quadratic time on some broken pages.
        self.feed(html + "<p>")
        return re.sub(r"\n{3,}", "\n\n", "".join(self._parts)).strip()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in _UNSEEN:
            self._unseen.append(tag)
        elif tag in ("main", "article") and self._unseen == ["nav"]:
            # A menu that was never closed would otherwise hide the page.
            self._unseen.clear()
        self._verbatim |= tag == "pre"
        if re.fullmatch("h[1-6]", tag):
            self._add(f"\n\n{'#' * int(tag[1])} ")
        elif tag in ("td", "th"):
            self._add("" if self._at_line_start() else " | ")
        else:
            self._break(tag)

    def handle_endtag(self, tag: str) -> None:
        if self._unseen[-1:] == [tag]:
            self._unseen.pop()
        self._verbatim &= tag != "pre"
        self._break("p" if re.fullmatch("h[1-6]", tag) else tag)

    def handle_data(self, data: str) -> None:
        if not self._verbatim:
            data = re.sub(r"\s+", " ", data)
            data = data.lstrip() if self._at_line_start() else data
        self._add(data)

    def _break(self, tag: str) -> None:
        if tag in _PARAGRAPHS:
            self._add("\n\n")
        elif tag in _LINES and not self._at_line_start():
            self._add("\n")

    def _at_line_start(self) -> bool:
        return not self._parts or self._parts[-1].endswith("\n")

    def _add(self, text: str) -> None:
        if text and not self._unseen:
            self._parts.append(text)


class WordBody:
    """A target for `xml.etree`'s parser, so that no tree is built."""

    def __init__(self) -> None:
        self._parts: list[str] = []
        self._open: list[str] = []
        self._cells = self._copies = 0

    def doctype(self, *declared: object) -> None:
        raise ValueError("it declares a document type, as Word never does")

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        name = tag.rpartition("}")[2]
        # A text box is there twice, and moved text is also where it was.
        self._copies += name in ("Fallback", "moveFrom")
        self._cells += name == "tc"
        if name == "pStyle" and (level := re.search(r"(?i)heading(\d)", str(attributes))):
            self._add("#" * int(level[1]) + " ")
        elif self._open[-1:] == ["r"]:
            self._add({"tab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}.get(name, ""))
        self._open.append(name)

    def end(self, tag: str) -> None:
        name = self._open.pop()
        endings = {"p": " " if self._cells else "\n\n", "tc": "| ", "tr": "\n", "tbl": "\n"}
        self._add(endings.get(name, ""))
        self._copies -= name in ("Fallback", "moveFrom")
        self._cells -= name == "tc"

    def data(self, text: str) -> None:
        if self._open[-1:] == ["t"]:
            self._add(text)

    def close(self) -> str:
        return "".join(self._parts)

    def _add(self, text: str) -> None:
        if text and not self._copies:
            self._parts.append(text)
