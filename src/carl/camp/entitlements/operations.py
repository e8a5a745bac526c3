"""`carl entitlements show` and `carl camp repin`."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from carl.camp import session as sessions
from carl.camp.entitlements import cache, pins
from carl.runtime.operation import About, Context, Use, operation
from carl_core.errors import CarlError, InputError
from carl_core.retry import Transient

Result = dict[str, Any]


def _show_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    yield sessions.require().use() if arguments["refresh"] else Use("read")


@operation(_show_effects)
def show(
    context: Context, refresh: Annotated[bool, About("Ask the camp first.")] = False
) -> Result:
    if refresh:
        from carl.camp.entitlements import refreshing

        try:
            refreshing.refresh(sessions.require())
        except CarlError as error:
            if not ((found := cache.standing()).usable and isinstance(error, Transient)):
                error.context = found.described()
                raise
    return cache.standing().described()


def _repin_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    yield from (Use("govern"), sessions.require().use())


@operation(_repin_effects)
def repin(
    context: Context,
    key: Annotated[
        str | None, About("Only if this is its id, as the admin has told you.", metavar="ID")
    ] = None,
) -> Result:
    from carl.camp.entitlements import refreshing

    if key is not None and not re.fullmatch(r"[0-9a-f]{32}", key := key.strip().lower()):
        hint = "It is 32 hexadecimal digits, as `carl camp admin rotate` printed them."
        raise InputError("carl.usage.invalid", "--key isn't a key's id.", hint)
    session = sessions.require()
    before = pins.intact(session.url)
    refreshing.refresh(session, repin=True, only_key=key)
    replaced = {"url": session.url, "previous_key_id": before and before.key.id}
    return cache.standing().described() | replaced
