"""The Python in a reply, however a model lays it out."""

import ast
import re
import textwrap
import warnings
from collections.abc import Iterator
from itertools import islice

DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_OPENER = re.compile(r"(```|~~~)[`~]*[ \t]*(\w*)[^\n`]*\n")
_LANGUAGES = ("", "py", "py3", "python", "python3")
_CODE_BEGINS = re.compile(r"^(?:(?:async )?def |class |import |from \S+ import |@\w)", re.MULTILINE)
_MOST_TRIES = 20
"""Each is a parse, and a model may write one line a thousand times."""


def parsed(source: str) -> list[ast.stmt]:
    """Empty if it isn't Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            # The parser alone lets a `return` stand outside a function.
            compile(source, "", "exec", dont_inherit=True)
            return ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []


def blocks(text: str) -> Iterator[str]:
    """The fenced ones that may be Python. The last need not be closed."""
    at = 0
    while opener := _OPENER.search(text, at):
        closer = re.compile(rf"{opener[1]}+(?!\w)")
        ends = [*islice(closer.finditer(text, opener.end()), _MOST_TRIES)]
        start, is_python = opener.end(), opener[2].lower() in _LANGUAGES
        # A docstring may hold a fence of its own.
        whole = (it for it in ends if is_python and parsed(_flush(text[start : it.start()])))
        end = next(whole, ends[0] if ends else None)
        if is_python:
            yield text[start : end.start() if end else None]
        at = end.end() if end else len(text)


def stub_in(prompt: str, entry_point: str) -> str:
    """The Python that a completion goes on from: the prompt, or a block of it."""
    stubs = (each.rstrip() for each in (prompt, *map(_flush, blocks(prompt))))
    return next((it for it in stubs if _defines(_finished(it), entry_point)), "")


def program(reply: str, stub: str, entry_point: str | None) -> tuple[str, ...]:
    """The sources to run in order. There are none if the reply has no Python."""
    reply = reply.replace("\r\n", "\n")
    fenced = [*blocks(reply)]
    sources = _needed([it for it in map(_flush, fenced) if parsed(it)]) or _unfenced(reply, fenced)
    if not stub:
        return sources
    if not any(_defines(each, str(entry_point)) for each in sources):
        bodies = (_continued(stub, each) for each in (*fenced, reply))
        if whole := next(filter(None, bodies), None):
            return (whole,)
    # The stub comes first for its imports and helpers.
    return (_finished(stub), *sources) if sources else ()


def _flush(code: str) -> str:
    return textwrap.dedent(code)


def _finished(stub: str) -> str:
    return stub if parsed(stub) else f"{stub}\n    pass"


def _defines(source: str, name: str) -> bool:
    return any(isinstance(it, DEFINITIONS) and it.name == name for it in parsed(source))


def _needed(sources: list[str]) -> tuple[str, ...]:
    """Without the examples of use that follow the last definition."""

    def adds(source: str) -> bool:
        statements = parsed(source)
        values = (it.value if isinstance(it, ast.Assign) else it for it in statements)
        only_imports = all(isinstance(it, ast.Import | ast.ImportFrom) for it in statements)
        return only_imports or any(isinstance(it, DEFINITIONS | ast.Lambda) for it in values)

    last = max((at for at, each in enumerate(sources) if adds(each)), default=len(sources))
    return tuple(sources[: last + 1])


def _unfenced(reply: str, fenced: list[str]) -> tuple[str, ...]:
    if parsed(whole := _flush(reply)):
        return (whole,)
    # What is fenced and broken stays broken.
    outside = reply[: reply.index(fenced[0])] if fenced and fenced[0] else reply
    begins = _CODE_BEGINS.search(outside)
    return (code,) if begins and (code := _leading("", outside[begins.start() :])) else ()


def _continued(stub: str, body: str) -> str | None:
    """A body may have lost the indent of its first line, or of all."""
    ways = (body, f"    {body.lstrip()}", textwrap.indent(_flush(body), "    "))
    wholes = [*filter(parsed, (f"{stub}\n{each}" for each in ways))]
    whole = next(iter(wholes), None) or _leading(f"{stub}\n", body)
    is_new = whole and [*map(ast.dump, parsed(whole))] != [*map(ast.dump, parsed(stub))]
    return whole if is_new else None


def _leading(before: str, text: str) -> str | None:
    """As much as is Python, cut only where an unindented line begins."""
    cuts = [*(it.start() for it in re.finditer(r"(?<=\n)\S", text)), len(text)]
    longest = (before + text[:cut] for cut in reversed(cuts[: 5 * _MOST_TRIES]))
    return next(filter(parsed, longest), None)
