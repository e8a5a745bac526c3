"""`carl secret set`, `list`, `revoke`, `mint` and `copy`. None of them returns a value."""

import os
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from carl.handles.secrets import clipboard
from carl.handles.secrets.keeping import keep, shown
from carl.handles.secrets.using import VAULT, is_live, named, resolve, reveal
from carl.handles.table import holder
from carl.runtime import secret_store
from carl.runtime.operation import About, Context, Effect, operation
from carl_core.errors import InputError

Result = dict[str, Any]
Name = Annotated[str, About("What to call it, such as HF_TOKEN.", positional=True)]
Reference = Annotated[str, About("A secret's name or handle.", positional=True)]
Ttl = Annotated[float | None, About("It expires after this long.", metavar="SECONDS")]
Force = Annotated[bool, About("Replace the secret that has this name.")]


@operation({"govern"})
def set_secret(
    context: Context,
    name: Name,
    value: Annotated[str, About("The secret's value:", secret=True)],
    ttl: Ttl = None,
    force: Force = False,
    origin: Annotated[
        str | None, About("The one site on which a browser may type it.", metavar="URL")
    ] = None,
) -> Result:
    return keep(context, name, value, ttl, force, origin)


def _mint_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Effect]:
    yield "govern" if arguments["force"] else "write"


@operation(_mint_effects)
def mint(
    context: Context,
    name: Name,
    bytes: Annotated[int, About("How many random bytes, written as hex.", metavar="N")] = 32,
    ttl: Ttl = None,
    force: Force = False,
) -> Result:
    if not 16 <= bytes <= 256:
        raise InputError("carl.usage.invalid", "--bytes must be from 16 to 256.", "32 is usual.")
    return keep(context, name, os.urandom(bytes).hex(), ttl, force)


@operation({"read"})
def list_secrets(
    context: Context,
    ended: Annotated[bool, About("Include those that have ended lately.", flag="--all")] = False,
) -> list[Result]:
    return [shown(each) for each in VAULT.handles(holder(context)) if ended or is_live(each)]


@operation({"govern"})
def revoke(
    context: Context,
    name: Reference,
    forget: Annotated[bool, About("Erase its value now, so that it is no longer masked.")] = False,
) -> Result:
    with secret_store.locked("names"):
        if forget and not named(name) and secret_store.erase(name):
            # It ended so long ago that only its value was left.
            return {"name": name, "handle": None, "state": "expired", "forgotten": True}
        handle = VAULT.revoke(resolve(name), holder(context))
        if forget:
            live = [each.value["slot"] for each in named(handle.label) if each.value]
            secret_store.erase(handle.label, but=live)
    return {**shown(handle), "forgotten": forget}


@operation({"secret"})
def copy(
    context: Context,
    name: Reference,
    clear_after: Annotated[float, About("0 leaves it there.", metavar="SECONDS")] = 45,
) -> Result:
    if not 0 <= clear_after <= 86400:
        raise InputError(
            "carl.usage.invalid", "--clear-after must be from 0 to a day.", "Try --clear-after 60."
        )
    handle, tool = resolve(name), clipboard.find_tool()
    value = reveal(context, handle, "copy")
    cleared = clipboard.copy(tool, value, clear_after, context.inherited())
    about = shown(VAULT.find(handle, holder(context)))
    return {**about, "tool": tool, "clear_after": clear_after if cleared else None}
