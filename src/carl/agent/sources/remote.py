"""A page, a model card or a repository, through the one downloader."""

import os
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from urllib.parse import quote

from carl.agent.sources import archives, documents
from carl.agent.sources.origins import Remote
from carl.agent.sources.passages import SECONDS, Gathering
from carl.handles.data import fetching
from carl.handles.data.addresses import plain_host
from carl.runtime.addresses import is_loopback
from carl.runtime.operation import Context, Use
from carl_core import redaction
from carl_core.errors import CarlError, InputError

TOKEN_VARIABLES = ("GITHUB_TOKEN", "GH_TOKEN")
_ABSENT = {
    "github": "Check the name and the ref. A private repository needs --sign-in.",
    "hub": "Check the name. The model may be private, or have no card.",
}


def _allowed(origin: Remote, allow_private: Sequence[str]) -> list[str]:
    own = [fetching.parsed(origin.url).raw_host.decode()] * origin.own_server
    return [plain_host(each)[0] for each in [*allow_private, *own]]


def uses(origin: Remote, allow_private: Sequence[str], *, sign_in: bool) -> Iterator[Use]:
    allowed = _allowed(origin, allow_private)
    first = fetching.use_of(fetching.parsed(origin.url), allowed)
    yield from (first, *(Use("network", host=host, private=True) for host in allowed))
    if sign_in:
        yield Use("secret", host=first.host)


def gather(
    context: Context,
    origin: Remote,
    allow_private: Sequence[str],
    gathering: Gathering,
    *,
    sign_in: bool,
) -> None:
    offline = os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")
    if origin.kind == "hub" and offline:
        message = f"HF_HUB_OFFLINE is set, so {origin.name} wasn't fetched."
        raise CarlError("carl.context.offline", message, "Unset it, or ingest a saved README.md.")
    url = _signed_in(origin) if sign_in else origin.url
    with closing(_download(context, origin, url, _allowed(origin, allow_private))) as chunks:
        if origin.kind == "github":
            archives.gather(chunks, origin.within, gathering)
            return
        data = bytearray()
        for chunk in chunks:
            data += chunk
            gathering.poll()
    last = fetching.parsed(origin.url)
    gathering.add_only(last.path.rpartition("/")[2] or last.host, bytes(data))


def _download(
    context: Context, origin: Remote, url: str, allowed: Sequence[str]
) -> Generator[bytes, None, None]:
    most = archives.MOST_UNPACKED if origin.kind == "github" else documents.LARGEST
    try:
        # A little longer than reading may take, so that a slow repository is kept in part.
        yield from fetching.download(context, url, allowed, most, SECONDS + 10)
    except CarlError as error:
        if error.code in ("carl.handle.too_large", "carl.url.timed_out"):
            # Their own hints name flags that only `handle open` has.
            hint = "Download it yourself, and ingest the part that matters."
            raise CarlError(error.code, error.message, hint) from error
        status = re.search(r"answered with status (\d+)", error.message)
        if status and status[1] in ("401", "404") and origin.kind in _ABSENT:
            message = f"{origin.name} wasn't found: {error.message}"
            raise CarlError("carl.context.not_found", message, _ABSENT[origin.kind]) from error
        if status and status[1] in ("403", "429") and origin.kind == "github":
            hint = "GitHub limits requests. Wait, or pass --sign-in."
            raise CarlError(error.code, error.message, hint) from error
        raise


def _signed_in(origin: Remote) -> str:
    """The downloader sends a URL's login to that host alone, and never after a redirect from it."""
    url = fetching.parsed(origin.url)
    if not origin.name.startswith("github:"):
        message = "The token is for the server in GITHUB_API_URL, and this is github.com."
        raise InputError("carl.usage.invalid", message, "Leave out --sign-in, or unset that.")
    if not (token := next(filter(None, map(os.environ.get, TOKEN_VARIABLES)), "").strip()):
        raise InputError("carl.context.no_token", "GITHUB_TOKEN is not set.", "Export a token.")
    if url.scheme != "https" and not is_loopback(url.host):
        message = f"The token would go to {url.host} unencrypted."
        raise InputError("carl.url.invalid", message, "Put https:// in GITHUB_API_URL.")
    redaction.remember(token)
    return str(url.copy_with(userinfo=f"x-access-token:{quote(token, '')}".encode()))
