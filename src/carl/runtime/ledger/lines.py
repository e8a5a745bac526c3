"""A block and a head as bytes. They are checked as written, so no byte is free to change."""

import json
import re
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any, NamedTuple

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from carl_core.errors import too_new
from carl_core.files import to_json
from carl_core.steps import Step

FORMAT = 1
LONGEST = 4 * 2**20
"""Bytes in a line. It bounds a reader's memory; a redacted step is far shorter."""

_SIGNATURE = re.compile(rb',"signature":"([0-9a-f]{128})"\}\n')
_SIGNATURE_BYTES = len(b',"signature":""}\n') + 128
_FORMAT = re.compile(rb'\{"format":(\d{1,9}),')
_BLOCK = re.compile(
    rb'\{"format":1,"number":(\d{1,18}),"previous":(?:"([0-9a-f]{64})"|null),'
    rb'"key":"([0-9a-f]{64})","time":"([^"]{0,40})",(?:"damage":"(\w{1,40})",)?"step":\{'
)
_HEAD = re.compile(
    rb'\{"format":1,"blocks":(\d{1,18}),"hash":"([0-9a-f]{64})","key":"([0-9a-f]{64})",'
)


class Head(NamedTuple):
    """Where a chain ends."""

    blocks: int
    hash: str

    def __str__(self) -> str:
        return f"{self.blocks}:{self.hash}"


EMPTY = Head(0, "0" * 64)


class Label(NamedTuple):
    """What a block says ahead of its step."""

    number: int
    previous: str
    """Empty if there is `damage`."""
    key: str
    time: str
    damage: str


def digest(line: bytes) -> str:
    return sha256(line.removesuffix(b"\n")).hexdigest()


def key_text(key: Ed25519PrivateKey) -> str:
    return key.public_key().public_bytes_raw().hex()


def is_key(text: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{64}", text))


def public_key(text: str) -> Ed25519PublicKey:
    return Ed25519PublicKey.from_public_bytes(bytes.fromhex(text))


def opening(after: Head) -> bytes:
    """How the block that follows must begin."""
    return f'{{"format":{FORMAT},"number":{after.blocks + 1},"previous":"{after.hash}",'.encode()


def is_torn(fragment: bytes, after: Head) -> bool:
    """Whether an unfinished line is the start of the next block. A power cut may leave zeros."""
    wanted = opening(after)
    return wanted.startswith(fragment[: len(wanted)].partition(b"\0")[0])


def block_line(step: Step, after: Head, key: Ed25519PrivateKey, damage: str | None = None) -> bytes:
    """With `damage` it links to nothing, so that any verifier stops at it for good."""
    fields = {"number": after.blocks + 1, "previous": None if damage else after.hash}
    noted = {"damage": damage} if damage else {}
    stored = json.loads(to_json(step.to_dict()))
    return _sign({**fields, **_by(key), **noted, "step": stored}, key)


def head_line(head: Head, key: Ed25519PrivateKey) -> bytes:
    return _sign({**head._asdict(), **_by(key)}, key)


def _by(key: Ed25519PrivateKey) -> dict[str, str]:
    return {"key": key_text(key), "time": datetime.now(UTC).isoformat(timespec="milliseconds")}


def _sign(fields: dict[str, Any], key: Ed25519PrivateKey) -> bytes:
    body = json.dumps({"format": FORMAT, **fields}, separators=(",", ":")).encode()[:-1]
    return body + f',"signature":"{key.sign(body).hex()}"}}\n'.encode()


def is_signed(line: bytes, key: Ed25519PublicKey) -> bool:
    signature = _SIGNATURE.fullmatch(line[-_SIGNATURE_BYTES:])
    if not signature:
        return False
    try:
        key.verify(bytes.fromhex(signature[1].decode()), line[:-_SIGNATURE_BYTES])
    except InvalidSignature:
        return False
    return True


def label_of(line: bytes) -> Label | None:
    if not (found := _BLOCK.match(line)):
        return None
    number, *rest = (each.decode(errors="replace") for each in found.groups(b""))
    return Label(int(number), *rest)


def head_of(line: bytes, key: str | None = None) -> Head | None:
    """None unless it is signed: by `key`, or without one, by the key that it names."""
    found = _HEAD.match(line)
    if not (key := key or signer_of(line)) or not is_signed(line, public_key(key)):
        return None
    refuse_newer(line)
    return Head(int(found[1]), found[2].decode()) if found else None


def signer_of(line: bytes) -> str | None:
    """The key that a block or a head names, which proves nothing."""
    found = re.search(rb',"key":"([0-9a-f]{64})",', line[:256])
    return found[1].decode() if found else None


def refuse_newer(signed: bytes) -> None:
    if (found := _FORMAT.match(signed)) and int(found[1]) > FORMAT:
        raise too_new("The ledger", int(found[1]), FORMAT)
