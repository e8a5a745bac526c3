"""One operation, with the process's streams and signals to itself."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from itertools import chain, islice
from typing import Any, TextIO

from carl.cli import terminal
from carl.cli.narration import Narrator, error_lines, error_value
from carl.runtime import gate, index
from carl.runtime.operation import Context, Event
from carl.runtime.spool import Spool
from carl_core.errors import as_carl_error
from carl_core.files import to_json


def perform(name: str, arguments: dict[str, Any], *, as_json: bool) -> int:
    return index.load(name).exit_code(shown(name, arguments, as_json=as_json))


def shown(name: str, arguments: dict[str, Any], *, as_json: bool) -> Any:
    if name == "mcp.serve" and not arguments.get("http"):
        return obtain(name, arguments, None, terminal.take_stdout())
    with terminal.reserved_stdout() as stdout:
        result = obtain(name, arguments, None if as_json else stdout)
        if isinstance(result, Spool):
            _write_rows(result, stdout, as_array=as_json)
        elif as_json:
            terminal.write(stdout, to_json(result))
        elif name == "ask":
            terminal.write(stdout, terminal.safe(result["answer"]))
        elif not streams_tokens(name, arguments):
            from carl.cli.render import render

            if text := render(name, result, arguments, stdout):
                terminal.write(stdout, text)
    return result


def obtain(
    name: str, arguments: dict[str, Any], stdout: TextIO | None, wire: int | None = None
) -> Any:
    """The result. With `stdout`, an answer or a followed log is written there as it comes."""
    operation, context = index.load(name), Context(wire=wire)
    for parameter in operation.parameters:
        if parameter.about.piped and arguments.get(parameter.name) == "-":
            arguments[parameter.name] = terminal.read_stdin()
        if parameter.about.secret and parameter.name not in arguments and parameter.required:
            arguments[parameter.name] = terminal.read_secret(parameter.about.help)
    if name == "ask":
        _attach_stdin(arguments)
    if sys.stderr.isatty() and not context.tokens:
        from carl.cli.wizards import paying

        paying.at_the_terminal(context, name)
    if operation.stops_safely:
        terminal.stop_safely_on_signals(context)
    else:
        terminal.unwind_on_signals()
    if stdout and streams_tokens(name, arguments):
        return _stream_answer(arguments, context, stdout)
    with _showing_events(context, stdout, live=operation.stops_safely):
        return gate.run(name, arguments, context)


def streams_tokens(name: str, arguments: dict[str, Any]) -> bool:
    return name == "infer" and not arguments.get("propose_hypothesis")


def report(cause: BaseException, *, as_json: bool, debug: bool) -> int:
    """Say what went wrong, and give the exit status."""
    error = as_carl_error(cause)
    if debug:
        terminal.write(sys.stderr, terminal.safe("".join(traceback.format_exception(cause))))
    faults = [error]
    if as_json and not isinstance(error, terminal.Unwritable):
        try:
            terminal.write(sys.stdout, to_json(error_value(error)))
            return error.exit_code
        except terminal.Unwritable as fault:
            faults.append(fault)
    terminal.write(sys.stderr, terminal.safe("\n".join(map(error_lines, faults))))
    return error.exit_code


def _attach_stdin(arguments: dict[str, Any]) -> None:
    if arguments.get("prompt") == "-":
        arguments["prompt"] = terminal.read_piped(wait=True)
    elif (attach := arguments.get("attach")) in (None, "-"):
        arguments["attach"] = terminal.read_piped(wait=bool(attach) or not arguments.get("prompt"))


def _stream_answer(arguments: dict[str, Any], context: Context, stdout: TextIO) -> Any:
    from carl.cli.views.answering import TokenWriter

    writer, narrator = TokenWriter(stdout, phi=arguments["phi"]), Narrator()

    def show(event: Event) -> None:
        if event.kind != "token":
            _note(narrator.line(event))
        elif not writer.write(event):
            sys.exit(0)

    context.emit = show
    writer.finish(result := gate.run("infer", arguments, context))
    return result


def _note(line: str | None) -> None:
    if line:
        terminal.write(sys.stderr, terminal.safe(line))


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
    narrator = Narrator()

    def show_line(event: Event) -> None:
        from carl.cli.wording import log_line

        if event.kind != "log":
            _note(narrator.line(event))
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
