"""Markdown as it streams. What can't change any more is printed once, and the rest is redrawn."""

from collections.abc import Sequence
from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import CodeBlock, Heading, Markdown, MarkdownElement
from rich.syntax import Syntax
from rich.text import Text

from carl.cli.repl.screen import Screen, plain
from carl.cli.terminal import safe
from carl_core.redaction import mask

# Each of these would hide text, or turn it into characters that `safe` has not seen.
PARSER = MarkdownIt("commonmark", {"html": False}).disable(["entity", "reference", "image"])
PARSER.enable(["table", "strikethrough"])


class _Code(CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        code = str(self.text).removesuffix("\n")
        lines = Syntax(code, self.lexer_name, theme="ansi_dark", background_color="default")
        for line in lines.highlight(code).split("\n", allow_blank=True)[: code.count("\n") + 1]:
            yield Text("  ", overflow="fold") + line


class _Heading(Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        self.text.justify = "left"
        yield self.text


class Inert(Markdown):
    """A link shows where it goes, and is only text."""

    elements: ClassVar[dict[str, type[MarkdownElement]]] = Markdown.elements | {
        "fence": _Code,
        "code_block": _Code,
        "heading_open": _Heading,
    }

    def __init__(self, source: str) -> None:
        super().__init__("", hyperlinks=False)
        self.parsed = PARSER.parse(safe(mask(source)))
        for token in (child for each in self.parsed for child in each.children or ()):
            # Models mean their line breaks.
            token.type = "hardbreak" if token.type == "softbreak" else token.type


class Answer:
    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._open = ""
        self._gap = True
        """Whether a blank line goes before `_open`, which may be the rest of a list or of code."""
        self._drawn: tuple[object, str] = (None, "")

    def add(self, piece: str) -> None:
        self._open = (self._open + piece).replace("\r\n", "\n")
        if "\n" in piece:
            while self._settle():
                pass
        self._screen.wake()

    def finish(self) -> bool:
        """Whether there was anything."""
        said, self._open = self._open, ""
        self._print(said, gap_after=True)
        return bool(said.strip())

    def unsettled(self) -> str:
        # Only its end is on screen, and a paragraph may be of any length.
        source = self._open if len(self._open) < 8000 else self._open[-4000:]
        if (key := (source, self._screen.size)) != self._drawn[0]:
            self._drawn = key, self._lines(source)
        return self._drawn[1]

    def _settle(self) -> bool:
        lines = self._open.split("\n")
        tokens = PARSER.parse(safe("\n".join(lines[:-1]) + "\n"))
        blocks = _starts(tokens, level=0)
        if len(blocks) > 1:
            return self._cut(lines, blocks[-1], gap_after=True)
        if blocks and tokens[0].type.endswith("list_open"):
            items = _starts(tokens, level=1)
            # Numbered from the item itself, so a list written as 1. 1. 1. must stay whole.
            lazy = tokens[0].type == "ordered_list_open" and _numbered_alike(tokens)
            return len(items) > 1 and not lazy and self._cut(lines, items[-1], gap_after=False)
        if blocks and tokens[0].type == "fence" and (whole := tokens[0].content.count("\n")) > 1:
            return self._cut(lines, blocks[0] + whole, gap_after=False, reopen=lines[blocks[0]])
        return False

    def _cut(self, lines: list[str], at: int, *, gap_after: bool, reopen: str = "") -> bool:
        self._open = "\n".join([reopen] * bool(reopen) + lines[at:])
        self._print("\n".join(lines[:at]) + "\n", gap_after=gap_after)
        return True

    def _print(self, source: str, *, gap_after: bool) -> None:
        if source.strip():
            self._screen.write(self._lines(source))
        self._gap = gap_after

    def _lines(self, source: str) -> str:
        if not source.strip():
            return ""
        rows = self._screen.drawn(Inert(source)).split("\n")
        # Rich puts blank lines round lists and tables. In code, they are the model's.
        if not source.lstrip().startswith(("```", "~~~")):
            filled = [at for at, row in enumerate(rows) if plain(row).strip()] or [0]
            rows = rows[filled[0] : filled[-1] + 1]
        return "\n" * self._gap + "\n".join(rows)


def _starts(tokens: Sequence[Token], level: int) -> list[int]:
    return [each.map[0] for each in tokens if each.level == level and each.map]


def _numbered_alike(tokens: Sequence[Token]) -> bool:
    numbers = [each.info for each in tokens if each.level == 1 and each.map]
    return len(set(numbers)) < len(numbers)
