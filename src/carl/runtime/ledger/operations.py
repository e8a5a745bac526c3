"""`carl ledger status`, `show`, `verify` and `export`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, get_args

from carl.runtime.ledger import exporting, given, layout, lines, tail, verification
from carl.runtime.ledger.browsing import Block, Browser
from carl.runtime.operation import About, Context, Effect, Event, Use, operation
from carl.runtime.trace import patterns
from carl_core.errors import InputError
from carl_core.paths import located
from carl_core.steps import Outcome

OUTCOMES = get_args(Outcome)


@operation({"read"}, looks_at_record=True)
def status(context: Context) -> dict[str, Any]:
    where, begun = layout.folder(), layout.public_key_file().exists()
    with layout.snapshot(where) as chain:
        key = verification.own_key()
        head = lines.head_of(chain.head or b"", key) if key else None
        newest = next(filter(None, map(lines.label_of, chain.newest_first())), None)
        sound = not (begun or chain.head or newest)
        if key and not sound:
            found = tail.find(chain, key)
            sound = found.in_place and lines.is_torn(chain.fragment, found.end)
        sizes = [path.stat().st_size for path in chain.files()]
        sizes += [chain.whole + len(chain.fragment)] if chain.current else []
    mismatch = {
        "code": "carl.ledger.tail_mismatch",
        "message": "The chain doesn't end where its signed head says. Run `carl ledger verify`.",
    }
    return {
        "folder": str(where),
        "blocks": newest.number if newest else 0,
        "last_time": newest.time if newest else None,
        "files": len(sizes),
        "bytes": sum(sizes),
        "key": key,
        "head": str(head) if head else None,
        "warnings": [] if sound else [mismatch],
    }


@operation({"read"}, looks_at_record=True)
def show(
    context: Context,
    block: Annotated[
        str | None,
        About("A number, the start of a hash or of a step's id, or `last`.", positional=True),
    ] = None,
    limit: Annotated[int, About("How many of the latest blocks to list.", metavar="N")] = 20,
    actor: Annotated[str | None, About("Only this actor's, such as 'agent:*'.")] = None,
    action: Annotated[str | None, About("Only this action, such as train or 'data.*'.")] = None,
    outcome: Annotated[str | None, About("ok, denied, schema_error or error.")] = None,
) -> Block | list[Block]:
    if not 0 < limit < 2**31:
        raise InputError("carl.usage.invalid", "--limit is out of range.", "Try --limit 20.")
    if outcome not in (None, *OUTCOMES):
        raise InputError(
            "carl.usage.invalid",
            f"There is no outcome '{outcome}'.",
            f"Choose from {', '.join(OUTCOMES)}.",
        )
    only = patterns(actor, action) | ({"outcome": outcome} if outcome else {})
    session = (context.principal.session or "") if context.principal.is_agent else None
    with layout.snapshot(layout.folder()) as chain:
        browser = Browser(chain, verification.own_key(), only, session)
        found = browser.latest(limit) if block is None else browser.find(block)
    if browser.unreadable:
        message = f"Unreadable lines were left out: {browser.unreadable}. Run `carl ledger verify`."
        context.emit(Event("warning", message, {"code": "carl.ledger.unreadable"}))
    return found


def _verify_uses(context: Context, arguments: Mapping[str, Any]) -> Iterator[Effect | Use]:
    yield "read"
    for name in ("key", "head"):
        if path := given.file_of(arguments[name], context.cwd):
            yield Use("read", path)
    if arguments["file"] is not None:
        yield Use("read", path := located(arguments["file"], context.cwd))
        for part in _parts(path):
            if part.exists():
                yield Use("read", part)


def _parts(path: Path) -> list[Path]:
    if not path.is_dir():
        return [given.beside(path, "head")]
    named = [path / name for name in (layout.CHAIN, layout.HEAD, layout.LOCK)]
    return [*named, *layout.rotated(path).values()]


@operation(_verify_uses, exit_code=lambda result: 0 if result["ok"] else 3, looks_at_record=True)
def verify(
    context: Context,
    file: Annotated[
        str | None,
        About("An export, or a copy of a ledger's folder. Default: this ledger.", positional=True),
    ] = None,
    key: Annotated[
        str | None, About("The public key that must have signed it.", metavar="KEY|FILE")
    ] = None,
    head: Annotated[
        str | None, About("A head kept from earlier, which it must hold.", metavar="HEAD|FILE")
    ] = None,
) -> dict[str, Any]:
    trusted = None if key is None else given.key(key, context.cwd)
    kept = None if head is None else given.head(head, context.cwd)
    if file is None:
        return verification.verify_own(trusted, kept)
    path = located(file, context.cwd)
    if not (path.is_file() or (path.is_dir() and any(part.is_file() for part in _parts(path)))):
        raise InputError(
            "carl.ledger.not_found",
            f"{path} is neither a file nor a ledger's folder.",
            "Pass the file that `carl ledger export` wrote.",
        )
    return verification.verify_copy(path, trusted, kept)


def _export_uses(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    if context.principal.is_agent:
        # An export holds everyone's blocks, so it is a read of the user's state.
        yield Use("read", layout.folder())
    for path in exporting.targets(located(arguments["output"], context.cwd)):
        yield Use("write", path)


@operation(_export_uses)
def export(
    context: Context,
    output: Annotated[
        str, About("The file to write. OUTPUT.head and OUTPUT.key go beside it.", positional=True)
    ] = "ledger.jsonl",
    force: Annotated[bool, About("Replace files that exist.")] = False,
) -> dict[str, Any]:
    return exporting.export(located(output, context.cwd), force=force)
