"""A session is a folder: a small record, and a log that each message is appended to."""

from carl.agent.sessions.log import FORMAT, LOG, Record, Session, folder_of
from carl.agent.sessions.store import (
    DAMAGED,
    OF_A_NOTE,
    OnDamage,
    create,
    delete,
    find,
    held,
    listed,
    load,
    record_of,
)

__all__ = [
    "DAMAGED",
    "FORMAT",
    "LOG",
    "OF_A_NOTE",
    "OnDamage",
    "Record",
    "Session",
    "create",
    "delete",
    "find",
    "folder_of",
    "held",
    "listed",
    "load",
    "record_of",
]
