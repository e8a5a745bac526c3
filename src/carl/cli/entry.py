"""The `carl` command."""

import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import TextIOWrapper
from itertools import chain, islice
from typing import Any, NoReturn, TextIO

from carl.cli import binding, terminal
from carl.cli.router import route, split_global_flags
from carl.cli.wording import log_line
from carl.runtime import gate, index
from carl.runtime.operation import Context, Event
from carl.runtime.spool import Spool
from carl_core import __version__
from carl_core.errors import InputError, as_carl_error
from carl_core.files import to_json


def main() -> NoReturn:
    words, flags = split_global_flags(sys.argv[1:])
    as_json = "--json" in flags
    try:
        code = _dispatch(words, as_json)
    except (Exception, KeyboardInterrupt) as cause:  # noqa: BLE001 - the one place that reports
        error = as_carl_error(cause)
        if "--debug" in flags:
            terminal.write(sys.stderr, terminal.safe(traceback.format_exc()))
        if as_json:
            terminal.write(sys.stdout, to_json({"error": error.to_dict(), **error.context}))
        else:
            hint = f"\n{error.hint}" if error.hint else ""
            terminal.write(sys.stderr, terminal.safe(f"{error.message} [{error.code}]{hint}"))
        code = error.exit_code
    sys.exit(code)


def _dispatch(words: Sequence[str], as_json: bool) -> int:
    asked = route(words)
    if asked.kind == "version":
        version = to_json({"version": __version__}) if as_json else f"carl {__version__}"
        terminal.write(sys.stdout, version)
        return 0
    if asked.kind == "ask" or (asked.kind == "repl" and asked.words):
        raise InputError(
            "carl.agent.unavailable",
            "That is not a command, and this version of CARL has no chat agent to give it to.",
            "`carl --help` lists the commands.",
        )
    # `carl` and `carl run` alone are requests for help.
    vague = not asked.words or ".".join(asked.words) in index.GROUPS
    parsed = binding.parse([*asked.words, "--help"] if vague and not as_json else asked.words)
    return _perform(*parsed, as_json) if parsed else 0


def _perform(name: str, arguments: dict[str, Any], as_json: bool) -> int:
    operation, context = index.load(name), Context()
    for parameter in operation.parameters:
        if parameter.about.piped and arguments.get(parameter.name) == "-":
            arguments[parameter.name] = terminal.read_stdin()
        if parameter.about.secret:
            arguments[parameter.name] = terminal.read_secret(parameter.about.help)
    if operation.stops_safely:
        terminal.stop_safely_on_signals(context)
    else:
        terminal.unwind_on_signals()
    with terminal.reserved_stdout() as stdout:
        if name == "infer" and not as_json:
            return _stream_answer(arguments, context, stdout)
        with _showing_events(context, None if as_json else stdout, live=operation.stops_safely):
            result = gate.run(name, arguments, context)
        if isinstance(result, Spool):
            _write_rows(result, stdout, as_array=as_json)
        elif as_json:
            terminal.write(stdout, to_json(result))
        else:
            from carl.cli.render import render

            if text := render(name, result, arguments, stdout):
                terminal.write(stdout, text)
    return operation.exit_code(result)


def _stream_answer(arguments: dict[str, Any], context: Context, stdout: TextIO) -> int:
    from carl.cli.views.answering import TokenWriter

    writer = TokenWriter(stdout, phi=arguments["phi"])

    def show(event: Event) -> None:
        if event.kind != "token":
            _note(event)
        elif not writer.write(event):
            sys.exit(0)

    context.emit = show
    writer.finish(gate.run("infer", arguments, context))
    return 0


def _note(event: Event) -> None:
    prefix = "Warning: " * (event.kind == "warning")
    terminal.write(sys.stderr, terminal.safe(prefix + event.message))


def _write_rows(rows: Spool, stdout: TextIO, *, as_array: bool) -> None:
    if isinstance(stdout, TextIOWrapper):
        # JSON is UTF-8, whatever the locale.
        stdout.reconfigure(encoding="utf-8")
    lines: Iterator[str] = map(terminal.safe_json, rows.lines())
    if as_array:
        lines = chain("[", ("," * bool(at) + line for at, line in enumerate(lines)), "]")
    while (some := list(islice(lines, 256))) and terminal.write(stdout, "\n".join(some)):
        pass


@contextmanager
def _showing_events(context: Context, stdout: TextIO | None, *, live: bool) -> Iterator[None]:
    def show_line(event: Event) -> None:
        if event.kind == "token":
            return
        if event.kind != "log":
            _note(event)
        elif not terminal.write(stdout or sys.stderr, terminal.safe(log_line(event.data))):
            # A followed log is the command's whole output, so with no reader its work is done.
            sys.exit(0)

    if live and sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        from carl.cli.live import live_display

        with live_display(context):
            yield
    else:
        context.emit = show_line
        yield
