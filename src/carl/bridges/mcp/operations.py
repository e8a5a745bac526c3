"""`carl mcp serve`."""

from typing import Any

from carl.runtime.extras import require_extra
from carl.runtime.operation import Context, operation


@operation({"govern"}, stops_safely=True)
def serve(context: Context) -> dict[str, Any]:
    require_extra("mcp")
    raise NotImplementedError
