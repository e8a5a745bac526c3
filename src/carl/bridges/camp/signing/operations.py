"""`carl camp admin rotate`."""

from typing import Annotated, Any

from carl.bridges.camp.signing import keys
from carl.bridges.camp.store import Camp, Folder
from carl.runtime.operation import About, Context, operation


@operation({"govern"})
def rotate(
    context: Context,
    compromised: Annotated[
        bool, About("The old key is stolen or lost: it doesn't vouch, and members must repin.")
    ] = False,
    folder: Folder = None,
) -> dict[str, Any]:
    """A running camp signs with the new key at once."""
    key, previous = keys.rotate(Camp.of(context, folder), vouch=not compromised)
    return {
        "key_id": key.id,
        "previous_key_id": previous and previous.id,
        "vouched": bool(previous and not compromised),
    }
