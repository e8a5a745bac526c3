"""Which lines of a Markdown file are for which intents: `## Heading [train]`, `- [train] rule`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from carl.agent.intent import INTENTS

_NAMES = "|".join(INTENTS)
_MARK = rf"\[ ?((?:{_NAMES})(?:, ?(?:{_NAMES}))*) ?\]"
_LEADING = re.compile(rf"{_MARK}:?(?:\s+|$)", re.IGNORECASE)
_TRAILING = re.compile(rf"(?:^|\s){_MARK}$", re.IGNORECASE)
EVERY = frozenset(INTENTS)


@dataclass(frozen=True)
class Block:
    """A heading with what is under it, or an item of a list. `end` is the line after its last."""

    text: str
    intents: frozenset[str]
    start: int
    end: int
    level: int = 0
    """Of a heading."""


@dataclass
class Outline:
    lines: list[str]
    """Each with its ending."""
    sections: list[Block] = field(default_factory=list)
    items: list[Block] = field(default_factory=list)

    def intents(self) -> list[frozenset[str]]:
        """For each line. A mark within a marked section narrows it."""
        found = [EVERY] * len(self.lines)
        for block in (*self.sections, *self.items):
            for at in range(block.start, block.end) if block.intents != EVERY else ():
                found[at] &= block.intents
        return found

    def applying(self, intent: str) -> str:
        """A free session may do anything, so it gets every rule, each with its mark."""
        pairs = zip(self.lines, self.intents(), strict=True)
        kept = (line for line, intents in pairs if intent == "free" or intent in intents)
        return "\n".join(line.rstrip() for line in kept).strip("\n")


def split_mark(text: str, *, heading: bool = False) -> tuple[str, frozenset[str]]:
    found = _LEADING.match(text) or (_TRAILING.search(text) if heading else None)
    if not found:
        return text, EVERY
    rest = text[: found.start()] + text[found.end() :]
    return rest.strip(), frozenset(re.findall(r"\w+", found[1].lower()))


def outline(text: str) -> Outline:
    """`text` may start with a byte-order mark."""
    found = Outline(re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text))
    blocks, last = [*_blocks(text.removeprefix("\ufeff"))], len(found.lines)
    # For each level, the line on which the next heading of that level or a higher one is.
    ends = [last] * 7
    for block in reversed(blocks):
        end = ends[block.level] if block.level else min(block.end, last)
        whole = Block(block.text, block.intents, block.start, end, block.level)
        (found.sections if block.level else found.items).append(whole)
        if block.level:
            ends[block.level :] = [block.start] * (7 - block.level)
    found.sections.reverse()
    found.items.reverse()
    return found


def _blocks(text: str) -> Iterator[Block]:
    from markdown_it import MarkdownIt

    tokens = MarkdownIt("commonmark").disable("inline").parse(text)
    for at, token in enumerate(tokens):
        start, end = token.map or (0, 0)
        if token.type == "heading_open" and token.level == 0:
            title, intents = split_mark(tokens[at + 1].content, heading=True)
            yield Block(title, intents, start, end, int(token.tag[1]))
        elif token.type == "list_item_open" and tokens[at + 1].type == "paragraph_open":
            yield Block(*split_mark(tokens[at + 2].content), start, end)
