"""A small text file of the user's, as an editor or PowerShell's `>` may have saved it."""

import codecs


def decoded(raw: bytes, errors: str = "strict") -> str:
    """UTF-16 if it is marked so, and otherwise UTF-8. May raise UnicodeDecodeError."""
    is_wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return raw.decode("utf-16" if is_wide else "utf-8-sig", errors)
