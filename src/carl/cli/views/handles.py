"""`carl handle` and `carl secret`."""

import json
import time
from pathlib import Path
from typing import Any

from rich.segment import Segment, Segments
from rich.text import Text

from carl.cli.terminal import safe, safe_json
from carl.cli.views.parts import Arguments, Parts, View, columns, field, text

Result = dict[str, Any]


def _when(moment: float | None) -> str:
    return "never" if moment is None else time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))


def _made(result: Result, arguments: Arguments) -> Parts:
    # The reference alone, for `h=$(carl handle open FILE)`.
    yield text(result["handle"])


def _described(result: Result, arguments: Arguments) -> Parts:
    yield field("Handle", result["handle"])
    yield field("Source", f"{result['source']}: {result['label']}")
    yield field("Content", f"{result['size']:,} bytes, {result['type']}")
    yield field("SHA-256", result["sha256"] or "not taken yet")
    yield field("Owner", result["owner_name"])
    yield field("Expires", _when(result["expires"]))


def _excerpt(result: Result, arguments: Arguments) -> Parts:
    if result["format"] == "json":
        lines = json.dumps(result["value"], indent=2, ensure_ascii=False)
        yield _lines(safe_json(lines))
        return
    yield _lines(result["content"])
    if gap := result["omitted"]:
        how = f"--start {gap['start']} --length {gap['end'] - gap['start']}"
        yield text(f"[… the rest: carl handle read {result['handle']} {how}]", "dim")
        yield _lines(result["tail"])


class _Verbatim(Text):
    """A `Text`, so it is never cropped, that skips Rich's layout, which is slow on megabytes."""

    def __rich__(self) -> Segments:
        return Segments([Segment(self.plain + "\n")])


def _lines(content: str) -> Text:
    return _Verbatim(safe(content.replace("\r\n", "\n").removesuffix("\n")))


def _digest(result: Result, arguments: Arguments) -> Parts:
    yield text(result["digest"])


def _written(result: Result, arguments: Arguments) -> Parts:
    yield text(f"Wrote {result['size']:,} bytes to {result['file']}.")


def _short(handle: str) -> str:
    """A prefix serves wherever the whole does, and leaves room for the rest of the row."""
    return handle[: handle.index("_") + 9]


def _standing(row: Result) -> list[str]:
    until = _when(row["expires"]) if row["state"] == "live" else row["state"]
    return [_short(row["handle"]), until, row["owner_name"]]


def _handles(result: list[Result], arguments: Arguments) -> Parts:
    if not result:
        return iter([text("No handles. `carl handle open FILE` makes one.")])
    rows = ([*_standing(row), row["label"].removeprefix(f"{Path.cwd()}/")] for row in result)
    return columns(["handle", "expires", "owner", "label"], rows)


def _secrets(result: list[Result], arguments: Arguments) -> Parts:
    if not result:
        return iter([text("No secrets. `carl secret set NAME` stores one.")])
    rows = ([row["name"], *_standing(row), row["origin"] or ""] for row in result)
    return columns(["name", "handle", "expires", "owner", "origin"], rows)


def _revoked(result: Result, arguments: Arguments) -> Parts:
    yield text(f"{result['handle']} is {result['state']}.")


def _stored(result: Result, arguments: Arguments) -> Parts:
    until = f", until {_when(result['expires'])}" if result["expires"] else ""
    yield text(f"Stored {result['name']} as {result['handle']}{until}.")
    if result["origin"]:
        yield text(f"A browser may type it on {result['origin']}, and nowhere else.")


def _secret_revoked(result: Result, arguments: Arguments) -> Parts:
    value = "is erased" if result["forgotten"] else "is kept only to be masked; --forget erases it"
    yield text(f"{result['name']} is {result['state']}. Its value {value}.")
    yield text("If a service issued it, revoke it there too.")


def _copied(result: Result, arguments: Arguments) -> Parts:
    seconds = result["clear_after"]
    stays = f"for {seconds:g} s" if seconds else "until you copy something else"
    yield text(f"{result['name']} is on the clipboard {stays}.")


VIEWS: dict[str, View] = {
    "handle.open": _made,
    "handle.read": _excerpt,
    "handle.head": _excerpt,
    "handle.tail": _excerpt,
    "handle.gzip": _made,
    "handle.gunzip": _made,
    "handle.digest": _digest,
    "handle.write": _written,
    "handle.describe": _described,
    "handle.list": _handles,
    "handle.revoke": _revoked,
    "secret.set": _stored,
    "secret.mint": _made,
    "secret.list": _secrets,
    "secret.revoke": _secret_revoked,
    "secret.copy": _copied,
}
