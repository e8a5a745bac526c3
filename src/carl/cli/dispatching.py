"""From the command line's words to the work that they ask for."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from carl.cli import oneshot, terminal
from carl.cli.router import route
from carl.runtime import command_session, index
from carl.runtime.principal import inherited_tokens
from carl_core import __version__
from carl_core.errors import InputError, Refused
from carl_core.files import to_json
from carl_core.redaction import excerpt


@command_session.begun()
def dispatch(words: Sequence[str], as_json: bool, debug: bool) -> int:
    asked = route(words)
    if asked.kind == "version":
        version = to_json({"version": __version__}) if as_json else f"carl {__version__}"
        terminal.write(sys.stdout, version)
        return 0
    if asked.kind == "flow":
        from carl.cli import flow

        return flow.main(asked.words, as_json=as_json, debug=debug)
    at_terminal = terminal.is_interactive() and not as_json
    if not asked.words and at_terminal:
        return _chat({}, debug)
    from carl.cli import binding

    # `carl` and `carl run` alone are requests for help.
    vague = not asked.words or ".".join(asked.words) in index.GROUPS
    parsed = binding.parse([*asked.words, "--help"] if vague and not as_json else asked.words)
    if isinstance(parsed, str):
        terminal.write(sys.stdout, parsed)
        return 0
    name, arguments = parsed
    if name == "chat" or (name == "session.resume" and not as_json):
        if not at_terminal:
            said = shlex.quote(excerpt(arguments.get("prompt") or "a question", 200))
            raise InputError(
                "carl.usage.no_terminal",
                "The REPL needs a terminal, and has no --json.",
                f"For one answer, use carl -p {said}. Add -c or --session ID to go on.",
            )
        return _chat(arguments, debug)
    if at_terminal and name in ("init", "env", "eval.review") and not inherited_tokens():
        from carl.cli import wizards

        if (answered := wizards.complete(name, arguments)) is None:
            return 0
        arguments = answered
    if name != "queue.add":
        return oneshot.perform(name, arguments, as_json=as_json)
    note = oneshot.shown(name, arguments, as_json=as_json)
    if note["kind"] == "commands":
        from carl.cli import flow

        if fault := flow.fault_in_note(note):
            terminal.write(sys.stderr, terminal.safe(f"Warning: {fault}"))
            return 0
    if at_terminal and not inherited_tokens():
        from carl.cli import wizards

        wizards.after_a_note(Path.cwd(), note)
    return 0


def _chat(arguments: dict[str, Any], debug: bool) -> int:
    if inherited_tokens():
        raise Refused(
            "carl.gate.capability",
            "The REPL is the person's, and this process has an agent's identity.",
            "Run commands one at a time, or with `carl flow`. `carl --help` lists yours.",
        )
    from carl.cli.repl.chat import open_chat

    return open_chat(arguments, debug=debug)
