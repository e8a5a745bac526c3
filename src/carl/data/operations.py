"""`carl data check` and `convert`."""

import gzip
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from carl.data import checking
from carl.data.columns import held_out_columns, parse_columns
from carl.data.dataset import RowStream
from carl.data.doubts import DOUBTFUL
from carl.data.drops import Tally
from carl.data.request import Request
from carl.data.rows import Drop
from carl.data.sources import kind_of, locate, reading, short_name
from carl.data.values import to_written_json
from carl.runtime import uses
from carl.runtime.operation import About, ColumnNames, Context, Event, Use, operation
from carl.runtime.project import CONFIG_NAME, find_project
from carl.runtime.spool import Spool
from carl_core.errors import InputError
from carl_core.files import atomic_path
from carl_core.paths import located

_SOURCE = "A file, a folder or a Hub dataset."


def _check_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    if not arguments["file"] and (project := find_project(context.cwd)):
        yield Use("read", project / CONFIG_NAME)
    request = Request.of(context.cwd, arguments)
    yield from reading(request.source, request.held_out)
    if request.model:
        yield from uses.of_model(context, request.model)


@operation(_check_effects, exit_code=lambda report: 0 if report["kept"] else 2)
def check(
    context: Context,
    file: Annotated[
        str | None, About(f"{_SOURCE} With none, carl.yaml says what to check.", positional=True)
    ] = None,
    columns: ColumnNames = None,
    held_out: Annotated[
        str | None, About("Report its prompts that are also in FILE.", "--eval", "FILE")
    ] = None,
    eval_columns: Annotated[
        str | None, About("As --columns, if those of --eval differ.", metavar="PART=COLUMN,...")
    ] = None,
    model: Annotated[
        str | None, About("Count and show this model's tokens.", metavar="MODEL")
    ] = None,
    system_prompt: Annotated[
        str | None, About("Put before each row that has none.", metavar="TEXT")
    ] = None,
    # Text, because Typer converts numbers with pydantic, and this is a light command.
    max_length: Annotated[str | None, About("Drop rows of more tokens.", metavar="N")] = None,
) -> dict[str, Any]:
    flags = {"file": file, "columns": columns, "held_out": held_out, "model": model}
    flags_for_tokens = {"system_prompt": system_prompt, "max_length": max_length}
    request = Request.of(context.cwd, flags | flags_for_tokens)
    stream = RowStream(request.source, request.columns)
    held = None
    if request.held_out:
        own = request.eval_columns if eval_columns is None else parse_columns(eval_columns or None)
        with held_out_columns("--eval-columns"):
            held = RowStream(request.held_out, request.columns if own is None else own)
    tokens = None
    if request.model:
        from carl.data.token_report import TokenReport
        from carl.runtime.models import find_model

        found = find_model(context.cwd, request.model, context.warn_of)
        found = replace(found, revision=request.revision or found.revision)
        tokens = TokenReport(found, request)
    return checking.check(stream, held, tokens, context)


def _convert_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    yield from reading(locate(arguments["file"], context.cwd))
    if arguments["output"]:
        yield Use("write", located(arguments["output"], context.cwd))


@operation(_convert_effects)
def convert(
    context: Context,
    file: Annotated[str, About(_SOURCE, positional=True)],
    columns: ColumnNames = None,
    output: Annotated[
        str | None, About("Write to this .jsonl or .jsonl.gz file, not stdout.", metavar="FILE")
    ] = None,
    force: Annotated[bool, About("Replace the output file if it exists.")] = False,
) -> Spool | dict[str, Any]:
    stream, dropped = RowStream(locate(file, context.cwd), parse_columns(columns)), Tally()
    lines = _lines(stream, dropped, context)
    if not output:
        return Spool(lines)
    path = located(output, context.cwd)
    _require_room(path, stream, force)
    kept = _write(path, lines)
    return {
        "output": str(path),
        "shape": stream.shape.name,
        "rows": kept + dropped.total,
        "kept": kept,
        "drops_by_reason": checking.by_reason(dropped),
    }


def _lines(stream: RowStream, dropped: Tally, context: Context) -> Iterator[str]:
    rows = 0
    for item in checking.usable(stream, context):
        rows += 1
        if isinstance(item, Drop):
            dropped.add(item)
        else:
            # Some readers take these two for the end of a line.
            line = to_written_json(item.canonical())
            yield line.replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")
    if rows == dropped.total and (refusal := dropped.refusal(stream.source, rows)):
        raise refusal
    for note in stream.files.notes:
        context.emit(Event("info", note))
    for doubt in stream.shape.doubts:
        context.emit(Event("warning", doubt, {"code": DOUBTFUL}))
    if stream.shape.name == "prompts" and (unused := stream.shape.unused):
        message = (
            f"No column was taken for replies. If one of {', '.join(unused[:10])} holds them, "
            "name it with --columns answer=COLUMN."
        )
        context.emit(Event("warning", message, {"code": "carl.data.columns"}))
    if dropped.total:
        name = short_name(stream.source)
        message = f"Dropped {dropped.total} of the {rows} rows of {name}: {dropped.describe()}."
        context.emit(Event("warning", message, {"code": "carl.data.dropped"}))


def _require_room(path: Path, stream: RowStream, force: bool) -> None:
    def refuse(fault: str, hint: str) -> InputError:
        return InputError("carl.usage.invalid", f"--output {path} {fault}.", hint)

    if path.exists() and not path.is_file():
        raise refuse("is not a file", "Give a file's name, or leave it out to use stdout.")
    if path.exists() and any(map(path.samefile, stream.files.paths.values())):
        raise refuse("is the data that is being read", "Give another name.")
    if kind_of(path.name) not in ("json", None):
        raise refuse("would hold JSON Lines", "Give a name that ends in .jsonl.")
    if path.exists() and not force:
        raise refuse("exists already", "Give another name, or pass --force to replace it.")


def _write(path: Path, lines: Iterable[str]) -> int:
    path.parent.mkdir(parents=True, exist_ok=True)
    count = 0
    with (
        atomic_path(path) as scratch,
        scratch.open("wb") as raw,
        # With no name or time inside, the same rows give the same bytes and the same hash.
        gzip.GzipFile("", "wb", 6, raw, mtime=0) if path.suffix == ".gz" else raw as file,
    ):
        for line in lines:
            file.write(line.encode() + b"\n")
            count += 1
    return count
