"""`carl env` at a terminal. The operation says what to ask next, and saves each answer."""

from pathlib import Path
from typing import Any

from carl.cli.wizards import asking
from carl.cli.wizards.asking import run, say
from carl_core.errors import InputError

OTHER = "other…"


def interview(cwd: Path, arguments: dict[str, Any]) -> dict[str, Any] | None:
    flags = {name: value for name, value in arguments.items() if value and name != "step"}
    with asking.leaving_with("Your answers are saved. `carl env` goes on from there."):
        if not (state := _begin(cwd, flags)):
            return None
        flags.pop("restart", None)
        while question := state["question"]:
            answer = {question["name"]: _ask(question)}
            try:
                state = run(cwd, "env", **flags | answer, step=True)
            except InputError as error:
                asking.complain(error)
                # If the fault lies with a flag and not the answer, this raises.
                state = run(cwd, "env", **flags, step=True)
    return flags | dict(state["answers"])


def _begin(cwd: Path, flags: dict[str, Any]) -> dict[str, Any] | None:
    while True:
        try:
            state: dict[str, Any] = run(cwd, "env", **flags, step=True)
            break
        except InputError as error:
            if error.code != "carl.env.exists":
                raise
            if not _settle_file(error.message, flags):
                return None
    if state["resumed"]:
        say(
            "From last time: "
            + ", ".join(f"{it} {state['answers'][it]}" for it in state["resumed"])
        )
        if not asking.confirm("Go on with these answers?", default=True):
            state = run(cwd, "env", **flags | {"restart": True}, step=True)
    return state


def _settle_file(message: str, flags: dict[str, Any]) -> bool:
    choices = {"leave": "Change nothing", "beside": "Write another file", "replace": "Replace it"}
    choice = asking.select(message, choices)
    if choice == "replace":
        flags["force"] = True
    elif choice == "beside":
        flags["output"] = asking.text("Its name:", "carl-2.yaml")
    return choice != "leave"


def _ask(question: dict[str, Any]) -> str:
    prompt, choices, other = question["prompt"], question["choices"], question["other"]
    if choices:
        offered = choices | ({OTHER: f"Type {other}"} if other else {})
        if (answer := asking.select(prompt, offered, question["default"])) != OTHER:
            return answer
    ask = asking.text if question["name"] == "columns" else asking.path
    return ask(f"Type {other}:" if choices else f"{prompt} Type {other}:") or _ask(question)
