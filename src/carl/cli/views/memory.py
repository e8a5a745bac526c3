"""`carl memory`, `rules`, `commit` and `hypothesize`."""

from typing import Any

from carl.cli.views.parts import Arguments, Parts, View, columns, line, text
from carl.cli.wording import duration


def _age(seconds: float) -> str:
    return f"{seconds / 86400:.0f} d" if seconds >= 2 * 86400 else duration(seconds)


def _author(memory: dict[str, Any]) -> str:
    shared = memory["scope"] == "org" or memory["scope"] == "user"
    kind, _, name = memory["author"].partition(":")
    return name if kind == "person" else memory["author"] + f" ({memory['origin']})" * shared


def _table(found: list[dict[str, Any]], none: str) -> Parts:
    rows = [
        (
            it["id"][:8],
            it["scope"],
            it["layer"],
            f"{it['strength']:.0%}",
            _age(it["age_s"]),
            _author(it),
            it["text"],
        )
        for it in found
    ]
    headings = ("id", "scope", "layer", "strength", "age", "by", "memory")
    yield from columns(headings, rows) if rows else [text(none)]


def _recalled(found: list[dict[str, Any]], arguments: Arguments) -> Parts:
    return _table(found, "Nothing is remembered about that.")


def _listed(found: list[dict[str, Any]], arguments: Arguments) -> Parts:
    return _table(found, 'No memories here. Add one with `carl memory remember "…"`.')


def _remembered(memory: dict[str, Any], arguments: Arguments) -> Parts:
    return _table([memory], "")


def _forgotten(memory: dict[str, Any], arguments: Arguments) -> Parts:
    yield line(f"Forgot {memory['id'][:8]}: {memory['text']}")


VIEWS: dict[str, View] = {
    "memory.recall": _recalled,
    "memory.list": _listed,
    "memory.remember": _remembered,
    "memory.forget": _forgotten,
}
