"""The vault of pages, and the one way to act on one."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from carl.handles.browser import chromium, link, results
from carl.handles.data.addresses import plain_host
from carl.handles.secrets.using import is_live
from carl.handles.table import ANYONE, Record, Table, holder
from carl.runtime.access import places
from carl.runtime.extras import require_extra
from carl.runtime.operation import Context, Use
from carl_core.errors import CarlError, InputError, Refused
from carl_core.redaction import SHORTEST, excerpt, spans
from carl_core.vault import Handle, Vault, check_ttl

DEFAULT_TTL = 3600
MOST = 4
"""For one owner, since each is a whole browser."""
VAULT = Vault("page", Table("page"), release=link.end, where_listed="See `carl browser list`.")

Result = dict[str, Any]


def live(context: Context) -> list[Handle[Record]]:
    """Oldest first. A page whose host has ended, by itself or by a kill, is ended here too."""
    VAULT.sweep()
    for each in VAULT.handles(holder(context)):
        if each.value and "pid" in each.value and not link.is_running(each.value):
            VAULT.revoke(each.ref, ANYONE)
    return [each for each in VAULT.handles(holder(context)) if is_live(each)]


def _own(context: Context) -> list[Handle[Record]]:
    return [each for each in live(context) if each.owner == holder(context).owner]


def resolve(context: Context, reference: str) -> str:
    """`last` is the caller's own newest page that is open, and never an agent's for the person."""
    if reference != "last":
        return reference
    if not (own := _own(context)):
        raise InputError(
            "carl.handle.not_found", "No page is open.", "Open one with `carl browser open URL`."
        )
    return own[-1].ref


def record_of(context: Context, reference: str) -> Record:
    """Empty if there is none. The operation meets the same refusal, and there it is recorded."""
    try:
        return VAULT.find(resolve(context, reference), holder(context)).value or {}
    except (InputError, Refused):
        return {}


def reaching(url: str, allow_private: Sequence[str], record: Record) -> Iterator[Use]:
    """A private host that the page was given is not asked for again. Its host heeds a forbid."""
    from carl.handles.data import fetching

    allowed = hosts(allow_private)
    uses = [fetching.use_of(fetching.parsed(url), allowed)]
    uses += [Use("network", host=each, private=True) for each in allowed]
    yield from (use for use in dict.fromkeys(uses) if use.host not in record.get("private", ()))


def hosts(written: Sequence[str]) -> list[str]:
    return [plain_host(each)[0] for each in written]


def create(context: Context, url: str, allow_private: Sequence[str], ttl: float) -> Result:
    check_ttl(ttl)
    require_extra("browser")
    job = {"program": chromium.find(), "project": str(places.project_of(context))}
    if len(_own(context)) >= MOST:
        raise Refused(
            "carl.browser.too_many",
            f"{MOST} pages are open, which is the most.",
            "Close one, or use `carl browser navigate`.",
        )
    record: Record = link.new_record() | {"private": []}
    ref = VAULT.put(record, holder(context), ttl=ttl, label=excerpt(url, 300)).ref
    try:
        record["pid"] = link.start(context, record, job | {"page": ref})
        VAULT.update(ref, record)
        return go(context, ref, "browser.open", url, allow_private)
    except BaseException:
        VAULT.revoke(ref, holder(context))
        raise


def go(context: Context, page: str, name: str, url: str, allow_private: Sequence[str]) -> Result:
    from carl.handles.data import fetching

    handle, record = VAULT.use_handle(resolve(context, page), holder(context), "go")
    address = fetching.parsed(url)
    private = sorted({*record["private"], *hosts(allow_private)})
    host = fetching.use_of(address, private).host
    record = record | {"private": private, "host": host}
    VAULT.update(handle.ref, record)
    request = {"do": "go", "url": str(address), "private": private, "admitted": host}
    reply = _asked(context, handle.ref, record, request | {"operation": name})
    return results.shown(context, handle.ref, reply)


def act(context: Context, page: str, name: str, do: str, **arguments: Any) -> Result:
    handle, record = VAULT.use_handle(resolve(context, page), holder(context), do)
    request = {"do": do, "operation": name, **arguments}
    if do == "screenshot":
        # The host knows only the secrets that were typed on its page.
        drawn = _asked(context, handle.ref, record, {"do": "drawn", "operation": name})["drawn"]
        found = {drawn[start:end] for start, end in spans(drawn) if end - start >= SHORTEST}
        request["stored"] = sorted(found)
    return results.shown(context, handle.ref, _asked(context, handle.ref, record, request))


def _asked(context: Context, ref: str, record: Record, request: dict[str, Any]) -> Result:
    if (reply := link.ask(context, record, request)) is None:
        log = Path(record["folder"], link.LOG)
        said = log.read_text(errors="replace").strip().splitlines()[-1:] if log.exists() else []
        VAULT.revoke(ref, ANYONE)
        raise CarlError(
            "carl.browser.ended",
            " ".join(["The page's browser has ended.", *(excerpt(each, 300) for each in said)]),
            "Open the page again.",
        )
    for warning in reply.pop("warnings", ()):
        context.warn_of(link.raised(warning))
    if fault := reply.pop("error", None):
        error = link.raised(fault)
        error.context = results.events(reply)
        raise error
    return reply
