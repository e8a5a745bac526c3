"""`carl process`."""

import shlex
from typing import Any

from carl.cli.views.parts import Arguments, Parts, View, field, text


def _state(result: dict[str, Any]) -> str:
    if result["status"] == "exited":
        return f"exit code {result['exit_code']}"
    return str(result["status"]).replace("_", " ")


def _process(result: dict[str, Any], arguments: Arguments) -> Parts:
    for stream, style in (("stdout", ""), ("stderr", "yellow")):
        if shown := result[stream]["preview"]:
            yield text(shown.replace("\r\n", "\n").removesuffix("\n"), style)
    if result["stdout"]["bytes"] or result["stderr"]["bytes"]:
        yield text("")
    colour = {"exit code 0": "green", "running": "cyan"}.get(state := _state(result), "red")
    where = "in the sandbox" if result["sandboxed"] else "with no sandbox"
    yield field(
        "Process", text(state, f"bold {colour}"), f" after {result['seconds']:.1f} s, {where}"
    )
    if result["reason"]:
        yield field("", result["reason"])
    if result["status"] == "running":
        yield field("Handle", result["handle"])
    for stream in ("stdout", "stderr"):
        if (output := result[stream])["bytes"] or result["status"] == "running":
            dropped = f", and {output['dropped_bytes']:,} dropped" * bool(output["dropped_bytes"])
            yield field(
                stream.capitalize(), output["handle"], f"  {output['bytes']:,} bytes{dropped}"
            )
    for name, handle in result["files"].items():
        yield field("File", handle, f"  {name}")
    for warning in result["warnings"]:
        # That one was shown before the process began.
        if warning["code"] != "carl.process.not_isolated":
            yield field("Warning", text(warning["message"], "yellow"))


def _listed(processes: list[dict[str, Any]], arguments: Arguments) -> Parts:
    if not processes:
        yield text("No processes.")
    for each in processes:
        command = " ".join(shlex.join(each["argv"]).split())[:80]
        yield text(f"{each['handle']}  {_state(each):<14}{each['seconds']:>8.1f} s  {command}")


VIEWS: dict[str, View] = {
    **{f"process.{verb}": _process for verb in ("run", "spawn", "poll", "wait", "stop")},
    "process.list": _listed,
}
