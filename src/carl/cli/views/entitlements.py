"""`carl entitlements`, `carl camp repin` and `carl camp admin rotate`."""

from typing import Any

from carl.cli.views.parts import Arguments, Parts, View, field, line, text
from carl.cli.wording import duration

Result = dict[str, Any]
_STATUSES = {
    "fresh": ("green", ""),
    "stale": ("green", "It is honoured, and its next use refreshes it."),
    "offline_grace": ("yellow", "It is honoured until it is 24 hours old."),
    "offline_grace_expired": ("red", "It grants nothing until the camp is reached again."),
    "missing": ("yellow", "There is no token. `carl camp login`, or --refresh, fetches one."),
    "corrupt": ("red", "The cache grants nothing."),
    "unavailable": ("red", "There is no token that can be used."),
}


def _show(found: Result, arguments: Arguments) -> Parts:
    colour, meaning = _STATUSES[found["status"]]
    yield field("Status", text(found["status"], f"bold {colour}"), f"  {meaning}".rstrip())
    held = ", ".join(found["entitlements"]) or "no entitlements"
    yield field("Tier", line(f"{found['tier']}, with {held}"))
    if found["key_id"]:
        yield field("Signed", f"{duration(found['age_s'])} ago, by key {found['key_id']}")
    if reason := found["reason"]:
        yield field("Fault", line(f"{reason['message']} {reason['hint'] or ''}", "yellow"))


def _repinned(found: Result, arguments: Arguments) -> Parts:
    before = found["previous_key_id"]
    if before == found["key_id"]:
        yield line(f"{found['url']} signs with the key that was pinned already.")
    else:
        yield line(f"Pinned the key of {found['url']}{f', in place of {before}' * bool(before)}.")
    yield from _show(found, arguments)


def _rotated(found: Result, arguments: Arguments) -> Parts:
    yield field("New key", text(found["key_id"], "bold"))
    if found["vouched"]:
        yield text("The old key has vouched for it, so members need do nothing.")
    elif found["previous_key_id"]:
        how = f"`carl camp repin --key {found['key_id']}`"
        yield text(f"No key vouches for it. Tell each member to run {how}.", "yellow")


VIEWS: dict[str, View] = {
    "entitlements.show": _show,
    "camp.repin": _repinned,
    "camp.admin.rotate": _rotated,
}
