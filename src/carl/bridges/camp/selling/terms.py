"""What the admin sells credits for."""

import json
from dataclasses import asdict, dataclass
from sqlite3 import Connection

from carl.bridges.camp.store import fact, keep_fact
from carl_core.errors import InputError, too_new
from carl_core.files import to_json

FORMAT = 1
_FACT = "selling"


@dataclass(frozen=True)
class Terms:
    microdollars: int
    """For one credit."""
    pay_to: str
    network: str
    facilitator: str


def current(db: Connection) -> Terms | None:
    if not (text := fact(db, _FACT)):
        return None
    stored = json.loads(text)
    if (version := stored.pop("format")) > FORMAT:
        raise too_new("The camp's terms of sale", version, FORMAT)
    return Terms(**stored)


def not_selling() -> InputError:
    hint = "Its admin can add some, or start selling with `carl camp admin sell`."
    return InputError("carl.camp.not_selling", "This camp doesn't sell credits.", hint)


def keep(db: Connection, terms: Terms | None) -> None:
    keep_fact(db, _FACT, to_json({"format": FORMAT, **asdict(terms)}) if terms else "")
