"""`carl flow "/a /b /c"`: operations in a row."""

import re
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from os.path import lexists
from typing import Any

from carl.cli import binding, oneshot, outline, terminal
from carl.cli.binding import Call
from carl.cli.narration import error_value
from carl.cli.router import VERBS, split_global_flags
from carl.runtime import index
from carl.runtime.spool import Spool
from carl_core.errors import InputError, Interrupted, as_carl_error, nearest
from carl_core.files import to_json
from carl_core.redaction import mask

STARTS = {*VERBS, *index.OPERATIONS, "sticky"} - {*outline.DOORS}
FLAGS = ("--list", "--keep-going", "--help", "-h")
_WORD = re.compile(r"""(?:[^\s"'\\]|\\.|"(?:[^"\\]|\\.)*"|'[^']*')+""", re.DOTALL)


@dataclass(frozen=True)
class Flow:
    steps: list[tuple[str, Call]]
    """Each as it was typed, and as it is understood."""
    only_list: bool
    keep_going: bool

    def listing(self) -> list[dict[str, Any]]:
        if self.steps:
            return [{"command": typed, "operation": call.name} for typed, call in self.steps]
        return [
            {"command": f"/{name.replace('.', ' ')}", "operation": name, "summary": it.summary}
            for name, it in index.OPERATIONS.items()
        ]

    def listed(self) -> str:
        rows = (f"{it['command']:<22} {it.get('summary', '')}".rstrip() for it in self.listing())
        return "\n".join(rows)


def split(text: str) -> list[str]:
    """As a shell would, with nothing expanded."""
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InputError(
            "carl.usage.invalid", f"{error}.", 'Quote as in a shell: "it\'s", or \'a "word"\'.'
        ) from error


def as_typed(text: str) -> list[str]:
    """The words, still in their quotes."""
    split(text)
    return _WORD.findall(text)


def understand(words: Sequence[str]) -> Flow | str:
    """The whole flow, or the help that was asked for. The steps may be one word, or many."""
    chain = [word for word in words if word not in FLAGS]
    options = binding.parse(["flow", *(word for word in words if word in FLAGS)])
    if isinstance(options, str):
        return options
    text = " ".join(
        word if len(chain) == 1 or _names_step(word.partition(" ")[0]) else shlex.quote(word)
        for word in chain
    )
    steps = [_step(at, each) for at, each in enumerate(_divided(text), 1)]
    if not (steps or options.arguments["list"]):
        hint = 'Try carl flow "/status /run list". `carl flow --list` lists the commands.'
        raise InputError("carl.usage.invalid", "The flow has no steps.", hint)
    return Flow(steps, options.arguments["list"], options.arguments["keep_going"])


def _names_step(word: str) -> bool:
    return word.startswith("/") and word[1:] in STARTS


def _divided(text: str) -> Iterator[list[str]]:
    step: list[str] = []
    for typed in as_typed(text):
        if _names_step(typed) and not _wants_value(step):
            yield from [step] if step else []
            step = typed[1:].split(".")
        elif not step or (
            re.fullmatch(r"/[a-z-]+", typed) and not (lexists(typed) or _wants_value(step))
        ):
            guess = nearest(typed.lstrip("/"), STARTS, cutoff=0.6)
            raise InputError(
                "carl.usage.unknown_command",
                f"'{mask(typed)}' is no step of a flow."
                + f" Did you mean '/{guess}'?" * bool(guess),
                "`carl flow --list` lists the commands. Quote an argument that looks like one.",
            )
        else:
            step += split(typed)
    yield from [step] if step else []


def _wants_value(step: list[str]) -> bool:
    """So that `--data /data` is a flag and its value."""
    names = (".".join(step[:length]) for length in (1, 2, 3))
    name = next((each for each in names if each in index.OPERATIONS), None)
    return bool(name and step[-1].startswith("--")) and any(
        outline.flag(each) == step[-1] and each.type is not bool
        for each in outline.parameters(name or "")
    )


def _step(number: int, words: list[str]) -> tuple[str, Call]:
    meant = ["queue", "add", "--", " ".join(words[1:])] if words[0] == "sticky" else words
    try:
        call = binding.parse(split_global_flags(meant)[0], lasting=True)
    except InputError as error:
        message = f"Step {number}: {error.message} Nothing was run."
        raise InputError(error.code, message, error.hint) from None
    if isinstance(call, str):
        hint = f"Try `carl {' '.join(words)}` by itself."
        raise InputError("carl.usage.invalid", f"Step {number} only asks for help.", hint)
    return mask(f"/{shlex.join(words)}"), call


def run(flow: Flow, take: Callable[[str, Call], dict[str, Any]]) -> dict[str, Any]:
    """`take` is given a heading and a call, and returns at least an `exit_code`."""
    steps, status = [], 0
    for at, (typed, call) in enumerate(flow.steps, 1):
        step = {"command": typed, "operation": call.name, "status": "skipped"}
        if not status or (flow.keep_going and status != Interrupted.exit_code):
            taken = take(f"[{at}/{len(flow.steps)}] {typed}", call)
            code = taken["exit_code"]
            step |= {"status": "failed" if code else "ok", **taken}
            status = code if code == Interrupted.exit_code else status or code
        steps.append(step)
    return {"ok": not status, "exit_code": status, "steps": steps}


def ending(result: dict[str, Any]) -> str:
    states = [step["status"] for step in result["steps"]]
    counts = (f"{states.count(state)} {state}" for state in dict.fromkeys(states))
    return f"Steps: {', '.join(counts)}." + " --keep-going runs them all." * ("skipped" in states)


def main(words: Sequence[str], *, as_json: bool, debug: bool) -> int:
    def take(heading: str, call: Call) -> dict[str, Any]:
        terminal.write(sys.stderr, terminal.safe(heading))
        try:
            with terminal.restoring_signals():
                if as_json:
                    return _quietly(call)
                return {"exit_code": oneshot.perform(*call, as_json=False)}
        except (Exception, KeyboardInterrupt) as cause:  # noqa: BLE001 - it is the step's result
            code = oneshot.report(cause, as_json=False, debug=debug)
            return error_value(as_carl_error(cause)) | {"exit_code": code}

    flow = understand(words)
    if isinstance(flow, str):
        terminal.write(sys.stdout, flow)
    elif flow.only_list:
        terminal.write(
            sys.stdout, to_json(flow.listing()) if as_json else terminal.safe(flow.listed())
        )
    else:
        result = run(flow, take)
        if as_json:
            terminal.write(sys.stdout, to_json(result))
        elif not result["ok"]:
            terminal.write(sys.stderr, ending(result))
        return int(result["exit_code"])
    return 0


def _quietly(call: Call) -> dict[str, Any]:
    with terminal.reserved_stdout():
        return outcome(call.name, oneshot.obtain(*call, None))


def outcome(name: str, result: Any) -> dict[str, Any]:
    value = result.values() if isinstance(result, Spool) else result
    return {"exit_code": index.load(name).exit_code(result), "result": value}
