"""Putting a secret in the vault, under a name that no other live secret has."""

import re
from typing import Any

from carl.handles.secrets import origins
from carl.handles.secrets.using import VAULT, is_live, named
from carl.handles.table import Record, holder
from carl.runtime import secret_key, secret_store
from carl.runtime.operation import Context
from carl_core import redaction
from carl_core.errors import CarlError, InputError, Refused
from carl_core.vault import Handle, check_ttl

LONGEST = 16 * 1024
DISTINCTIVE = 12
MOST_FOR_AN_AGENT = 100
"""Each secret makes all masking a little slower."""


def keep(
    context: Context,
    name: str,
    value: str,
    ttl: float | None,
    force: bool,
    origin: str | None = None,
) -> dict[str, Any]:
    # A file's byte order mark is no part of the secret.
    value = value.lstrip("\ufeff")
    _check_value(context, value)
    # Before any refusal, whose step would hold the value if it were also given as the name.
    redaction.remember(value)
    _check_name(name)
    check_ttl(ttl)
    bound = {} if origin is None else {"origin": origins.checked(origin)}
    who, agent = holder(context), context.principal.is_agent
    with secret_store.locked("names"):
        before = named(name)
        if agent:
            _check_agent(context, name, before)
        live = [each for each in before if is_live(each)]
        if live and not force:
            raise InputError(
                "carl.secret.exists",
                f"There is already a secret named {name}.",
                "Choose another name." if agent else "Choose another name, or pass --force.",
            )
        # The new one first, so that a failure loses nothing.
        record = {"slot": secret_store.add(name, value, ttl), **bound}
        handle = VAULT.put(record, who, ttl=ttl, label=name, shared=not agent)
        for each in live:
            VAULT.revoke(each.ref, who)
    if key_file := secret_key.key_file(secret_store.read()["key"]):
        context.warn_of(
            CarlError(
                "carl.secret.no_keyring",
                f"There was no working keyring, so the key to your secrets is in {key_file}.",
                "Whatever can read your files can read them.",
            )
        )
    return {**shown(handle), "key_kept_in": "file" if key_file else "keyring"}


def shown(handle: Handle[Record]) -> dict[str, Any]:
    about = {"name" if key == "label" else key: item for key, item in handle.to_dict().items()}
    return {**about, "origin": (handle.value or {}).get("origin")}


def _check_value(context: Context, value: str) -> None:
    if len(value.strip()) < redaction.SHORTEST:
        raise _invalid(
            f"A secret needs at least {redaction.SHORTEST} characters, or it can't be masked.",
            "Use a longer one. `carl secret mint` makes one.",
        )
    if re.search("[\0\ud800-\udfff]", value):
        raise _invalid("A secret must be UTF-8 text with no NUL.", "Store it as base64.")
    if len(value.encode()) > LONGEST:
        raise _invalid(f"A secret is at most {LONGEST} bytes.", "Store only the key, not its file.")
    if len(value.strip()) < DISTINCTIVE:
        context.warn_of(
            CarlError(
                "carl.secret.short",
                "A secret this short may turn up in ordinary text, where its mask gives it away.",
                f"{DISTINCTIVE} characters or more is safer.",
            )
        )


def _check_name(name: str) -> None:
    if redaction.spans(name):
        raise _invalid(
            "That name holds a secret, and names are shown.",
            "Give a name such as HF_TOKEN. The value is asked for, or read from stdin.",
        )
    # A name that looked like a handle could stand in for someone else's secret.
    is_reference = re.fullmatch(r"last|secret_[0-9a-f]*", name)
    if is_reference or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.-]{0,63}", name):
        raise _invalid(
            "A name is up to 64 letters, digits and `_.-`, starts with a letter, and is no handle.",
            "Give a name such as HF_TOKEN.",
        )


def _check_agent(context: Context, name: str, before: list[Handle[Record]]) -> None:
    who = holder(context)
    if any(each.owner != who.owner for each in before):
        raise Refused(
            "carl.secret.exists", f"The name {name} is someone else's.", "Choose another name."
        )
    if sum(each.owner == who.owner for each in VAULT.handles(who)) >= MOST_FOR_AN_AGENT:
        raise Refused(
            "carl.secret.too_many",
            f"An agent may mint {MOST_FOR_AN_AGENT} secrets.",
            "Use one that you have.",
        )


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.secret.invalid", message, hint)
