"""`carl file`: list, read, search, edit, write."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from carl.agent.files import globs, listing, reading, writing
from carl.agent.files.confinement import inside
from carl.runtime.operation import About, Context, Effect, Effects, Use, operation
from carl_core.errors import InputError

Result = dict[str, Any]
File = Annotated[str, About("A file in the project.", positional=True)]
Within = Annotated[str, About("A folder or a file in the project.", positional=True)]
Matching = Annotated[str | None, About("Only files that match, such as *.csv.", metavar="GLOB")]


def _on_file(*effects: Effect) -> Effects:
    return lambda context, given: (Use(each, inside(context, given["path"])) for each in effects)


def _file(context: Context, given: str, *effects: Effect) -> Path:
    """Worked out again, since anything may have been moved while the gate was deciding."""
    path = inside(context, given)
    for each in effects:
        context.require(Use(each, path))
    return path


def _on_folder(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    yield Use("read", globs.scope(context, arguments["path"], arguments["glob"])[0], screened=True)


def _folder(context: Context, path: str, glob: str | None) -> tuple[Path, globs.Glob]:
    root, pattern = globs.scope(context, path, glob)
    context.require(Use("read", root, screened=True))
    return root, pattern


@operation(_on_folder)
def list_files(context: Context, path: Within = ".", glob: Matching = None) -> Result:
    return listing.listed(context, *_folder(context, path, glob))


@operation(_on_file("read"))
def read(
    context: Context,
    path: File,
    start: Annotated[int, About("The first line, counted from 1.", metavar="N")] = 1,
    lines: Annotated[int, About("How many lines, at most.", metavar="N")] = 200,
) -> Result:
    if start < 0 or lines < 1:
        raise _invalid("`start` and `lines` count from 1.", "Leave them out to read from the top.")
    return reading.some_lines(context, _file(context, path, "read"), max(start, 1), lines)


@operation(_on_folder)
def search(
    context: Context,
    pattern: Annotated[str, About("Text to find. Lower case matches any case.", positional=True)],
    path: Within = ".",
    glob: Matching = None,
    regex: Annotated[bool, About("The pattern is a regular expression.")] = False,
) -> Result:
    from carl.agent.files import searching

    compiled = searching.compiled(pattern, is_regex=regex)
    result = searching.matching(context, *_folder(context, path, glob), compiled)
    if not (regex or result["matches"]) and set(pattern) & set("\\|*+?^$["):
        result["notes"].append("It was searched as plain text. For a pattern, pass `regex`.")
    return result


@operation(_on_file("write", "read"))
def edit(
    context: Context,
    path: File,
    old: Annotated[str, About("The exact text, which must occur just once.", metavar="TEXT")],
    new: Annotated[str, About("What to put in its place.", metavar="TEXT")],
) -> Result:
    file = _file(context, path, "write", "read")
    return writing.edited(context, file, old, new)


@operation(_on_file("write"))
def write(
    context: Context,
    path: File,
    text: Annotated[str, About("All that it is to hold.", metavar="TEXT", piped=True)],
    force: Annotated[bool, About("Replace a file that is there.")] = False,
) -> Result:
    return writing.written(context, _file(context, path, "write"), text, force=force)


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)
