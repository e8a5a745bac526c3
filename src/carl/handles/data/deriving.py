"""What is worked out from a handle's bytes: another handle, a digest, a description."""

import hashlib
import os
import time
from collections.abc import Iterable
from typing import Any

from carl.handles.data import masking
from carl.handles.data.content import PREVIEW, Content
from carl.handles.data.opening import DEFAULT_TTL, VAULT, store
from carl.handles.data.ranges import character_start
from carl.runtime.operation import Context
from carl_core.errors import CarlError, Refused

ALGORITHMS = ("sha256", "sha512", "sha1", "md5", "blake2b")
SETTLED_SECONDS = 2
"""File systems' clocks are coarse: a file this new can change again and keep its times."""
GUESSABLE = 4096


def derive(
    context: Context, content: Content, chunks: Iterable[bytes], source: str, label: str
) -> str:
    """It ends no later than its source, and the policy on the source's file holds for it too."""
    record = {"source": source, **{k: v for k, v in content.record.items() if k == "origin"}}
    expires = content.handle.expires
    ttl = DEFAULT_TTL if expires is None else max(expires - time.time(), 1)
    return store(context, chunks, record, label, ttl)


def digest(context: Context, content: Content, algorithm: str) -> tuple[str, bool]:
    """And whether it came from the cache."""
    if _could_be_guessed(context, content):
        raise Refused(
            "carl.handle.may_hold_secret",
            "This is little more than a secret, which could be guessed from its digest.",
            "Ask the person to take the digest.",
        )
    known = cached(content)
    if algorithm in known:
        return known[algorithm], True
    settled = time.time() - content.stat.st_ctime > SETTLED_SECONDS
    hasher = hashlib.new(algorithm, usedforsecurity=False)
    for chunk in content.chunks():
        hasher.update(chunk)
    version, source = _version(content.stat), content.record["source"]
    # Output only grows, so the digest is true of the size that is given with it.
    if source == "file" and _version(os.fstat(content.file.fileno())) != version:
        raise CarlError(
            "carl.handle.changed", "The file changed while it was read.", "Try when it is finished."
        )
    if settled or source != "file":
        digests = {**known, algorithm: hasher.hexdigest()}
        VAULT.update(content.handle.ref, {**content.record, "version": version, "digests": digests})
    return hasher.hexdigest(), False


def cached(content: Content) -> dict[str, str]:
    fresh = content.record.get("version") == _version(content.stat)
    return dict(content.record["digests"]) if fresh else {}


def description(context: Context, content: Content) -> dict[str, Any]:
    """Nothing here reads the whole, so a digest is given only if one has been taken."""
    return {
        **content.handle.to_dict(),
        "source": content.record["source"],
        "size": content.size,
        "type": _type(content),
        "modified": content.stat.st_mtime,
        "sha256": None if _could_be_guessed(context, content) else cached(content).get("sha256"),
    }


def _type(content: Content) -> str:
    if content.is_gzip:
        return "gzip"
    start = content.read(0, character_start(content, PREVIEW))
    is_text = b"\0" not in start and start.decode(errors="replace").encode() == start
    return "text" if is_text else "binary"


def _could_be_guessed(context: Context, content: Content) -> bool:
    if not context.principal.is_agent or content.size > GUESSABLE:
        return False
    if content.is_gzip:
        return not masking.is_clean_inside(content)
    return masking.masked(content, 0, content.size)[1] > 0


def _version(found: os.stat_result) -> list[int]:
    # A program can set a file's mtime back, but not its ctime.
    return [found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns]
