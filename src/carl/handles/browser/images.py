"""A screenshot stays behind a data handle. Only a front door takes its bytes, to show them."""

import struct
from base64 import b64decode
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from carl.handles.data import opening
from carl.handles.data.content import opened
from carl.runtime.access.admission import identify
from carl.runtime.operation import Context

PNG = "image/png"
SOURCE = "screenshot"
TTL = 3600


def keep(context: Context, encoded: str) -> dict[str, Any]:
    data = b64decode(encoded)
    width, height = struct.unpack(">II", data[16:24])
    handle = opening.store(context, [data], {"source": SOURCE}, "screenshot.png", TTL)
    return {"handle": handle, "media_type": PNG, "width": width, "height": height}


def read(context: Context, result: Any) -> tuple[str, bytes] | None:
    """The picture that a result names, if it names one. `context` holds the caller's tokens."""
    image = result.get("image") if isinstance(result, Mapping) else None
    if not isinstance(image, Mapping) or not str(image.get("handle")).startswith("data_"):
        return None
    # Outside the gate, a context's principal is the person, whoever's tokens it holds.
    with opened(replace(context, principal=identify(context)), image["handle"], "show") as content:
        # Any other bytes would get past masking in this way.
        if content.record["source"] != SOURCE:
            return None
        return content.record.get("media_type", PNG), content.read(0, content.size)
