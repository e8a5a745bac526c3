"""`carl handle`: open, read, head, tail, gzip, gunzip, digest, write, describe, list, revoke."""

from base64 import b64decode
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

from carl.handles.data import deriving, excerpts, masking, opening, packing, ranges
from carl.handles.data.addresses import plain_host
from carl.handles.data.content import LONGEST_READ, PREVIEW, opened, too_much, uses
from carl.handles.data.json_values import read_json
from carl.handles.data.opening import DEFAULT_TTL, VAULT
from carl.handles.data.safe_files import open_regular, real_path, write_out
from carl.handles.table import holder
from carl.runtime.operation import About, Context, Use, operation
from carl_core.errors import InputError

MAX_BYTES = 1 << 30
LONGEST_DOWNLOAD = 24 * 3600
LINES = 10

Result = dict[str, Any]
Arguments = Mapping[str, Any]
Reference = Annotated[str, About("A handle, a unique prefix of it, or `last`.", positional=True)]
MaxBytes = Annotated[int, About("Give up past this size.", metavar="N")]
Lines = Annotated[int | None, About(f"This many lines. By default, {LINES}.", metavar="N")]
Bytes = Annotated[int | None, About("This many bytes instead.", flag="--bytes", metavar="N")]
Form = Annotated[str, About("text or base64.", flag="--format", metavar="FORMAT")]


def _is_url(source: str) -> bool:
    return source.partition("://")[0].isalnum() and "://" in source


def _open_effects(context: Context, arguments: Arguments) -> Iterator[Use]:
    source = arguments["source"]
    if source is not None and not _is_url(source):
        yield Use("read", real_path(context.cwd, source))
        return
    yield Use("write")
    if source is not None:
        from carl.handles.data import fetching

        allowed = [plain_host(each)[0] for each in arguments["allow_private"]]
        first = fetching.use_of(fetching.parsed(source), allowed)
        yield from dict.fromkeys([first, *(Use("network", host=h, private=True) for h in allowed)])


@operation(_open_effects)
def open_data(
    context: Context,
    source: Annotated[str | None, About("A file, or an http(s) URL.", positional=True)] = None,
    text: Annotated[str | None, About("This text instead; `-` is stdin.", piped=True)] = None,
    base64: Annotated[str | None, About("These bytes instead; `-` is stdin.", piped=True)] = None,
    ttl: Annotated[float, About("How long the handle lasts.", metavar="SECONDS")] = DEFAULT_TTL,
    allow_private: Annotated[
        Sequence[str], About("A host that may have a private address. Repeatable.", metavar="HOST")
    ] = (),
    max_bytes: MaxBytes = MAX_BYTES,
    timeout: Annotated[float, About("For the whole download.", metavar="SECONDS")] = 300,
) -> Result:
    if [source, text, base64].count(None) != 2:
        raise _invalid("Give one of a file, a URL, --text and --base64.", "Such as rows.jsonl.")
    if source is None:
        ref = opening.store(context, [_given(text, base64)], {"source": "bytes"}, "bytes", ttl)
    elif _is_url(source):
        from carl.handles.data import fetching

        if not 0 < timeout <= LONGEST_DOWNLOAD:
            raise _invalid("--timeout must be above 0 and at most a day.", "Try --timeout 600.")
        allowed = [plain_host(each)[0] for each in allow_private]
        chunks = fetching.download(context, source, allowed, _cap(context, max_bytes), timeout)
        ref = opening.store(context, chunks, {"source": "url"}, source, ttl)
    else:
        path = real_path(context.cwd, source)
        context.require(Use("read", path))
        open_regular(path).close()
        record = {"source": "file", "path": str(path), "origin": str(path)}
        ref = opening.put(context, record, str(path), ttl)
    return _described(context, ref)


def _reads(context: Context, arguments: Arguments) -> Iterator[Use]:
    return uses(context, arguments["handle"])


def _derives(context: Context, arguments: Arguments) -> Iterator[Use]:
    yield from (*_reads(context, arguments), Use("write"))


def _writes(context: Context, arguments: Arguments) -> Iterator[Use]:
    yield from (
        *_reads(context, arguments),
        Use("write", real_path(context.cwd, arguments["file"])),
    )


@operation(_reads)
def read(
    context: Context,
    handle: Reference,
    start: Annotated[int, About("The first byte, counted from 0.", metavar="N")] = 0,
    length: Annotated[
        int | None, About("Up to 16 MB. By default, 64 KB; for JSON, all.", metavar="N")
    ] = None,
    format: Annotated[str, About("text, base64 or json.", metavar="FORMAT")] = "text",
    pointer: Annotated[str | None, About("A part of the JSON, such as /rows/0/text.")] = None,
) -> Result:
    _choose("--format", format, ("text", "base64", "json"))
    _not_negative({"--start": start, "--length": length})
    if pointer is not None and format == "base64":
        raise _invalid("--pointer reads JSON, not base64.", "Leave out --format.")
    if length is not None and length > LONGEST_READ:
        raise too_much(f"--length is {length}", "Take it in parts, or write it out.")
    with opened(context, handle, "read") as content:
        end = content.size if length is None else start + length
        if format == "json" or pointer is not None:
            return read_json(context, content, start, end, pointer or "")
        show = excerpts.preview if length is None else excerpts.excerpt
        return show(context, content, start, end, format)


@operation(_reads)
def head(
    context: Context,
    handle: Reference,
    lines: Lines = None,
    bytes: Bytes = None,
    format: Form = "text",
) -> Result:
    count = _lines(lines, bytes, format)
    with opened(context, handle, "head") as content:
        end = ranges.end_of_lines(content, count) if bytes is None else bytes
        show = excerpts.preview if lines is None and bytes is None else excerpts.excerpt
        return show(context, content, 0, end, format)


@operation(_reads)
def tail(
    context: Context,
    handle: Reference,
    lines: Lines = None,
    bytes: Bytes = None,
    format: Form = "text",
) -> Result:
    count = _lines(lines, bytes, format)
    with opened(context, handle, "tail") as content:
        start = ranges.start_of_lines(content, count) if bytes is None else content.size - bytes
        if lines is None and bytes is None:
            start = max(start, content.size - PREVIEW)
        return excerpts.excerpt(context, content, max(start, 0), content.size, format)


@operation(_derives)
def gzip(context: Context, handle: Reference) -> Result:
    with opened(context, handle, "gzip") as content:
        chunks = packing.deflated(content.chunks())
        ref = deriving.derive(context, content, chunks, "gzip", f"{content.handle.label}.gz")
    return _described(context, ref)


@operation(_derives)
def gunzip(context: Context, handle: Reference, max_bytes: MaxBytes = MAX_BYTES) -> Result:
    with opened(context, handle, "gunzip") as content:
        if not content.is_gzip:
            raise packing.not_gzip("is not gzip")
        chunks = packing.inflated(content.file, _cap(context, max_bytes))
        label = content.handle.label.removesuffix(".gz")
        ref = deriving.derive(context, content, chunks, "gunzip", label)
    return _described(context, ref)


@operation(_reads)
def digest(
    context: Context,
    handle: Reference,
    algorithm: Annotated[str, About(f"One of {', '.join(deriving.ALGORITHMS)}.")] = "sha256",
) -> Result:
    _choose("--algorithm", algorithm, deriving.ALGORITHMS)
    with opened(context, handle, "digest") as content:
        value, cached = deriving.digest(context, content, algorithm)
    about = {"handle": content.handle.ref, "size": content.size}
    return {**about, "algorithm": algorithm, "digest": value, "cached": cached}


@operation(_writes)
def write(
    context: Context,
    handle: Reference,
    file: Annotated[str, About("Where to write it.", positional=True)],
    force: Annotated[bool, About("Replace a file that is there.")] = False,
) -> Result:
    path = real_path(context.cwd, file)
    context.require(Use("write", path))
    with opened(context, handle, "write") as content:
        if force and context.principal.is_agent:
            masking.refuse_mask_over_secret(content, path)
        # A copy of a private file stays private.
        mode = content.stat.st_mode & 0o666 if content.record["source"] == "file" else 0o666
        size = write_out(content.file, path, mode, force=force)
    return {"handle": content.handle.ref, "file": str(path), "size": size}


@operation(_reads)
def describe(context: Context, handle: Reference) -> Result:
    return _described(context, handle)


@operation({"read"})
def list_handles(
    context: Context,
    ended: Annotated[bool, About("Include those that have ended lately.", flag="--all")] = False,
) -> list[Result]:
    VAULT.sweep()
    found = [each.to_dict() for each in reversed(VAULT.handles(holder(context)))]
    return [each for each in found if ended or each["state"] == "live"]


@operation({"write"})
def revoke(context: Context, handle: Reference) -> Result:
    return VAULT.revoke(handle, holder(context)).to_dict()


def _described(context: Context, reference: str) -> Result:
    with opened(context, reference, "describe") as content:
        return deriving.description(context, content)


def _given(text: str | None, encoded: str | None) -> bytes:
    try:
        if encoded is None:
            data = (text or "").encode(errors="surrogateescape")
        else:
            data = b64decode("".join(encoded.split()), validate=True)
    except ValueError as error:
        kind = "UTF-8" if encoded is None else "base64"
        raise _invalid(f"That is not {kind}: {error}.", "Open it as a file instead.") from error
    return data


def _cap(context: Context, max_bytes: int) -> int:
    _not_negative({"--max-bytes": max_bytes})
    if context.principal.is_agent and max_bytes > MAX_BYTES:
        raise _invalid(f"An agent's --max-bytes is at most {MAX_BYTES}.", "Ask the person.")
    return max_bytes


def _lines(lines: int | None, size: int | None, form: str) -> int:
    _choose("--format", form, ("text", "base64"))
    _not_negative({"--lines": lines, "--bytes": size})
    if lines is not None and size is not None:
        raise _invalid("--lines and --bytes don't go together.", "Give one of them.")
    return LINES if lines is None else lines


def _choose(flag: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise _invalid(f"{flag} can't be '{value}'.", f"Choose from {', '.join(choices)}.")


def _not_negative(values: Mapping[str, int | None]) -> None:
    for flag, value in values.items():
        if value is not None and value < 0:
            raise _invalid(f"{flag} can't be negative.", "Give 0 or more.")


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)
