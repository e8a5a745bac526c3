"""An Ethereum key: a new one, or one that the user brings."""

import os
import re

from carl.runtime.extras import require_extra
from carl.wallet.store import Contents
from carl_core.errors import InputError

FIRST_ACCOUNT = "m/44'/60'/0'/0/0"
_ORDER = 0xFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFEBAAEDCE6AF48A03BBFD25E8CD0364141
"""Of secp256k1."""


def new() -> Contents:
    return _of(os.urandom(32), {})


def given(text: str) -> Contents:
    """No error quotes the text, nor has a cause that might."""
    words = text.replace("\ufeff", "").lower().split()
    if len(words) == 1 and (found := re.fullmatch(r"(?:0x)?([0-9a-f]{64})", words[0])):
        return _of(bytes.fromhex(found[1]), {})
    if len(words) in (12, 15, 18, 21, 24) and (key := _from_phrase(phrase := " ".join(words))):
        return _of(key, {"phrase": phrase})
    raise _no_key()


def _from_phrase(phrase: str) -> bytes | None:
    require_extra("wallet")
    from eth_account.hdaccount import key_from_seed, seed_from_mnemonic
    from eth_utils.exceptions import ValidationError

    try:
        return key_from_seed(seed_from_mnemonic(phrase, ""), FIRST_ACCOUNT)
    except (ValidationError, ValueError):
        return None


def _of(key: bytes, secrets: dict[str, str]) -> Contents:
    if not 0 < int.from_bytes(key) < _ORDER:
        raise _no_key()
    require_extra("wallet")
    from eth_account import Account

    return Contents(Account.from_key(key).address, f"0x{key.hex()}", secrets)


def _no_key() -> InputError:
    return InputError(
        "carl.wallet.invalid_key",
        "That is neither a private key nor a recovery phrase.",
        "A key is 64 hex digits. A phrase is 12 to 24 words, in order and spelt right.",
    )
