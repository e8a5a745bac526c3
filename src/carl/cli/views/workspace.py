"""`carl init`, `env`, `project`, `config`, `trust`, `doctor` and `update`."""

import os
import shlex
from pathlib import Path
from textwrap import fill
from typing import Any

from carl.cli.views.parts import Arguments, Parts, View, columns, field, line, text
from carl.runtime.project import CONFIG_NAME, find_project
from carl_core.errors import InputError

Result = dict[str, Any]
STANDINGS = {
    "trusted": "Trusted. The agent has its tools here, and loads the folder's own files.",
    "untrusted": "Not trusted. The agent only reads here.",
    "changed": "Changed since you trusted it, so the agent only reads here.",
    "unchecked": "The check is off: EVERY folder is trusted, and its hooks run as you, unasked.",
}
_STYLES = {"ok": "green", "missing": "yellow"}


def _init(result: Result, arguments: Arguments) -> Parts:
    if "done" not in result:
        # At a terminal the wizard would have run, and the probes alone are for --json.
        raise InputError(
            "carl.usage.no_terminal",
            "`carl init` asks questions, and there is no terminal.",
            "Pass --provider, --key-from, --extras, --consent, --sample, --yes or --skip. "
            "--json alone shows what is set up.",
        )
    yield from map(text, result["done"])
    if result["doctor"]:
        yield from _doctor(result["doctor"], arguments)
    skipped = "Skipped. `carl init` sets it up whenever you like."
    yield text(skipped if arguments.get("skip") else "CARL is set up.")


def _env(result: Result, arguments: Arguments) -> Parts:
    if question := result["question"]:
        yield text(f"{question['prompt']} (--{question['name']})", "bold")
        others = {question["other"]: ""} if question["other"] else {}
        yield from (line(f"  {a}  {b}") for a, b in (question["choices"] | others).items())
        return
    yield text(result["config"])
    if result["file"]:
        file = Path(result["file"])
        usual = file == (find_project(Path.cwd()) or Path()) / CONFIG_NAME
        train = (
            "carl train" if usual else f"carl train --config {shlex.quote(os.path.relpath(file))}"
        )
        yield text(f"Wrote {file}. `{train}` runs it, and --dry-run shows the plan first.")


def _project(result: Result, arguments: Arguments) -> Parts:
    folder = result["folder"]
    if not result["created"]:
        yield line(f"{folder} is a project already.")
    else:
        yield line(f"{folder} is now a project. `carl env` there fills in its {CONFIG_NAME}.")
    if result["inside"]:
        yield line(
            f"It lies inside the project {result['inside']}, and shares only settings with it."
        )
    if not result["trusted"]:
        yield text("It isn't trusted yet: `carl` will ask, or run `carl trust acknowledge` there.")


def _config(shown: Result, arguments: Arguments) -> Parts:
    short = {shown["user_file"]: "user", shown["project_file"]: "project"}
    rows = [
        (name, it["value"] or text("-", "dim"), short.get(it["origin"], it["origin"]))
        if it["origin"]
        else (name, text("invalid", "red"), "")
        for name, it in shown["settings"].items()
    ]
    yield from (*columns(("setting", "value", "from"), rows), text(""))
    yield field("user", line(shown["user_file"]))
    if shown["project_file"]:
        yield field("project", line(shown["project_file"]))
    if shown["project_file_ignored"]:
        ignored = "The project's file is ignored, but for device, until `carl trust acknowledge`."
        yield text(ignored, "yellow")
    for problem in shown["problems"]:
        yield line(f"{problem['message']} {problem['hint']}", "red")
    if shown["problems"]:
        yield text("Mend it with `carl config set KEY VALUE`, or `carl config set KEY --unset`.")


def _set(result: Result, arguments: Arguments) -> Parts:
    state = f"= {result['value']}" if result["value"] else "is unset"
    yield line(f"{result['name']} {state} in {result['file']}")


def _trust(status: Result, arguments: Arguments) -> Parts:
    yield field("Folder", line(status["folder"], "bold"))
    style = "green" if status["standing"] == "trusted" else "yellow"
    yield field("Trust", text(STANDINGS[status["standing"]], style))
    if status["changed"]:
        yield field("Changed", text(", ".join(status["changed"]), "bold yellow"))
    loads = [*_loads(status)]
    if not status["trusted"]:
        more = (
            "and loads:" if loads else "and loads the settings, hooks and rules it has: none yet."
        )
        if not Path(status["folder"], ".carl").is_dir():
            yield text("Trusting it makes it a project, and creates .carl/ in it.")
        yield text(f"Trusting it lets the agent change files here, {more}")
    yield from loads
    if (outer := find_project(Path(status["folder"]).parent)) and str(outer) != status["folder"]:
        yield line(f"Settings that it lacks, but for device, come from {outer} if that is trusted.")
    if status["standing"] == "unchecked":
        yield text("`carl trust enable` turns the check back on.")
    elif not (status["trusted"] or arguments.get("asking")):
        yield text("`carl trust acknowledge` trusts it.")


def _loads(status: Result) -> Parts:
    for name, value in status["settings"].items():
        note = "  (your chat and your key go there)" if name == "base_url" else ""
        yield field("Setting", line(f"{name} = {value}"), text(note, "yellow"))
    for hook in status["hooks"]:
        when = f"{hook['moment']} {'every tool' if hook['tool'] == '*' else hook['tool']}"
        yield field("Hook", line(f"{when}, runs as you: "), line(hook["command"], "bold"))
    if status["rules"]:
        yield field("Rules", ", ".join(status["rules"]))
    yield from (field("Warning", line(each, "yellow")) for each in status["problems"])


def _state(status: str) -> Any:
    return text(status.replace("_", " "), _STYLES.get(status, "red"))


def _doctor(report: Result, arguments: Arguments) -> Parts:
    found = report["dependencies"]
    # What is only missing is told below, by its extra: a new install lacks dozens of packages.
    if present := [it for it in found if it["status"] != "missing"]:
        rows = [(it["name"], _state(it["status"]), it["version"] or "") for it in present]
        yield from (*columns(("package", "state", "version"), rows), text(""))
    for name, check in report["checks"].items():
        yield field(name, line(check["detail"], _STYLES.get(check["status"], "red")))
    causes: dict[tuple[str | None, str | None], list[Result]] = {}
    for each in (it for it in found if it["status"] not in _STYLES):
        causes.setdefault((each["blamed"], each["repair"]), []).append(each)
    for (blamed, repair), faults in causes.items():
        yield from (text(""), *_cause(blamed, repair, faults))
    if extras := report["missing_extras"]:
        yield from (text(""), text(fill(f"Extras that aren't installed: {', '.join(extras)}.", 80)))
        example = "train" if "train" in extras else extras[0]
        yield text(f"To add one: `carl init --yes --extras {example}`")
    if report["ok"]:
        yield from (text(""), text("Nothing is broken.", "green"))


def _cause(blamed: str | None, repair: str | None, faults: list[Result]) -> Parts:
    first = next((each for each in faults if each["name"] == blamed), faults[0])
    others = ", ".join(each["name"] for each in faults if each["name"] != blamed)
    yield line(f"{blamed} breaks {others}." if others else f"{blamed} is broken.", "bold red")
    yield line(f"  {first['detail']}")
    yield line(f"  {repair or 'pip did not install it. Mend or remove that file.'}", "bold")


def _update(report: Result, arguments: Arguments) -> Parts:
    packages = report["packages"]
    rows = [
        (it["name"], it["installed"], it["newer_supported"] or "-", it["latest"], _beyond(it))
        for it in packages
        if it["newer"]
    ]
    unknown = [each["name"] for each in packages if not each["latest"]]
    if rows:
        yield from columns(("package", "installed", "supported", "latest", ""), rows)
    elif len(unknown) < len(packages):
        yield text(f"Nothing newer for {len(packages) - len(unknown)} packages.")
    if unknown:
        yield line(
            f"No release for this Python at {', '.join(report['indexes'])}: " + ", ".join(unknown)
        )
    if report["command"]:
        yield from (text("\nNothing was installed. To upgrade:"), line(report["command"], "bold"))


def _beyond(package: Result) -> str:
    fits = package["latest"] == package["newer_supported"]
    return "" if fits else f"outside CARL's range, {package['supported']}"


VIEWS: dict[str, View] = {
    "init": _init,
    "env": _env,
    "project.init": _project,
    "config.show": _config,
    "config.set": _set,
    **{f"trust.{it}": _trust for it in ("status", "acknowledge", "enable", "disable", "reset")},
    "doctor": _doctor,
    "update": _update,
}
