"""The vault of secrets, and the one way to a value."""

import time

from carl.handles.table import ANYONE, Record, Table, holder
from carl.runtime import secret_store
from carl.runtime.operation import Context
from carl_core.vault import Handle, Vault

VAULT = Vault(
    "secret",
    Table("secret"),
    release=lambda record: secret_store.retire(record["slot"]),
    where_listed="`carl secret list` shows the names, and `carl secret set NAME` stores one.",
)


def named(name: str) -> list[Handle[Record]]:
    """Whoever's they are, oldest first. At most the last is live."""
    return [each for each in VAULT.handles(ANYONE) if each.label == name]


def is_live(handle: Handle[Record]) -> bool:
    return handle.state(time.time()) == "live"


def resolve(reference: str) -> str:
    """A name stands for the newest secret that had it."""
    return found[-1].ref if (found := named(reference)) else reference


def reveal(context: Context, reference: str, purpose: str = "reveal") -> str:
    """The value, by name or handle, for CARL's own code. The operation must declare `secret`."""
    record = VAULT.use(resolve(reference), holder(context), purpose)
    return secret_store.value_of(record["slot"])
