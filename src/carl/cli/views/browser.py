"""`carl browser`."""

import time
from typing import Any

from carl.cli.views.parts import Arguments, Parts, View, columns, field, line, text

Result = dict[str, Any]


def _where(result: Result, arguments: Arguments) -> Parts:
    yield field("Page", result["page"])
    status = f" ({result['status']})" if result.get("status", 200) >= 400 else ""
    yield field("At", line(result["url"] + status))
    if result["title"]:
        yield field("Title", line(result["title"]))
    if scroll := result.get("scroll"):
        yield field("Scrolled", f"to {scroll['x']},{scroll['y']} of a height of {scroll['height']}")
    for each in result.get("dialogs", ()):
        yield field("Dialog", line(f"{each['message']} ({each['kind']}, {each['answer']})"))
    for each in result.get("blocked", ()):
        yield field("Blocked", line(f"{each['what']}: {each['why']}", "yellow"))
    if image := result.get("image"):
        yield field("Picture", f"carl handle write {image['handle']} page.png")


def _text(result: Result, arguments: Arguments) -> Parts:
    yield from _where(result, arguments)
    yield text(f"\n{result['text']}\n")
    yield from map(line, result["elements"])
    if result["whole"]:
        yield text(f"[… all of it: carl handle read {result['whole']}]", "dim")


def _pages(result: list[Result], arguments: Arguments) -> Parts:
    if not result:
        return iter([text("No page is open. `carl browser open URL` opens one.")])
    rows = (
        [
            row["handle"][:13],
            time.strftime("%Y-%m-%d %H:%M", time.localtime(row["expires"])),
            row["owner_name"],
            row["label"],
        ]
        for row in result
    )
    return columns(["page", "expires", "owner", "opened at"], rows)


def _closed(result: Result, arguments: Arguments) -> Parts:
    yield text(f"{result['handle']} is closed.")


_ACTIONS = "open navigate click type type-secret keys scroll screenshot computer"
VIEWS: dict[str, View] = {
    **{f"browser.{action}": _where for action in _ACTIONS.split()},
    "browser.text": _text,
    "browser.list": _pages,
    "browser.close": _closed,
}
