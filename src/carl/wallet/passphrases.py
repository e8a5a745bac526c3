"""Opening the wallet, with the passphrase from the keyring, the environment or the person."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from carl.runtime.children import PASSPHRASE_VARIABLE as VARIABLE
from carl.runtime.operation import Context
from carl.wallet import keeping
from carl.wallet.store import Contents, Sealed
from carl_core import redaction
from carl_core.errors import CarlError, InputError

SHORTEST = 8
TRIES = 3


class Source(NamedTuple):
    name: str
    passphrase: str
    until: float | None = None


def at_hand(context: Context, *, keyring: bool = True) -> Iterator[Source]:
    """Those that need no question."""
    try:
        kept = keeping.kept() if keyring else None
    except CarlError as error:
        context.warn_of(error)
        kept = None
    if kept:
        yield Source("keyring", _masked(kept.passphrase), kept.until)
    if given := os.environ.get(VARIABLE):
        yield Source("environment", _masked(given))


def open_wallet(context: Context, sealed: Sealed, *, keyring: bool = True) -> tuple[Contents, str]:
    """With the passphrase that opened it."""
    wrong = None
    for source in at_hand(context, keyring=keyring):
        if contents := sealed.opened(source.passphrase):
            return contents, source.passphrase
        wrong = f"the passphrase in the {source.name} is wrong"
    if context.ask_secret and not context.tokens:
        for _ in range(TRIES):
            prompt = f"Try again ({wrong}):" if wrong else "The wallet's passphrase:"
            if contents := sealed.opened(typed := _masked(context.ask_secret(prompt))):
                return contents, typed
            wrong = "that passphrase is wrong"
    hint = f"Set {VARIABLE}, or run this at a terminal; `carl wallet unlock` keeps it a while."
    raise InputError(
        "carl.wallet.locked",
        f"The wallet is locked: {wrong or 'there is no passphrase'}.",
        "The person can run `carl wallet unlock`." if context.tokens else hint,
    )


def for_a_new_wallet(context: Context) -> str:
    if given := os.environ.get(VARIABLE):
        return _long_enough(_masked(given))
    if not context.ask_secret:
        hint = f"Set {VARIABLE}, or run this at a terminal."
        raise InputError("carl.wallet.no_passphrase", "A new wallet needs a passphrase.", hint)
    typed = _long_enough(_masked(context.ask_secret("A passphrase for the new wallet:")))
    if context.ask_secret("The same again:") != typed:
        raise _unfit("The two passphrases differ.")
    return typed


def _long_enough(passphrase: str) -> str:
    if len(passphrase.strip()) < SHORTEST:
        raise _unfit(f"A passphrase has at least {SHORTEST} characters.")
    return passphrase


def _unfit(message: str) -> InputError:
    return InputError("carl.wallet.bad_passphrase", message, "No wallet was made. Try again.")


def _masked(passphrase: str) -> str:
    redaction.remember(passphrase)
    return passphrase
