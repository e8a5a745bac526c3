"""`carl flow "/a /b /c"`: operations in a row."""

import re
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from os.path import lexists
from typing import Any, NamedTuple

from carl.cli import binding, oneshot, outline, terminal
from carl.cli.binding import Call
from carl.cli.narration import error_value
from carl.cli.router import VERBS, split_global_flags
from carl.cli.words import as_typed, operation_in, split, with_sentence_whole
from carl.runtime import index
from carl.runtime.spool import Spool
from carl_core.errors import InputError, Interrupted, as_carl_error, nearest
from carl_core.files import to_json
from carl_core.redaction import mask

STARTS = {*VERBS, *index.OPERATIONS, "sticky"} - {*outline.DOORS}
FLAGS = ("--list", "--keep-going", "--help", "-h")


class Step(NamedTuple):
    typed: str
    call: Call
    as_json: bool


@dataclass(frozen=True)
class Flow:
    steps: list[Step]
    only_list: bool
    keep_going: bool

    def listing(self) -> list[dict[str, Any]]:
        if self.steps:
            return [{"command": it.typed, "operation": it.call.name} for it in self.steps]
        return [
            {"command": f"/{name.replace('.', ' ')}", "operation": name, "summary": it.summary}
            for name, it in index.OPERATIONS.items()
        ]

    def listed(self) -> str:
        rows = (f"{it['command']:<22} {it.get('summary', '')}".rstrip() for it in self.listing())
        return "\n".join(rows)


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
    steps = steps_in(text)
    if not (steps or options.arguments["list"]):
        hint = 'Try carl flow "/status /run list". `carl flow --list` lists the commands.'
        raise InputError("carl.usage.invalid", "The flow has no steps.", hint)
    return Flow(steps, options.arguments["list"], options.arguments["keep_going"])


def steps_in(text: str) -> list[Step]:
    return [_step(at, each) for at, each in enumerate(_divided(text), 1)]


def fault_in_note(note: dict[str, Any]) -> str | None:
    """It is kept all the same, so that nothing that was typed is lost."""
    try:
        steps_in(note["content"])
    except InputError as error:
        drop = f"`carl queue cancel {note['id'][:8]}` drops it."
        return f"As it stands, the note will fail. {error.message} {drop}"
    return None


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
    name = operation_in(step)
    return bool(name and step[-1].startswith("--")) and any(
        outline.flag(each) == step[-1] and each.type is not bool
        for each in outline.parameters(name or "")
    )


def _step(number: int, words: list[str]) -> Step:
    meant, flags = split_global_flags(words)
    meant = ["queue", "add", "--", " ".join(meant[1:])] if words[0] == "sticky" else meant
    try:
        call = binding.parse(with_sentence_whole(meant), lasting=True)
    except InputError as error:
        message = f"Step {number}: {error.message} Nothing was run."
        raise InputError(error.code, message, error.hint) from None
    if isinstance(call, str):
        hint = f"Try `carl {' '.join(words)}` by itself."
        raise InputError("carl.usage.invalid", f"Step {number} only asks for help.", hint)
    shown = (word if re.fullmatch(r"\w+'\w+", word) else shlex.quote(word) for word in words)
    return Step(mask(f"/{' '.join(shown)}"), call, "--json" in flags)


def run(flow: Flow, take: Callable[[str, Step], dict[str, Any]]) -> dict[str, Any]:
    """`take` is given a heading and a step, and returns at least an `exit_code`."""
    steps, status = [], 0
    for at, each in enumerate(flow.steps, 1):
        step = {"command": each.typed, "operation": each.call.name, "status": "skipped"}
        if not status or (flow.keep_going and status != Interrupted.exit_code):
            taken = take(f"[{at}/{len(flow.steps)}] {each.typed}", each)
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
    def take(heading: str, step: Step) -> dict[str, Any]:
        terminal.write(sys.stderr, terminal.safe(heading))
        try:
            with terminal.restoring_signals():
                if as_json:
                    return _quietly(step.call)
                return {"exit_code": oneshot.perform(*step.call, as_json=step.as_json)}
        except (Exception, KeyboardInterrupt) as cause:  # noqa: BLE001 - it is the step's result
            code = oneshot.report(cause, as_json=step.as_json and not as_json, debug=debug)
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
