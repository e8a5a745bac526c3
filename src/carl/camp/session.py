"""The camp that the user is signed in to. Light commands import this, so it loads no HTTP."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import urlsplit

from carl.runtime import addresses
from carl.runtime.operation import Use
from carl.runtime.project import user_state
from carl_core import redaction
from carl_core.errors import CarlError, InputError, too_new
from carl_core.files import to_json, write_private

FORMAT = 1


@dataclass(frozen=True)
class Session:
    url: str
    issuer: str
    """The camp's own name for itself."""
    org_id: str
    org: str
    member_id: str
    member: str
    since: float
    """When this login was made."""
    access_token: str
    refresh_token: str
    ca: str | None = None
    """A certificate to trust for this camp, in PEM."""

    @property
    def account(self) -> str:
        """Whatever is kept for a camp is kept under this, so that it goes to no other."""
        return f"{self.issuer}/{self.org_id}/{self.member_id}"

    def use(self, entitlement: str | None = None, consent: str | None = None) -> Use:
        # The person chose this host, so an agent needs no approval for its being private.
        return Use("network", host=host_of(self.url), entitlement=entitlement, consent=consent)

    def save(self) -> None:
        write_private(file(), to_json({"format": FORMAT, **asdict(self)}))


def file() -> Path:
    return user_state() / "camp" / "session.json"


def current() -> Session | None:
    try:
        stored = json.loads(file().read_bytes())
        if (version := stored.pop("format")) > FORMAT:
            raise too_new(file(), version, FORMAT)
        found = Session(**stored)
        for token in (found.access_token, found.refresh_token):
            redaction.remember(token)
        checked_url(found.url)
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        hint = "Sign in again with `carl camp login URL`."
        raise CarlError("carl.camp.session_corrupt", f"{file()} is damaged.", hint) from error
    return found


def require() -> Session:
    if found := current():
        return found
    raise InputError(
        "carl.camp.not_logged_in",
        "You aren't signed in to a camp.",
        "Run `carl camp login URL`. `carl camp serve` runs one of your own.",
    )


def host_of(url: str) -> str:
    return urlsplit(url).hostname or ""


def is_loopback(url: str) -> bool:
    return addresses.is_loopback(host_of(url))


def checked_url(given: str) -> str:
    try:
        parts = urlsplit(url := given.strip().rstrip("/"))
        extra = parts.username is not None or parts.query or parts.fragment or parts.port == 0
        is_plain = url.isascii() and url.isprintable() and " " not in url and not extra
    except ValueError:
        is_plain = False
    if not (is_plain and parts.scheme in ("http", "https") and parts.hostname):
        hint = "Write it as https://HOST:PORT, with no user or query."
        raise InputError("carl.usage.invalid", "That isn't a camp's address.", hint)
    if parts.scheme == "http" and not is_loopback(url):
        raise InputError(
            "carl.camp.tls_required",
            f"{parts.hostname} isn't this machine, and over http your token could be read.",
            "Use https, with --ca for a camp's own certificate; or tunnel to it with `ssh -L`.",
        )
    return f"{parts.scheme}://{parts.netloc.lower()}{parts.path}"
