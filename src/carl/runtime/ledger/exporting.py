"""The whole chain as one file, byte for byte, with its head and public key beside it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

from carl.runtime.ledger import layout, lines, store, tail, verification
from carl.runtime.ledger.given import beside
from carl_core.errors import InputError
from carl_core.files import atomic_path
from carl_core.paths import real


def targets(output: Path) -> tuple[Path, Path, Path]:
    if not output.name:
        raise _not_a_file(output)
    return output, beside(output, "head"), beside(output, "key")


def export(output: Path, *, force: bool) -> dict[str, Any]:
    for path in targets(output):
        _check_free(path, force=force)
    # It begins the ledger if need be, and brings a head that a kill left behind up to date.
    store.check_writable()
    key = str(verification.own_key())
    output.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        taken = stack.enter_context(layout.snapshot(layout.folder()))
        copy, head_file, key_file = (_create(stack, path) for path in targets(output))
        # Whatever is wrong with the chain is evidence, and goes along.
        head_file.write(taken.head or b"")
        key_file.write(f"{key}\n".encode())
        source = verification.Source(_copying(taken, key, copy), taken.head or b"")
        checked = verification.check(source, key, None, "this_machine")
        # Once more, since a long chain takes a while.
        for path in targets(output):
            _check_free(path, force=force)
    head = lines.head_of(taken.head or b"", key)
    return {
        **dict(zip(("output", "head_file", "key_file"), map(str, targets(output)), strict=True)),
        **{name: checked[name] for name in ("blocks", "ok", "first_bad", "reason", "message")},
        "key": key,
        "head": str(head) if head else None,
    }


def _copying(taken: layout.Snapshot, key: str, copy: BinaryIO) -> Iterator[bytes]:
    for line in taken.oldest_first():
        copy.write(line)
        yield line
    if taken.fragment and not lines.is_torn(taken.fragment, tail.find(taken, key).end):
        copy.write(taken.fragment)
        yield taken.fragment


def _create(stack: ExitStack, path: Path) -> BinaryIO:
    scratch = stack.enter_context(atomic_path(path))
    scratch.unlink(missing_ok=True)
    return stack.enter_context(open(scratch, "xb", opener=layout.private))


def _check_free(path: Path, *, force: bool) -> None:
    for own in (layout.folder(), layout.public_key_file().parent):
        if path.is_relative_to(real(own)):
            raise InputError(
                "carl.ledger.bad_output",
                f"{path} is among the ledger's own files.",
                "Export to somewhere else.",
            )
    if path.exists() and not path.is_file():
        raise _not_a_file(path)
    if os.path.lexists(path) and not force:
        raise InputError(
            "carl.ledger.output_exists",
            f"{path} already exists.",
            "Choose another name, or pass --force to replace it.",
        )


def _not_a_file(path: Path) -> InputError:
    return InputError(
        "carl.ledger.bad_output",
        f"{path} is a folder or a device, not a file.",
        "Name a file, such as ledger.jsonl.",
    )
