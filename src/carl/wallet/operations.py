"""`carl wallet`. No result holds the key or the passphrase, since results are recorded."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from carl.runtime.access import places
from carl.runtime.children import PASSPHRASE_VARIABLE
from carl.runtime.operation import About, Context, Use, operation
from carl.wallet import caps, keeping, keys, passphrases, payments, store
from carl.wallet.fetching import pay as pay
from carl_core.errors import CarlError, InputError

Result = dict[str, Any]
MOST_MINUTES = 7 * 24 * 60


@operation({"govern"})
def create(context: Context) -> Result:
    store.require_none()
    return _made(context, keys.new())


@operation({"govern"})
def import_key(
    context: Context,
    key: Annotated[str, About("The private key, or its recovery phrase:", secret=True)],
) -> Result:
    store.require_none()
    return _made(context, keys.given(key))


def _made(context: Context, contents: store.Contents) -> Result:
    store.create(contents, passphrases.for_a_new_wallet(context))
    return {"address": contents.address, "file": str(store.file())}


@operation({"read"})
def status(context: Context) -> Result:
    sealed = store.read() if os.path.lexists(store.file()) else None
    source, wrong = None, []
    for each in passphrases.at_hand(context):
        if sealed and sealed.opened(each.passphrase):
            source = each
            break
        wrong += [each.name] if sealed else []
    limits, used = caps.in_force(context.cwd), payments.used(context.sessions())
    return {
        "address": sealed and sealed.address,
        "file": str(store.file()),
        "locked": not source,
        "wrong_passphrase_in": wrong,
        "unlocked_by": source and source.name,
        "unlocked_until": source and source.until,
        **{
            kind: {
                "cap_usd": caps.dollars(cap),
                "used_usd": caps.dollars(spent),
                "left_usd": caps.dollars(max(0, cap - spent)),
            }
            for kind, cap, spent in zip(limits._fields, limits, used, strict=True)
        },
    }


@operation({"govern"})
def unlock(
    context: Context, minutes: Annotated[float, About("For how long.", metavar="N")] = 15
) -> Result:
    if not 0 < minutes <= MOST_MINUTES:
        message = f"--minutes is above 0, and at most {MOST_MINUTES}, which is a week."
        raise InputError("carl.usage.invalid", message, "Try 15.")
    sealed = store.read()
    keeping.require_keyring()
    # Not from the keyring, or an unlock could be made to last by someone who doesn't know it.
    _, passphrase = passphrases.open_wallet(context, sealed, keyring=False)
    return {"address": sealed.address, "until": keeping.keep(passphrase, minutes * 60)}


@operation({"write"})
def lock(context: Context) -> Result:
    if os.environ.get(PASSPHRASE_VARIABLE):
        message = f"{PASSPHRASE_VARIABLE} is set, and a command that has it can still pay."
        context.warn_of(CarlError("carl.wallet.still_open", message, "Unset it."))
    return {"forgotten": keeping.forget()}


def _export_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    yield from (Use("govern"), Use("write", context.cwd / Path(arguments["file"]).expanduser()))


@operation(_export_effects)
def export(
    context: Context,
    file: Annotated[str, About("A new file, such as ~/wallet.key.", positional=True)],
) -> Result:
    sealed, path = store.read(), context.cwd / Path(file).expanduser()
    if os.path.lexists(path):
        raise InputError("carl.usage.invalid", f"{path} exists already.", "Name a new file.")
    if places.Places(places.project_of(context)).of(path) in ("project", "rules", "protected"):
        message = f"An agent that works here could read {path}."
        hint = "End its name in .key, which an agent reads only with approval; or put it elsewhere."
        raise InputError("carl.wallet.export_exposed", message, hint)
    # An unlock is for paying within the caps, and whoever has the key has no caps.
    contents, _ = passphrases.open_wallet(context, sealed, keyring=False)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as opened:
        opened.write(f"{contents.secrets.get('phrase', contents.key)}\n")
        opened.flush()
        os.fsync(opened.fileno())
    return {"address": contents.address, "file": str(path)}


@operation({"read"})
def history(
    context: Context, limit: Annotated[int, About("How many.", metavar="N")] = 20
) -> list[Result]:
    """An agent sees those of its own session."""
    if not 1 <= limit <= 100_000:
        raise InputError("carl.usage.invalid", "--limit is from 1 to 100000.", "Try 20.")
    return [each.described() for each in payments.newest_first(limit, context.principal.session)]
