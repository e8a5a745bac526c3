"""What this machine remembers of a job that it sent: where its inputs are, and who asked."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from carl.camp.session import Session
from carl.runtime.project import user_state
from carl_core.errors import CarlError, too_new
from carl_core.files import to_json, write_private
from carl_core.hashing import hash_value

FORMAT = 1


@dataclass(frozen=True)
class Receipt:
    spellings: dict[str, str]
    session: str | None
    call_id: str | None
    step_ids: list[str]

    def keep(self, account: Session, key: str) -> None:
        """Under the idempotency key, which is known before the camp has answered."""
        write_private(_file(account, key), to_json({"format": FORMAT, **asdict(self)}))


def find(account: Session, key: str) -> Receipt | None:
    file = _file(account, key)
    try:
        stored = json.loads(file.read_bytes())
        if (version := stored.pop("format")) > FORMAT:
            raise too_new(file, version, FORMAT)
        return Receipt(**stored)
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        hint = "Delete it. The job's model and data are then fetched from the camp."
        raise CarlError("carl.managed.receipt_corrupt", f"{file} is damaged.", hint) from error


def _file(account: Session, key: str) -> Path:
    return user_state() / "camp" / "jobs" / f"{hash_value([account.account, key])[:32]}.json"
