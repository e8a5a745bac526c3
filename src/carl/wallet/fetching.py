"""`carl wallet pay`."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from carl.runtime.addresses import is_private
from carl.runtime.extras import require_extra
from carl.runtime.operation import About, Context, Use, operation
from carl.wallet import orders
from carl.wallet.orders import Key, MaxUsd, New, Order
from carl_core.errors import InputError
from carl_core.files import atomic_path

if TYPE_CHECKING:
    from carl.wallet.transport import Reply

LARGEST, USUAL, LONGEST_SHOWN = 1 << 30, 16 << 20, 1 << 20


def _effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    from carl.wallet import transport

    url = transport.checked_url(arguments["url"])
    spend = orders.spending(context, url.raw_host.decode(), arguments["max_usd"])
    yield Use("network", host=url.raw_host.decode(), private=is_private(url.host))
    if output := _output(context, arguments["output"]):
        yield Use("write", output)
    _check(arguments, output)
    yield spend


def _check(arguments: Mapping[str, Any], output: Path | None) -> None:
    """Whatever would fail after paying fails before."""
    if not 0 < arguments["max_bytes"] <= LARGEST:
        raise _invalid(f"--max-bytes is from 1 to {LARGEST}.", "Leave it out for 16 MiB.")
    if not 0 < arguments["timeout"] <= 3600:
        raise _invalid("--timeout is above 0, and at most 3600.", "Try 120.")
    if output and os.path.lexists(output):
        raise _invalid(f"{output} exists already.", "Name a new file as --output.")
    if output and not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
        raise _invalid(f"{output.parent} is no folder to write in.", "Check --output.")
    try:
        json.loads("0" if arguments["data"] is None else arguments["data"])
    except (ValueError, RecursionError) as error:
        raise _invalid(f"--data isn't JSON: {error}.", """Try --data '{"q": 1}'.""") from error


@operation(_effects, exit_code=lambda got: int(got["truncated"] or got["http_status"] >= 300))
def pay(
    context: Context,
    url: Annotated[str, About("What to fetch.", positional=True)],
    max_usd: MaxUsd = None,
    data: Annotated[str | None, About("POST this.", metavar="JSON", piped=True)] = None,
    output: Annotated[str | None, About("Write the answer to a new file.", metavar="FILE")] = None,
    network: Annotated[str | None, About("Pay only here, as eip155:8453.", metavar="ID")] = None,
    idempotency_key: Key = None,
    new: New = False,
    max_bytes: Annotated[int, About("The most of the answer to take.", metavar="N")] = USUAL,
    timeout: Annotated[float, About("For each request.", metavar="SECONDS")] = 120,
) -> dict[str, Any]:
    require_extra("wallet")
    from carl.wallet import paying, transport

    address = transport.checked_url(url)
    host, body = address.raw_host.decode(), None if data is None else data.encode()

    def send(headers: Mapping[str, str]) -> "Reply":
        def on_private() -> None:
            context.require(Use("network", host=host, private=True))

        return transport.exchange(address, body, headers, max_bytes, timeout, on_private)

    order = Order(
        str(address), host, [str(address), data], send, max_usd, idempotency_key, new, network
    )
    if file := _output(context, output):
        _try_writing(file)
    payment, reply, repeated = paying.buy(context, order)
    with paying.handing_over(payment):
        if file:
            with atomic_path(file) as scratch:
                scratch.write_bytes(reply.body)
    return {
        "payment": payment and payment.described() | {"reason": None},
        "repeated": repeated,
        "http_status": reply.status,
        "bytes": len(reply.body),
        "truncated": reply.truncated,
        "file": str(file) if file else payment and str(paying.answer_file(payment)),
        "body": None if file else _as_text(reply.body),
    }


def _try_writing(file: Path) -> None:
    """Only the file system knows which names it takes."""
    try:
        file.touch(exist_ok=False)
        try:
            with atomic_path(file) as scratch:
                scratch.touch()
        finally:
            file.unlink()
    except OSError as error:
        message = f"--output can't be written: {error.strerror}. Nothing was paid."
        raise _invalid(message, "Choose another name or folder.") from error


def _as_text(body: bytes) -> str | None:
    try:
        return body.decode() if len(body) <= LONGEST_SHOWN else None
    except UnicodeDecodeError:
        return None


def _output(context: Context, name: str | None) -> Path | None:
    return context.cwd / Path(name).expanduser() if name else None


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)
