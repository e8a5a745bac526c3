"""`carl memory`, `rules` and `commit`."""

from typing import Any

from carl.cli.views.parts import Arguments, Parts, View, columns, field, line, text
from carl.cli.views.sessions import dollars
from carl.cli.wording import duration


def _age(seconds: float) -> str:
    return f"{seconds / 86400:.0f} d" if seconds >= 2 * 86400 else duration(seconds)


def _author(memory: dict[str, Any]) -> str:
    shared = memory["scope"] in ("user", "org")
    kind, _, name = str(memory["author"]).partition(":")
    return name if kind == "person" else f"{kind}:{name}" + f" ({memory['origin']})" * shared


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


def _rules(found: dict[str, Any], arguments: Arguments) -> Parts:
    for source in found["sources"]:
        cut = ", cut short" * source["cut"]
        yield line(f"From {source['file']} ({source['scope']}{cut})", "bold")
        yield from (text(source["text"]), text(""))
    for file in found["untrusted"]:
        yield line(f"Not loaded until `carl trust acknowledge`: {file}", "yellow")
    if not (found["sources"] or found["untrusted"]):
        yield text('No house rules apply. Add one with `carl commit "a lesson"`.')


def _committed(result: dict[str, Any], arguments: Arguments) -> Parts:
    if "proposals" in result:
        yield from _proposed(result, arguments)
        return
    yield from (field("Added", line(each)) for each in result["added"])
    yield from (field("Known", line(each)) for each in result["known"])
    if result["added"]:
        yield field("To", line(result["file"]))


def _proposed(result: dict[str, Any], arguments: Arguments) -> Parts:
    session = result["session"][:8]
    yield from (line(f"{at}. {each}") for at, each in enumerate(result["proposals"], 1))
    if result["cost"]["calls"]:
        yield text(f"Cost: {dollars(result['cost']['cost_usd'])}", "dim")
    if not result["proposals"]:
        yield text(f"Found no lesson in session {session}.")
        return
    flags = " --user" * bool(arguments.get("user"))
    flags += f" --intent {arguments['intent']}" if arguments.get("intent") else ""
    yield text(f"Nothing is written yet: carl commit --from-session {session}{flags} --pick 1")


VIEWS: dict[str, View] = {
    "memory.recall": _recalled,
    "memory.list": _listed,
    "memory.remember": _remembered,
    "memory.forget": _forgotten,
    "rules": _rules,
    "commit": _committed,
}
