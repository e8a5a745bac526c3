"""What this machine has seen of the cached token. It can take from the token, and never add."""

from dataclasses import asdict, dataclass
from math import isfinite
from pathlib import Path

from carl.camp import session as sessions
from carl.camp.entitlements import stored
from carl.camp.session import Session
from carl_core.errors import CarlError


@dataclass
class Notes:
    account: str
    token: str = ""
    """The hash of the one that was last accepted."""
    received: float = 0.0
    seen: float = 0.0
    """The latest that the clock has shown since."""
    withdrawn: float = 0.0
    """The `iat` of the last token that the camp went back on."""
    started: float = 0.0
    """When a refresh last began in the background."""
    code: str = ""
    """With `message` and `hint`: why the last refresh failed, if it did."""
    message: str = ""
    hint: str = ""

    @classmethod
    def of(cls, session: Session) -> "Notes":
        """Damaged ones are begun again: the token is verified without them."""
        blank = cls(session.account)
        try:
            found = stored.read(file()) or {}
            kept = cls(**{name: type(it)(found[name]) for name, it in vars(blank).items()})
        except (*stored.DAMAGE, OverflowError):
            return blank
        times = (kept.received, kept.seen, kept.withdrawn, kept.started)
        return kept if kept.account == session.account and all(map(isfinite, times)) else blank

    @property
    def fault(self) -> CarlError | None:
        return CarlError(self.code, self.message, self.hint) if self.code else None

    def note(self, fault: CarlError | None) -> None:
        told = (fault.code, fault.message, fault.hint or "") if fault else ("", "", "")
        self.code, self.message, self.hint = told

    def save(self) -> None:
        stored.write(file(), asdict(self))


def file() -> Path:
    return sessions.file().with_name("entitlements_notes.json")
