"""A use, in words for the person and as data for the record."""

from collections.abc import Mapping
from typing import Any

from carl.runtime.access import places
from carl.runtime.operation import Use

_VERBS = {
    "exec": "run code",
    "network": "reach",
    "publish": "publish to",
    "secret": "use a secret",
    "approve": "answer a request",
    "govern": "change the rules",
}
_PLACES = {
    "outside": " (outside the project)",
    "protected": " (kept by CARL or git)",
    "rules": " (the house rules)",
    "sensitive": " (it may hold keys)",
    "state": " (the user's state)",
    "private": " (a private address)",
}


def in_words(use: Use, target: Mapping[str, str]) -> str:
    """Follows "may not", or "needs approval to"."""
    if places.is_unconfined(use):
        return "run code outside a sandbox, with all the user's rights"
    where = target["path"] or target["host"]
    words = [_VERBS.get(use.effect, use.effect), "on" if use.effect == "secret" and where else ""]
    words.append(where)
    words.append(f"${use.dollars}" if use.dollars else "")
    return " ".join(filter(None, words)) + _PLACES.get(target["place"], "")


def as_data(use: Use) -> dict[str, Any]:
    fields = {**vars(use), "path": use.path and str(use.path), "screened": None}
    fields["dollars"] = str(use.dollars) if use.dollars else None
    return {key: value for key, value in fields.items() if value}
