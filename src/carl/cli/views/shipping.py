"""`carl export` and `push`."""

import shlex
from typing import Any

from rich.filesize import decimal

from carl.cli.views.parts import Arguments, Parts, View, field, text, warnings

STYLES = {"passed": "bold green", "failed": "bold red", "not_verified": "bold yellow"}


def _exported(result: dict[str, Any], arguments: Arguments) -> Parts:
    yield from _checked(result)
    yield from warnings(result)
    if not (folder := result["output"]):
        higher = "Try a higher --precision. " * (result["precision"] not in (None, "f32"))
        yield field("Next", f"Nothing was kept. {higher}--no-verify keeps it unchecked.")
        return
    yield field("Folder", folder)
    if result["format"] != "gguf":
        yield field("Try", shlex.join(["carl", "infer", folder, "Hello"]))
    for name in result["files"]:
        if name.endswith(".gguf"):
            yield field("Try", shlex.join(["llama-cli", "-m", f"{folder}/{name}", "--temp", "0"]))
        elif name == "Modelfile":
            yield field(
                "Try", shlex.join(["ollama", "create", result["name"], "-f", f"{folder}/{name}"])
            )


def _pushed(result: dict[str, Any], arguments: Arguments) -> Parts:
    if result["status"] == "dry_run":
        yield text(result["card"])
    yield from _checked(result)
    yield from warnings(result)
    who = "private" if result["private"] else "public"
    if result["status"] == "pushed":
        yield field("Uploaded", f"{result['url']} ({who}), commit {result['commit'][:8]}")
    elif result["status"] == "dry_run":
        yield field("Files", ", ".join(result["files"]))
        yield field("Dry run", f"Nothing was uploaded to {result['repo']} ({who}).")
    else:
        yield field("Refused", "Only a verified export is uploaded.")


def _checked(result: dict[str, Any]) -> Parts:
    found, files = result["verification"], result["files"]
    kind = " ".join(filter(None, (result["format"], result["precision"])))
    of = f" of run {result['run_id']}" if result["run_id"] else ""
    yield field("Export", f"{kind}{of}: {len(files)} files, {decimal(sum(files.values()))}")
    status = text(found["status"].replace("_", " "), STYLES[found["status"]])
    yield field("Check", status, f", reloaded with {found['program']}" * bool(found["program"]))
    if found["prompts"]:
        base = found["base_gap"]
        yield field(
            "", f"{found['same_replies']} of {found['prompts']} greedy replies are the same."
        )
        yield field(
            "",
            f"Log-probabilities differ by {found['mean_gap']:.2g} on average "
            f"({found['tolerance']:g} allowed)",
            "." if base is None else f"; the untrained model's by {base:.2g}.",
        )
    for reason in found["reasons"]:
        yield field("", reason)


VIEWS: dict[str, View] = {"export": _exported, "push": _pushed}
